"""A Gaussian approximation to the likelihoods of a design with many within-subject levels.

The efficiency of importance sampling falls geometrically with a subject's number of entries. But the likelihood is a
product over episodes, so expectation propagation can sample each factor apart, in time linear in their number.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trialwise.core.parameters import to_natural
from trialwise.core.problems import Problem
from trialwise.core.study_cohort import StudyCohort
from trialwise.core.subject import Episode, Subject
from trialwise.inference.design import Design
from trialwise.inference.hierarchical.cohort import Cohort, GaussianCohort
from trialwise.inference.hierarchical.nested_estimator import NestedEstimator, NestedProblem
from trialwise.inference.unit_design import UnitDesign
from trialwise.util.arrays import Array, Likelihood

_MAX_JOINT_FACTORS = 4
"""It does not depend on the model, so that all models of a ranking are fitted by one method."""
_APPROXIMATED = Problem(
    "each episode's likelihood is approximated by a Gaussian",
    "note",
    "There are too many levels to sample together. The stated errors of the evidence leave this approximation out.",
)
_NOT_CONVERGED = Problem(
    "expectation propagation over the levels did not converge", "warning", "Let fewer parameters vary, with varying."
)


class _Factor(NamedTuple):
    """A subject's episodes that share their levels."""

    subject: Subject
    entries: Array


def _list_factors(design: Design, subject: Subject) -> list[_Factor]:
    entries = design.by_record(subject, np.arange(len(design.levels)))
    groups: dict[tuple[int, ...], list[Episode]] = {}
    for episode in subject.episodes:
        if episode.subject.n_observations:
            groups.setdefault(tuple(np.unique(entries[episode.record_indices])), []).append(episode)
    return [_Factor(replace(subject, episodes=tuple(group)), np.array(key)) for key, group in groups.items()]


def _build_factor_likelihood(study: StudyCohort, factor: _Factor) -> Likelihood:
    likelihood = study.design.likelihood(study.model, factor.subject)
    columns = np.zeros(len(study.design.levels), dtype=np.int64)  # The likelihood does not read the other entries.
    columns[factor.entries] = np.arange(len(factor.entries))
    return lambda vectors: likelihood(vectors.T[columns].T)


def _build_factor_problem(study: StudyCohort, factors: list[list[_Factor]]) -> NestedProblem:
    """Return a problem in which each subject's `factors` are their units."""
    design = study.problem.design
    first_entries = factors[0][0].entries
    parameters = tuple(design.parameters[entry] for entry in first_entries)
    matrices = tuple(
        rows[[factor.entries for factor in subject_factors]]
        for rows, subject_factors in zip(design.matrix, factors, strict=True)
    )
    unit_design = UnitDesign(
        np.array([matrix.mean(axis=0) for matrix in matrices]),
        parameters,
        ("",) * len(parameters),
        np.arange(len(parameters)),
        np.searchsorted(first_entries, design.owners),
        design.terms,
        design.term_loadings,
        unit_matrices=matrices,
    )
    cohort = Cohort(
        [_build_factor_likelihood(study, factor) for subject_factors in factors for factor in subject_factors],
        lambda points: to_natural(parameters, points),
        study.model.single_precision,
        study.problem.cohort.map_function,
    )
    return NestedProblem(cohort, unit_design, lambda points: None)


def approximate_many_levels(study: StudyCohort, seed: int) -> StudyCohort:
    """Replace the likelihoods of a design that has too many within-subject levels to sample together.

    Args:
        study: The subjects and the model.
        seed: The random seed.

    Returns:
        A copy whose `problem` has Gaussian likelihoods. It is `study` itself if the design is small, or if its
        episodes do not divide every subject's levels into sets of one size.
    """
    size = len(study.design.levels)
    if not any(study.design.levels):
        return study
    subjects = [subject for index, subject in enumerate(study.subjects) if index not in study.failures]
    factors = [_list_factors(study.design, subject) for subject in subjects]
    is_small = max(map(len, factors)) <= _MAX_JOINT_FACTORS
    if is_small or len({len(factor.entries) for subject_factors in factors for factor in subject_factors}) > 1:
        return study
    estimator = NestedEstimator()
    search = estimator.find_best_mode(_build_factor_problem(study, factors), seed)
    sites = search.mode.sites
    shifts = np.zeros((len(subjects), size))
    precisions = np.zeros((len(subjects), size, size))
    owners = search.mode.design.unit_subjects
    entries = np.array([factor.entries for subject_factors in factors for factor in subject_factors])
    np.add.at(shifts, (owners[:, None], entries), sites.shifts)
    np.add.at(precisions, (owners[:, None, None], entries[:, :, None], entries[:, None]), sites.precisions)
    constants = np.bincount(owners, estimator.sample_units(search)[1])
    problem = study.problem._replace(
        cohort=GaussianCohort(constants, shifts, precisions, study.problem.cohort.map_function)
    )
    return replace(study, problem=problem, problems=(_APPROXIMATED if search.converged else _NOT_CONVERGED,))
