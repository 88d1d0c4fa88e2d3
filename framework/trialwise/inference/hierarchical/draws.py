"""Weighted draws of several subjects, end to end in one array."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.compiled.lanes import SINGLE_WIDTH, rows
from trialwise.inference.hierarchical import kernels
from trialwise.util.arrays import Array


def to_tiles(values: Array) -> Array:
    """View the last axis of `values` as tiles of `SINGLE_WIDTH` lanes."""
    return values.reshape(*values.shape[:-1], -1, SINGLE_WIDTH)


@dataclass(frozen=True)
class WeightedDraws:
    """Subject i of a chunk has the columns from `offsets[i]` to `offsets[i + 1]`, a whole number of tiles."""

    offsets: Array
    points: Array
    """By parameter and draw."""
    log_weights: Array

    @cached_property
    def counts(self) -> Array:
        return np.diff(self.offsets)

    @cached_property
    def max_log_weights(self) -> Array:
        maxima = np.maximum.reduceat(self.log_weights, self.offsets[:-1])
        if not np.isfinite(maxima).all():
            raise ArithmeticError("the likelihood is zero or not a number at every parameter vector that was drawn")
        return maxima

    @cached_property
    def _relative_log_weights(self) -> Array:
        relative = self.log_weights - self.max_log_weights.repeat(self.counts)
        return np.maximum(relative, -1e30).astype(np.float32)

    def compute_weights(self, min_ess: float = 0.0) -> tuple[Array, Array]:
        """Return weights that sum to 1 for each subject, tempered to reach `min_ess`, and each effective size."""
        weights = np.empty(len(self.log_weights), np.float32)
        ess = np.empty(len(self.counts))
        log_weights = to_tiles(self._relative_log_weights)
        kernels.temper_weights(log_weights, self.offsets // SINGLE_WIDTH, float(min_ess), to_tiles(weights), ess)
        return weights, ess

    def compute_moments(self, values: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Return the total weight, mean and scatter matrix of the rows of `values`, by subject and row of `weights`."""
        size = len(values)
        totals = np.empty((len(self.counts), len(weights)))
        means = np.empty((*totals.shape, size))
        scatters = np.empty((*totals.shape, size, size))
        scratch = rows(size + 1, self.counts.max() // SINGLE_WIDTH, dtype=np.float32)
        tile_offsets = self.offsets // SINGLE_WIDTH
        kernels.accumulate_moments(to_tiles(values), to_tiles(weights), tile_offsets, scratch, totals, means, scatters)
        return totals, means, scatters

    def resample(self, weights: Array, count: int, uniforms: Array) -> Array:
        """Return `count` columns for each subject by systematic resampling, given a uniform number for each."""
        cumulative = np.cumsum(weights, dtype=float)
        ends = cumulative[self.offsets[1:] - 1]
        totals = np.diff(ends, prepend=0)
        return np.searchsorted(
            cumulative, ends[:, None] - totals[:, None] * (np.arange(count) + uniforms[:, None]) / count
        )
