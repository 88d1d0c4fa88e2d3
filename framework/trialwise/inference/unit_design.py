"""The design of a group prior whose means may depend on the session, for a fitter that gives each unit a vector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trialwise.inference.design import Design, Questions
from trialwise.util.arrays import Array

SESSION = "session"


class _SessionRecords(NamedTuple):
    """A subject with a record for each session."""

    id: str
    covariates: Mapping[str, Any]
    records: Mapping[str, Any]
    n_observations: int


@dataclass(frozen=True)
class UnitDesign(Design):
    """Subject i's units have the means `unit_matrices[i] @ coefficients`, and `matrix[i]` is their average."""

    unit_matrices: tuple[Array, ...] = ()

    def take(self, subjects: Sequence[int] | Array) -> Design:
        unit_matrices = tuple(self.unit_matrices[index] for index in subjects)
        return replace(super().take(subjects), unit_matrices=unit_matrices)  # type: ignore[call-arg]

    @cached_property
    def unit_matrix(self) -> Array:
        """By unit, parameter and coefficient, with each subject's units adjacent."""
        return np.concatenate(self.unit_matrices)

    @cached_property
    def unit_subjects(self) -> Array:
        """The index of each unit's subject."""
        return np.repeat(np.arange(len(self.matrix)), list(map(len, self.unit_matrices)))

    @cached_property
    def first_units(self) -> Array:
        """The index of each subject's first unit."""
        return np.searchsorted(self.unit_subjects, np.arange(len(self.matrix)))


def _build_session_records(subject: Any) -> _SessionRecords:
    counts = dict.fromkeys(subject.unit_sessions, 0)
    for session, unit in zip(subject.unit_sessions, subject.units, strict=True):
        counts[session] += int(subject.scored[:, unit].sum())
    records = {session: _SessionRecords(subject.id, {}, {}, count) for session, count in counts.items()}
    return _SessionRecords(subject.id, subject.covariates, records, subject.n_observations)


def build_session_design(
    questions: Questions, parameters: Sequence[Any], subjects: Sequence[Any], by_unit: bool, is_checked: bool
) -> Design:
    """Build the design of `questions`, whose formulas may use `session`.

    With `by_unit` it is a `UnitDesign`. Otherwise a subject has one vector, and terms that vary within subjects are
    left out. With `is_checked`, it raises `InputError` unless the data identify every term.
    """
    records = list(map(_build_session_records, subjects))
    design = Design.of(questions._replace(within=SESSION, varying=() if by_unit else ("",)), parameters, records)
    if is_checked:
        design.require_estimable(records)
    if not by_unit:
        return design
    unit_matrices = tuple(
        rows[np.array([design.entries_at(session) for session in subject.unit_sessions])]
        for subject, rows in zip(subjects, design.matrix, strict=True)
    )
    size = len(parameters)
    return UnitDesign(
        np.array([matrices.mean(axis=0) for matrices in unit_matrices]),
        tuple(parameters),
        ("",) * size,
        np.arange(size),
        design.blocks[design.owners],
        design.terms,
        design.term_loadings,
        design.stratum_labels,
        design.stratum_indices,
        design.conditions,
        unit_matrices,
    )
