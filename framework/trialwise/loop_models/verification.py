"""Comparison of a fast path's outputs with those of plain Python."""

import ast

import numpy as np

from trialwise.util.arrays import Array

_RELATIVE_TOLERANCE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-9


def find_disagreement(actual: Array, expected: Array, scored: Array, in_logs: bool) -> tuple[int, int, int] | None:
    """Return the first (output, trial, vector) at which `actual` differs from `expected`, or None.

    A vector to which both give a zero or undefined likelihood agrees, as Python may stop with an exception there.

    Args:
        actual: A fast path's values, by output, trial and vector. The first outputs are the observations.
        expected: Python's values, with at least as many outputs.
        scored: Which observations count, by observation and trial.
        in_logs: Whether the observations' values are logarithms.
    """
    expected = expected[: len(actual)]
    observations = slice(len(scored))
    with np.errstate(all="ignore"):
        agrees = _is_close(actual, expected)
        agrees[observations] |= ~scored[..., None]
        if agrees.all():
            return None
        if in_logs:  # Rounding errors in a small probability are large in its logarithm.
            agrees[observations] |= _is_close(np.exp(actual[observations]), np.exp(expected[observations]))
        is_possible = [
            (values[observations][scored] > (-np.inf if in_logs else 0)).all(axis=0) for values in (actual, expected)
        ]
    for vector, trial, output in np.argwhere((~agrees & (is_possible[0] | is_possible[1])).T)[:1].tolist():
        return output, trial, vector
    return None


def _is_close(actual: Array, expected: Array) -> Array:
    return np.isclose(actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)


def find_output_lines(function: ast.FunctionDef) -> list[int]:
    """Return for each returned value the last line that fills it in, or else the line of the `return`."""
    last = function.body[-1]
    if not isinstance(last, ast.Return) or last.value is None:
        return [last.lineno]
    filled = [
        (ast.unparse(node.value), node.lineno)
        for node in ast.walk(function)
        if (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.Attribute) and node.attr == "append")
    ]
    lines = []
    for value in last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]:
        names = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
        lines.append(max((line for name, line in filled if name in names), default=last.lineno))
    return lines
