"""The part of a task that defines subjects and scoring."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from trialwise.core.extra_columns import select_extra_columns
from trialwise.core.outcomes import OutcomeSpec
from trialwise.core.response_model import ResponseModel
from trialwise.core.settings import Component
from trialwise.core.subject import Episode, Subject
from trialwise.util.arrays import Array, Columns, count_rows, starts, take
from trialwise.util.errors import InputError

WITHIN = "within"
"""The name of the tidy column that holds the within-subject level. Each level has separate parameters."""
EPISODE = "episode"
"""The name of the tidy column that numbers a subject's episodes. Without it, each level is one episode."""


class HeldOutMeasure(NamedTuple):
    """Two columns of `Subject.unit_scores`, whose difference the report plots for each model."""

    column: str
    baseline: str
    label: str
    caption: str


def is_excluded(columns: Columns) -> Array:
    """Return a mask of the rows that the user excluded from scoring. Models still learn from these rows.

    Args:
        columns: Tidy columns.

    Returns:
        A boolean for each row.
    """
    return columns["excluded"] == 1 if "excluded" in columns else np.zeros(count_rows(columns), dtype=bool)


def drop_levels(columns: Columns) -> Columns:
    """Return `columns` without those that describe within-subject levels."""
    return {name: values for name, values in columns.items() if name not in (WITHIN, EPISODE)}


def encode_labels(labels: Array) -> tuple[Array, list[Any]]:
    """Return the index of each of `labels` among the distinct ones, which are in order of first occurrence."""
    is_start = starts(labels)
    indices = {label: index for index, label in enumerate(dict.fromkeys(labels[is_start].tolist()))}
    run_codes = np.array([indices[label] for label in labels[is_start].tolist()], dtype=np.int64)
    return run_codes[np.cumsum(is_start) - 1], list(indices)


class TaskSpec(Component, ABC):
    """Builds a `Subject` from tidy columns, and declares which observations are scored."""

    probabilities: tuple[str, ...]
    """The names of the outputs that every model of this task predicts."""
    observed: tuple[str, ...] = ()
    """For each name in `probabilities`, the field of a subject's trials whose probability it is."""
    events: tuple[str, ...] = ()
    """The fields that change from trial to trial, in the order in which a model may learn of them."""
    chance: float | None = None
    """The probability of an observation under random choice, or None if the observations are not choices."""
    reruns_models: bool = True
    """Whether simulating one subject calls a model's `predict` many times, so that a loop is worth compiling."""
    held_out_measure: HeldOutMeasure | None = None
    """The measure of prediction on held-out trials, for a task that has them."""
    outcomes: OutcomeSpec = OutcomeSpec()
    """The outcomes that the models of a fit score. The default is the `observed` fields."""
    response_models: Mapping[str, ResponseModel] = {}
    """The available response models by name, which the registry sets. A task may offer them through a setting."""

    def n_options(self, subject: Subject) -> int:
        """Return the number of values that an observation can take. They are indexed from 0.

        Args:
            subject: One subject's trials.

        Returns:
            The number of options.
        """
        if self.chance is None:
            raise InputError(f"The task {self.name} must set `chance` or define `n_options`.")
        return round(1 / self.chance)

    def options(self, subject: Subject, trial: int) -> Sequence[int]:
        """Return the options that are available on `trial`.

        Args:
            subject: One subject's trials.
            trial: The trial, indexed from 0.

        Returns:
            The option indices.
        """
        return range(self.n_options(subject))

    def log_chance(self, subject: Subject) -> float:
        """Return the log likelihood of `subject` under random choice.

        Args:
            subject: One subject's trials.

        Returns:
            The sum over the subject's scored observations.
        """
        return float(subject.n_observations * np.log(self.chance or np.nan))

    @abstractmethod
    def subject(self, id: str, columns: Columns, rows: Array) -> Subject:
        """Build a `Subject` from one subject's tidy columns.

        Args:
            id: The subject's id.
            columns: The subject's part of the tidy columns.
            rows: For each of those rows, its index in the dataset.

        Returns:
            The subject, as passed to a model.
        """

    def scored_subject(self, id: str, columns: Columns, rows: Array) -> Subject:
        """Call `subject`, then add extra columns and within-subject records, and apply `outcomes` and exclusions.

        Args:
            id: The subject's id.
            columns: The subject's part of the tidy columns.
            rows: For each of those rows, its index in the dataset.

        Returns:
            The subject, ready to fit.
        """
        subject = self.subject(id, columns, rows)
        if extra_columns := select_extra_columns(columns, np.searchsorted(rows, subject.rows)):
            subject = replace(subject, columns=extra_columns)
        subject = self.outcomes.of(subject, self.observed)
        if WITHIN in columns:
            subject = self._add_levels(subject, columns, rows)
        if "excluded" not in columns:
            return subject
        excluded_mask = np.isin(subject.rows, rows[is_excluded(columns)])
        return replace(subject, scored=subject.scored & ~excluded_mask)

    def _add_levels(self, subject: Subject, columns: Columns, rows: Array) -> Subject:
        """Return `subject` with its `records` and `episodes`."""
        data_columns = drop_levels(columns)
        codes, levels = encode_labels(columns[WITHIN])
        parts: dict[bytes, Subject] = {}  # An episode is often a whole record.

        def build_part(indices: Array) -> Subject:
            if indices.tobytes() not in parts:
                parts[indices.tobytes()] = self.scored_subject(subject.id, take(data_columns, indices), rows[indices])
            return parts[indices.tobytes()]

        records = {level: build_part(np.flatnonzero(codes == code)) for code, level in enumerate(levels)}
        episode_numbers = columns.get(EPISODE, codes)
        episodes = []
        for number in np.unique(episode_numbers):
            indices = np.flatnonzero(episode_numbers == number)
            part = build_part(indices)
            level_indices, record_indices = encode_labels(codes[np.searchsorted(rows, part.rows)])
            episodes.append(Episode(part, indices, np.array(record_indices or codes[indices[:1]]), level_indices))
        return replace(subject, records=records, episodes=tuple(episodes))

    def scoring(self, outcomes: OutcomeSpec) -> Self:
        """Return a copy of the task whose subjects are scored on `outcomes`.

        Args:
            outcomes: What the models score.

        Returns:
            The copy.
        """
        task = copy.copy(self)
        task.outcomes = outcomes
        return task
