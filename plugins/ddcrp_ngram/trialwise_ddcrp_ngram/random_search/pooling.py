"""The pooled fit: the framework's hierarchical engine, with a level of units if a subject has several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trialwise import Fit, Model, Subject
from trialwise.extend import (
    Columns,
    StudyCohort,
    build_design,
    build_effects_table,
    build_group_fit,
    build_nested_problem,
    derive_seed,
    thread_map,
)
from trialwise.inference import HierarchicalEstimator, NestedEstimator, Questions, UnitDesign
from trialwise_ddcrp_ngram.random_search.settings import SearchSettings


class PooledStudy(NamedTuple):
    """A study with the estimator that suits its design, and that estimator's input."""

    study: StudyCohort
    estimator: Any
    problem: Any
    allowed_error: float
    """Of one subject's log evidence."""

    @classmethod
    def build(cls, model: Model, subjects: Sequence[Subject], settings: SearchSettings) -> PooledStudy:
        design = build_design(Questions(settings.list_formulas(), by_unit=True), model, subjects)
        study = StudyCohort.build(model, subjects, design, map_function=thread_map)
        if not isinstance(design, UnitDesign):
            error = 4 * settings.evidence_error
            return cls(study, HierarchicalEstimator(error, settings.max_draws), study.problem, error)
        error = 2 * settings.evidence_error
        allowed_error = error * max(len(subject.units) for subject in subjects) ** 0.5
        return cls(study, NestedEstimator(error, settings.max_draws), build_nested_problem(study), allowed_error)

    def fit(self, seed: int) -> Fit:
        group_fit = self.estimator.fit(self.problem, derive_seed(seed, "evidence", self.study.model.name))
        return build_group_fit(self.study, group_fit, self.allowed_error, seed)

    def estimate_effects(self, seed: int) -> Columns:
        self.study.get_complete_problem()
        coefficients, converged = self.estimator.estimate_coefficients(self.problem, seed)
        table = build_effects_table(self.study, coefficients)
        return table | {"converged": np.full(len(table["p"]), converged)}
