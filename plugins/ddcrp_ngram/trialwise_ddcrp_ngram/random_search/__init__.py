"""The random-search fitter."""
