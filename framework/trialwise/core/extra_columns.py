"""Extra columns: input columns that a model requires in addition to those of its task."""

from typing import Protocol

import numpy as np

from trialwise.util.arrays import Array, Columns

EXTRA_COLUMN_PREFIX = "column:"
"""Distinguishes the name of an extra column from the task's tidy columns."""


class ColumnSource(Protocol):
    """The source table of a `Dataset`. Only `ingestion` knows its structure."""

    def __contains__(self, name: str) -> bool:
        """Return whether the table has the column `name`."""

    def read_extra_column(self, name: str) -> Array:
        """Return the column `name`, as floats if every cell is numeric and otherwise as text."""

    def has_source_name(self, name: str, source_name: str) -> bool:
        """Return whether the column `name` is read from the input column `source_name`."""


def select_extra_columns(columns: Columns, rows: Array) -> Columns:
    """Return `rows` of the extra columns in `columns`, without the name prefix.

    A column of whole numbers is cast to int64, so that a model can use it as an index.
    """
    extra_columns = {}
    for name in (name for name in columns if name.startswith(EXTRA_COLUMN_PREFIX)):
        values = columns[name][rows]
        dtype = str if values.dtype == object else np.int64 if (values % 1 == 0).all() else float
        extra_columns[name.removeprefix(EXTRA_COLUMN_PREFIX)] = values.astype(dtype)
    return extra_columns
