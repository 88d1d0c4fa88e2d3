"""Gaussian sites that stand in for the units' likelihoods, by expectation propagation (Minka 2001).

A unit's *cavity* is the prior of its vector given all other units. Its site is chosen so that the site times the cavity
has the mean and covariance of the exact likelihood times the cavity.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from trialwise.util.arrays import Array

_CHUNK_UNITS = 32
_MAX_VARIANCE_RATIO = 4.0
_MAX_ERROR_RATIO = 3.0
_MAX_RISE = 2.0  # Of a site along one axis. Unbounded, it could make a spurious mode at a large SD.
_MIN_INFORMATION_RATIO = 0.1


class Gaussians(NamedTuple):
    """A Gaussian for each unit."""

    means: Array
    precisions: Array


class Sites(NamedTuple):
    """Each unit's log likelihood is `shifts @ x - x @ precisions @ x / 2` plus a constant, for x near `centres`."""

    shifts: Array
    precisions: Array
    centres: Array

    def blend(self, other: Sites, weight: float) -> Sites:
        """Return the average of these sites and `other`, which has `weight`."""
        return Sites(*(old + weight * (new - old) for old, new in zip(self, other, strict=True)))

    def replace_rows(self, rows: Array, other: Sites) -> Sites:
        """Return these sites, with those of `other` for the units in the mask `rows`."""
        return Sites(*(np.where(rows, new.T, old.T).T for old, new in zip(self, other, strict=True)))

    def compute_log_evidence(self, cavities: Gaussians) -> Array:
        """Return the log of each site's mean over its cavity."""
        precisions = cavities.precisions + self.precisions
        cavity_shifts = np.matvec(cavities.precisions, cavities.means)
        shifts = cavity_shifts + self.shifts
        squares = np.vecdot(shifts, np.matvec(np.linalg.inv(precisions), shifts))
        squares -= np.vecdot(cavity_shifts, cavities.means)
        return (squares + np.linalg.slogdet(cavities.precisions)[1] - np.linalg.slogdet(precisions)[1]) / 2

    def make_concave(self, cavities: Gaussians, prior_precision: Array) -> Sites:
        """Return sites that are bounded above, with the same gradients at `centres`.

        A weakly informed unit curves upward by chance about half of the time. Removing only that would overstate the
        information of the study, so all sites are then shrunk until their sum is restored, as far as it is positive.
        `prior_precision`, of the group's mean, sets the scale below which information is negligible.
        """
        roots = np.linalg.cholesky(cavities.precisions)
        whiteners = np.linalg.inv(roots)
        curvatures, unit_axes = np.linalg.eigh(whiteners @ self.precisions @ whiteners.mT)
        slopes = np.vecmat(np.matvec(whiteners, self.shifts - np.matvec(self.precisions, self.centres)), unit_axes)
        unit_axes = roots @ unit_axes
        precisions = unit_axes * np.maximum(curvatures, slopes**2 / (2 * _MAX_RISE))[:, None] @ unit_axes.mT
        root = np.linalg.cholesky(precisions.sum(axis=0) + prior_precision)
        whitener = np.linalg.inv(root)
        ratios, axes = np.linalg.eigh(whitener @ (self.precisions.sum(axis=0) + prior_precision) @ whitener.T)
        shrinkage = root @ axes * np.sqrt(ratios.clip(_MIN_INFORMATION_RATIO, 1)) @ axes.T @ whitener
        precisions = shrinkage @ precisions @ shrinkage.T
        return Sites(self.shifts + np.matvec(precisions - self.precisions, self.centres), precisions, self.centres)


def _clip_eigenvalues(matrices: Array, roots: Array, lower: float, upper: float) -> Array:
    """Clip the eigenvalues of symmetric `matrices` relative to `roots @ roots.T`."""
    whiteners = np.linalg.inv(roots)
    values, axes = np.linalg.eigh(whiteners @ matrices @ whiteners.mT)
    axes = roots @ axes
    return axes * values.clip(lower, upper)[:, None] @ axes.mT


def fit_sites(points: Array, log_likelihoods: Array, ess: Array, cavities: Gaussians) -> Sites:
    """Return the sites that match `points`, by unit, parameter and draw, which are worth `ess` posterior draws."""
    chunks = [slice(first, first + _CHUNK_UNITS) for first in range(0, len(points), _CHUNK_UNITS)]
    parts = [
        _match_moments(
            points[chunk].astype(float), log_likelihoods[chunk], ess[chunk], Gaussians(*(x[chunk] for x in cavities))
        )
        for chunk in chunks
    ]
    return Sites(*map(np.concatenate, zip(*parts, strict=True)))


def _regress_quadratic(z: Array, values: Array) -> tuple[Array, Array]:
    """Return the gradient at zero and the negative Hessian of the least-squares quadratic of `values` in `z`."""
    size = z.shape[1]
    rows, columns = np.triu_indices(size)
    features = np.concatenate([z, z[:, rows] * z[:, columns]], axis=1)
    features -= features.mean(axis=2, keepdims=True)
    targets = np.matvec(features, values - values.mean(axis=1, keepdims=True))
    gram = features @ features.mT + 1e-6 * np.eye(features.shape[1])
    coefficients = np.linalg.solve(gram, targets[..., None])[..., 0]
    upper = np.zeros((len(z), size, size))
    upper[:, rows, columns] = coefficients[:, size:]
    return coefficients[:, :size], -upper - upper.mT


def _match_moments(points: Array, log_likelihoods: Array, ess: Array, cavities: Gaussians) -> Sites:
    """Match moments, with a quadratic fit to the log likelihood as a control variate.

    A weak likelihood changes its cavity by less than the Monte Carlo error of plain moments. But reweighting the draws
    by the quadratic over the likelihood gives a Gaussian of known moments, with nearly the same error.
    """
    _, size, draw_count = points.shape
    eye = np.eye(size)
    sample_means = points.mean(axis=2)
    deviations = points - sample_means[..., None]
    covariances = deviations @ deviations.mT / draw_count
    roots = np.linalg.cholesky(covariances + 1e-10 * eye)
    whiteners = np.linalg.inv(roots)
    z = whiteners @ deviations  # Its sample mean is 0 and its sample covariance is the identity.
    cavity_precisions = roots.mT @ cavities.precisions @ roots
    cavity_shifts = np.matvec(cavity_precisions, np.matvec(whiteners, cavities.means - sample_means))

    gradients, curvatures = _regress_quadratic(z, log_likelihoods)
    limits = (1 / _MAX_VARIANCE_RATIO, _MAX_VARIANCE_RATIO)
    identities = np.broadcast_to(eye, covariances.shape)
    control_precisions = _clip_eigenvalues(cavity_precisions + curvatures, identities, *limits)
    control_covariances = np.linalg.inv(control_precisions)
    control_means = np.matvec(control_covariances, cavity_shifts + gradients)
    quadratic = np.vecmat(gradients, z) - np.sum(z * ((control_precisions - cavity_precisions) @ z), axis=1) / 2
    weights = softmax(quadratic - log_likelihoods, axis=1)
    weighted_means = np.matvec(z, weights)
    centred = z - weighted_means[..., None]
    weighted_covariances = centred * weights[:, None] @ centred.mT

    # Where the quadratic fits badly, the weights are uneven and the plain moments are better.
    coefficients = (draw_count * np.vecdot(weights, weights))[:, None] ** -2
    means = coefficients * (control_means - weighted_means)
    # The correction is a Monte Carlo error. A larger one means that the quadratic overfits a few distinct draws.
    excess = np.linalg.norm(means, axis=1) / (_MAX_ERROR_RATIO * np.sqrt(size / ess))
    coefficients /= np.maximum(excess, 1)[:, None] ** 2
    means /= np.maximum(excess, 1)[:, None] ** 2
    matched = eye + coefficients[..., None] * (control_covariances - weighted_covariances)
    precisions = whiteners.mT @ np.linalg.inv(_clip_eigenvalues(matched, identities, *limits)) @ whiteners
    centres = sample_means + np.matvec(roots, means)
    shifts = np.matvec(precisions, centres) - np.matvec(cavities.precisions, cavities.means)
    return Sites(shifts, precisions - cavities.precisions, centres)
