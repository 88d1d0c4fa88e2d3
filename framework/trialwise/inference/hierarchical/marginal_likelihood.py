"""The evidence with the hyperparameters integrated out, by nested importance sampling.

The first stage integrates the posterior that the Gaussian surrogates imply, which needs no likelihood. The second draws
hyperparameters from that posterior, transports some of each subject's draws to them, and averages the ratio of the
exact posterior density to the surrogates' (importance sampling squared: Tran, Scharth, Pitt & Kohn 2013).
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from trialwise.compiled.lanes import SINGLE_WIDTH
from trialwise.inference.hierarchical.cohort import Cohort
from trialwise.inference.hierarchical.importance import ImportanceSampler
from trialwise.inference.hierarchical.posterior_mode import Expansion
from trialwise.inference.hierarchical.surrogates import GaussianSurrogates, PriorBatch
from trialwise.util.arrays import Array

_MEMBERS = 8
_RELATIVE_STEP = 0.05
_QUANTILE_DRAWS = 1024


class MarginalLikelihood(NamedTuple):
    log_value: float
    error: float
    """The Monte Carlo error of the integral over the hyperparameters, without that of the subjects' evidence."""
    intervals: Array
    """Of the subjects' parameters with the hyperparameters integrated out, by subject, end and entry."""


def compute_log_mean(log_values: Array, axis: int) -> Array:
    """Return ln mean(exp(`log_values`)) along `axis`."""
    largest = np.maximum(log_values.max(axis=axis, keepdims=True), -1e30)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(log_values - largest).mean(axis=axis)) + largest.squeeze(axis)


@dataclass(frozen=True)
class HyperparameterIntegrator:
    """Integrates around `mode`, whose posteriors must hold equally weighted draws."""

    mode: Expansion
    sampler: ImportanceSampler

    @cached_property
    def carriers(self) -> GaussianSurrogates:
        """The surrogates that transport draws. Their higher precision keeps the draws of a narrow mode inside it.

        Where a likelihood has a boundary the draws stay put, as no moved draw could stand for those beyond it.
        """
        factors = np.where(self.mode.posteriors.has_boundary, 1e4, 1)[:, None, None]
        return GaussianSurrogates(self.mode, factors * self.sampler.proposal.compute_local_precisions())

    @cached_property
    def surrogates(self) -> GaussianSurrogates:
        return GaussianSurrogates(self.mode)

    @cached_property
    def _priors_at_mode(self) -> PriorBatch:
        return PriorBatch(self.mode.model, np.tile(self.mode.vector, (SINGLE_WIDTH, 1)))

    @cached_property
    def _evidence_offsets(self) -> Array:
        """What makes each surrogate's log evidence equal the subject's at the mode."""
        at_mode = self.surrogates.transport(self._priors_at_mode, slice(None)).log_evidence
        return self.mode.posteriors.log_evidence[:, None] - at_mode[:, :1]

    def compute_surrogate_evidence(self, vectors: Array) -> Array:
        """Return the surrogates' summed log evidence under each of `vectors`."""
        padded = np.resize(vectors, (-len(vectors) // SINGLE_WIDTH * -SINGLE_WIDTH, vectors.shape[1]))
        priors = PriorBatch(self.mode.model, padded)

        def sum_chunk(subjects: slice) -> Array:
            log_evidence = self.surrogates.transport(priors, subjects).log_evidence + self._evidence_offsets[subjects]
            return self.mode.model.add_random_class(padded, log_evidence.T, subjects).sum(axis=1)

        sums = self.sampler.cohort.map_function(sum_chunk, self.surrogates.list_chunks(len(padded) // 4))
        return np.sum(sums, axis=0)[: len(vectors)]

    @cached_property
    def _slope_errors(self) -> Array:
        """By how much the surrogates miss the slope in each ln sqrt(SD), as none of them may curve upward."""
        model = self.mode.model
        scales = model.split(np.diag(self.mode.vector))[1].T
        vectors = self.mode.vector + _RELATIVE_STEP * np.vstack([scales, -scales])
        forward, backward = self.compute_surrogate_evidence(vectors).reshape(2, -1)
        return scales @ self.mode.scores.sum(axis=0) - (forward - backward) / (2 * _RELATIVE_STEP)

    def compute_tilted_evidence(self, vectors: Array) -> Array:
        """Return `compute_surrogate_evidence` with a bounded term that corrects its slope in each SD at the mode."""
        root_sds = self.mode.model.split(self.mode.vector)[1]
        variance_ratios = (self.mode.model.split(vectors)[1] / root_sds) ** 4
        return (
            self.compute_surrogate_evidence(vectors)
            + (variance_ratios / (1 + variance_ratios) - 0.5) @ self._slope_errors
        )

    def _sample_surrogate_posterior(self, count: int, ess: float) -> tuple[Array, float, float]:
        """Return `count` hyperparameter vectors, the log of the surrogates' marginal likelihood, and its error."""
        model = self.mode.model
        factor = np.linalg.cholesky(self.mode.covariance)

        def compute_log_ratio(whitened: Array) -> Array:
            vectors = self.mode.vector + whitened @ factor.T
            log_prior = model.compute_log_prior(vectors)
            vectors[np.isinf(log_prior)] = self.mode.vector
            return self.compute_tilted_evidence(vectors) + log_prior + np.vecdot(whitened, whitened) / 2

        size = len(factor)
        cohort = Cohort([compute_log_ratio], lambda points: points)
        sampler = ImportanceSampler(cohort, np.zeros((1, size)), np.eye(size), self.sampler.rng, n_components=1)
        if count > SINGLE_WIDTH:  # A short run would not repay a round of adaptation.
            sampler.sample(ess, int(5 * ess))
        posterior = sampler.sample(ess, int(40 * ess), point_count=count, min_ess=ess / 4)
        log_volume = np.log(np.sqrt(2 * np.pi) * np.diag(factor)).sum()
        vectors = self.mode.vector + self.sampler.rng.permutation(posterior.points[0].T) @ factor.T
        return vectors, float(posterior.log_evidence[0] + log_volume), float(posterior.errors[0])

    def _transport_chunk(self, priors: PriorBatch, columns: Array, subjects: slice) -> tuple[Array, Array]:
        """Return the log evidence of `subjects` under `priors`, and their 95% intervals over all of those."""
        posteriors = self.mode.posteriors
        points = posteriors.points[subjects]
        residuals = self.carriers.compute_residuals(points, subjects).transpose(1, 0, 2)
        at_mode = self.carriers.transport(
            self._priors_at_mode, subjects, residuals.reshape(*residuals.shape[:2], -1, SINGLE_WIDTH)
        )
        log_joints = at_mode.log_densities.reshape(len(points), -1) + posteriors.log_likelihoods[subjects]
        moved = self.carriers.transport(priors, subjects, residuals[:, :, columns])
        moved_points = moved.points.reshape(*moved.points.shape[:2], -1)
        log_likelihoods = self.sampler.cohort.evaluate_block(
            np.arange(len(self.sampler.cohort))[subjects], moved_points
        )
        log_ratios = log_likelihoods.reshape(moved.log_densities.shape) + moved.log_densities - log_joints[:, columns]
        log_means = compute_log_mean(log_ratios.astype(np.float32), axis=1)

        # Within each vector, resample the members by weight. That corrects the transport, and keeps every vector.
        weights = np.exp(log_ratios - np.maximum(log_means, -1e30)[:, None], dtype=np.float32).transpose(0, 2, 1)
        cumulative = np.cumsum(weights.reshape(len(points), -1), axis=1)
        levels = (np.arange(_QUANTILE_DRAWS) + 0.5) / _QUANTILE_DRAWS
        chosen = np.array([np.searchsorted(row, levels * row[-1]) for row in cumulative])
        chosen = chosen % _MEMBERS * columns.shape[1] + chosen // _MEMBERS
        ordered = np.sort(np.take_along_axis(moved_points, chosen[None], axis=2), axis=2)
        ends = ordered[..., [round(0.025 * _QUANTILE_DRAWS - 1), round(0.975 * _QUANTILE_DRAWS)]]
        return log_means + posteriors.log_evidence[subjects, None], ends.transpose(1, 2, 0)

    def integrate(self, vector_count: int) -> MarginalLikelihood:
        """Estimate the marginal likelihood from `vector_count` hyperparameter vectors, a multiple of `SINGLE_WIDTH`."""
        vectors, log_surrogate_value, surrogate_error = self._sample_surrogate_posterior(
            vector_count, 1.5 * vector_count
        )
        priors = PriorBatch(self.mode.model, vectors)
        n_points = self.mode.posteriors.points.shape[2]
        columns = np.resize(self.sampler.rng.permutation(n_points), (vector_count, _MEMBERS)).T
        chunks = self.carriers.list_chunks(columns.size)
        parts = self.sampler.cohort.map_function(partial(self._transport_chunk, priors, columns), chunks)
        log_evidence, intervals = map(np.concatenate, zip(*parts, strict=True))
        exact = self.mode.model.add_random_class(vectors, log_evidence.T).sum(axis=1)
        correction, correction_error = _average_ratios(exact - self.compute_tilted_evidence(vectors))
        return MarginalLikelihood(
            log_surrogate_value + correction, math.hypot(surrogate_error, correction_error), intervals
        )


def _average_ratios(log_ratios: Array) -> tuple[float, float]:
    """Return the log mean of exp(`log_ratios`) and its error.

    No ratio may exceed sqrt(n) times the mean (Ionides 2008). The sample variance understates the error of a heavy
    tail, so the error includes the distance from what a lognormal fit to the upper half would give.
    """
    finite = log_ratios[np.isfinite(log_ratios)]  # A likelihood can be zero at all of a subject's members.
    if not len(finite):
        raise ArithmeticError(
            "the likelihood is zero over too much of the posterior to integrate out the group's values"
        )
    truncated = log_ratios
    for _ in range(4):
        truncated = np.minimum(log_ratios, compute_log_mean(truncated, axis=0) + math.log(len(finite)) / 2)
    log_mean = float(compute_log_mean(truncated, axis=0))
    median = np.median(finite)
    lognormal = median + np.mean(np.maximum(finite - median, 0) ** 2) + math.log(len(finite) / len(log_ratios))
    return log_mean, math.hypot(np.exp(truncated - log_mean).std() / len(log_ratios) ** 0.5, lognormal - log_mean)
