"""The scorer that asks a model: what it sends, and how it reads the reply."""
