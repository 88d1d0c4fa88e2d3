"""Posterior draws of each subject's parameters under a fit's group prior, for predictive checks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trialwise.analyses.analysis import Case
from trialwise.core.dataset import Dataset
from trialwise.core.model import Model
from trialwise.core.parameters import to_natural
from trialwise.core.subject_bounds import to_subject_bounds, wrap_for_fitting
from trialwise.inference.design import Design, Questions
from trialwise.parallel.executor import thread_map
from trialwise.util.arrays import Array
from trialwise.util.hashing import derive_seed
from trialwise.workflows.population import Population
from trialwise.workflows.results import Results

_DRAW_COUNT = 50
_EVIDENCE_ERROR = 0.2
_MAX_IMPORTANCE_DRAWS = 8000
_MIN_VARIANCE = 1e-6


def add_posterior_draws(
    cases: Sequence[Case], dataset: Dataset, results: Results, questions: Questions, seed: int
) -> list[Case]:
    """Return `cases` with the `draws` of each fit that has a group prior, on a task of choices."""
    if not cases or dataset.task.chance is None or results.parameters["unit"].nunique() > 1:
        return list(cases)
    draws = [_draw_vectors(fit.model, dataset, results, questions, seed) for fit in cases[0].fits]
    return [
        replace(
            case,
            fits=[replace(fit, draws=by_id.get(case.subject.id)) for fit, by_id in zip(case.fits, draws, strict=True)],
        )
        for case in cases
    ]


def _draw_vectors(
    model: Model, dataset: Dataset, results: Results, questions: Questions, seed: int
) -> dict[str, Array]:
    """Return each subject's vectors by draw, record and parameter, or nothing if `model` has no group prior."""
    from trialwise.core.level_sites import approximate_many_levels
    from trialwise.core.study_cohort import StudyCohort
    from trialwise.inference.hierarchical.importance import ImportanceSampler

    population = Population.from_results(results, model.name)
    if not (model.parameters and population.has_parameters(model.parameters)):
        return {}
    design = Design.of(questions, model.parameters, dataset.subjects)
    study = StudyCohort.build(wrap_for_fitting(model), dataset.subjects, design, map_function=thread_map)
    study = approximate_many_levels(study, seed)
    coefficients, sds, correlations = population.compute_prior(design, None)
    means = study.problem.design.matrix @ coefficients
    precision = np.linalg.inv(correlations * np.outer(sds, sds) + _MIN_VARIANCE * np.eye(len(sds)))
    rng = np.random.default_rng(derive_seed(seed, "subject draws", model.name))
    sampler = ImportanceSampler(study.problem.cohort, means, precision, rng)
    points = sampler.integrate(_EVIDENCE_ERROR, _MAX_IMPORTANCE_DRAWS, _DRAW_COUNT).points
    subjects = [subject for index, subject in enumerate(dataset.subjects) if index not in study.failures]
    draws = {}
    for subject, subject_points in zip(subjects, points, strict=True):
        natural = to_natural(design.parameters, rng.permutation(subject_points.T).astype(float))
        natural = to_subject_bounds(design.parameters, subject, natural, design.levels)
        draws[subject.id] = np.ascontiguousarray(design.by_record(subject, natural).swapaxes(0, 1))
    return draws
