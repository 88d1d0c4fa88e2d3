"""A Gaussian surrogate for each subject's likelihood, which carries their draws from one group prior to another.

Times any group prior, a surrogate gives an approximate posterior. A draw's standardised *residual* under that Gaussian
hardly depends on the prior, so holding it fixed lets the hyperparameters move far, even where an SD nears zero.
"""

import math
from typing import NamedTuple

import numpy as np

from trialwise.compiled.lanes import rows
from trialwise.inference.hierarchical import kernels
from trialwise.inference.hierarchical.draws import to_tiles
from trialwise.inference.hierarchical.hyperparameters import HyperparameterModel
from trialwise.inference.hierarchical.posterior_mode import Expansion
from trialwise.util.arrays import Array

_CHUNK_VALUES = 150_000
_MAX_RISE = 3.0
"""Of a surrogate's log likelihood along one axis. Unbounded, it could make a spurious mode at a large SD."""


class Transported(NamedTuple):
    """Draws under a batch of hyperparameter vectors. The last axis of each array runs over that batch."""

    points: Array
    """By entry, subject, member and vector."""
    log_densities: Array
    """The log of the prior density of `points` times the Jacobian from residuals, by subject, member and vector."""
    log_evidence: Array
    """Of each surrogate, up to a constant for each subject."""


class GaussianSurrogates:
    """Matches each subject's posterior mean and covariance in `expansion`, except that each surrogate is bounded.

    Args:
        expansion: The posteriors to match.
        local_precisions: By subject, the precisions to match in place of the inverse posterior covariances.
    """

    def __init__(self, expansion: Expansion, local_precisions: Array | None = None) -> None:
        prior = expansion.prior
        size = len(prior.root)
        whitened_means = expansion.posteriors.means[:, :size]
        if local_precisions is None:
            variances, axes = np.linalg.eigh(expansion.posteriors.covariances[:, :size, :size])
        else:
            values, axes = np.linalg.eigh(prior.root.T @ local_precisions @ prior.root)
            variances = 1 / values
        min_curvatures = np.vecmat(whitened_means, axes) ** 2 / (2 * _MAX_RISE)
        axes = prior.whitener.T @ axes
        curvatures = np.maximum(1 / np.maximum(variances, 1e-9) - 1, min_curvatures)
        precisions = axes * curvatures[:, None] @ axes.transpose(0, 2, 1)
        self.centres = prior.means + whitened_means @ prior.root.T
        self.factors = np.linalg.cholesky(precisions + prior.precision)
        """Of the posterior precisions under the prior of `expansion`."""
        self._sites = [part.astype(np.float32) for part in (self.centres, whitened_means @ prior.whitener, precisions)]

    def compute_residuals(self, points: Array, subjects: slice = slice(None)) -> Array:
        """Standardise `points` (subject, entry, draw) of `subjects`, which were drawn under the surrogates' prior."""
        return self.factors[subjects].mT.astype(np.float32) @ (points - self._sites[0][subjects, :, None])

    def list_chunks(self, draws_per_subject: int) -> list[slice]:
        """Divide the subjects into one chunk, or an even number of them, of bounded size."""
        n_subjects, size = self.centres.shape
        n_values = n_subjects * size * draws_per_subject
        n_chunks = 1 if n_values <= _CHUNK_VALUES / 3 else min(2 * math.ceil(n_values / 2 / _CHUNK_VALUES), n_subjects)
        edges = (np.arange(n_chunks + 1) * n_subjects // n_chunks).tolist()
        return list(map(slice, edges[:-1], edges[1:], strict=True))

    def transport(self, priors: PriorBatch, subjects: slice, residuals: Array | None = None) -> Transported:
        """Place `residuals` (entry, subject, member, vector) of `subjects` under each of `priors`."""
        means = priors.design_matrix[:, subjects] @ priors.coefficients
        size, n_subjects, n_vectors = means.shape
        if residuals is None:
            residuals = np.empty((size, n_subjects, 0, n_vectors), np.float32)
        points = np.empty(residuals.shape, np.float32)
        log_densities = np.empty(residuals.shape[1:], np.float32)
        log_evidence = np.empty((n_subjects, n_vectors), np.float32)
        strata = priors.strata[subjects]
        kernels.transport_residuals(
            tuple(part[subjects] for part in self._sites),
            strata,
            to_tiles(means),
            to_tiles(priors.precisions),
            np.ascontiguousarray(residuals).reshape(*residuals.shape[:3], *to_tiles(means).shape[2:]),
            rows(size + 2, size, dtype=np.float32),
            tuple(
                part.reshape(*part.shape[:-1], *to_tiles(means).shape[2:])
                for part in (points, log_densities, log_evidence)
            ),
        )
        constants = priors.log_constants[strata]
        return Transported(points, log_densities + constants[:, None], log_evidence + constants)


class PriorBatch:
    """The group priors of a whole number of tiles of `vectors`, with the vectors on the last axis."""

    def __init__(self, model: HyperparameterModel, vectors: Array) -> None:
        self.design_matrix = model.entry_matrices
        self.coefficients = model.split(vectors)[0].T.astype(np.float32)
        self.strata = model.sd_strata
        whiteners = np.eye(model.moves.size)
        if model.moves.full:
            whiteners = np.linalg.inv(model.compute_correlation_factors(vectors))
        reciprocals = 1 / model.compute_sds(vectors)
        precisions = (whiteners.mT @ whiteners)[..., None, :, :] * reciprocals[..., None] * reciprocals[..., None, :]
        self.precisions = precisions.transpose(1, 2, 3, 0).astype(np.float32, order="C")
        diagonals = reciprocals * np.diagonal(whiteners, axis1=-2, axis2=-1)[..., None, :]
        self.log_constants = np.log(diagonals / math.sqrt(2 * math.pi)).sum(axis=2).T
