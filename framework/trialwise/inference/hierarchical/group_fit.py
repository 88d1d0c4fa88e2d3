"""What an estimator of the group prior is given, and what it returns. All values are on the unconstrained scale."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from trialwise.inference.design import Design
from trialwise.inference.hierarchical.cohort import Cohort
from trialwise.inference.hierarchical.group_prior import GroupPrior
from trialwise.inference.hierarchical.importance import Posteriors
from trialwise.util.arrays import Array, Columns

Z95 = 1.959963984540054


class HierarchicalProblem(NamedTuple):
    """One model and the subjects who have a likelihood under it."""

    cohort: Cohort
    design: Design
    log_chance: Array | None = None
    """Each subject's log likelihood under random choice, if there may be a class of random responders."""


class TEstimates(NamedTuple):
    """Estimates whose errors follow t distributions."""

    values: Array
    errors: Array
    degrees: Array | float

    @property
    def margins(self) -> Array:
        """Half the width of each 95% interval."""
        return stdtrit(self.degrees, 0.975) * self.errors

    @property
    def p_values(self) -> Array:
        return 2 * stdtr(self.degrees, -np.abs(self.values / self.errors))


@dataclass(frozen=True)
class GroupFit:
    """A fitted group prior, with the subjects' estimates and the uncertainty of both."""

    prior: GroupPrior
    posteriors: Posteriors
    estimates: Array
    intervals: Array
    """By subject, end and entry."""
    means: TEstimates
    """Of each entry."""
    coefficients: TEstimates
    conditions: TEstimates
    """Of each row of the design's `conditions`."""
    correlations: TEstimates
    """Of each pair of entries that may correlate."""
    is_unconstrained: Array
    """For each entry, whether the subjects' posteriors are hardly narrower than the prior."""
    iterations: int
    converged: bool
    is_concave: bool = True
    """False if the information is not positive definite, so that some errors rest on the hyperparameters' prior."""
    mode_error: float = 0.0
    """The error of the summed evidence that is due to Monte Carlo error in the prior."""
    log_marginal_likelihood: float | None = None
    log_marginal_likelihood_se: float | None = None
    evidence_columns: Columns = field(default_factory=dict)
    group_columns: Columns = field(default_factory=dict)
    """With `evidence_columns`, further columns by entry and by subject."""
    random_logits: TEstimates | None = None
    """Of each stratum's proportion of random responders, if the fit has that class."""
    unit_estimates: list[Array] | None = None
    """If units have their own vectors: for each subject, by unit, then estimate and interval ends, then entry."""
