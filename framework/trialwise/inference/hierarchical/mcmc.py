"""The joint posterior of group and subject parameters, by MCMC on batched likelihoods with no gradients.

Chains run in lockstep, so that all their candidates for one subject are one batch. In each iteration every subject's
current residual joins a pool of new draws from their proposal. New hyperparameters are proposed with the residuals held
fixed, and accepted by the ratio of the pools' summed weights. Each subject then takes one member by weight. That leaves
the joint posterior invariant (Andrieu, Doucet & Holenstein 2010). The proposals adapt to the chains at geometrically
growing intervals (Chimisov, Latuszynski & Roberts 2018), as a subject can have a mode that appears only under
hyperparameters far from the fitted ones.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from trialwise.compiled.lanes import SINGLE_WIDTH
from trialwise.inference.diagnostics import Diagnostics
from trialwise.inference.hierarchical.draws import WeightedDraws
from trialwise.inference.hierarchical.estimator import ModeSearch
from trialwise.inference.hierarchical.hyperparameters import HyperparameterModel
from trialwise.inference.hierarchical.marginal_likelihood import compute_log_mean
from trialwise.inference.hierarchical.proposal import POOL_SIZE
from trialwise.inference.hierarchical.surrogates import GaussianSurrogates, PriorBatch
from trialwise.util.arrays import Array

_MEMBERS = 4
_EVIDENCE_POOLS = 16
_DEGREES = 5  # A chain sticks wherever the posterior has a heavier tail than the reference distribution.
_TARGET_ACCEPTANCE = 0.25
_WARM_UP_WINDOWS = (20, 40, 80, 160)
_ADAPTATION_THINNING = 4
_ADAPTATION_STEPS = 3
_MIN_BANK_DRAWS = 768
_MAX_BANK_DRAWS = 3072
_MAX_STORED_VALUES = 20_000_000


class ChainSamples(NamedTuple):
    """Draws by chain and iteration."""

    vectors: Array
    points: Array
    """Each subject's entries, on the unconstrained scale."""


class HyperparameterChains(ABC):
    """Chains of hyperparameter vectors that start around a mode, with an SD for each stratum if there are several."""

    points: Array

    def __init__(
        self,
        model: HyperparameterModel,
        vector: Array,
        mode_covariance: Array,
        rng: np.random.Generator,
        chain_count: int,
    ) -> None:
        self.model = replace(model, has_stratum_sds=len(model.design.stratum_labels) > 1)
        self.rng = rng
        self.step_size = 0.5
        indices = self.model.split(np.arange(len(self.model.build_vector())))
        shared = np.concatenate([*indices[:3], indices[4]])
        self.centre = self.model.build_vector()
        self.centre[shared] = vector
        covariance = 0.05 * np.eye(len(self.centre))
        covariance[np.ix_(shared, shared)] = mode_covariance
        self.factor = np.linalg.cholesky(covariance)
        self.vectors = self.centre + self.rng.uniform(-2, 2, (chain_count, len(self.centre))) @ self.factor.T
        root_sds = self.model.split(self.vectors)[1]
        np.maximum(root_sds, self.model.split(self.centre)[1] / 2, out=root_sds)

    @abstractmethod
    def advance(self) -> float:
        """Take one iteration in every chain, and return the proportion of chains whose hyperparameters moved."""

    @abstractmethod
    def get_subject_points(self) -> Array:
        """Return the points by chain, subject and entry."""

    def adapt_subjects(self) -> None:  # noqa: B027 - optional
        """Adapt the subjects' proposals to the recent iterations."""

    def propose_vectors(self, first_entry: int = 0) -> tuple[Array, Array]:
        """Return a Crank-Nicolson step against a Student-t reference for each chain, and its log Hastings ratio.

        The entries before `first_entry` do not move.
        """
        centre = self.centre[first_entry:]
        factor = np.linalg.cholesky(self.factor[first_entry:] @ self.factor[first_entry:].T)
        current = np.linalg.solve(factor, (self.vectors[:, first_entry:] - centre).T).T
        n_chains, size = current.shape
        distances = _DEGREES + np.vecdot(current, current)
        steps = np.minimum(self.step_size * self.rng.uniform(0.3, 1.7, (n_chains, 1)), 1)
        scales = np.sqrt(distances / self.rng.chisquare(_DEGREES + size, n_chains))[:, None]
        proposed = np.sqrt(1 - steps**2) * current + steps * scales * self.rng.standard_normal(current.shape)
        log_ratios = (_DEGREES + size) / 2 * np.log((_DEGREES + np.vecdot(proposed, proposed)) / distances)
        return np.hstack([self.vectors[:, :first_entry], centre + proposed @ factor.T]), log_ratios

    def warm_up(self) -> None:
        """Tune the reference distribution and the step size, in windows of growing length."""
        for window in _WARM_UP_WINDOWS:
            history = []
            for index in range(window):
                error = self.advance() - _TARGET_ACCEPTANCE
                self.step_size = min(self.step_size * np.exp(error / np.sqrt(index / 4 + 1)), 2)
                history.append(self.vectors)
            vectors = np.concatenate(history[window // 4 :])
            weight = len(vectors) / (len(vectors) + 30 * len(self.centre) / min(self.step_size, 1) ** 2)
            self.centre += weight * (vectors.mean(axis=0) - self.centre)
            self.factor = np.linalg.cholesky(weight * np.cov(vectors.T) + (1 - weight) * self.factor @ self.factor.T)
            self.adapt_subjects()

    def run(self, ess: float, max_draws: int) -> ChainSamples:
        """Iterate until every group quantity has a good R-hat and `ess` effective draws, or for `max_draws`."""
        self.warm_up()
        vectors = []
        points = []
        thinning = 1
        iteration_count = 0
        target_count = 600.0
        while True:
            while iteration_count < min(target_count, max_draws):
                iteration_count += 1
                self.advance()
                if iteration_count % thinning == 0:
                    vectors.append(self.vectors)
                    points.append(self.get_subject_points())
                if (
                    len(points)
                    > max(min(_MAX_STORED_VALUES / self.points.size, 1000), 4 * ess / len(self.vectors), 200)
                    and len(points) % 2 == 0
                ):
                    vectors = vectors[1::2]
                    points = points[1::2]
                    thinning *= 2
            samples = np.stack(vectors, axis=1)
            shortfall = Diagnostics.compute(self.model.compute_quantities(samples)).compute_shortfalls(ess).max()
            if iteration_count >= max_draws or shortfall < 1:
                return ChainSamples(samples, np.stack(points, axis=1))
            target_count = iteration_count * np.clip(1.1 * shortfall, 1.25, 3)
            self.adapt_subjects()


class ChainSampler(HyperparameterChains):
    """Samples the model of `search`, with an SD for each stratum if it has several.

    Args:
        search: The posterior mode, with the importance sampler that is adapted to it.
        chain_count: A multiple of 16.
    """

    def __init__(self, search: ModeSearch, chain_count: int) -> None:
        mode = search.mode
        super().__init__(mode.model, mode.vector, mode.covariance, search.sampler.rng, chain_count)
        self.sampler = search.sampler
        self.surrogates = GaussianSurrogates(mode, search.sampler.proposal.compute_local_precisions())
        self.chunks = self.surrogates.list_chunks(2 * _MEMBERS * chain_count)
        n_subjects = len(self.sampler.cohort)
        # Members come from the bank without replacement, so it must be far larger than one pool.
        block_size = 2 * (_MEMBERS - 1) * chain_count
        self._bank_size = block_size * (min(max(2**20 // n_subjects, _MIN_BANK_DRAWS), _MAX_BANK_DRAWS) // block_size)
        self._history: deque[Array] = deque(maxlen=self._bank_size // chain_count * _ADAPTATION_THINNING)
        self._reset_bank()
        residuals, log_proposals = next(self._pools)
        self.residuals = residuals[:, :, :1].copy()
        self.log_proposals = log_proposals[:, :1].copy()
        self.points = np.empty_like(self.residuals[:, :, 0])
        self.is_random = np.zeros(self.points.shape[1:], dtype=bool)

    def _reset_bank(self) -> None:
        """Draw all further pools from the present proposal."""
        subjects = np.arange(len(self.sampler.cohort))
        tile_counts = np.full(len(subjects), self._bank_size // SINGLE_WIDTH)
        self._mixtures = self.sampler.proposal.build_mixtures(subjects, tile_counts)
        self._pools = self._generate_pools(len(self.vectors))

    def _evaluate_proposals(self, points: Array) -> Array:
        """Return `Mixtures.evaluate_densities` of `points`, which have equally many columns for each subject."""
        offsets = np.linspace(0, points.shape[1], len(self.sampler.cohort) + 1, dtype=np.int64)
        return self._mixtures.evaluate_densities(points, offsets)

    def _compute_log_proposals(self, points: Array) -> Array:
        """Return the log density of the residual of each of `points`, by subject and draw."""
        log_volumes = np.log(np.einsum("nii->ni", self.surrogates.factors)).sum(axis=1, keepdims=True, dtype=np.float32)
        return self._evaluate_proposals(points)[-2].reshape(len(log_volumes), -1) - log_volumes

    def _generate_pools(self, chain_count: int) -> Iterator[tuple[Array, Array]]:
        """Yield new residuals by entry, subject, member and chain, with their log densities under the proposal."""
        n_subjects, size = self.surrogates.centres.shape
        shape = (n_subjects, -1, _MEMBERS - 1, chain_count)
        while True:
            points = self._mixtures.draw_points(self.rng.integers(POOL_SIZE, size=(n_subjects, 2)))
            points = points.take(
                self.rng.permuted(np.arange(points.shape[1]).reshape(n_subjects, -1), axis=1).ravel(), axis=1
            )
            log_densities = self._compute_log_proposals(points)
            residuals = self.surrogates.compute_residuals(points.reshape(size, n_subjects, -1).transpose(1, 0, 2))
            residuals = residuals.reshape(n_subjects, size, *shape[1:]).transpose(2, 1, 0, 3, 4)
            yield from zip(residuals, log_densities.reshape(shape).transpose(1, 0, 2, 3), strict=True)

    def _convert_to_points(self, residuals: Array) -> Array:
        """Return the points of `residuals` (entry, subject, draw) under the mode's prior, in whole tiles of columns."""
        padded = residuals.take(np.arange(-residuals.shape[2] // SINGLE_WIDTH * -SINGLE_WIDTH), axis=2, mode="wrap")
        points = np.linalg.solve(self.surrogates.factors.mT, padded.transpose(1, 0, 2))
        points += self.surrogates.centres[..., None]
        return points.transpose(1, 0, 2).astype(np.float32, order="C").reshape(len(residuals), -1)

    def adapt_subjects(self) -> None:
        points = self._convert_to_points(np.concatenate(list(self._history)[::-_ADAPTATION_THINNING], axis=2))
        subjects = np.arange(len(self.sampler.cohort))
        offsets = np.linspace(0, points.shape[1], len(subjects) + 1, dtype=np.int64)
        draws = WeightedDraws(offsets, points, np.zeros(points.shape[1]))
        for _ in range(_ADAPTATION_STEPS):
            self.sampler.proposal.refit(subjects, draws, self._evaluate_proposals(points), draws.counts)
            self._reset_bank()
        log_proposals = self._compute_log_proposals(self._convert_to_points(self.residuals[:, :, 0]))
        self.log_proposals = log_proposals[:, None, : len(self.vectors)]

    def _evaluate_chunk(self, priors: PriorBatch, residuals: Array, subjects: slice) -> tuple[Array, Array]:
        """Return the points of `subjects` by subject, entry, member and vector, and their log joint densities."""
        moved = self.surrogates.transport(priors, subjects, np.tile(residuals[:, subjects], 2))
        indices = np.arange(subjects.start, subjects.stop)
        log_likelihoods = self.sampler.cohort.evaluate_block(indices, moved.points.reshape(*moved.points.shape[:2], -1))
        return moved.points.transpose(1, 0, 2, 3), log_likelihoods.reshape(
            moved.log_densities.shape
        ) + moved.log_densities

    def advance(self) -> float:
        """Take one iteration in every chain, and return the proportion of chains whose hyperparameters moved."""
        n_chains = len(self.vectors)
        new_residuals, new_log_proposals = next(self._pools)
        residuals = np.concatenate([self.residuals, new_residuals], axis=2)
        log_proposals = np.concatenate([self.log_proposals, new_log_proposals], axis=1)
        proposed, log_ratios = self.propose_vectors()
        vectors = np.concatenate([self.vectors, proposed])
        log_priors = self.model.compute_log_prior(vectors)
        vectors[np.isinf(log_priors)] = self.centre
        evaluate = partial(self._evaluate_chunk, PriorBatch(self.model, vectors), residuals)
        points, log_weights = map(
            np.concatenate, zip(*self.sampler.cohort.map_function(evaluate, self.chunks), strict=True)
        )
        log_weights -= np.tile(log_proposals, 2)
        log_evidence = compute_log_mean(log_weights, axis=1).T
        log_posteriors = log_priors + np.maximum(self.model.add_random_class(vectors, log_evidence), -1e30).sum(axis=1)
        is_accepted = (
            np.log(self.rng.random(n_chains)) < log_posteriors[n_chains:] - log_posteriors[:n_chains] + log_ratios
        )
        columns = np.arange(n_chains) + n_chains * is_accepted
        self.vectors = vectors[columns]

        # A random responder's weights are all equal.
        uniforms = self.rng.random((2, *self.is_random.shape))
        self.is_random = uniforms[0] < self.model.compute_random_probabilities(self.vectors, log_evidence[columns]).T
        relative = log_weights[..., columns] - np.maximum(log_evidence[columns].T[:, None], -1e30)
        cumulative = np.cumsum(np.exp(np.where(self.is_random[:, None], 0, relative)), axis=1)
        members = np.sum(cumulative[:, :-1] < uniforms[1, :, None] * cumulative[:, -1:], axis=1)
        subjects = np.arange(len(members))[:, None]
        self.residuals = residuals[:, subjects, members, np.arange(n_chains)][:, :, None]
        self.log_proposals = log_proposals[subjects, members, np.arange(n_chains)][:, None]
        self.points = points[subjects, :, members, columns]
        self._history.append(self.residuals[:, :, 0])
        return float(is_accepted.mean())

    def estimate_log_evidence(self, vectors: Array) -> Array:
        """Return each subject's log evidence under each of `vectors`, by importance sampling from new pools."""
        block_size = 2 * len(self.vectors)
        blocks = np.resize(vectors, (-(-len(vectors) // block_size), block_size, vectors.shape[1]))
        estimates = []
        for block in blocks:
            residuals, log_proposals = zip(*(next(self._pools) for _ in range(_EVIDENCE_POOLS)), strict=True)
            evaluate = partial(self._evaluate_chunk, PriorBatch(self.model, block), np.concatenate(residuals, axis=2))
            log_weights = np.concatenate([part for _, part in self.sampler.cohort.map_function(evaluate, self.chunks)])
            log_weights -= np.tile(np.concatenate(log_proposals, axis=1), 2)
            estimates.append(self.model.add_random_class(block, compute_log_mean(log_weights, axis=1).T))
        return np.concatenate(estimates)[: len(vectors)]

    def get_subject_points(self) -> Array:
        """Return the points by chain, subject and entry. A random responder's come from the group prior."""
        points = self.points.transpose(1, 0, 2).copy()
        subjects, chains = np.nonzero(self.is_random)
        if len(subjects):
            vectors = self.vectors[chains]
            noise = np.matvec(
                self.model.compute_correlation_factors(vectors),
                self.rng.standard_normal(points[chains, subjects].shape),
            )
            sds = self.model.compute_sds(vectors)[np.arange(len(chains)), self.model.sd_strata[subjects]]
            points[chains, subjects] = (
                np.matvec(self.model.design.matrix[subjects], self.model.split(vectors)[0]) + sds * noise
            )
        return points
