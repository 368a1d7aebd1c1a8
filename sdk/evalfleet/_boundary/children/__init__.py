"""Passing the guard on to child processes, and hearing back from them."""
