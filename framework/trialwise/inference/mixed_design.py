"""Tests of groups of subjects who were each measured at several times.

They use the ANOVA-type statistic of Brunner, Dette & Munk (1997), which assumes neither equal variances nor
sphericity. For two groups it is Welch's t test, and for one group the F test with Greenhouse and Geisser's correction.
A subject who missed a time still counts at the others.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from trialwise.util.arrays import Array


class FTestResult(NamedTuple):
    estimate: float
    """The size of the effect, if it is one number: the last group or time minus the first, or a mean or a slope."""
    f: float
    df1: float
    df2: float
    p: float


def mixed_design_tests(values: Array, groups: Array, time: str) -> dict[str, FTestResult]:
    """The tests that the design allows, by term.

    Args:
        values: By subject and time, with NaN where there is none.
        groups: Each subject's group, numbered from 0.
        time: What to call the times in the terms' names.

    Returns:
        Each term's test.
    """
    n_groups = groups.max() + 1
    n_times = values.shape[1]
    cells = [_compute_cell_means(values[groups == group]) for group in range(n_groups)]
    over_groups = np.full((1, n_groups), 1 / n_groups)
    over_times = np.full((1, n_times), 1 / n_times)
    between = {"": over_groups}
    within = {"": over_times}
    if n_groups > 1:
        between["group"] = _build_contrasts(n_groups)
    if n_times > 1:
        within[time] = _build_contrasts(n_times)
    if n_times > 2:
        steps = np.arange(n_times) - (n_times - 1) / 2
        within[f"{time} trend"] = steps[None] / (steps @ steps)
    return {
        ":".join(filter(None, (first, second))) or "mean": _test_contrast(cells, of_groups, of_times)
        for second, of_times in within.items()
        for first, of_groups in between.items()
    }


def _build_contrasts(size: int) -> Array:
    return np.array([[-1.0, 1.0]]) if size == 2 else np.eye(size) - 1 / size


def _compute_cell_means(values: Array) -> tuple[Array, Array, int]:
    """One group's mean at each time, the covariance of those means, and its degrees of freedom."""
    known = ~np.isnan(values)
    counts = np.where(known.sum(axis=0) > 1, known.sum(axis=0), np.nan)
    means = np.nansum(values, axis=0) / counts
    parts = np.where(known, values - means, 0) / np.sqrt(counts * (counts - 1))
    return means, parts.T @ parts, max(int(known.sum(axis=0).mean()) - 1, 1)


def _test_contrast(cells: list[tuple[Array, Array, int]], of_groups: Array, of_times: Array) -> FTestResult:
    contrast = np.kron(of_groups, of_times)
    estimates = contrast @ np.concatenate([means for means, _, _ in cells])
    by_group = [
        block @ covariance @ block.T
        for block, (_, covariance, _) in zip(np.hsplit(contrast, len(cells)), cells, strict=True)
    ]
    covariance = np.sum(by_group, axis=0)
    estimate = estimates[0] if len(estimates) == 1 else np.nan
    total = np.trace(covariance)
    if not total > 0:
        return FTestResult(estimate, np.nan, np.nan, np.nan, np.nan)
    df1 = total**2 / np.sum(covariance**2)
    df2 = total**2 / sum(np.sum(part**2) / degrees for part, (_, _, degrees) in zip(by_group, cells, strict=True))
    f = estimates @ estimates / total
    return FTestResult(estimate, f, df1, df2, fdtrc(df1, df2, f))
