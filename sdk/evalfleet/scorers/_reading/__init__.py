"""The one way in which scorers read an output: its text, and the numbers, phrases and choices in it."""
