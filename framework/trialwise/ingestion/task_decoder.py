"""The part of a task that decodes a table."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from trialwise.core.task_spec import TaskSpec
from trialwise.ingestion.roles import Role
from trialwise.ingestion.table import Table
from trialwise.util.arrays import Array, Columns


@dataclass(frozen=True)
class Tidy:
    """The result of decoding an input table with `Task.tidy`."""

    columns: Columns
    """One array per column, a value for every row, in the task's own coding."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user that report every inference and omission."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The inferred values of settings that the user did not set."""


class TaskDecoder(TaskSpec):
    """Declares the input columns of a task, and converts them to tidy columns."""

    required: tuple[str, ...]
    """The columns by which the task is recognised. `subject`, `session` and `trial` are read for every task."""
    optional: tuple[str, ...] = ()
    counters: tuple[str, ...] = ("trial",)
    """The columns that order trials within a session, outermost first."""
    layouts: Mapping[str, Mapping[str, str]] = {}
    """Known file layouts by name. Each maps canonical column names to source column names."""
    usual_names: Mapping[str, tuple[str, ...]] = {}
    """Aliases of each canonical column name. An alias is used, and reported, if the canonical name is absent."""
    column_roles: Mapping[str, Role] = {}  # The built-in tasks' usual names, with tests of the columns' values.

    def missing(self, table: Table) -> list[str]:
        """Return the `required` columns that `table` lacks.

        Args:
            table: The user's rows.

        Returns:
            The canonical column names.
        """
        return [name for name in self.required if name not in table]

    def without_choices(self) -> Self:
        """Return a task that requires no column of choices, for models that score only other outcomes.

        Returns:
            A copy with fewer `required` columns, or this task if it always needs choices.
        """
        return self

    @abstractmethod
    def tidy(self, table: Table, order: Columns) -> Tidy:
        """Validate and recode a sorted table.

        Args:
            table: The user's rows.
            order: The subject, session and counter columns of `table`.

        Returns:
            The tidy columns, notes for the user, and inferred settings.
        """

    def check_unused_columns(self, table: Table, columns: Columns, titles: Sequence[str]) -> None:
        """Raise `InputError` if a column that was not read changes the meaning of the trials.

        Args:
            table: The user's rows, sorted. Of a large study, only the first rows.
            columns: The tidy columns of those rows.
            titles: The names of the columns that were not read.
        """

    def one_row_each(self, table: Table, chosen_by: Sequence[str], notes: list[str]) -> Table:
        """Reduce a `table` with one row per stage or key press to one row per trial.

        Args:
            table: The input rows.
            chosen_by: The columns in the user's row filters. Leave selection by these columns to the filters.
            notes: A list to which messages for the user are appended.

        Returns:
            This table, or one with fewer rows.
        """
        return table

    def repeats_a_trial(self, table: Table) -> Array:
        """Flag the rows of an unsorted `table` that appear to share a trial with an adjacent row. Used by `--keep`.

        Args:
            table: The user's rows.

        Returns:
            A boolean for each row.
        """
        return np.zeros(len(table), dtype=bool)
