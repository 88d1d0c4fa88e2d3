"""The hierarchical fitter: the framework's engine by default, and the paper's Laplace-EM with `refine=false`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from trialwise import Fit, Fitter, InputError, Model, Problem, Subject
from trialwise.extend import (
    DEZFOULI,
    GROUP_TABLE_TITLES,
    Array,
    Columns,
    StudyCohort,
    approximate_many_levels,
    build_design,
    build_effects_table,
    build_group_fit,
    derive_seed,
    thread_map,
)
from trialwise.inference import Design, HierarchicalEstimator, Questions
from trialwise_rl_two_stage.laplace_em.laplace_estimator import LaplaceEstimator, add_laplace_details
from trialwise_rl_two_stage.laplace_em.modes import has_nlopt
from trialwise_rl_two_stage.laplace_em.settings import EMSettings

_LEADER_ERROR_RATIO = 0.35
_LOUIS = "Louis (1982). Journal of the Royal Statistical Society B 44(2), 226-233."
_SCREENED = Problem(
    "fitted with fewer draws, as it is far behind", "note", "Its error says so. For full precision, fit it alone."
)


class LaplaceEM(Fitter):
    """Fits one parameter vector for each subject, under a Gaussian group prior on the unconstrained scale."""

    name = "laplace-em"
    default_for = ("two-stage", "*")
    pools_subjects = True
    settings: EMSettings = EMSettings()
    is_screening = False
    requested_error = 0.0
    """In a refit of the leaders, the user's `evidence_error`. Only a subject with a larger error is flagged."""

    @property
    def references(self) -> tuple[str, ...]:  # type: ignore[override]
        return (DEZFOULI, _LOUIS) if self.settings.refine else (DEZFOULI,)

    @property
    def table_titles(self) -> Mapping[str, str]:  # type: ignore[override]
        return GROUP_TABLE_TITLES | ({"reliability": "Test-retest reliability"} if self.questions.is_retest else {})

    @property
    def questions(self) -> Questions:
        return self.settings.questions

    def methods(self) -> str:
        settings = self.settings
        mean = f" whose mean followed {' and '.join(self.questions.formulas)}" if self.questions.formulas else ""
        if settings.within:
            mean += (
                f", with a value of {', '.join(settings.varying) or 'each parameter'} for each level of "
                f"{' and '.join(self.questions.factors)} within a subject, correlated across the levels"
                f"{' (each level learned from its own trials only)' * settings.separate_levels}"
            )
        prior = (
            "Parameters were mapped to an unconstrained scale and given a Gaussian group prior with "
            f"{settings.covariance} covariance{mean}"
        )
        if not settings.refine:
            search = "BOBYQA" if settings.optimizer == "bobyqa" else "Newton's method"
            return (
                f"{prior}, fitted by expectation-maximisation with Laplace approximations (Dezfouli & Balleine 2019). "
                f"Estimates are posterior modes, found by {search}. Each subject's evidence under that prior came from "
                f"adaptive importance sampling, run to a standard error of {settings.evidence_error:g} or less unless "
                "flagged. Intervals came from the same draws, widened for the uncertainty in the group prior."
            )
        responders = (
            "On tasks of choice, a class of subjects who choose at random was included if it raised the marginal "
            "likelihood, with a Beta(1, 9) prior on its proportion in each group. "
        )
        return (
            f"{prior} (Dezfouli & Balleine 2019). Its means, effects and SDs had weakly informative priors, and were "
            "estimated at their posterior mode in ln SD, with each subject's parameters integrated out by adaptive "
            f"importance sampling to a standard error of {settings.evidence_error:g} or less in log evidence, unless "
            f"flagged or far behind the leading models. {responders * settings.random_responders}Subjects' estimates "
            "are posterior medians. Errors came from the observed information (Louis 1982) or, for effects, from the "
            "sandwich estimator where that was larger. The marginal likelihood also integrates out the group's values."
        )

    def migrate_settings(self, saved: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
        if format_version == 1:
            saved = {**saved, "refine": False, "formula": [], "within": "", "varying": []}
        if format_version <= 2:
            saved = {**saved, "random_responders": False, "separate_levels": True}
            if saved.get("refine", True):
                saved["optimizer"] = "newton"
        return saved

    @property
    def evaluations(self) -> float:
        return 6000 + 15 / self.settings.evidence_error**2 + 300_000 * (self.settings.optimizer == "bobyqa")

    def check(self, model: Model, subjects: Sequence[Subject]) -> None:
        if self.settings.optimizer == "bobyqa" and self.settings.refine:
            raise InputError("optimizer=bobyqa applies only to the paper's Laplace-EM. Add --set refine=false.")
        if self.settings.optimizer == "bobyqa" and not has_nlopt():
            raise InputError(
                "optimizer=bobyqa needs the package nlopt, which is not installed, and has no wheel for some systems. "
                "Install it, or leave that setting out: the default optimiser finds the same modes."
            )
        if self.questions.formulas and model.parameters:
            build_design(self.questions, model, subjects, is_checked=True)

    def with_fewer_draws(self) -> Self | None:
        if not self.settings.refine:
            return None
        fitter = self.configured({})
        fitter.is_screening = True
        return fitter

    def with_more_draws(self) -> Self:
        fitter = self.configured({"evidence_error": self.settings.evidence_error * _LEADER_ERROR_RATIO})
        fitter.requested_error = self.settings.evidence_error
        return fitter

    def fit(self, model: Model, subjects: Sequence[Subject], seed: int) -> Fit:
        study = self._build_cohort(model, subjects, seed)
        group_fit = self._estimator.fit(study.problem, derive_seed(seed, "evidence", model.name))
        fit = build_group_fit(study, group_fit, max(self._estimator.allowed_error, self.requested_error), seed)
        if not self.settings.refine:
            return add_laplace_details(fit, study, group_fit)
        return replace(fit, problems=[*fit.problems, _SCREENED]) if self.is_screening else fit

    def effects(self, model: Model, subjects: Sequence[Subject], seed: int) -> Columns:
        study = self._build_cohort(model, subjects, seed)
        estimator = self._build_estimator("power")
        coefficients, converged = estimator.estimate_coefficients(study.get_complete_problem(), seed)
        table = build_effects_table(study, coefficients)
        return table | {"converged": np.full(len(table["p"]), converged)}

    def held_out(self, model: Model, train: Sequence[Subject], test: Sequence[Subject], seed: int) -> Array:
        subjects = list({subject.id: subject for subject in (*train, *test)}.values())
        design = Design.of(self.questions, model.parameters, subjects)
        train_problem, test_problem = (
            self._build_cohort(model, [subjects[row] for row in rows], seed, design.take(rows)).get_complete_problem()
            for rows in (range(len(train)), range(len(train), len(subjects)))
        )
        values = self._estimator.predict_evidence(
            train_problem, test_problem, derive_seed(seed, "evidence", model.name)
        )
        evidence = dict(zip((subject.id for subject in subjects), np.concatenate(values), strict=True))
        return np.array([evidence[subject.id] for subject in test])

    @property
    def _estimator(self) -> HierarchicalEstimator | LaplaceEstimator:
        return self._build_estimator("screening" if self.is_screening else "fit")

    def _build_estimator(self, purpose: Any) -> HierarchicalEstimator | LaplaceEstimator:
        settings = self.settings
        if not settings.refine:
            return LaplaceEstimator(settings)
        return HierarchicalEstimator(settings.evidence_error, settings.max_draws, settings.max_iterations, purpose)

    def _build_cohort(
        self, model: Model, subjects: Sequence[Subject], seed: int, design: Design | None = None
    ) -> StudyCohort:
        design = design or Design.of(self.questions, model.parameters, subjects)
        study = StudyCohort.build(model, subjects, design, self.settings.random_responders, thread_map)
        return approximate_many_levels(study, derive_seed(seed, "sites", model.name)) if self.settings.refine else study
