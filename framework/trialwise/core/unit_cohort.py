"""From a model and subjects to the engine's input, where each unit of a subject may have its own vector."""

from functools import partial

import numpy as np

from trialwise.core.model import UnitModel
from trialwise.core.parameters import to_natural
from trialwise.core.study_cohort import StudyCohort
from trialwise.core.subject import Subject
from trialwise.inference.hierarchical.cohort import Cohort
from trialwise.inference.hierarchical.nested_estimator import NestedProblem
from trialwise.inference.unit_design import UnitDesign
from trialwise.util.arrays import Array, Likelihood


def _build_unit_likelihoods(model: UnitModel, pair: tuple[Subject, Array]) -> list[Likelihood]:
    """Return the likelihood of each unit of a subject, given the natural vectors of the units before it."""
    subject, vectors = pair
    carried = None
    likelihoods = [model.unit_likelihood(subject, 0, None, None)]
    for unit, vector in enumerate(vectors[:-1]):
        carried = model.carry(subject, unit, carried, vector, None)
        likelihoods.append(model.unit_likelihood(subject, unit + 1, carried, None))
    return likelihoods


def build_nested_problem(study: StudyCohort) -> NestedProblem:
    """Return the units of the subjects in `study.problem`, whose design must be a `UnitDesign`.

    Args:
        study: The subjects and the model.

    Returns:
        The input of `NestedEstimator`.
    """
    model = study.model
    design = study.problem.design
    assert isinstance(model, UnitModel) and isinstance(design, UnitDesign)
    subjects = [subject for index, subject in enumerate(study.subjects) if index not in study.failures]
    subject_cohort = study.problem.cohort
    likelihoods: list[Likelihood] = [np.zeros_like] * len(design.unit_subjects)
    cohort = Cohort(likelihoods, subject_cohort.transform, model.single_precision, subject_cohort.map_function)

    def set_estimates(points: Array) -> None:
        vectors = np.split(np.ascontiguousarray(to_natural(design.parameters, points)), design.first_units[1:])
        likelihoods.clear()  # This frees the old ones first.
        for part in cohort.map_function(partial(_build_unit_likelihoods, model), zip(subjects, vectors, strict=True)):
            likelihoods.extend(part)

    return NestedProblem(cohort, design, set_estimates)
