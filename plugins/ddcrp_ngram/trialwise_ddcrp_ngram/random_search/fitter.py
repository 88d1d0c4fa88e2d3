"""Unit-by-unit random search (Éltető et al. 2022), and its refinement by adaptive importance sampling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trialwise import Fit, Fitter, InputError, Model, Problem, Subject, UnitModel
from trialwise.extend import (
    ELTETO,
    GROUP_TABLE_TITLES,
    IMPRECISE_EVIDENCE,
    UNDEFINED_LIKELIHOOD,
    Array,
    Columns,
    Likelihood,
    Prior,
    build_design,
    default_prior,
    derive_seed,
    from_rows,
    parameter_rows,
    prediction_seed,
    stack,
    unit_rows,
)
from trialwise.inference import FEW_DRAWS, Cohort, ImportanceSampler, Questions
from trialwise_ddcrp_ngram.random_search.pooling import PooledStudy
from trialwise_ddcrp_ngram.random_search.settings import SearchSettings

_POSTERIOR_DRAWS = 2048
_TYPICAL_DRAWS = 256
_RESCORED_DRAWS = 16
_MAX_PRECISION_ERROR = 0.01
_MIN_ESS = 400  # The effective sample size that the limits of a 95% interval require.
_FEW_DRAWS = Problem(
    "too few effective draws to trust the intervals or the error of the evidence", "warning", "Use refine=true."
)
_NO_SESSION_TERMS = Problem(
    "terms that vary between sessions are left out", "note", "The model has one vector for all of a subject's sessions."
)


class UnitEstimate(NamedTuple):
    vector: Array
    interval: Array
    log_evidence: float
    error: float
    ess: float
    converged: bool
    problems: list[Problem]
    half_sample_vector: Array
    """The estimate from half of the draws. Its distance from `vector` approximates the Monte Carlo error."""
    typical_draws: tuple[Array, Array]
    """Equally weighted draws from the posterior, with their log likelihoods."""


class RandomSearch(Fitter):
    """Fits a vector to each unit: under a group prior on reaction times, or else for each subject alone.

    A model without units gets one vector for all of a subject's units.
    """

    name = "random-search"
    default_for = ("serial-rt",)
    table_titles = GROUP_TABLE_TITLES
    settings: SearchSettings = SearchSettings()
    is_pooled = False
    """Whether `methods` describes a pooled fit. `prepared` sets it."""

    references = (ELTETO,)

    @property
    def questions(self) -> Questions:
        return Questions(self.settings.list_formulas(), by_unit=True)

    def pools(self, subjects: Sequence[Subject]) -> bool:
        settings = self.settings
        may_pool = settings.pool and settings.refine and settings.prior == "default" and any(subjects[0].unit_sessions)
        return may_pool and sum(subject.n_observations > 0 for subject in subjects) > 1

    def migrate_settings(self, saved: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
        return {**saved, "pool": False, "formula": [], "covariates": []} if format_version <= 2 else saved

    def check(self, model: Model, subjects: Sequence[Subject]) -> None:
        if not self.questions.formulas:
            return
        if not self.pools(subjects):
            raise InputError(
                "random-search takes a formula only for the reaction times of two or more subjects, with pool=true, "
                "refine=true and prior=default. Change those, or fit with --fitter laplace-em."
            )
        if model.parameters:
            build_design(self.questions, model, subjects, is_checked=True)

    def methods(self) -> str:
        if not self.is_pooled:
            return self._describe_search()
        mean = " and ".join(self.questions.formulas)
        return (
            "Parameters, including the coefficient of surprisal, were mapped to an unconstrained scale. A unit's "
            f"vector was the group's mean{f' (following {mean})' if mean else ''} plus Gaussian deviations of its "
            "subject and, where subjects had several units, of its own. Means, effects and SDs had weakly informative "
            "priors, and were estimated at their posterior mode in ln SD. Likelihoods used expected seating and were "
            "integrated by adaptive importance sampling, with expectation propagation (Minka 2001) between a "
            "subject's units. Estimates are posterior medians, and errors of effects are the larger of the model's and "
            "the sandwich estimator's. The marginal likelihood also integrates out the group's values."
        )

    def prepared(self, subjects: Sequence[Subject]) -> RandomSearch:
        fitter = self.configured({})
        fitter.is_pooled = self.pools(subjects)
        return fitter

    def _describe_search(self) -> str:
        search = (
            f"Each subject was fitted alone, and where the model has units a unit at a time, starting from "
            f"{self.settings.draws:,} draws from the prior (Éltető et al. 2022). "
        )
        if not self.settings.refine:
            return search + "The best draw is the estimate, and the mean likelihood of the draws is the evidence."
        return search + (
            "Adaptive importance sampling, with expected in place of sampled seatings, then gave central posterior "
            f"estimates, intervals, and the evidence to a standard error of about {self.settings.evidence_error:g} "
            "per unit unless marked."
        )

    @property
    def evaluations(self) -> float:
        return self.settings.draws + self.settings.refine * 8 / self.settings.evidence_error**2

    def fit(self, model: Model, subjects: Sequence[Subject], seed: int) -> Fit:
        if self.pools(subjects):
            fit = PooledStudy.build(model, subjects, self.settings).fit(seed)
            lacks_terms = not isinstance(model, UnitModel) and "session" in map(str.casefold, self.questions.columns)
            return replace(fit, problems=[*fit.problems, _NO_SESSION_TERMS]) if lacks_terms else fit
        fits = [self._fit_subject(model, subject, seed) for subject in subjects]
        tables = {name: stack(fit.tables[name] for fit in fits) for name in fits[0].tables}
        return Fit(tables, problems=[problem for fit in fits for problem in fit.problems])

    def effects(self, model: Model, subjects: Sequence[Subject], seed: int) -> Columns:
        return PooledStudy.build(model, subjects, self.settings).estimate_effects(seed)

    def held_out(self, model: Model, train: Sequence[Subject], test: Sequence[Subject], seed: int) -> Array:
        """Return the log evidence of each subject in `test`. The prior is fixed, so `train` has no effect."""
        return np.concatenate([self.fit(model, [subject], seed).tables["evidence"]["log_evidence"] for subject in test])

    def _fit_subject(self, model: Model, subject: Subject, seed: int) -> Fit:
        rng = np.random.default_rng(derive_seed(seed, "search", model.name, subject.id))
        if isinstance(model, UnitModel):
            estimates = self._fit_units(model, subject, seed, rng)
        else:
            prior = default_prior(model.parameters)
            estimates = [self._search_parameters(model, model.likelihood(subject), prior, rng)]
        vectors = np.array([estimate.vector for estimate in estimates])
        problems = [problem.about(subject.id) for estimate in estimates for problem in estimate.problems]
        evidence = {
            "subject": subject.id,
            "log_evidence": sum(estimate.log_evidence for estimate in estimates),
            "log_evidence_se": np.linalg.norm([estimate.error for estimate in estimates]),
            "ess": min(estimate.ess for estimate in estimates),
            "converged": all(estimate.converged for estimate in estimates),
        }
        tables = {
            "evidence": from_rows([evidence]),
            "parameters": parameter_rows(model, subject, vectors, np.array([e.interval for e in estimates])),
            "units": unit_rows(model, subject, vectors, seed),
        }
        return Fit(tables, problems=problems)

    def _fit_units(self, model: UnitModel, subject: Subject, seed: int, rng: np.random.Generator) -> list[UnitEstimate]:
        """Fit the units of `subject` in order, each conditional on the estimates of the earlier units."""
        # Sampled seatings add noise that biases the choice of candidate, so refinement uses expected seating.
        seating_seed = None if self.settings.refine else prediction_seed(seed, subject)
        estimates: list[UnitEstimate] = []
        carried = None
        half_sample_state = None  # The state under the half-sample estimates.

        def build_likelihood_and_prior(unit: int, previous: Array | None, state: Any) -> tuple[Likelihood, Prior]:
            return model.unit_likelihood(subject, unit, state, seating_seed), model.unit_prior(subject, unit, previous)

        for unit in range(len(subject.units)):
            previous_vector = estimates[-1].vector if estimates else None
            estimate = self._search_parameters(model, *build_likelihood_and_prior(unit, previous_vector, carried), rng)
            if estimates and self.settings.refine:
                # Errors of earlier estimates propagate to this unit through its prior and its carried state.
                half_sample_vector = estimates[-1].half_sample_vector
                half_sample_state = model.carry(subject, unit - 1, half_sample_state, half_sample_vector, seating_seed)
                likelihood, prior = build_likelihood_and_prior(unit, half_sample_vector, half_sample_state)
                z, log_likelihood = estimate.typical_draws
                propagated_error = np.logaddexp.reduce(likelihood(prior(z)) - log_likelihood) - np.log(len(z))
                estimate = estimate._replace(error=float(np.hypot(estimate.error, propagated_error)))
            estimates.append(estimate)
            carried = model.carry(subject, unit, carried, estimate.vector, seating_seed)
        return estimates

    def _search_parameters(
        self, model: Model, likelihood: Likelihood, prior: Prior, rng: np.random.Generator
    ) -> UnitEstimate:
        """Estimate one parameter vector and the evidence from prior draws, refined if the setting `refine` is true."""
        n_parameters = len(model.parameters)

        def evaluate_standardised(z: Array) -> Array:
            return likelihood(prior(z.astype(float, copy=False)).astype(z.dtype, copy=False))

        cohort = Cohort([evaluate_standardised], lambda z: z, model.single_precision)
        if not self.settings.refine:
            z = rng.standard_normal((n_parameters, self.settings.draws)).T
            return _select_best_draw(_score_prior_draws(cohort, z), prior, z)
        sampler = ImportanceSampler(cohort, np.zeros((1, n_parameters)), np.eye(n_parameters), rng)
        sampler.sample(self.settings.draws, self.settings.draws)
        target_error = min(self.settings.evidence_error, _MIN_ESS**-0.5)
        posterior = sampler.integrate(target_error, self.settings.max_draws, _POSTERIOR_DRAWS)
        order = rng.permutation(_POSTERIOR_DRAWS)
        z = posterior.points[0].T[order].astype(float)
        log_likelihoods = posterior.log_likelihoods[0, order]
        half_count = max(int(min(posterior.ess[0], _POSTERIOR_DRAWS) / 2), 2)
        centres = [
            _find_central_point(z[:count], log_likelihoods[:count], evaluate_standardised)
            for count in (None, half_count)
        ]
        vector, half_sample_vector = prior(np.stack(centres))
        converged = bool(posterior.errors[0] <= target_error)
        flags = {UNDEFINED_LIKELIHOOD: posterior.is_partly_undefined[0], IMPRECISE_EVIDENCE: not converged}
        return UnitEstimate(
            vector,
            prior(np.quantile(z, [0.025, 0.975], axis=0)),
            posterior.log_evidence[0],
            posterior.errors[0],
            posterior.ess[0],
            converged,
            [problem for problem, is_flagged in flags.items() if is_flagged],
            half_sample_vector,
            (z[:_TYPICAL_DRAWS], log_likelihoods[:_TYPICAL_DRAWS]),
        )


def _score_prior_draws(cohort: Cohort, z: Array) -> Array:
    """Return the log likelihood of each row of `z`. The best are in double precision, as are all if those differ."""
    [likelihood] = cohort.likelihoods
    if not cohort.uses_single[0]:
        return likelihood(z)
    values = cohort.evaluate(np.array([0]), np.array([0, len(z)]), z.T.astype(np.float32))
    best = np.argsort(-values)[:_RESCORED_DRAWS]
    exact = likelihood(z[best])
    if not np.median(np.abs(exact - values[best])) <= _MAX_PRECISION_ERROR:
        return likelihood(z)
    values[best] = exact
    return values


def _select_best_draw(values: Array, prior: Prior, z: Array) -> UnitEstimate:
    """The paper's search: the best of the prior draws `z` is the estimate, and their mean likelihood the evidence."""
    is_undefined = ~(values < np.inf)
    values[is_undefined] = -np.inf
    if not np.isfinite(values.max()):
        raise ArithmeticError("the likelihood is zero or not a number at every parameter vector that was drawn")
    log_total = np.logaddexp.reduce(values)
    weights = np.exp(values - log_total)
    ess = 1 / (weights @ weights)
    error = np.sqrt(max(1 / ess - 1 / len(z), 0))
    problems = [UNDEFINED_LIKELIHOOD] if is_undefined.mean() > 1e-3 else []
    if ess < FEW_DRAWS:
        # That error cannot exceed 1, however much one draw decides. An eighth is then about as erratic as the whole.
        parts = np.array([np.logaddexp.reduce(values[first::8]) for first in range(min(len(z), 8))])
        error = max(error, parts.std(ddof=1)) if np.isfinite(parts).all() else np.nan
        problems.append(_FEW_DRAWS)
    interval = prior(np.quantile(z, [0.025, 0.975], axis=0, weights=weights, method="inverted_cdf"))
    vector = prior(z[[values.argmax()]])[0]
    return UnitEstimate(vector, interval, log_total - np.log(len(z)), error, ess, True, problems, vector, (z, values))


def _find_central_point(z: Array, log_likelihoods: Array, likelihood: Likelihood) -> Array:
    """Return the medians of `z` or, if their likelihood is low (between modes), the nearest well-fitting draw.

    A draw fits well if its log likelihood is at least the lower quartile of `log_likelihoods`.
    """
    median = np.median(z, axis=0)
    lower_quartile = np.quantile(log_likelihoods, 0.25)
    if likelihood(median[None])[0] >= lower_quartile - 1:
        return median
    distance = ((z - median) ** 2 / (z.var(axis=0) + 1e-12)).sum(axis=1)
    return z[np.where(log_likelihoods >= lower_quartile, distance, np.inf).argmin()]
