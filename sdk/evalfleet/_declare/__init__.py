"""What an eval is declared with."""
