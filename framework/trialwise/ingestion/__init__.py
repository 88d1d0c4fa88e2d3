"""Conversion of input files to a `Dataset`."""
