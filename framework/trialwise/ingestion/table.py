"""The input rows of any number of files, readable as labels or numbers and traceable to their source."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trialwise.ingestion.sheet import Sheet, normalise_column_name
from trialwise.util.arrays import Array
from trialwise.util.errors import InputError, unknown
from trialwise.util.text import as_text, get_natural_sort_key

IGNORED = "\0"  # The alias of a column that must not be read.
# The missing-value codes of all tasks. `remove_miss_codes` tests them in this order, the least ambiguous first.
MISS_CODES = (
    *("timeout", "timed out", "too slow", "too_slow", "miss", "missed"),
    *("-9999", "-999", "-99", "-9", "99999", "9999", "999", "99"),
    *("none", "no response", "no_response", "noresponse", "-1", "9", "0"),
)
# Spellings of a blank cell and of a boolean.
_SYNONYMS = dict.fromkeys(("na", "n/a", "#n/a", "<na>", "nan", "null", ".", "-", "[]"), "") | {
    "true": "1",
    "false": "0",
}
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?")
_DECIMAL_COMMA = re.compile(r"-?(0,[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,}))")
_GROUPED_NUMBER = {  # By thousands separator.
    mark: re.compile(rf"[+-]?[1-9][0-9]{{0,2}}([{mark}][0-9]{{3}})+([{decimal}][0-9]+)?")
    for mark, decimal in (",.", ".,")
}
_SPREADSHEET_ERRORS = {
    "#DIV/0!",
    "#REF!",
    "#VALUE!",
    "#NAME?",
    "#NUM!",
    "#NULL!",
    "#SPILL!",
    "#CALC!",
    "#UNCALCULATED!",
}


def as_label(cell: object) -> str:
    """Return one spelling for equivalent cells, such as `1`, `1.0` and `TRUE`, or `Left` and `left `."""
    text = as_text(cell).casefold().replace("\N{MINUS SIGN}", "-")
    return as_text(float(text.replace(",", "."))) if is_number(text) else _SYNONYMS.get(text, text)


def is_number(label: str) -> bool:
    return _NUMBER.fullmatch(label) is not None


def sort_labels(labels: set[str]) -> list[str]:
    return sorted(labels, key=float if all(map(is_number, labels)) else get_natural_sort_key)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Labels:
    """A column as `codes` into its distinct `values`, which are sorted. The code -1 is missing."""

    codes: Array
    values: list[str]
    spellings: Mapping[str, str] = field(default_factory=dict)

    @property
    def counts(self) -> Array:
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def only(self, rows: Array) -> Labels:
        """Return labels that are missing outside the mask `rows`, without the values that then do not occur."""
        masked = replace(self, codes=np.where(rows, self.codes, -1))
        return masked.without(*(value for value, count in zip(self.values, masked.counts, strict=True) if not count))

    def without(self, *values: str) -> Labels:
        removed = set(values)
        retained = [value for value in self.values if value not in removed]
        return self if retained == self.values else self.recode(retained)

    def recode(self, values: Sequence[str]) -> Labels:
        """Return codes into `values`. Any other value becomes missing."""
        indices = {value: index for index, value in enumerate(values) if value}
        mapping = np.array([indices.get(value, -1) for value in [*self.values, ""]])
        return Labels(mapping.take(self.codes), list(values), self.spellings)

    @property
    def as_typed(self) -> list[str]:
        """The `values` in their first spelling in the input."""
        return [self.spellings.get(value, value) for value in self.values]

    def text(self) -> Array:
        return np.array([*self.values, ""], dtype=object).take(self.codes)

    def first(self, value: str) -> int:
        return int(np.argmax(self.codes == self.values.index(value)))


@dataclass(frozen=True)
class Table:
    """Rows of several sheets, with columns that are addressed by canonical name.

    `rows` are indices into the concatenated `sheets`, and `aliases` maps canonical names to source titles.
    `read_keys` collects the normalised titles that have been read, and is shared by the tables derived from this one.
    """

    sheets: Sequence[Sheet]
    rows: Array
    aliases: Mapping[str, str]
    decimal_mark: str | None = None
    rejects_errors: bool = True  # Whether reading a cell such as #DIV/0! raises `InputError`.
    read_keys: set[str] = field(default_factory=set)
    _cache: dict[str, tuple[Array, Array]] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, sheets: Sequence[Sheet], decimal_mark: str | None = None) -> Table:
        """Return a table of every row of `sheets` that is neither empty nor a repeated header."""
        masks = []
        for sheet in sheets:
            rows = np.arange(len(sheet))
            for title, column in zip(sheet.header, sheet.columns, strict=True):
                if len(rows):
                    codes, cells = _factorise_cells(column if len(rows) == len(sheet) else column[rows])
                    rows = rows[np.array([as_text(cell) in ("", as_text(title)) for cell in cells])[codes]]
            if len(rows) == len(sheet):
                raise InputError(f"{sheet.name} is empty: it has no rows under its header.")
            masks.append(np.bincount(rows, minlength=len(sheet)) == 0)
        return cls(sheets, np.flatnonzero(np.concatenate(masks)), {}, decimal_mark)

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return any(self.position(sheet, name) is not None for sheet in self.sheets)

    def take(self, rows: Array) -> Table:
        selected = self.rows[rows]
        return self if np.array_equal(selected, self.rows) else replace(self, rows=selected)

    def renamed(self, aliases: Mapping[str, str]) -> Table:
        return replace(self, aliases={**self.aliases, **aliases})

    @property
    def untracked(self) -> Table:
        """A copy whose reads do not mark a column as used, and accept spreadsheet errors."""
        return replace(self, read_keys=set(), rejects_errors=False)

    @cached_property
    def shared_titles(self) -> list[str]:
        """The source titles that occur exactly once in the first sheet, and in every other sheet too."""
        keys = pd.Index(map(normalise_column_name, self.sheets[0].header))
        shared_keys = set(keys.drop_duplicates(keep=False)).intersection(*(sheet.keys for sheet in self.sheets)) - {""}
        return [title.strip() for title in self.sheets[0].header if normalise_column_name(title) in shared_keys]

    def title(self, name: str) -> str:
        """Return the source title of the column `name`."""
        return self.aliases.get(name, name)

    def position(self, sheet: Sheet, name: str) -> int | None:
        key = normalise_column_name(self.title(name))
        if key not in sheet.keys:
            return None
        indices = [index for index, title in enumerate(sheet.header) if normalise_column_name(title) == key]
        indices = [i for i in indices if sheet.header[i].strip().casefold() == self.title(name).casefold()] or indices
        if len(indices) > 1:
            raise InputError(f"{sheet.name} has {len(indices)} columns named {self.title(name)!r}. Rename all but one.")
        return indices[0]

    @cached_property
    def _offsets(self) -> Array:
        return np.cumsum([0, *map(len, self.sheets)])

    @cached_property
    def _has_all_rows(self) -> bool:
        return len(self) == self._offsets[-1] and bool((self.rows[1:] > self.rows[:-1]).all())

    @cached_property
    def sheet_numbers(self) -> Array:
        """The index of each row's sheet."""
        return np.repeat(np.arange(len(self.sheets)), np.diff(self._offsets))[self.rows]

    def place(self, row: int) -> str:
        index = self.sheet_numbers[row]
        return f"{self.sheets[index].name}, row {self.rows[row] - self._offsets[index] + self.sheets[index].first_row}"

    def error(self, row: int, message: str) -> InputError:
        """Return an error whose `message` is prefixed with the file and row number of `row`."""
        return InputError(f"{self.place(row)}: {message}")

    def refuse(self, faulty: Array, message: str) -> None:
        """Raise `InputError` for the first row of the mask `faulty`, if there is one."""
        if faulty.any():
            raise self.error(int(faulty.argmax()), message)

    def require(self, name: str, present: Array) -> None:
        self.refuse(~present, f"the column {self.title(name)!r} is blank. Fill it in, or remove the row.")

    def cells(self, name: str, otherwise: Callable[[Sheet], str] | None = None) -> Array:
        """Return the raw cells of the column `name`. `otherwise` gives the value for a sheet that lacks it."""
        codes, cells = self._read_column(name, otherwise)
        return cells.take(codes)

    def with_column(self, name: str, cells: Array) -> Table:
        """Return a copy in which the column `name` holds `cells`, one per row."""
        all_cells = np.full(self._offsets[-1], None)
        all_cells[self.rows] = cells
        return self.with_sheet_columns(name, np.split(all_cells, self._offsets[1:-1]))

    def with_sheet_columns(self, name: str, columns: Sequence[Any]) -> Table:
        """Return a copy in which the column `name` holds `columns`: an array or one string for each sheet."""
        sheets = [sheet.with_column(name, cells) for sheet, cells in zip(self.sheets, columns, strict=True)]
        return replace(self, sheets=sheets, aliases={**self.aliases, name: name}, _cache={})

    def _get_sheet_column(self, sheet: Sheet, name: str, otherwise: Callable[[Sheet], str] | None) -> Any:
        if (index := self.position(sheet, name)) is not None:
            return sheet.columns[index]
        if otherwise is not None:
            return np.full(len(sheet), otherwise(sheet), dtype=object)
        remedy = "select the sheets that do with --set sheets=A,B" if sheet.part else "move it"
        hint = f" Other files have it. If this one holds no trials, {remedy}." if name in self else ""
        raise InputError(f"{sheet.name} has no column {self.title(name)!r}. It has {', '.join(sheet.header)}.{hint}")

    def _read_column(self, name: str, otherwise: Callable[[Sheet], str] | None = None) -> tuple[Array, Array]:
        """Return a code for each row, and the distinct cells that the codes index."""
        title = self.title(name)
        self.read_keys.add(normalise_column_name(title))
        cache = {} if otherwise else self._cache
        if title not in cache:
            parts = [self._get_sheet_column(sheet, name, otherwise) for sheet in self.sheets]
            column = parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=object)
            cache[title] = _drop_unused_cells(*_factorise_cells(column))
        codes, cells = cache[title]
        if not self._has_all_rows:
            codes, cells = _drop_unused_cells(codes[self.rows], cells)
        for error in sorted(_SPREADSHEET_ERRORS.intersection(cells if self.rejects_errors else ())):
            self.refuse((cells == error)[codes], f"the column {title!r} holds {error}. Correct or recalculate it.")
        if mark := {".": ",", ",": "."}.get(self.decimal_mark or ""):
            ungrouped = (cell.replace(mark, "") if _is_grouped(cell, mark) else cell for cell in cells)
            cells = np.fromiter(ungrouped, object)
        return codes, cells

    def flags(self, name: str) -> Array | None:
        """Return a mask of the rows where `name` is true, or None if it is absent or is not boolean."""
        if name not in self or {*self.untracked.labels(name).values} - {"0", "1", "no", "yes", "n", "y", "f", "t"}:
            return None
        return self.labels(name).recode(["1", "yes", "y", "t"]).codes >= 0

    def labels(self, name: str, literal: Sequence[str] = ()) -> Labels:
        """Return the column `name`, ignoring letter case and number format. A cell in `literal` is never missing."""
        codes, cells = self._read_column(name)
        texts = ["null" if cell is None else as_text(cell).casefold() for cell in cells]
        labels = [text if text in literal else as_label(cell) for text, cell in zip(texts, cells, strict=True)]
        spellings = dict(zip(labels[::-1], map(as_text, cells[::-1]), strict=True))
        return Labels(codes, labels, spellings).recode(sort_labels(set(labels) - {""}))

    def names(self, name: str, otherwise: Callable[[Sheet], str] | None = None) -> Labels:
        """Return the column `name` as ids, which keep their spelling."""
        codes, cells = self._read_column(name, otherwise)
        ids = list(map(as_text, cells))
        return Labels(codes, ids).recode(sorted(set(ids) - {""}, key=get_natural_sort_key))

    def numbers(self, name: str, strict: bool = True) -> Array:
        """Return the column `name` as floats, with NaN where it is missing. Other text is NaN unless `strict`."""
        codes, cells = self._read_column(name)
        values = np.array(list(map(_parse_number, cells)), dtype=float)
        is_invalid = np.abs(values) > 1e100  # Larger values would overflow in later arithmetic.
        if strict and not self.decimal_mark:
            self._reject_ambiguous_marks(name, codes, cells, values)
        if strict and is_invalid.any():
            row = int(is_invalid[codes].argmax())
            problem = f"{as_text(cells[codes[row]])!r} in the column {self.title(name)!r} is not a number."
            raise self.error(row, f"{problem} Correct it, or leave the cell blank.")
        return np.where(is_invalid, np.nan, values).take(codes)

    def _reject_ambiguous_marks(self, name: str, codes: Array, cells: Array, values: Array) -> None:
        """Raise `InputError` if every comma, or every point, in `cells` could be a thousands separator."""
        for mark in ",.":
            has_mark = np.array([isinstance(cell, str) and mark in cell for cell in cells], dtype=bool)
            if not has_mark.any() or not all(_is_grouped(cell, mark) for cell in cells[has_mark]):
                continue
            integers = np.abs(values[~has_mark & np.isfinite(values)])
            samples = (as_text(cell) for column in self.sheets[0].columns for cell in column[:200])
            if (len(integers) and np.median(integers) >= 100) or (
                mark == "," and not any(map(_DECIMAL_COMMA.fullmatch, samples))
            ):
                raise self.error(
                    row := int(has_mark[codes].argmax()),
                    f"{cells[codes[row]]!r} in the column {self.title(name)!r} may hold a thousands separator or a "
                    "decimal mark. Give the decimal mark with --set decimal_mark=. or --set decimal_mark=,",
                )

    def read_extra_column(self, name: str) -> Array:
        """Return the column `name`, as floats if every cell is numeric and otherwise as text."""
        if name not in self:
            remedy = f"A model needs it. If it has another name, give that with --column {name}=THEIRS."
            raise unknown(f"column of {self.sheets[0].name}:", self.title(name), self.sheets[0].header, remedy)
        return self.numbers(name) if all(map(is_number, self.labels(name).values)) else self.names(name).text()

    def has_source_name(self, name: str, source_name: str) -> bool:
        """Return whether the column `name` is read from the input column `source_name`."""
        return normalise_column_name(self.title(name)) == normalise_column_name(source_name)


def _is_grouped(cell: object, mark: str) -> bool:
    return isinstance(cell, str) and _GROUPED_NUMBER[mark].fullmatch(cell.strip()) is not None


def _parse_number(cell: Any) -> float:
    """Return `cell` as a float: NaN if it is missing, and infinity if it is not a number."""
    try:
        return float(cell)
    except TypeError, ValueError, OverflowError:
        label = as_label(cell)
        return float(label) if is_number(label) else np.nan if label in ("", *MISS_CODES) else np.inf


def _drop_unused_cells(codes: Array, cells: Array) -> tuple[Array, Array]:
    """Return those of `cells` that `codes` index, after new codes of the narrowest signed type."""
    occurs = np.bincount(codes, minlength=len(cells)) > 0
    new_codes = (np.cumsum(occurs) - 1).astype(np.min_scalar_type(-len(cells) - 1))
    return new_codes.take(codes), cells[occurs]


def _factorise_cells(cells: Any) -> tuple[Array, Array]:
    """Return codes and the distinct `cells`, which end with None. It stands for all missing cells."""
    if isinstance(cells, pd.Categorical):
        return cells.codes, cells.categories.to_numpy(dtype=object)
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:  # JSON and DataFrames can hold lists, which are not hashable.
        codes, distinct = pd.factorize(np.array([as_text(cell) or None for cell in cells], dtype=object))
    return codes % (len(distinct) + 1), np.append(distinct, np.full(1, None))
