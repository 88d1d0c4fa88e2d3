"""The importance sampler's proposal: for each subject, a mixture of Student-t components that follows the prior."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from trialwise.compiled.lanes import SINGLE_WIDTH, rows
from trialwise.inference.hierarchical import kernels
from trialwise.inference.hierarchical.draws import WeightedDraws, to_tiles
from trialwise.inference.hierarchical.kernels import DEGREES
from trialwise.util.arrays import Array

POOL_SIZE = 4096
_TEMPERED_POWER = 0.2
_TEMPERED_PROPORTION = 0.14
_PRIOR_PROPORTION = 0.06
_OUTLIER_WEIGHT = 0.06
_MEMORY = 0.5


@cache
def _build_variate_pools() -> tuple[Array, Array]:
    """Return normal variates and Student-t scale factors, by row and lane.

    Reading a pool from a random row costs a twentieth of what generating its values would. Each lane has every one of
    the evenly spaced quantiles once, and each row has one from every stratum, as in a Latin hypercube.
    """
    rng = np.random.default_rng(0)
    levels = (np.arange(POOL_SIZE).reshape(SINGLE_WIDTH, -1) + 0.5) / POOL_SIZE
    pools = []
    for quantiles in (ndtri(levels), np.sqrt(DEGREES / chdtri(DEGREES, levels))):
        stratified = rng.permuted(rng.permuted(quantiles, axis=1), axis=0).T
        rotations = np.vstack([np.roll(stratified, shift, axis=1) for shift in range(SINGLE_WIDTH)])
        pools.append(np.ascontiguousarray(rng.permutation(rotations), dtype=np.float32))
    return pools[0], pools[1]


def factorise_matrices(matrices: Array, with_inverses: bool = True) -> tuple[Array, Array, Array]:
    """Return the Cholesky factors and inverses of symmetric `matrices`, and which are positive definite."""
    flat = np.ascontiguousarray(matrices).reshape(-1, *matrices.shape[-2:])
    factors = np.zeros(matrices.shape)
    inverses = np.zeros(matrices.shape if with_inverses else flat[:0].shape)
    is_valid = np.empty(matrices.shape[:-2], dtype=bool)
    kernels.factorise_matrices(
        flat, factors.reshape(flat.shape), inverses.reshape(-1, *flat.shape[1:]), is_valid.ravel()
    )
    return factors, inverses, is_valid


class Mixtures(NamedTuple):
    """The proposals of some subjects, with a fixed number of draws for each component."""

    means: Array
    factors: Array
    """Lower Cholesky factors of the components' precision matrices."""
    log_scales: Array
    edges: Array
    """By subject, the first column of each component, and the end of the last."""
    log_prior_constants: Array

    @property
    def offsets(self) -> Array:
        return np.append(self.edges[:, 0], self.edges[-1, -1])

    def draw_points(self, starts: Array) -> Array:
        """Return draws by parameter and column. `starts` holds two random pool rows for each subject."""
        points = np.empty((self.means.shape[2], self.edges[-1, -1]), np.float32)
        scratch = rows(len(points), dtype=np.float32)
        kernels.draw_points(
            self.means, self.factors, self.edges, starts | [0, 1], _build_variate_pools(), scratch, points
        )
        return points

    def evaluate_densities(self, points: Array, offsets: Array) -> Array:
        """Return rows of log densities at `points`: each component's, the mixture's, and the unnormalised prior's."""
        densities = np.empty((self.means.shape[1] + 2, points.shape[1]), np.float32)
        scratch = rows(len(points), dtype=np.float32)
        parameters = (self.means, self.factors, self.log_scales)
        kernels.evaluate_densities(*parameters, offsets // SINGLE_WIDTH, to_tiles(points), scratch, to_tiles(densities))
        return densities


class MixtureProposal:
    """Each subject's adaptive components, and after them a Gaussian for the whole posterior.

    Two defensive components join the adaptive ones: that Gaussian with its likelihood tempered, and the prior. They
    reach the ridges where a likelihood levels off, as when a learning rate nears zero.

    Args:
        prior_means: By subject and parameter.
        prior_precisions: One matrix, or one for each subject.
        n_components: The number of adaptive components.
    """

    def __init__(self, prior_means: Array, prior_precisions: Array, n_components: int) -> None:
        n_subjects, size = prior_means.shape
        self.prior_means = prior_means
        self.prior_precisions = np.broadcast_to(prior_precisions, (n_subjects, size, size))
        self.means = prior_means[:, None].repeat(n_components + 1, axis=1)
        self.precisions = self.prior_precisions[:, None].repeat(n_components + 1, axis=1)
        self.covariances = factorise_matrices(self.precisions)[1]
        self.masses = np.full((n_subjects, n_components), 1 / n_components)
        self.effective_counts = np.zeros((n_subjects, n_components + 1))
        """How many effective draws each component was fitted to."""

    def add_component(self, means: Array, covariances: Array) -> None:
        """Replace each subject's lightest component by a known mode, with half of the mass."""
        index = (np.arange(len(means)), self.masses.argmin(axis=1))
        self.means[index] = means
        self.covariances[index] = covariances
        self.precisions[index] = factorise_matrices(covariances)[1]
        self.masses[index] = 1
        self.masses /= self.masses.sum(axis=1, keepdims=True)

    def set_prior(self, means: Array, precisions: Array) -> None:
        """Replace the prior, and move each component as a Gaussian posterior would move."""
        precisions = np.broadcast_to(precisions, self.prior_precisions.shape)
        new_gradients = (means[:, None] - self.means) @ precisions
        gradients = new_gradients - (self.prior_means[:, None] - self.means) @ self.prior_precisions
        updated = self.precisions + (precisions - self.prior_precisions)[:, None]
        _, covariances, is_valid = factorise_matrices(updated)
        # A component that is wider than the old prior implies no proper likelihood, and stays where it is.
        is_valid &= np.einsum("nkii->nki", covariances * precisions[:, None]).max(axis=2) < 2 * np.einsum(
            "nkii->nki", self.covariances * self.prior_precisions[:, None]
        ).max(axis=2)
        self.means += np.matvec(covariances, gradients) * is_valid[..., None]
        np.copyto(self.precisions, updated, where=is_valid[..., None, None])
        np.copyto(self.covariances, covariances, where=is_valid[..., None, None])
        self.prior_means = means
        self.prior_precisions = precisions

    def compute_local_precisions(self) -> Array:
        """Return the mean precision of each subject's components, which a narrow mode dominates."""
        return np.einsum("nk,nkij->nij", self.masses, self.precisions[:, :-1])

    def build_mixtures(self, subjects: Array, tile_counts: Array) -> Mixtures:
        """Divide `tile_counts` tiles of draws among the components of each of `subjects`."""
        size = self.means.shape[2]
        prior_means = self.prior_means[subjects, None]
        prior_precisions = self.prior_precisions[subjects, None]
        means = np.concatenate([self.means[subjects], prior_means], axis=1)
        precisions = np.concatenate([self.precisions[subjects], prior_precisions], axis=1)
        pull = np.matvec(_TEMPERED_POWER * precisions[:, -2], means[:, -2] - means[:, -1])
        precisions[:, -2] += (1 - _TEMPERED_POWER) * (precisions[:, -1] - precisions[:, -2])
        means[:, -2] = means[:, -1] + np.matvec(factorise_matrices(precisions[:, -2])[1], pull)
        factors = factorise_matrices(precisions, with_inverses=False)[0]

        cumulative = np.cumsum(self.masses[subjects] + 0.15 / self.masses.shape[1], axis=1)
        counts = SINGLE_WIDTH * tile_counts[:, None]
        fitted_counts = counts - SINGLE_WIDTH * np.ceil(_PRIOR_PROPORTION * tile_counts[:, None])
        adaptive_edges = cumulative / cumulative[:, -1:] * (1 - _TEMPERED_PROPORTION) * fitted_counts
        edges = np.hstack([0 * counts, adaptive_edges, fitted_counts, counts]).astype(np.int64)
        proportions = np.diff(edges, axis=1) / counts
        log_determinants = np.log(np.einsum("nkii->nki", factors)).sum(axis=2)
        constant = math.lgamma((DEGREES + size) / 2) - math.lgamma(DEGREES / 2) - size / 2 * math.log(DEGREES * math.pi)
        return Mixtures(
            means.astype(np.float32),
            factors.astype(np.float32),
            (np.log(proportions) + log_determinants + constant).astype(np.float32),
            edges + counts.cumsum(axis=0) - counts,
            log_determinants[:, -1] - size / 2 * math.log(2 * math.pi),
        )

    def refit(self, subjects: Array, draws: WeightedDraws, log_densities: Array, ess: Array) -> None:
        """Take one EM step for the components of `subjects`, given each one's `log_densities` at `draws`.

        Weights are tempered where `ess` is too small to determine a covariance. Otherwise earlier rounds count too.
        """
        n_components = self.masses.shape[1]
        size = self.means.shape[2]
        min_ess = min(12 + 2 * size, draws.counts.min() / 4)
        weights, tempered_ess = draws.compute_weights(min_ess)
        responsibilities = np.exp(
            np.maximum(log_densities[:n_components] - log_densities[:n_components].max(axis=0), -20)
        )
        responsibilities *= weights / responsibilities.sum(axis=0)
        masses, means, scatters = draws.compute_moments(draws.points, responsibilities)

        overall_mean = np.vecmat(masses, means)[:, None]
        deviations = means - overall_mean
        overall = scatters.sum(axis=1) + (deviations * masses[..., None]).transpose(0, 2, 1) @ deviations
        means = np.concatenate([means, overall_mean], axis=1)
        scatters = np.concatenate([scatters, overall[:, None]], axis=1) * tempered_ess[:, None, None, None]
        new_counts = np.column_stack([masses, np.ones(len(masses))]) * tempered_ess[:, None]

        old_counts = _MEMORY * self.effective_counts[subjects]
        counts = old_counts + new_counts
        shifts = means - self.means[subjects]
        means = self.means[subjects] + shifts * (new_counts / (counts + 0.1))[..., None]
        shifts *= np.sqrt(old_counts * new_counts / counts)[..., None]
        scatters += old_counts[..., None, None] * self.covariances[subjects] + shifts[..., None] * shifts[..., None, :]
        # Each component is regularised by a few draws that are spread like the whole posterior.
        regulariser = scatters[:, -1] / counts[:, -1, None, None]
        regulariser = regulariser * (0.7 + 0.3 * np.eye(size)) + 1e-11 * np.eye(size)
        regulariser_count = 2 + size / 2
        covariances = (scatters + regulariser_count * regulariser[:, None]) / (counts + regulariser_count)[
            ..., None, None
        ]
        masses = counts[:, :-1] / counts[:, -1:]
        counts *= (ess >= min_ess / 2)[:, None]

        # A draw with a large weight lies where the proposal is too thin, so the lightest component moves there.
        is_heaviest = draws.log_weights == draws.max_log_weights.repeat(draws.counts)
        heaviest = np.flatnonzero(is_heaviest)[np.searchsorted(np.flatnonzero(is_heaviest), draws.offsets[:-1])]
        moved = np.flatnonzero((weights[heaviest] > _OUTLIER_WEIGHT) & (n_components > 1))
        lightest = masses[moved].argmin(axis=1)
        means[moved, lightest] = draws.points[:, heaviest[moved]].T
        covariances[moved, lightest] = 0.7 * covariances[moved, masses[moved].argmax(axis=1)]
        masses[moved, lightest] = 2 * weights[heaviest[moved]]
        counts[moved, lightest] = 0

        self.means[subjects] = means
        self.covariances[subjects] = covariances
        self.precisions[subjects] = factorise_matrices(covariances)[1]
        self.masses[subjects] = masses
        self.effective_counts[subjects] = counts


class ConjugateProposal(MixtureProposal):
    """For Gaussian likelihoods: every component has the exact posterior's mean and precision, so none adapts."""

    def __init__(self, prior_means: Array, prior_precisions: Array, shifts: Array, precisions: Array) -> None:
        super().__init__(prior_means, prior_precisions, 1)
        self.likelihood_shifts = shifts
        self.likelihood_precisions = precisions
        self.set_prior(prior_means, prior_precisions)

    def set_prior(self, means: Array, precisions: Array) -> None:
        self.prior_means = means
        self.prior_precisions = np.broadcast_to(precisions, self.prior_precisions.shape)
        self.precisions[:] = (self.prior_precisions + self.likelihood_precisions)[:, None]
        self.covariances[:] = factorise_matrices(self.precisions)[1]
        shifts = np.matvec(self.prior_precisions, means) + self.likelihood_shifts
        self.means[:] = np.matvec(self.covariances, shifts[:, None])

    def refit(self, subjects: Array, draws: WeightedDraws, log_densities: Array, ess: Array) -> None:
        pass
