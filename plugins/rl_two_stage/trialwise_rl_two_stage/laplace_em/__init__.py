"""The hierarchical fitter."""
