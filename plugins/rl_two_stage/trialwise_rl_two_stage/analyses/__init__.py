"""Analyses of two-stage choices."""
