"""The array types used throughout, and small operations on columns of trials."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

type Columns = dict[str, Any]
"""A table as plain columns of equal length, which is far cheaper to build than a DataFrame."""

type Likelihood = Callable[[Array], Array]
"""Maps a batch of parameter vectors, one per row, to the log likelihood of each."""


def count_rows(table: Columns) -> int:
    return len(next(iter(table.values())))


def take(table: Columns, rows: Array | slice) -> Columns:
    """Select `rows` from every column of `table`.

    Args:
        table: `Columns`.
        rows: Indices, a boolean mask or a slice.

    Returns:
        A table of those rows.
    """
    return {name: values[rows] for name, values in table.items()}


def starts(*keys: Array) -> Array:
    """Return a mask that is true on the first row, and wherever any of `keys` differs from the previous row.

    Args:
        keys: Arrays of one length.

    Returns:
        A boolean for each row.
    """
    changed = np.zeros(len(keys[0]), dtype=bool)
    changed[:1] = True
    for key in keys:
        if key.dtype == object:  # Comparing objects is slow, so only rows whose references differ are compared.
            references = np.frombuffer(np.ascontiguousarray(key).data, np.intp)
            rows = np.flatnonzero(references[1:] != references[:-1]) + 1
            changed[rows] |= key[rows] != key[rows - 1]
        else:
            changed[1:] |= key[1:] != key[:-1]
    return changed


def runs(*keys: Array) -> list[slice]:
    """Return the maximal runs of consecutive rows in which all `keys` are constant.

    Args:
        keys: Arrays of one length.

    Returns:
        A slice for each run.
    """
    edges = [*np.flatnonzero(starts(*keys)).tolist(), len(keys[0])]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def skips(numbers: Array, restart: Array) -> Array:
    """Return a mask of the rows where `numbers` increases by more than both 1 and its smallest positive step.

    Args:
        numbers: A counter, such as the trial number.
        restart: A mask of the rows where the counter may restart, which are never flagged.

    Returns:
        A boolean for each row.
    """
    steps = np.where(restart, 0, np.diff(numbers, prepend=0.0))
    return steps > max(steps[steps > 0].min(initial=np.inf), 1)


def lagged(values: Array, by: int = 1, fill: Any = -1) -> Array:
    """Return `values` shifted forward by `by` rows.

    Args:
        values: An array.
        by: The lag, in rows.
        fill: The value of the first `by` rows.

    Returns:
        An array of the same length.
    """
    shifted = np.full_like(values, fill)
    shifted[by:] = values[: max(len(values) - by, 0)]
    return shifted


def stack(tables: Iterable[Columns]) -> Columns:
    """Concatenate the rows of `tables`, which must have the same columns.

    Args:
        tables: Any number of `Columns`.

    Returns:
        One table.
    """
    table_list = list(tables)
    return {
        name: np.concatenate([table[name] for table in table_list]) for name in (table_list[0] if table_list else ())
    }


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Columns:
    """Convert `rows` to columns. A key that a row lacks gives None.

    Args:
        rows: A mapping for each row.

    Returns:
        The columns.
    """
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
