"""Analyses that suit more than one task."""
