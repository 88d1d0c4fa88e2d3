"""Adaptive importance sampling of every subject's posterior at once.

A round's estimates never use the draws that its proposal was fitted to, and its number of draws is fixed before they
are made. Either would favour samples that have missed a ridge, and that bias adds up over subjects.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from trialwise.compiled.lanes import SINGLE_WIDTH
from trialwise.inference.hierarchical.cohort import Cohort, GaussianCohort
from trialwise.inference.hierarchical.draws import WeightedDraws
from trialwise.inference.hierarchical.proposal import POOL_SIZE, ConjugateProposal, MixtureProposal
from trialwise.util.arrays import Array

_MIN_DRAWS = 192
_INITIAL_EFFICIENCY = 0.2
_ADAPTATION_ESS = 50
_MIN_FINAL_ESS = 600
_CHUNK_DRAWS = 24_000
_CHECKED_DRAWS = 8
_MAX_UNDEFINED_PROPORTION = 1e-3

type StatisticsFunction = Callable[[Array], Array]


class Posteriors(NamedTuple):
    """A summary of one round of draws. Each array is by subject first."""

    log_evidence: Array
    ess: Array
    draw_counts: Array
    is_partly_undefined: Array
    """Whether the likelihood is NaN over more than a thousandth of the prior. It counts as zero there."""
    has_boundary: Array
    """Whether the likelihood is zero or NaN at over a hundredth of the draws."""
    means: Array
    covariances: Array
    """With `means`, the posterior moments of the statistics that were requested."""
    points: Array
    """Equally weighted draws, by subject, parameter and draw."""
    log_likelihoods: Array
    """Of `points`."""

    @property
    def errors(self) -> Array:
        """The standard error of each `log_evidence`."""
        return np.sqrt(np.maximum(1 / self.ess - 1 / self.draw_counts, 0))


class _Request(NamedTuple):
    compute_statistics: StatisticsFunction | None
    point_count: int
    checks_precision: bool = True


class ImportanceSampler:
    """Samples each subject of a cohort under a Gaussian prior, which may change between rounds.

    Args:
        cohort: The likelihoods.
        prior_means: By subject and parameter.
        prior_precisions: One matrix, or one for each subject.
        rng: The source of every random number. The draws do not depend on the number of threads.
        n_components: The number of adaptive components in each subject's proposal.
    """

    def __init__(
        self,
        cohort: Cohort,
        prior_means: Array,
        prior_precisions: Array,
        rng: np.random.Generator,
        n_components: int = 4,
    ) -> None:
        self.cohort = cohort
        self.rng = rng
        self.proposal = MixtureProposal(prior_means, prior_precisions, n_components)
        if isinstance(cohort, GaussianCohort):
            self.proposal = ConjugateProposal(prior_means, prior_precisions, cohort.shifts, cohort.precisions)
        self.efficiencies = np.full(len(cohort), _INITIAL_EFFICIENCY)
        """Each subject's recent effective draws per draw."""

    def sample(
        self,
        ess: float,
        max_draws: int,
        compute_statistics: StatisticsFunction | None = None,
        point_count: int = 0,
        min_ess: float = 0.0,
        checks_precision: bool = True,
    ) -> Posteriors:
        """Draw one round that aims at `ess` effective draws for each subject, and adapt the proposals to it.

        Args:
            ess: The effective draws to plan for, at each subject's recent efficiency.
            max_draws: The most draws for one subject, over this round and its repeats.
            compute_statistics: Maps deviations from the prior mean, by parameter and draw, to rows whose posterior
                moments are returned.
            point_count: How many equally weighted draws to return.
            min_ess: The round is repeated for each subject whose log evidence has an error above `min_ess` ** -0.5.
            checks_precision: Whether to verify single precision at a few of the draws that are returned, if any.

        Returns:
            Each subject's last round.
        """
        request = _Request(compute_statistics, point_count, checks_precision)
        subjects = np.arange(len(self.cohort))
        used_draws = np.zeros(len(subjects))
        result = None
        while len(subjects):
            counts = np.maximum(ess / np.maximum(self.efficiencies[subjects], 0.08), 1.5 * used_draws[subjects])
            counts = np.maximum(np.minimum(counts, max_draws - used_draws[subjects]), _MIN_DRAWS)
            latest, is_inaccurate = self._sample_subjects(
                subjects, np.ceil(counts / SINGLE_WIDTH).astype(np.int64), request
            )
            result = result or latest
            for values, latest_values in zip(result, latest, strict=True):
                values[subjects] = latest_values
            used_draws[subjects] += latest.draw_counts * ~is_inaccurate
            can_repeat = used_draws[subjects] + latest.draw_counts <= max_draws
            subjects = subjects[(min_ess * latest.errors**2 > 1) & can_repeat | is_inaccurate]
        assert result is not None
        return result

    def integrate(
        self, error: float, max_draws: int, point_count: int = 0, compute_statistics: StatisticsFunction | None = None
    ) -> Posteriors:
        """Adapt the proposals to the present prior, and sample until each log evidence has the standard `error`.

        Args:
            error: The standard error required. If `max_draws` run out first, the result's `errors` show it.
            max_draws: The most draws for one subject in the last round and its repeats.
            point_count: How many equally weighted draws to return.
            compute_statistics: As for `sample`.

        Returns:
            Each subject's last round.
        """
        self.sample(_ADAPTATION_ESS, max_draws // 4, min_ess=_ADAPTATION_ESS / 3)
        self.sample(2 * _ADAPTATION_ESS, max_draws // 4)
        ess = max(1.2 / error**2, _MIN_FINAL_ESS)
        return self.sample(ess, max_draws, compute_statistics, point_count, error**-2)

    def explore(self, draw_count: int, round_count: int, widening: float = 2.0) -> None:
        """Adapt the proposals under a prior with SDs `widening` times as large, and then restore the prior.

        A subject's best mode can be narrow and far out in the prior, such as a tiny learning rate with a huge beta.
        The defensive components find any mode near the prior's centre afterwards.
        """
        proposal = self.proposal
        precisions = proposal.prior_precisions
        proposal.set_prior(proposal.prior_means, precisions / widening**2)
        subjects = np.arange(len(self.cohort))
        tile_counts = np.full(len(subjects), -(-draw_count // SINGLE_WIDTH))
        for index in range(round_count):
            self._sample_subjects(subjects, tile_counts, _Request(None, _CHECKED_DRAWS * (index == round_count - 1)))
        proposal.set_prior(proposal.prior_means, precisions)
        self.efficiencies[:] = _INITIAL_EFFICIENCY

    def _sample_subjects(self, subjects: Array, tile_counts: Array, request: _Request) -> tuple[Posteriors, Array]:
        """Sample `subjects` in chunks of bounded size. Also return which were inaccurate in single precision."""
        total_draws = tile_counts.sum() * SINGLE_WIDTH
        n_chunks = 1 if total_draws <= _CHUNK_DRAWS else 2 * -(-total_draws // (2 * _CHUNK_DRAWS))
        chunk_ids = (np.cumsum(tile_counts) - tile_counts) * n_chunks // tile_counts.sum()
        starts = self.rng.integers(POOL_SIZE, size=(len(subjects), 2))
        uniforms = self.rng.random(len(subjects))
        jobs = [
            partial(self._sample_chunk, subjects[chunk], tile_counts[chunk], starts[chunk], uniforms[chunk], request)
            for chunk in (chunk_ids == chunk_id for chunk_id in np.unique(chunk_ids))
        ]
        *fields, is_inaccurate = map(
            np.concatenate, zip(*self.cohort.map_function(lambda job: job(), jobs), strict=True)
        )
        return Posteriors(*fields), is_inaccurate

    def _sample_chunk(
        self, subjects: Array, tile_counts: Array, starts: Array, uniforms: Array, request: _Request
    ) -> tuple[Array, ...]:
        """Return the fields of `Posteriors` for `subjects`, and which of them were inaccurate in single precision."""
        mixtures = self.proposal.build_mixtures(subjects, tile_counts)
        offsets = mixtures.offsets
        points = mixtures.draw_points(starts)
        log_densities = mixtures.evaluate_densities(points, offsets)
        log_ratios = (
            log_densities[-1] - log_densities[-2] + mixtures.log_prior_constants.repeat(tile_counts * SINGLE_WIDTH)
        )
        log_likelihoods = self.cohort.evaluate(subjects, offsets, points)
        draws = WeightedDraws(offsets, points, np.fmax(log_likelihoods + log_ratios, -np.inf))
        weights, ess = draws.compute_weights()
        log_evidence = draws.max_log_weights - np.log(np.maximum.reduceat(weights, offsets[:-1]) * draws.counts)
        undefined = np.flatnonzero(np.isnan(log_likelihoods))
        undefined_subjects = np.searchsorted(offsets, undefined, side="right") - 1
        undefined_mass = np.bincount(undefined_subjects, np.exp(log_ratios[undefined]), len(subjects)) / draws.counts

        means = covariances = np.empty((len(subjects), 1, 0))
        if request.compute_statistics:
            prior_means = self.proposal.prior_means[subjects].T.astype(np.float32).repeat(draws.counts, axis=1)
            _, means, covariances = draws.compute_moments(
                request.compute_statistics(points - prior_means), weights[None]
            )
        columns = np.empty((len(subjects), 0), dtype=np.int64)
        is_inaccurate = np.zeros(len(subjects), dtype=bool)
        if request.point_count:
            columns = draws.resample(weights, request.point_count, uniforms)
        if request.point_count and request.checks_precision:
            checked = columns[:, :: -(-request.point_count // _CHECKED_DRAWS)]
            is_inaccurate = self.cohort.check_precision(subjects, points[:, checked], log_likelihoods[checked])
        self.proposal.refit(subjects, draws, log_densities, ess)
        self.efficiencies[subjects] = (self.efficiencies[subjects] + ess / draws.counts) / 2
        return (
            log_evidence,
            ess,
            draws.counts,
            undefined_mass > _MAX_UNDEFINED_PROPORTION,
            np.add.reduceat(np.isinf(draws.log_weights), offsets[:-1], dtype=int) > 0.01 * draws.counts,
            means[:, 0],
            covariances[:, 0],
            points[:, columns].transpose(1, 0, 2),
            log_likelihoods[columns],
            is_inaccurate,
        )
