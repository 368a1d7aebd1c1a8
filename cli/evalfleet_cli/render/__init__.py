"""Turns plain data into lines of text. Whatever a user or an agent wrote passes through `text.safe`."""
