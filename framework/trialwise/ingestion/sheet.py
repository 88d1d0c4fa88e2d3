"""A grid of cells with a header, independent of the file type."""

import os
import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.util import arrays, limits, text

type Source = str | os.PathLike[str] | pd.DataFrame
type Sources = Source | Sequence[Source]

BINARY_SUFFIXES = {".xls", ".xlsx", ".xlsm", ".parquet", ".pq", ".mat"}
MAX_TITLE_ROWS = 100
UNNAMED_INDEX = "(index)"  # The title of a DataFrame's index, if it has no name and has duplicates.


@dataclass(frozen=True)
class Sheet:
    """The raw cells of a file, or of one worksheet or variable in it."""

    path: Path | None
    header: list[str]
    columns: Sequence[Any]  # Object arrays or categoricals.
    first_row: int  # The spreadsheet row number of the first row of cells.
    part: str = ""  # The name of the worksheet or variable, if the file has several.

    def __post_init__(self) -> None:
        limits.check_limit(f"columns in {self.name}", len(self.header), limits.MAX_COLUMNS)

    def __len__(self) -> int:
        return len(self.columns[0]) if len(self.columns) else 0

    @property
    def name(self) -> str:
        return f"{self.path} [{self.part}]" if self.part else str(self.path or "the table")

    @cached_property
    def keys(self) -> set[str]:
        return set(map(normalise_column_name, self.header))

    def with_column(self, title: str, cells: Any) -> Sheet:
        """Return a copy in which the column `title` holds `cells`. A string is repeated on every row."""
        cells = pd.Categorical.from_codes(np.zeros(len(self), np.int8), [cells]) if isinstance(cells, str) else cells
        key = normalise_column_name(title)
        retained = [index for index, other in enumerate(self.header) if normalise_column_name(other) != key]
        header = [*(self.header[index] for index in retained), title]
        return replace(self, header=header, columns=[*(self.columns[index] for index in retained), cells])

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, path: Path | None) -> Sheet:
        """Convert `frame`. An index level becomes a column if it has a name or has duplicates."""
        columns = [(str(name), column) for name, column in frame.items()]
        for level in map(frame.index.get_level_values, range(frame.index.nlevels)):
            title = UNNAMED_INDEX if level.name is None else str(level.name)
            if title not in dict(columns) and not (level.name is None and level.is_unique):
                columns.append((title, level))
        return cls(path, [title for title, _ in columns], [column.to_numpy(dtype=object) for _, column in columns], 1)

    @classmethod
    def from_grid(cls, grid: arrays.Array, path: Path, known_keys: Set[str], part: str) -> Sheet:
        row = find_header(grid, known_keys)
        return cls(path, list(map(text.as_text, grid[row])), list(grid[row + 1 :].T), row + 2, part)


@cache
def normalise_column_name(name: str) -> str:
    """Return `name` in lower case, without spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", text.as_text(name)).casefold()


def find_header(rows: Iterable[Iterable[object]], known_keys: Set[str]) -> int:
    """Return the index of the first non-empty row with the most `known_keys`."""
    row_keys = [
        {normalise_column_name(text.as_text(cell)[:200]).strip('"') for cell in row} - {""}
        for row in islice(rows, MAX_TITLE_ROWS)
    ]
    return max(range(len(row_keys)), key=lambda row: (len(row_keys[row] & known_keys), bool(row_keys[row])), default=0)
