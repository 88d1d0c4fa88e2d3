"""Errors and intervals of the hyperparameters, from the Gaussian approximation at their posterior mode."""

from typing import Protocol

import numpy as np

from trialwise.inference.hierarchical.group_fit import Z95, TEstimates
from trialwise.inference.hierarchical.hyperparameters import HyperparameterModel
from trialwise.inference.hierarchical.marginal_likelihood import HyperparameterIntegrator
from trialwise.inference.hierarchical.posterior_mode import compute_jacobian
from trialwise.util.arrays import Array, Columns

_NEAR_ZERO = 0.1  # The square root of an SD that stands in for zero, as a proportion of the estimate's.


class GaussianApproximation(Protocol):
    """A mode of the hyperparameters. `covariance` may cover only the coefficients."""

    @property
    def model(self) -> HyperparameterModel: ...
    @property
    def vector(self) -> Array: ...
    @property
    def covariance(self) -> Array: ...


class ScoredApproximation(GaussianApproximation, Protocol):
    """A mode with the gradient of each subject's log evidence."""

    @property
    def scores(self) -> Array: ...


def _count_degrees(mode: GaussianApproximation) -> int:
    """Return twice the residual degrees of freedom: the mode in ln SD already supplies half of t's widening."""
    return 2 * max(len(mode.model.design.matrix) - mode.model.design.n_terms, 1)


def estimate_linear(mode: GaussianApproximation, weights: Array) -> TEstimates:
    """Estimate the combinations of hyperparameters in the rows of `weights`, which may omit trailing zeros."""
    size = weights.shape[1]
    errors = np.sqrt(np.vecdot(weights @ mode.covariance[:size, :size], weights))
    return TEstimates(weights @ mode.vector[:size], errors, _count_degrees(mode))


def estimate_coefficients(mode: ScoredApproximation, weights: Array | None = None) -> TEstimates:
    """Estimate the effects of the design's terms, or the combinations of its coefficients in the rows of `weights`.

    Each has the model's or the sandwich error, whichever interval is wider. The sandwich allows for unequal variances,
    and for several records of one subject. It divides each subject's squared influence by 1 - leverage, and has
    Satterthwaite's degrees of freedom over the design's strata.
    """
    design = mode.model.design
    weights = design.term_weights if weights is None else weights
    model_based = estimate_linear(mode, weights)
    subject_rows = design.matrix.sum(axis=1) / np.maximum(np.count_nonzero(design.matrix, axis=1), 1)
    is_between = (np.ptp(design.matrix, axis=1) <= np.abs(subject_rows) + 1e-9).all(axis=0) | ~design.is_effect
    subject_rows = subject_rows[:, is_between]
    residual_weights = np.maximum(1 - np.vecdot(subject_rows, np.linalg.pinv(subject_rows, rcond=1e-8).T), 0.05)
    influences = (mode.scores - mode.scores.mean(axis=0)) @ mode.covariance[:, : len(design.terms)] @ weights.T
    memberships = design.strata == np.unique(design.strata)[:, None]
    variances = memberships @ (influences**2 / residual_weights[:, None]) + 1e-30
    degrees = variances.sum(axis=0) ** 2 / (1 / np.maximum(memberships @ residual_weights, 1) @ variances**2)
    sandwich = TEstimates(model_based.values, np.sqrt(variances.sum(axis=0)), degrees)
    is_wider = sandwich.margins > model_based.margins
    return TEstimates(*(np.where(is_wider, *parts) for parts in zip(sandwich, model_based, strict=True)))


def estimate_correlations(mode: GaussianApproximation) -> TEstimates:
    """Estimate the correlation of each pair of entries in one block."""
    jacobian = compute_jacobian(mode.model.compute_correlations, mode.vector)
    return estimate_linear(mode, jacobian.T)._replace(values=mode.model.compute_correlations(mode.vector))


def compute_sd_bounds(integrator: HyperparameterIntegrator) -> Columns:
    """Return `sd_lower` and `sd_upper`. The lower bound is 0 unless a likelihood ratio test rejects an SD of zero."""
    mode = integrator.mode
    selectors = mode.model.split(np.eye(len(mode.vector)))[1].T
    root_sds = estimate_linear(mode, selectors)
    # Each SD goes to zero alone, and with the other hyperparameters following their regression on it.
    directions = np.stack([selectors, selectors @ mode.covariance / root_sds.errors[:, None] ** 2])
    vectors = mode.vector - (1 - _NEAR_ZERO) * root_sds.values[:, None] * directions
    at_zero = integrator.compute_tilted_evidence(np.vstack(vectors)).reshape(2, -1).max(axis=0)
    is_rejected = 2 * (mode.log_evidence.sum() - at_zero) > Z95**2
    return {
        "sd_lower": is_rejected
        * np.maximum(root_sds.values - Z95 * root_sds.errors, _NEAR_ZERO * root_sds.values) ** 2,
        "sd_upper": (root_sds.values + Z95 * root_sds.errors) ** 2,
    }
