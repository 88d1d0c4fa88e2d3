"""The whole hierarchical fit: the hyperparameters' posterior mode, with or without random responders."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import logit

from trialwise.compiled.lanes import SINGLE_WIDTH
from trialwise.inference.hierarchical import uncertainty
from trialwise.inference.hierarchical.group_fit import GroupFit, HierarchicalProblem, TEstimates
from trialwise.inference.hierarchical.hyperparameters import HyperparameterModel
from trialwise.inference.hierarchical.importance import ImportanceSampler
from trialwise.inference.hierarchical.marginal_likelihood import HyperparameterIntegrator, compute_log_mean
from trialwise.inference.hierarchical.posterior_mode import Expansion, expand_posterior
from trialwise.inference.hierarchical.proposal import MixtureProposal
from trialwise.util.arrays import Array

_COARSE_ESS = 50
_MAX_STEPS = 40
_MAX_QUICK_ENTRIES = 14
_SCREENING_ALLOWANCE = 0.01
"""For modes that screening misses, per parameter and subject ** 0.75. docs/benchmarks.md has its calibration."""
_PROPORTIONS = 1 - ((np.arange(64) + 0.5) / 64) ** (1 / 9)
"""Equally likely quantiles of the Beta(1, 9) prior on the proportion of random responders."""


class ModeSearch(NamedTuple):
    """The state of a search for the posterior mode."""

    mode: Expansion
    sampler: ImportanceSampler
    steps: int = 0
    converged: bool = False


def _compute_class_bayes_factor(mode: Expansion, log_chance: Array) -> tuple[float, float]:
    """Return the log Bayes factor for random responders with the group prior fixed, and its least possible value."""
    log_odds = log_chance - mode.posteriors.log_evidence + logit(_PROPORTIONS)[:, None]
    memberships = mode.model.design.strata[:, None] == np.arange(len(mode.model.design.stratum_labels))
    without_any = np.log1p(-_PROPORTIONS)[:, None] * memberships.sum(axis=0)
    with_any = without_any + np.logaddexp(0, log_odds) @ memberships
    return compute_log_mean(with_any, axis=0).sum(), compute_log_mean(without_any, axis=0).sum()


def _estimate_start(model: HyperparameterModel, proposal: MixtureProposal) -> Array:
    """Return hyperparameters from one EM step on `proposal`, with medians in place of means of squares."""
    design = model.design
    means = proposal.means[:, -1]
    rows = design.matrix.reshape(-1, len(design.terms))
    coefficients = np.linalg.solve(rows.T @ rows + 1e-3 * np.eye(rows.shape[1]), rows.T @ means.ravel())
    squares = 2.2 * np.median(
        (means - design.matrix @ coefficients) ** 2, axis=0
    )  # The median of chi-squared is 1/2.2.
    variances = squares + np.median(np.einsum("nii->ni", proposal.covariances[:, -1]), axis=0)
    return model.build_vector(np.append(coefficients, np.minimum(variances**0.5, model.sd_scales) ** 0.5))


class _Effort(NamedTuple):
    """How hard a search works. A tolerance is the largest gain in log posterior that a next step may promise."""

    exploration_rounds: int
    exploration_draws: int
    coarse_draws: int
    """The most draws for one subject in a coarse step."""
    coarse_tolerance: float
    final_ess: float
    final_tolerance: float
    min_final_steps: int
    vector_tiles: int
    """Of hyperparameter vectors, for the marginal likelihood."""


@dataclass(frozen=True)
class HierarchicalEstimator:
    """Fits a group prior at the posterior mode of its hyperparameters, and integrates those out.

    Args:
        evidence_error: The standard error required of each subject's log evidence.
        max_draws: The most draws for one subject in one step.
        max_iterations: The most Newton steps in each stage of the search.
        purpose: `screening` takes just enough draws to tell if a model is among the leaders, and `power` enough for the
            effects in data that the model itself generated.
        sd_scale: Replaces each parameter's `sd_scale`.
    """

    evidence_error: float = 0.1
    max_draws: int = 100_000
    max_iterations: int = _MAX_STEPS
    purpose: Literal["fit", "screening", "power"] = "fit"
    sd_scale: float | None = None

    @property
    def allowed_error(self) -> float:
        return self.evidence_error * (1 if self.purpose == "fit" else 5)

    def _plan_effort(self, n_subjects: int) -> _Effort:
        error = self.evidence_error
        if self.purpose == "screening":
            return _Effort(2, 512, 384, 2 + 0.06 * n_subjects, 0.6 / error**2, 0.7 + 0.01 * n_subjects, 1, 1)
        if self.purpose == "power":
            return _Effort(1, 192, 192, 3 + 0.05 * n_subjects, 0.6 / error**2, 10 * error, 1, 1)
        # A large study gets more effective draws, as the bias of a short sample adds up over subjects.
        ess = max(2.5 / error**2, min(2 * n_subjects, 600))
        return _Effort(3, 512, self.max_draws, 1.5, ess, error / 10, 2, min(max(round(0.04 / error**2), 1), 32))

    def _start_sampler(
        self, problem: HierarchicalProblem, model: HyperparameterModel, vector: Array, seed: int
    ) -> ImportanceSampler:
        prior = model.build_prior(vector)
        sampler = ImportanceSampler(problem.cohort, prior.means, prior.precision, np.random.default_rng(seed))
        effort = self._plan_effort(len(problem.cohort))
        sampler.explore(effort.exploration_draws, effort.exploration_rounds, 1 if self.purpose == "power" else 2)
        if len(prior.root) > _MAX_QUICK_ENTRIES:  # A tempered round narrows a proposal less in more dimensions.
            for _ in range(len(prior.root)):
                if np.median(sampler.sample(math.inf, 4 * len(prior.root) ** 2).ess) > 3 * len(prior.root):
                    break
        return sampler

    def _maximise_posterior(
        self, model: HyperparameterModel, vector: Array, sampler: ImportanceSampler, is_final: bool
    ) -> ModeSearch:
        """Take Newton steps from `vector` until the next would gain little beyond what Monte Carlo error promises."""
        n_subjects = len(sampler.cohort)
        effort = self._plan_effort(n_subjects)
        if model.moves.full and self.purpose == "power":  # The information about correlations is the noisiest.
            effort = replace(self, purpose="fit")._plan_effort(n_subjects)
        point_count = SINGLE_WIDTH * min(math.ceil(2 * effort.final_ess / SINGLE_WIDTH), 64)
        tolerance = effort.final_tolerance if is_final else effort.coarse_tolerance
        coarse_ess = _COARSE_ESS * max(model.moves.size / _MAX_QUICK_ENTRIES, 1) ** 2
        gain = math.inf
        for step_count in range(1, min(self.max_iterations, _MAX_STEPS) + 1):
            if is_final:
                mode = expand_posterior(
                    model, vector, sampler, effort.final_ess, self.max_draws, point_count, self.allowed_error**-2
                )
            else:
                min_ess = coarse_ess / 5 * (gain < 0.2 * n_subjects)
                mode = expand_posterior(model, vector, sampler, coarse_ess, effort.coarse_draws, 0, min_ess)
            step, gain, noise_gain = mode.newton_step
            if gain < tolerance + 3 * noise_gain and (step_count >= effort.min_final_steps or not is_final):
                return ModeSearch(mode, sampler, step_count, True)
            vector = vector + step * (1 if step_count < (3 if is_final else 10) else 0.5)  # Halving ends a cycle.
        return ModeSearch(mode, sampler, step_count, False)

    def _refine_mode(self, search: ModeSearch, model: HyperparameterModel) -> ModeSearch:
        """Continue `search` with more draws, under `model`."""
        vector = model.build_vector(search.mode.vector + search.mode.newton_step[0])
        refined = self._maximise_posterior(model, vector, search.sampler, is_final=True)
        return refined._replace(steps=search.steps + refined.steps)

    def find_modes(
        self, problem: HierarchicalProblem, seed: int, has_random_class: bool | None = None
    ) -> list[ModeSearch]:
        """Find the mode with the class of random responders or without it, or both where neither clearly leads."""
        sd_scales = np.array([p.sd * (self.sd_scale or p.sd_scale) for p in problem.design.parameters])
        model = HyperparameterModel(problem.design, sd_scales)
        sampler = self._start_sampler(problem, model, model.build_vector(), seed)
        plain = self._maximise_posterior(model, _estimate_start(model, sampler.proposal), sampler, is_final=False)
        if problem.log_chance is None or has_random_class is False:
            return [self._refine_mode(plain, model)]
        # With the prior fixed at either mode, the Bayes factor errs in that mode's favour.
        lower_bound, minimum = _compute_class_bayes_factor(plain.mode, problem.log_chance)
        mixed_model = replace(model, log_chance=problem.log_chance)
        if self.purpose != "fit":
            return [self._refine_mode(plain, mixed_model if lower_bound > 0 else model)]
        if lower_bound < minimum + 0.3 and not has_random_class:
            return [self._refine_mode(plain, model)]
        sampler = copy.deepcopy(sampler, {id(problem.cohort): problem.cohort})
        mixed = self._maximise_posterior(
            mixed_model, mixed_model.build_vector(plain.mode.vector), sampler, is_final=False
        )
        mixed = mixed._replace(steps=plain.steps + mixed.steps)
        lead = mixed.mode.laplace_log_marginal_likelihood - plain.mode.laplace_log_marginal_likelihood
        margin = 1 + 4 * np.linalg.norm(plain.mode.posteriors.errors)
        if has_random_class or lower_bound > 0.5 or lead > margin:
            return [self._refine_mode(mixed, mixed_model)]
        if _compute_class_bayes_factor(mixed.mode, problem.log_chance)[0] < -0.3 or lead < -margin:
            return [self._refine_mode(plain, model)]
        return [self._refine_mode(plain, model), self._refine_mode(mixed, mixed_model)]

    def find_best_mode(self, problem: HierarchicalProblem, seed: int) -> ModeSearch:
        """Choose between the results of `find_modes` by Laplace's approximation, which saves integrating."""
        return max(self.find_modes(problem, seed), key=lambda search: search.mode.laplace_log_marginal_likelihood)

    def estimate_coefficients(self, problem: HierarchicalProblem, seed: int) -> tuple[TEstimates, bool]:
        """Return the effects of the design's terms and whether the search converged, without the rest of a fit."""
        search = self.find_best_mode(problem, seed)
        estimates = uncertainty.estimate_coefficients(search.mode)
        step = problem.design.term_weights @ search.mode.newton_step[0][: len(estimates.values)]
        return estimates._replace(values=estimates.values + step), search.converged

    def predict_evidence(self, train: HierarchicalProblem, test: HierarchicalProblem, seed: int) -> tuple[Array, Array]:
        """Return the log evidence of the subjects of `train` and of `test`, under the prior fitted to `train`."""
        mode = self.find_best_mode(train, seed).mode
        model = replace(
            mode.model, design=test.design, log_chance=None if mode.model.log_chance is None else test.log_chance
        )
        posteriors = self._start_sampler(test, model, mode.vector, seed + 1).integrate(
            self.evidence_error, self.max_draws
        )
        return mode.log_evidence, model.add_random_class(mode.vector, posteriors.log_evidence)

    def fit(self, problem: HierarchicalProblem, seed: int) -> GroupFit:
        """Fit `problem`, keeping the class of random responders only if that raises the marginal likelihood."""
        fits = map(self._summarise_mode, self.find_modes(problem, seed))
        return max(fits, key=lambda fit: fit.log_marginal_likelihood or 0)

    def _summarise_mode(self, search: ModeSearch) -> GroupFit:
        mode = search.mode
        model = mode.model
        integrator = HyperparameterIntegrator(mode, search.sampler)
        marginal = integrator.integrate(SINGLE_WIDTH * self._plan_effort(len(search.sampler.cohort)).vector_tiles)
        ordered = np.sort(mode.posteriors.points, axis=2)
        estimates = ordered[..., ordered.shape[2] // 2].astype(float)
        # The log of a mean of weights is low by half its variance, and by more if draws seldom reach some of the mass.
        variance = float(np.sum(mode.posteriors.errors**2))
        missed = variance
        if self.purpose == "screening":
            missed += _SCREENING_ALLOWANCE * model.moves.size * len(estimates) ** 0.75
        whitened_variances = np.einsum("nii->ni", mode.posteriors.covariances)[:, : model.moves.size]
        logit_selectors = model.split(np.eye(len(mode.vector)))[4].T
        return GroupFit(
            mode.prior,
            mode.posteriors._replace(log_evidence=mode.log_evidence),
            estimates,
            np.stack(
                [np.minimum(marginal.intervals[:, 0], estimates), np.maximum(marginal.intervals[:, 1], estimates)],
                axis=1,
            ),
            uncertainty.estimate_linear(mode, model.design.average),
            uncertainty.estimate_coefficients(mode),
            uncertainty.estimate_coefficients(mode, model.design.condition_weights),
            uncertainty.estimate_correlations(mode),
            is_unconstrained=whitened_variances.mean(axis=0) > 0.97,
            iterations=search.steps,
            converged=search.converged,
            is_concave=mode.is_concave,
            mode_error=math.hypot(mode.evidence_error, missed),
            log_marginal_likelihood=marginal.log_value,
            log_marginal_likelihood_se=math.hypot(marginal.error, variance**0.5, missed),
            evidence_columns={"p_random": mode.random_probabilities},
            group_columns=uncertainty.compute_sd_bounds(integrator),
            random_logits=uncertainty.estimate_linear(mode, logit_selectors) if len(logit_selectors) else None,
        )
