"""The posterior mode of the hyperparameters for Gaussian likelihoods, whose evidence has a closed form.

With a hundred weakly determined correlations, Newton steps on importance draws are too noisy to converge.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from trialwise.inference.hierarchical.hyperparameters import MIN_ROOT_SD, HyperparameterModel
from trialwise.inference.hierarchical.posterior_mode import compute_jacobian
from trialwise.util.arrays import Array

_DIFFERENCE_STEP = 1e-4
_MAX_REMAINING_GAIN = 0.01


class GaussianMode(NamedTuple):
    """The mode in ln SD, with the covariance of the Gaussian approximation there."""

    model: HyperparameterModel
    vector: Array
    covariance: Array
    converged: bool


def _compute_loss(model: HyperparameterModel, shifts: Array, precisions: Array, vector: Array) -> tuple[float, Array]:
    """Return the negative log posterior density of `vector` over ln SD, and its gradient."""
    prior = model.build_prior(vector)
    slopes = shifts - np.matvec(precisions, prior.means)
    inflations = np.eye(len(prior.root)) + precisions @ prior.covariance
    inverses = np.linalg.inv(inflations)
    scores = np.matvec(inverses, slopes)  # The gradient of each subject's log evidence with respect to their mean.
    log_evidence = np.sum((shifts + slopes) * prior.means + slopes * (scores @ prior.covariance)) / 2
    log_evidence -= np.linalg.slogdet(inflations)[1].sum() / 2
    factor_gradient = (scores.T @ scores - np.sum(inverses @ precisions, axis=0)) @ prior.root
    gradient = compute_jacobian(lambda rows: np.sum(model.compute_factors(rows) * factor_gradient, axis=(2, 3)), vector)
    model.split(gradient)[0][:] = np.tensordot(scores, model.design.matrix, 2)
    log_prior = model.compute_log_prior(vector) + np.log(model.split(vector)[1]).sum()
    return -float(log_evidence + log_prior), -gradient - model.compute_prior_derivatives(vector)[0]


def find_gaussian_mode(model: HyperparameterModel, shifts: Array, precisions: Array) -> GaussianMode:
    """Return the mode, where subject i's log likelihood of x is shifts[i] @ x - x @ precisions[i] @ x / 2."""
    compute_loss = partial(_compute_loss, model, shifts, precisions)
    start = model.build_vector()
    lower = np.full(len(start), -np.inf)
    model.split(lower)[1][:] = 2 * MIN_ROOT_SD
    bounds = scipy.optimize.Bounds(lower)
    result = scipy.optimize.minimize(
        compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-12}
    )
    shifted = result.x + _DIFFERENCE_STEP * np.eye(len(start))
    differences = np.array([compute_loss(vector)[1] - result.jac for vector in shifted]) / _DIFFERENCE_STEP
    values, axes = np.linalg.eigh((differences + differences.T) / 2)
    covariance = axes / np.abs(values) @ axes.T
    converged = values.min() > 0 and result.jac @ covariance @ result.jac / 2 < _MAX_REMAINING_GAIN
    return GaussianMode(model, result.x, covariance, bool(converged))
