"""A study's trials, validated."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.extra_columns import EXTRA_COLUMN_PREFIX, ColumnSource
from trialwise.core.model import Model
from trialwise.core.subject import Subject
from trialwise.core.task_spec import TaskSpec
from trialwise.util.arrays import Array, Columns, runs
from trialwise.util.errors import InputError, short_list
from trialwise.util.hashing import compute_stream_digest
from trialwise.util.text import as_text


@dataclass(frozen=True, eq=False, repr=False)
class Dataset[TaskType: TaskSpec = Any]:
    """Validated trials, sorted by subject and time, and their task with its settings resolved."""

    task: TaskType
    columns: Columns
    """`subject`, `session`, the task's own columns, `excluded` if any row is, and `row`: the position in the input."""
    notes: list[str] = field(default_factory=list)
    """Messages that describe how the input was interpreted."""
    covariates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each subject, their row of the subjects table. A column of the trials may map each level to its value."""

    files: tuple[Path, ...] = ()
    group: str | None = None
    """The column of the subjects table that assigns each subject to a group."""
    unused: tuple[str, ...] = ()
    """The input columns that were not read."""
    source: ColumnSource | None = None
    """The input rows in the order of `columns`, from which `with_columns` reads extra columns."""

    @property
    def groups(self) -> dict[str, str]:
        """The group of each subject id. Empty if `group` is None."""
        return {id: as_text(row[self.group]) for id, row in self.covariates.items()} if self.group else {}

    @property
    def account(self) -> list[str]:
        """The `notes`, followed by a message that lists the `unused` columns."""
        return [*self.notes, f"Columns not used: {short_list(self.unused, 200)}."] if self.unused else self.notes

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns)

    @cached_property
    def spans(self) -> dict[str, slice]:
        """The slice of rows of each subject id."""
        ids = self.columns["subject"]
        return {str(ids[span.start]): span for span in runs(ids)}

    def columns_of(self, subject: str) -> Columns:
        """Return a copy of the tidy columns of the subject whose id is `subject`."""
        return {name: values[self.spans[subject]].copy() for name, values in self.columns.items()}

    @cached_property
    def subjects(self) -> tuple[Subject, ...]:
        return tuple(map(self.build_subject, self.spans))

    def build_subject(self, id: str) -> Subject:
        """Return a new copy of the subject whose id is `id`. Unlike `subjects`, it is not cached."""
        task = self.task
        subject = task.scored_subject(id, self.columns_of(id), np.arange(self.spans[id].start, self.spans[id].stop))
        has_chance = task.chance is not None and not task.outcomes.names
        log_chance = task.log_chance(subject) if has_chance else None
        return replace(subject, covariates=self.covariates.get(id, {}), log_chance=log_chance)

    def with_covariates(self, names: Collection[str]) -> Dataset:
        """Return the dataset with only the covariates in `names` and the `group` column.

        Other covariates may be personal data, and must not be saved to a result directory.
        """
        if not self.covariates:
            return self
        requested = {name.casefold() for name in (*names, self.group) if name}
        if not requested:
            return replace(self, covariates={})
        covariates = {
            id: {name: row[name] for name in sorted(row) if name.casefold() in requested}
            for id, row in self.covariates.items()
        }
        return replace(self, covariates=covariates)

    def with_columns(self, names: Iterable[str]) -> Dataset:
        """Return the dataset with the input columns in `names` added as extra columns."""
        new_names = [name for name in dict.fromkeys(names) if EXTRA_COLUMN_PREFIX + name not in self.columns]
        if not new_names:
            return self
        source = self.source
        if source is None:
            raise InputError(f"The saved dataset has no column {new_names[0]!r}. Read the original data files instead.")
        columns = self.columns | {EXTRA_COLUMN_PREFIX + name: source.read_extra_column(name) for name in new_names}
        unused = tuple(
            column for column in self.unused if not any(source.has_source_name(name, column) for name in new_names)
        )
        return replace(self, columns=columns, unused=unused, notes=[*self.notes, f"Also read: {', '.join(new_names)}."])

    def for_models(self, models: Sequence[Model]) -> Dataset:
        """Return the dataset with the extra columns and the `outcomes` of `models`, which must share their outcomes."""
        model_by_outcomes = {model.outcomes: model.name for model in models}
        if len(model_by_outcomes) > 1:
            first, second, *_ = model_by_outcomes
            raise InputError(
                f"{model_by_outcomes[first]} scores {first}, and {model_by_outcomes[second]} scores {second}, "
                "so they cannot be ranked together. Fit them to separate output directories."
            )
        [outcomes] = model_by_outcomes
        dataset = self.with_columns(name for model in models for name in model.columns)
        return dataset if outcomes == self.task.outcomes else replace(dataset, task=self.task.scoring(outcomes))

    def require_observations(self) -> None:
        """Raise `InputError` if no subject has a scored observation."""
        if not any(subject.n_observations for subject in self.subjects):
            raise InputError(f"No trial can be scored: every observation is missing or excluded.\n{self}")

    def column_digest(self, name: str) -> str:
        """Return a digest of the values of the extra column `name`."""
        return _compute_columns_digest([self.columns[EXTRA_COLUMN_PREFIX + name]])

    def ready(self, model: Model, settings: Mapping[str, Any]) -> Model:
        """Return `model` configured with `settings` and prepared for this dataset.

        Raises `InputError` if a subject's data do not meet the model's requirements.
        """
        for subject in self.subjects:
            if subject.n_trials and (requirement := model.lacks(subject)):
                raise InputError(
                    f"{model.family} needs {requirement}, which the data of subject {subject.id} do not have."
                )
        return model.configured(settings).prepared(self.task, self.subjects[0])

    @cached_property
    def digest(self) -> str:
        """A digest of the trials, task name and covariates. File layout and extra columns do not affect it."""
        names = sorted(name for name in self.columns if name != "row" and not name.startswith(EXTRA_COLUMN_PREFIX))
        return _compute_columns_digest([self.columns[name] for name in names], self.task.name, self.covariates)

    def __repr__(self) -> str:
        return "\n".join(self.account) or f"<Dataset of {len(self.spans)} subjects>"


def _as_floats(values: Array) -> Array:
    """Return `values` as floats. NaN, whose bit pattern can vary, becomes -inf."""
    floats = np.asarray(values, float)
    return floats if np.isfinite(floats).all() else np.nan_to_num(floats, nan=-np.inf)


def _compute_columns_digest(columns: list[Array], *metadata: object) -> str:
    parts = ("\0".join(values.tolist()) if values.dtype == object else _as_floats(values) for values in columns)
    return compute_stream_digest(chain(metadata, parts))
