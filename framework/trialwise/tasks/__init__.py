"""The tasks that more than one plugin models."""
