"""Building models from plain loops, and checking components."""
