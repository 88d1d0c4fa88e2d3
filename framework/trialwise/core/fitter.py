"""The Fitter interface, and the Fit record that it returns."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from trialwise.core.episodes import iter_episodes
from trialwise.core.fit_verification import verify_fit
from trialwise.core.model import Model, UnitModel
from trialwise.core.problems import Problem
from trialwise.core.settings import Component
from trialwise.core.subject import Subject
from trialwise.core.subject_bounds import restore_subject_bounds, wrap_for_fitting
from trialwise.inference.design import Design, Questions
from trialwise.inference.unit_design import build_session_design
from trialwise.util.arrays import Array, Columns, stack
from trialwise.util.errors import InputError, short_list
from trialwise.util.hashing import derive_seed


@dataclass(frozen=True)
class Fit:
    """One model fitted to some subjects, as plain tables.

    Args:
        tables: `evidence` has a row per subject, with `subject`, `log_evidence`, `log_evidence_se` and `converged`.
            `parameters` comes from `parameter_rows` and `units` from `unit_rows`. Any other table is saved under
            its own name, and the report shows the best model's rows of it.
        n_hyperparameters: The number of fitted group-level values, which the score penalises.
        converged: False if the group-level fit did not converge.
        problems: Problems of the group, a subject or a parameter. A string is a warning of that `kind`, here or in a
            `problems` column of `evidence`. The framework adds the problems of the subjects' data.
        details: Additional columns for the model's row of the ranking.
        further_error: Any Monte Carlo error of the summed evidence that `log_evidence_se` does not include.
        log_marginal_likelihood: The evidence with the group-level values integrated out, if the fitter has it. With
            `n_hyperparameters` of 0 it is the summed evidence, and need not be given.
        log_marginal_likelihood_se: Its Monte Carlo error.
        has_task_coefficients: Whether the task's coefficients of the model's outputs were among the parameters, so
            that they need no penalty. The framework sets it.
    """

    tables: dict[str, Columns]
    n_hyperparameters: int = 0
    converged: bool = True
    problems: Sequence[Problem | str] = ()
    details: dict[str, Any] = field(default_factory=dict)
    further_error: float = 0.0
    log_marginal_likelihood: float | None = None
    log_marginal_likelihood_se: float | None = None
    has_task_coefficients: bool = False


class Fitter(Component, ABC):
    """Fits any model, to one subject at a time unless `pools_subjects` is true."""

    pools_subjects: bool = False
    default_for: tuple[str, ...] = ()
    """The names of the tasks for which this is the default fitter. `*` matches any task without another default."""
    table_titles: Mapping[str, str] = {}
    """Report headings for the fitter's additional tables, by table name. The default is the name."""

    @property
    def evaluations(self) -> float:
        """The approximate number of likelihood evaluations per subject, or inf if unknown. See `Model.ns_per_trial`."""
        return math.inf

    @property
    def questions(self) -> Questions:
        """The group and condition effects to estimate, which determine each subject's covariates and records."""
        return Questions()

    def pools(self, subjects: Sequence[Subject]) -> bool:
        """Return whether `subjects` are fitted together. The default is `pools_subjects`.

        Args:
            subjects: All subjects of a study.

        Returns:
            True if `fit` takes them all at once.
        """
        return self.pools_subjects

    def prepared(self, subjects: Sequence[Subject]) -> Fitter:
        """Return the fitter for a study, if its `methods` depend on the subjects. Called once, before any job.

        Args:
            subjects: All subjects of the study.

        Returns:
            This fitter, or a copy.
        """
        return self

    def extend_model(self, model: Model, subjects: Sequence[Subject]) -> Model:
        """Return `model` with the parameters that the task adds, as `fit` receives it.

        Args:
            model: A prepared model.
            subjects: The subjects of the fit.

        Returns:
            A model that includes the task's coefficients if the fit pools `subjects` and `questions.by_unit` is set.
        """
        return subjects[0].extend_model(model, self.questions.by_unit and self.pools(subjects))

    def check(self, model: Model, subjects: Sequence[Subject]) -> None:
        """Raise `InputError`, with the reason, if `model` cannot be fitted to `subjects`.

        Args:
            model: The model.
            subjects: The subjects, in order.
        """

    @abstractmethod
    def fit(self, model: Model, subjects: Sequence[Subject], seed: int) -> Fit:
        """Fit `model` to `subjects`. The result must be deterministic given the arguments.

        Args:
            model: The model.
            subjects: All subjects if `pools_subjects` is true, and otherwise one.
            seed: The random seed.

        Returns:
            The evidence, the estimates and any problems.
        """

    def with_fewer_draws(self) -> Self | None:
        """Return a faster fitter that screens models before the best are fitted in full, or None if unsupported."""
        return None

    def with_more_draws(self) -> Self | None:
        """Return a fitter with less Monte Carlo error, for models too close to rank, or None if unsupported."""
        return None

    def effects(self, model: Model, subjects: Sequence[Subject], seed: int) -> Columns:
        """Return the `effects` table of a fit, with a column `converged`.

        `power` uses only this table, so an override may skip the rest of the fit.

        Args:
            model: The model.
            subjects: The subjects, in order.
            seed: The random seed.

        Returns:
            The columns `parameter, covariate, estimate, se, lower, upper, p, converged`.
        """
        fit = self.fit(model, subjects, seed)
        return fit.tables["effects"] | {"converged": np.full(len(fit.tables["effects"]["p"]), fit.converged)}

    def held_out(self, model: Model, train: Sequence[Subject], test: Sequence[Subject], seed: int) -> Array:
        """Return the log predictive density of each subject in `test`, from a fit to `train`.

        To choose among a family's variants within the fold, the training subjects are listed among `test` as well.

        Args:
            model: The model.
            train: The subjects to fit.
            test: The subjects to predict.
            seed: The random seed.

        Returns:
            A value for each of `test`.
        """
        raise InputError(f"The fitter {self.name} fits subjects independently, so it cannot predict held-out subjects.")


def build_design(questions: Questions, model: Model, subjects: Sequence[Subject], is_checked: bool = False) -> Design:
    """Return the design of the group prior that `questions` imply.

    Args:
        questions: The fitter's.
        model: The model, as the fitter receives it.
        subjects: The subjects, in order.
        is_checked: Whether to raise `InputError` unless the data identify every term.

    Returns:
        A `UnitDesign` if `questions.by_unit` is set, the model has units and a subject has several.
    """
    if questions.by_unit:
        has_units = isinstance(model, UnitModel) and any(len(subject.units) > 1 for subject in subjects)
        return build_session_design(questions, model.parameters, subjects, has_units, is_checked)
    design = Design.of(questions, model.parameters, subjects)
    if is_checked:
        design.require_estimable(subjects)
    return design


def prediction_seed(seed: int, subject: Subject) -> int:
    """Return the seed of the predictions for `subject`, so that `score` can reproduce those of a fit.

    Args:
        seed: The fit's seed.
        subject: One subject's trials.

    Returns:
        A new seed.
    """
    return derive_seed(seed, "predictions", subject.id)


def parameter_rows(model: Model, subject: Subject, vectors: Array, intervals: Array) -> Columns:
    """Build one subject's rows of the `parameters` table.

    `vectors` has the shape (units, parameters) and `intervals` has (units, 2, parameters). For a subject with
    `records`, the first axis runs over the records. In the table, unit 0 denotes all units.

    Args:
        model: The model.
        subject: One subject's trials.
        vectors: The estimates.
        intervals: The 95% intervals of the estimates.

    Returns:
        The subject's rows of the table `parameters`.
    """
    n_vectors, n_parameters = vectors.shape
    by_unit = n_vectors == len(subject.units) and not subject.records
    return {
        "subject": [subject.id] * vectors.size,
        "unit": np.repeat(np.arange(1, n_vectors + 1) * by_unit, n_parameters),
        **({"level": [level for level in subject.records for _ in range(n_parameters)]} if subject.records else {}),
        "parameter": [parameter.name for parameter in model.parameters] * n_vectors,
        "estimate": vectors.ravel(),
        "lower": intervals[:, 0].ravel(),
        "upper": intervals[:, 1].ravel(),
    }


def unit_rows(model: Model, subject: Subject, vectors: Array, seed: int) -> Columns:
    """Score the fitted model on each unit's held-out trials. The result is empty if the task holds none out.

    Args:
        model: The model.
        subject: One subject's trials.
        vectors: The subject's estimates.
        seed: The fit's seed.

    Returns:
        The subject's rows of the table `units`.
    """
    if not subject.holds_out:
        return {}
    rows = subject.unit_scores(model.predict_records(subject, vectors, prediction_seed(seed, subject)))
    return {"subject": [subject.id] * len(subject.units), **rows}


def estimate_fit_seconds(fitter: Fitter, model: Model, subjects: Sequence[Subject]) -> float:
    """Estimate the single-core time of a fit. The overhead per vector equals the cost of about 200 trials."""
    if not model.parameters:
        return 0.0
    return 1e-9 * fitter.evaluations * model.ns_per_trial * sum(subject.n_trials + 200 for subject in subjects)


def _evaluate_fixed_model(model: Model, subjects: Sequence[Subject], seed: int) -> Fit:
    """Return the `Fit` of a model without parameters, whose evidence is its likelihood. No fitter is involved."""
    empty = np.empty((1, 0))
    evidence = {
        "subject": [subject.id for subject in subjects],
        "log_evidence": [
            sum(model.likelihood(part)(empty)[0] for _, part, _ in iter_episodes(model, subject, empty))
            for subject in subjects
        ],
        "log_evidence_se": np.zeros(len(subjects)),
    }
    return Fit({"evidence": evidence, "units": stack(unit_rows(model, subject, empty, seed) for subject in subjects)})


def fit_as_json(fitter: Fitter, model: Model, subjects: Sequence[Subject], seed: int) -> str:
    """Fit `model` to `subjects` and return the `Fit` as JSON.

    This job is defined in `core` so that a worker process does not import pandas.
    """
    required_count = len(subjects[0].extend_model(model, with_coefficients=False).parameters)
    model = fitter.extend_model(model, subjects)
    while True:
        if model.parameters:
            fit = fitter.fit(wrap_for_fitting(model), subjects, seed)
        else:
            fit = _evaluate_fixed_model(model, subjects, seed)
        restore_subject_bounds(model, subjects, fit.tables)
        if verify_fit(model, subjects, fit.tables.get("parameters", {})):
            break
    fit = replace(fit, has_task_coefficients=len(model.parameters) > required_count)
    evidence_ids = list(fit.tables["evidence"]["subject"])
    if evidence_ids != [subject.id for subject in subjects]:
        raise ValueError(
            f"the fitter returned evidence for the subjects {short_list(evidence_ids)}; "
            f"expected {short_list(subject.id for subject in subjects)}"
        )
    return json.dumps(vars(fit), default=lambda value: vars(value) if isinstance(value, Problem) else value.tolist())
