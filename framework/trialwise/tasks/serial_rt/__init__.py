"""The serial reaction time task."""
