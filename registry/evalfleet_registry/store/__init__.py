"""The tables and the rules that guard them. Functions take a connection inside a transaction."""
