"""Analyses of reaction times: descriptive ones, those of Éltető et al. (2022), and diagnostics of the fit."""
