"""The built-in comparators."""
