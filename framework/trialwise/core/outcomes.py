"""Scoring of outcomes other than a task's `observed` fields, such as reaction times or ratings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialwise.core.problems import Problem
from trialwise.core.subject import Subject
from trialwise.util.arrays import Array
from trialwise.util.errors import InputError
from trialwise.util.hashing import compute_digest


class OutcomeSpec(NamedTuple):
    """The outcomes that a model scores. Two likelihoods are comparable only if their specs are equal."""

    names: tuple[str, ...] = ()
    """Names of fields of the task's trials, or of extra columns. If empty, the task's `observed` fields are scored."""
    together: bool = False
    """Whether a trial is scored only if all outcomes are present. Otherwise each is scored independently."""

    def __str__(self) -> str:
        return (" with " if self.together else " and ").join(self.names) or "the task's own observations"

    def probabilities(self, observed: Sequence[str], task_outputs: Sequence[str]) -> tuple[str, ...]:
        """Return the name of the model output that holds the probability of each outcome.

        `task_outputs` names the outputs for the task's `observed` fields. Any other outcome uses `p_<name>`.
        """
        output_names = dict(zip(observed, task_outputs, strict=False))
        return tuple(output_names.get(name, f"p_{name}") for name in self.names) or tuple(task_outputs)

    def of(self, subject: Subject, observed: Sequence[str]) -> Subject:
        """Return `subject` scored on these outcomes. `observed` names the rows of `subject.scored`."""
        if not self.names or isinstance(subject, OutcomeSubject):
            return subject
        fields = {**subject.columns, **subject.trials._asdict()}
        for name in self.names:
            if np.shape(fields.get(name, ())) != (subject.n_trials,) or fields[name].dtype.kind not in "if":
                raise InputError(f"The outcome {name!r} must be a numeric column that the model lists in columns=.")
        scored = np.array(
            [
                subject.scored[observed.index(name)] if name in observed else subject.usable & ~np.isnan(fields[name])
                for name in self.names
            ]
        )
        return OutcomeSubject(
            subject.id,
            subject.trials,
            subject.rows,
            scored & scored.all(axis=0) if self.together else scored,
            subject.units,
            np.array([fields[name] for name in self.names], dtype=float),
            subject.data_problems,
            covariates=subject.covariates,
            columns=subject.columns,
        )


@dataclass(frozen=True, eq=False)
class OutcomeSubject(Subject):
    values: Array
    """The observed values, with the shape (outcomes, trials)."""
    problems: list[Problem]

    @property
    def data_problems(self) -> list[Problem]:
        return self.problems

    def digest(self) -> str:
        return compute_digest(self.scored, self.values[self.scored].round(9))
