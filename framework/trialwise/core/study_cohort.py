"""From a model and subjects to the hierarchical engine's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from trialwise.core.model import Model
from trialwise.core.parameters import default_prior, to_natural
from trialwise.core.problems import Problem
from trialwise.core.subject import Subject
from trialwise.inference.design import Design
from trialwise.inference.hierarchical.cohort import Cohort, MapFunction, map_serially
from trialwise.inference.hierarchical.group_fit import HierarchicalProblem
from trialwise.util.arrays import Array
from trialwise.util.errors import InputError, describe_error


@dataclass(frozen=True)
class StudyCohort:
    """A study's subjects under one model. `problem` has only those with data and a likelihood that works."""

    model: Model
    subjects: Sequence[Subject]
    design: Design
    problem: HierarchicalProblem
    failures: dict[int, str | None]
    """By index, why each other subject has no likelihood, or None if they have no data."""
    is_inert: Array
    """For each entry, whether it affects no likelihood."""
    problems: tuple[Problem, ...] = ()
    """Of any approximation to the likelihoods."""

    @classmethod
    def build(
        cls,
        model: Model,
        subjects: Sequence[Subject],
        design: Design,
        random_responders: bool = False,
        map_function: MapFunction = map_serially,
    ) -> Self:
        """Build each subject's likelihood, and try it at a few ordinary vectors.

        Args:
            model: The model.
            subjects: The subjects, in the order of the design's rows.
            design: Of the group prior.
            random_responders: Whether a fit may have a class of subjects who choose at random, if the task has one.
            map_function: Such as `thread_map`, to share chunks of subjects among threads.

        Returns:
            The cohort. It raises `InputError` if no subject has a likelihood.
        """
        size = len(design.parameters)
        base = 0.2 * np.cos(np.arange(size))  # An ordinary point, at which no parameter hides another.
        vectors = default_prior(design.parameters)(base + np.vstack([np.zeros(size), np.eye(size), -np.eye(size)]))
        likelihoods = {}
        failures: dict[int, str | None] = {}
        is_inert = np.ones(size, dtype=bool)
        for index, subject in enumerate(subjects):
            if not subject.n_observations:
                failures[index] = None
                continue
            try:
                likelihood = design.likelihood(model, subject)
                values = likelihood(vectors)
                if not np.isfinite(values).any():
                    raise InputError("the likelihood is zero or not a number at ordinary values: try `trialwise check`")
            except Exception as error:  # The likelihood may be a user's code.
                failures[index] = describe_error(error)
                continue
            likelihoods[index] = likelihood
            if is_inert.any():
                is_inert &= np.isclose(values[1:], values[0], rtol=1e-12, atol=1e-10).reshape(2, size).all(axis=0)
        if not likelihoods:
            raise InputError(next(filter(None, failures.values()), "no subject has a usable trial"))
        transform = partial(to_natural, design.parameters)
        map_function = map_function if model.thread_safe or model.has_thread_safe_likelihoods else map_serially
        cohort = Cohort(list(likelihoods.values()), transform, model.single_precision, map_function)
        log_chance = np.array([subjects[index].log_chance for index in likelihoods], dtype=float)
        has_class = random_responders and np.isfinite(log_chance).all()
        problem = HierarchicalProblem(cohort, design.take(list(likelihoods)), log_chance if has_class else None)
        return cls(model, subjects, design, problem, failures, is_inert)

    def get_complete_problem(self) -> HierarchicalProblem:
        """Return `problem`, or raise `InputError` if the likelihood of a subject with data failed."""
        if cause := next(filter(None, self.failures.values()), None):
            raise InputError(cause)
        return self.problem
