"""When Monte Carlo draws can be trusted."""

from typing import NamedTuple

import numpy as np

from trialwise.util.arrays import Array

FEW_DRAWS = 20
"""Below this effective sample size, neither an evidence's error nor an interval is reliable."""
MAX_RHAT = 1.01


class Diagnostics(NamedTuple):
    """Rank-normalised convergence diagnostics of each quantity (Vehtari et al. 2021)."""

    rhat: Array
    ess_bulk: Array
    ess_tail: Array

    @classmethod
    def compute(cls, draws: Array) -> Diagnostics:
        """Diagnose `draws` by chain, iteration and quantity."""
        from arviz_stats.base import array_stats

        series = np.moveaxis(draws, 2, 0)
        tail = array_stats.ess(series, method="tail", prob=(0.05, 0.95))
        return cls(array_stats.rhat(series), array_stats.ess(series, method="bulk"), tail)

    def compute_shortfalls(self, ess: float) -> Array:
        """Return by what factor the chains must grow to reach `ess` and `MAX_RHAT`. Under 1 is converged."""
        factors = np.maximum(ess / np.minimum(self.ess_bulk, self.ess_tail), (self.rhat - 1) / (MAX_RHAT - 1))
        return np.nan_to_num(factors, nan=np.inf)
