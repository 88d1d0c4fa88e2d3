"""The fit of units within subjects: expectation propagation over the units, and the rest in closed form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialwise.inference.hierarchical import uncertainty
from trialwise.inference.hierarchical.cohort import Cohort
from trialwise.inference.hierarchical.group_fit import Z95, GroupFit, TEstimates
from trialwise.inference.hierarchical.group_prior import GroupPrior
from trialwise.inference.hierarchical.hyperparameters import MIN_ROOT_SD
from trialwise.inference.hierarchical.importance import ImportanceSampler, Posteriors
from trialwise.inference.hierarchical.nested_model import NestedHyperparameters, NestedPosterior
from trialwise.inference.hierarchical.unit_sites import Gaussians, Sites, fit_sites
from trialwise.inference.unit_design import UnitDesign
from trialwise.util.arrays import Array

_MAX_ROUNDS = 40
_MIN_ROUNDS = 5
_ADAPTATION_ROUNDS = 3
_ADAPTATION_DRAWS = 192
_MIN_EFFICIENCY = 0.5
_MAX_DRAWS_PER_ESS = 16
_MAX_STALE_PROPORTION = 0.05
_DAMPING = 0.7
_MAX_SHIFT = 2.0  # Of a round's move of the cavities' means, in root-mean-square cavity SDs.
_MAX_GAIN_PER_VALUE = 0.05
_AVERAGING_WEIGHTS = (0.6, 0.4)
_FINAL_ESS = 400  # What the limits of a 95% interval require.
_FINAL_POINTS = 512
_SD_ESS = 128
_CHUNK_VALUES = 500_000


class NestedProblem(NamedTuple):
    """One model and the units of the subjects who have a likelihood under it."""

    cohort: Cohort
    """With a likelihood for each unit."""
    design: UnitDesign
    set_estimates: Callable[[Array], None]
    """Makes each unit's likelihood conditional on these unconstrained vectors of the units before it."""


class NestedSearch(NamedTuple):
    """The state of a search for the posterior mode."""

    mode: NestedPosterior
    sampler: ImportanceSampler
    steps: int
    converged: bool


def _measure_shift(old: Gaussians, new: Gaussians) -> float:
    shifts = new.means - old.means
    return float(np.sqrt(np.mean(np.vecdot(shifts, np.matvec(old.precisions, shifts)))))


def _measure_gain(old: NestedPosterior, new: NestedPosterior) -> float:
    """Return by how much the log posterior of `new` is higher at its own mode than at that of `old`."""
    size = len(new.covariance)
    step = (new.vector - old.vector)[:size]
    previous = new.with_root_sds(new.model.split(old.vector)[1])
    log_jacobians = np.log(new.vector[size:] / old.vector[size:]).sum()
    return float(
        step @ np.linalg.solve(new.covariance, step) / 2 + new.log_density - previous.log_density + log_jacobians
    )


@dataclass(frozen=True)
class NestedEstimator:
    """Fits a group prior with deviations of subjects and of their units, at the posterior mode of its SDs.

    Args:
        evidence_error: The standard error required of each unit's log evidence.
        max_draws: The most draws for one unit in one round.
        sd_scale: Replaces each parameter's `sd_scale`.
    """

    evidence_error: float = 0.05
    max_draws: int = 100_000
    sd_scale: float | None = None

    def find_best_mode(self, problem: NestedProblem, seed: int) -> NestedSearch:
        """Refit all sites in each round until the hyperparameters settle, and then average further rounds."""
        design = problem.design
        unit_count, size, _ = design.unit_matrix.shape
        prior_sds = np.array([parameter.sd for parameter in design.parameters])
        model = NestedHyperparameters.build(
            design, prior_sds * [self.sd_scale or parameter.sd_scale for parameter in design.parameters]
        )
        vector = model.build_vector()
        model.split(vector)[1][:] *= 0.5**0.5
        # Before any site is known, every unit's prior is the same, whatever the number of effects.
        prior_means = np.tile([float(parameter.mean) for parameter in design.parameters], (unit_count, 1))
        cavities = Gaussians(prior_means, np.tile(np.diag(prior_sds**-2.0), (unit_count, 1, 1)))
        sites = Sites(np.zeros((unit_count, size)), np.zeros((unit_count, size, size)), prior_means)
        posterior = NestedPosterior(model, design, sites, vector)
        problem.set_estimates(prior_means)
        sampler = ImportanceSampler(problem.cohort, *cavities, np.random.default_rng(seed), n_components=2)
        ess = 60 + size * (size + 1)
        for _ in range(_ADAPTATION_ROUNDS):
            sampler.sample(ess, _ADAPTATION_DRAWS)

        def update_sites(weight: float, round_ess: float, fits_sds: bool = True) -> float:
            """Move the sites by `weight` toward those of new draws. Return the gain, or inf if it was partial."""
            nonlocal sites, posterior, cavities
            # A new cavity moves the proposals, so a past round's low efficiency says little. Such units are repeated.
            sampler.efficiencies.clip(_MIN_EFFICIENCY, out=sampler.efficiencies)
            max_draws = min(self.max_draws, int(_MAX_DRAWS_PER_ESS * round_ess))
            point_count = 32 * math.ceil(round_ess / 16)
            draws = sampler.sample(round_ess, max_draws, None, point_count, round_ess / 4, checks_precision=False)
            is_stale = draws.ess < ess / 6  # So few draws give no covariance, so these units keep their sites.
            matched = fit_sites(draws.points, draws.log_likelihoods, draws.ess, cavities)
            matched = matched.replace_rows(is_stale, sites)
            previous = posterior
            for cut_count in range(5):
                blended = sites.blend(matched, weight / 2**cut_count)._replace(centres=matched.centres)
                concave = blended.make_concave(cavities, np.diag(prior_sds**-2.0))
                posterior = NestedPosterior(model, design, concave, previous.vector)
                if _measure_shift(cavities, posterior.compute_cavities()) < _MAX_SHIFT:
                    break
            sites = blended
            if fits_sds:
                posterior = posterior.maximise_sds()
            cavities = posterior.compute_cavities()
            sampler.proposal.set_prior(*cavities)
            return (
                math.inf if cut_count or is_stale.mean() > _MAX_STALE_PROPORTION else _measure_gain(previous, posterior)
            )

        update_sites(1, ess, fits_sds=False)
        converged = False
        for round_count in range(2, _MAX_ROUNDS):
            if round_count in (3, 8, 16):
                problem.set_estimates(sites.centres)
            # Later rounds are damped more, which ends a cycle.
            gain = update_sites(_DAMPING * min(10 / round_count, 1), ess)
            if converged := round_count >= _MIN_ROUNDS and gain < 0.3 + _MAX_GAIN_PER_VALUE * len(vector):
                break
        problem.set_estimates(sites.centres)
        for weight in _AVERAGING_WEIGHTS:
            update_sites(weight * min(10 / round_count, 1), 1.5 * ess)
        return NestedSearch(posterior, sampler, round_count + len(_AVERAGING_WEIGHTS), converged)

    def estimate_coefficients(self, problem: NestedProblem, seed: int) -> tuple[TEstimates, bool]:
        """Return the effects of the design's terms and whether the search converged, without the rest of a fit."""
        search = self.find_best_mode(problem, seed)
        return uncertainty.estimate_coefficients(search.mode), search.converged

    def sample_units(self, search: NestedSearch) -> tuple[Posteriors, Array]:
        """Return each unit's posterior under its cavity, and the constant that its site lacks."""
        units = search.sampler.sample(_FINAL_ESS, self.max_draws, None, _FINAL_POINTS, self.evidence_error**-2)
        return units, units.log_evidence - search.mode.sites.compute_log_evidence(search.mode.compute_cavities())

    def fit(self, problem: NestedProblem, seed: int) -> GroupFit:
        """Fit `problem`. Each subject's evidence is that of their sites, corrected by their units' exact integrals."""
        search = self.find_best_mode(problem, seed)
        mode, sampler, round_count, converged = search
        design = problem.design
        size = len(design.parameters)
        units, corrections = self.sample_units(search)
        variances = np.add.reduceat(units.errors**2, design.first_units)
        log_integral, integral_error, sd_draws = _integrate_sds(mode, sampler.rng)
        lower, median, upper = np.quantile(units.points, [0.025, 0.5, 0.975], axis=2).astype(float)
        coefficients, root_sds, *_ = mode.model.split(mode.vector)
        subject_sds, unit_sds = np.split(root_sds**2, 2)
        subject_variances = np.einsum("nii->ni", mode.messages.subject_covariances)
        sd_lower, sd_upper = np.quantile(sd_draws, [0.025, 0.975], axis=1)
        sd_lower = np.minimum(sd_lower, root_sds**2) * _test_sds(mode)
        subjects = Posteriors(*(values[design.first_units] for values in units))._replace(
            log_evidence=mode.subject_log_evidence + np.add.reduceat(corrections, design.first_units),
            ess=1 / np.maximum(variances, 1e-300),
            draw_counts=np.full(len(variances), np.inf),
            is_partly_undefined=np.logical_or.reduceat(units.is_partly_undefined, design.first_units),
        )
        return GroupFit(
            GroupPrior(design.matrix, coefficients, np.diag(subject_sds)),
            subjects,
            mode.subject_means,
            mode.subject_means[:, None] + [[-Z95], [Z95]] * np.sqrt(subject_variances)[:, None],
            uncertainty.estimate_linear(mode, design.average),
            uncertainty.estimate_coefficients(mode),
            uncertainty.estimate_coefficients(mode, design.condition_weights),
            TEstimates(np.empty(0), np.empty(0), 1),
            is_unconstrained=subject_variances.mean(axis=0) > 0.97 * subject_sds**2,
            iterations=round_count,
            converged=converged,
            mode_error=float(variances.sum()),
            log_marginal_likelihood=log_integral + float(corrections.sum()),
            log_marginal_likelihood_se=math.hypot(integral_error, variances.sum() ** 0.5, variances.sum() / 2),
            evidence_columns={"ess": np.minimum.reduceat(units.ess, design.first_units)},
            group_columns={
                "sd_lower": sd_lower[:size],
                "sd_upper": sd_upper[:size],
                "unit_sd": unit_sds,
                "unit_sd_lower": sd_lower[size:],
                "unit_sd_upper": sd_upper[size:],
            },
            unit_estimates=np.split(np.stack([median, lower, upper], axis=1), design.first_units[1:]),
        )


def _compute_log_densities(mode: NestedPosterior, root_sds: Array) -> Array:
    """Return the sites' log posterior density at each row of `root_sds`, in chunks of bounded size."""
    is_valid = (root_sds >= MIN_ROOT_SD).all(axis=1)
    values = np.full(len(root_sds), -np.inf)
    chunk_size = _CHUNK_VALUES // mode.design.unit_matrix.size + 1
    for chunk in np.split(np.flatnonzero(is_valid), range(chunk_size, is_valid.sum(), chunk_size)):
        if len(chunk):
            values[chunk] = mode.with_root_sds(root_sds[chunk]).log_density
    return values


def _test_sds(mode: NestedPosterior) -> Array:
    """Return, for each SD, whether a likelihood ratio test rejects zero. The other deviation may take its variance."""
    root_sds = mode.model.split(mode.vector)[1]
    eye = np.eye(len(root_sds), dtype=bool)
    alone = np.where(eye, np.maximum(0.1 * root_sds, MIN_ROOT_SD), root_sds)
    merged = np.where(np.roll(eye, len(eye) // 2, axis=1), (root_sds**4 + root_sds[:, None] ** 4) ** 0.25, alone)
    candidates = np.vstack([root_sds, alone, merged])
    log_priors = np.sum(np.log(candidates) - 0.5 * (candidates**2 / mode.model.sd_scales) ** 2, axis=1)
    log_likelihoods = _compute_log_densities(mode, candidates) - log_priors
    return 2 * (log_likelihoods[0] - log_likelihoods[1:].reshape(2, -1).max(axis=0)) > Z95**2


def estimate_sd_covariance(mode: NestedPosterior) -> Array:
    """Return the covariance of the root SDs in the Gaussian approximation at `mode`."""
    root_sds = mode.model.split(mode.vector)[1]
    step = 1e-4
    shifted = [mode.with_root_sds(row).compute_sd_gradient() for row in root_sds * (1 + step * np.eye(len(root_sds)))]
    relative = (mode.compute_sd_gradient() - np.array(shifted)) * root_sds / step
    values, axes = np.linalg.eigh((relative + relative.T) / 2)
    return axes / np.maximum(values, 4) @ axes.T * np.outer(root_sds, root_sds)


def _integrate_sds(mode: NestedPosterior, rng: np.random.Generator) -> tuple[float, float, Array]:
    """Return the log of the sites' marginal likelihood, its error, and posterior draws of the SDs in columns."""
    root_sds = mode.model.split(mode.vector)[1]
    factor = np.linalg.cholesky(estimate_sd_covariance(mode))

    def compute_log_ratio(whitened: Array) -> Array:
        log_densities = _compute_log_densities(mode, root_sds + whitened @ factor.T)
        return log_densities - mode.log_density + np.vecdot(whitened, whitened) / 2

    size = len(factor)
    cohort = Cohort([compute_log_ratio], lambda points: points)
    sampler = ImportanceSampler(cohort, np.zeros((1, size)), np.eye(size), rng, n_components=1)
    sampler.sample(_SD_ESS / 2, 5 * _SD_ESS)
    posterior = sampler.sample(_SD_ESS, 20 * _SD_ESS, point_count=4 * _SD_ESS, min_ess=_SD_ESS / 4)
    log_volume = np.log(np.sqrt(2 * np.pi) * np.diag(factor)).sum()
    draws = (root_sds[:, None] + factor @ posterior.points[0]) ** 2
    return float(mode.log_density + posterior.log_evidence[0] + log_volume), float(posterior.errors[0]), draws
