"""The two-stage decision task."""
