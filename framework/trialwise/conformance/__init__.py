"""Conformance checks for each kind of component. A failed check raises `ConformanceError` with the likely cause."""
