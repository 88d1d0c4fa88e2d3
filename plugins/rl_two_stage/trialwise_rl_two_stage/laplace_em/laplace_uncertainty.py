"""Errors and intervals under Laplace's approximation, which takes each subject's likelihood as Gaussian."""

import numpy as np

from trialwise.extend import Array
from trialwise.inference import Z95, Design, GroupPrior, Moves, TEstimates
from trialwise_rl_two_stage.laplace_em.em import LaplaceEMResult

_SD_GRID = np.geomspace(0.002, 4, 60)[:, None, None]  # In units of the default prior's SD.


def _count_degrees(design: Design) -> int:
    return max(len(design.matrix) - design.n_terms, 1)


def estimate_linear(design: Design, result: LaplaceEMResult, weights: Array) -> TEstimates:
    """Estimate the combinations of coefficients in the rows of `weights`.

    A subject's weight is the inverse of the group covariance plus that subject's own uncertainty. A direction with no
    information gives a huge error to whatever loads on it.
    """
    prior = result.prior
    values, vectors = np.linalg.eigh(prior.information(result.covariances))
    variances = (weights @ prior.axes @ vectors) ** 2 @ (1 / np.maximum(values, 1e-9))
    degrees = _count_degrees(design)
    return TEstimates(weights @ prior.effects, np.sqrt(variances * len(design.matrix) / degrees), degrees)


def estimate_correlations(design: Design, prior: GroupPrior, covariances: Array) -> TEstimates:
    """Estimate each pair's correlation, from the expected information about the group covariance."""
    moves = Moves(0, design.blocks)
    first, second = moves.pairs
    sds = np.sqrt(np.diag(prior.covariance))
    correlations = (prior.covariance / np.outer(sds, sds))[first, second]
    # Each subject's weight is the inverse of the group covariance plus their own uncertainty, in units of the SDs.
    scaled = prior.whitener * sds
    weights = scaled.T @ (np.eye(len(sds)) - covariances) @ scaled
    values, vectors = np.linalg.eigh(moves.traces(weights, weights) / 2)
    changes = moves.basis
    gradients = changes[:, first, second] - correlations * (changes[:, first, first] + changes[:, second, second]) / 2
    errors = np.sqrt((gradients.T @ vectors) ** 2 @ (1 / np.maximum(values, 1e-12)))
    return TEstimates(correlations, errors, _count_degrees(design))


def widen_intervals(quantiles: Array, design: Design, result: LaplaceEMResult) -> Array:
    """Turn 2.5%, 50% and 97.5% `quantiles` (subjects, 3, entries) into intervals that allow for the prior's error.

    A variance that collapses by chance would otherwise give every subject the same, very narrow interval.
    """
    scales = np.array([parameter.sd for parameter in design.parameters])
    extra = _compute_mean_variance(result, design.prior[1]) + _compute_spread_variance(result, scales)
    medians = quantiles[:, 1:2]
    return medians + np.array([[-1], [1]]) * np.sqrt((quantiles[:, ::2] - medians) ** 2 + Z95**2 * extra[:, None])


def _compute_mean_variance(result: LaplaceEMResult, scales: Array) -> Array:
    """Return the variance that the error of the group mean passes on to each subject through shrinkage."""
    prior = result.prior
    shrinkage = prior.root @ result.covariances
    mean_covariances = prior.passed_on(prior.compute_shift_covariance(result.covariances, scales))
    return np.einsum("nij,nij->ni", shrinkage @ mean_covariances, shrinkage)


def _compute_spread_variance(result: LaplaceEMResult, scales: Array) -> Array:
    """Return each subject's extra variance over all group SDs that the data allow, one parameter at a time.

    Each SD has a half-normal prior with the scale in `scales`.
    """
    prior = result.prior
    means = result.approximations.means @ prior.root.T
    variances = np.einsum("nij,ij->ni", prior.root @ result.covariances, prior.root)
    precisions = np.maximum(1 / variances - 1 / np.diag(prior.covariance), 0)
    precisions = np.maximum(precisions, np.median(precisions, axis=0) / 4)  # A likelihood cannot rise without bound.
    gradients = means / variances
    group_variances = (_SD_GRID * scales) ** 2
    shrunk = 1 / (precisions + 1 / group_variances)
    log_weights = (np.log(shrunk / group_variances) + gradients**2 * shrunk).sum(axis=1, keepdims=True) / 2
    log_weights += np.log(_SD_GRID) - _SD_GRID**2 / 2
    weights = np.exp(log_weights - log_weights.max(axis=0))
    squared_error = (weights * (shrunk + (gradients * shrunk - means) ** 2)).sum(axis=0) / weights.sum(axis=0)
    return np.maximum(squared_error - variances, 0)
