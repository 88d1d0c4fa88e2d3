"""Readers of delimited text and Excel workbooks. Each returns sheets."""

import csv
import io
import re
import warnings
from collections.abc import Set
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from pandas.io.common import get_handle

from trialwise.ingestion.sheet import MAX_TITLE_ROWS, Sheet, find_header
from trialwise.util import limits
from trialwise.util.errors import InputError

_MEBIBYTE = 1 << 20
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_MAX_ROWS = 1 << 20  # Excel's own limit.


def count_rows(path: Path) -> int:
    """Count the rows of `path` in constant memory, and stop once the count exceeds the trial limit."""
    line_count = byte_count = 0
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        while line_count <= limits.MAX_TRIALS + MAX_TITLE_ROWS and (chunk := file.handle.read(4 * _MEBIBYTE)):
            line_count += chunk.count(b"\n") or chunk.count(b"\r")
            byte_count += len(chunk)
            limits.check_limit(f"bytes or more in {path}, unpacked", byte_count, limits.MAX_BYTES)
    return max(line_count - 1, 0)


def read_delimited(path: Path, known_keys: Set[str], delimiter: str | None) -> Sheet:
    with get_handle(path, "rb", compression="infer", is_text=False) as source:
        content = source.handle.read()
    matches = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    match = max(matches, key=lambda match: "utf_8" in match.could_be_from_charset, default=None)
    encoding = "utf_8_sig" if match is None or "utf_8" in match.could_be_from_charset else match.encoding
    file = io.TextIOWrapper(io.BytesIO(content), encoding)
    lines = [] if match is None else list(islice(iter(partial(file.readline, _MEBIBYTE), ""), MAX_TITLE_ROWS))
    if not "".join(lines).strip() or "\0" in "".join(lines):
        raise InputError(f"{path} is empty, or is not a text table. Save it as CSV (UTF-8), .xlsx, .mat or Parquet.")
    delimiter = _DELIMITER_NAMES.get(delimiter or "", delimiter)
    separators = re.escape(delimiter or "") or "[,;\t|]"
    row = find_header((re.split(separators, line) + line.split() for line in lines), known_keys)
    # Names may contain spaces, so a space is the delimiter only if the header has no other.
    delimiter = delimiter or max(",;\t|", key=re.sub('"[^"]*"', "", lines[row]).count)
    delimiter = delimiter if delimiter in lines[row] else " "
    width = len(next(csv.reader([lines[row]], delimiter=delimiter, skipinitialspace=True)))
    limits.check_limit(f"columns in {path}", width, limits.MAX_COLUMNS)
    file.seek(0)
    file.read(sum(map(len, lines[:row])))
    is_large = len(content) > _MEBIBYTE
    try:
        frame = pd.read_csv(
            file,
            sep=r"\s+" if delimiter == " " else delimiter,
            names=range(width + 1),  # A spare column accepts a trailing delimiter.
            dtype="category" if is_large else object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise InputError(
            f"{path} is not a regular table (counting from its header: {str(error).strip()}). "
            "Look for a stray separator or quote there, or give the separator with --set delimiter=."
        ) from None
    *columns, spare = (column.array if is_large else column.to_numpy(dtype=object) for _, column in frame.items())
    if (is_too_long := np.asarray(spare != "")).any():
        raise InputError(
            f"{path}, row {row + is_too_long.argmax() + 1} has more cells than the header has names. "
            "Look for a decimal comma without quotes, or for row names (in R, write with row.names = FALSE)."
        )
    sheet = Sheet(path, [column[0] for column in columns], [column[1:] for column in columns], row + 2)
    for cells in sheet.columns if b'"' in content else ():
        # A stray quote merges all rows up to the next quote into one cell. A real comment has far fewer delimiters.
        for cell in getattr(cells, "categories", cells).tolist():
            if "\n" in cell and width - 1.5 <= cell.count(delimiter) / cell.count("\n"):
                raise InputError(
                    f"{path}, row {np.argmax(cells == cell) + sheet.first_row}: a quotation mark opens here, and "
                    f"takes the next {cell.count('\n')} rows into one cell. Remove it."
                )
    return sheet


def read_workbook(path: Path, known_keys: Set[str]) -> list[Sheet]:
    from openpyxl import load_workbook

    with ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    limits.check_limit(f"bytes in {path}, unpacked", size, limits.MAX_BYTES)
    with (
        warnings.catch_warnings(action="ignore"),
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        grids = {sheet.title: _read_grid(sheet, formulas[sheet.title]) for sheet in values.worksheets}
    grids = {name: grid for name, grid in grids.items() if pd.notna(grid).any()}
    return [Sheet.from_grid(grid, path, known_keys, name if len(grids) > 1 else "") for name, grid in grids.items()]


def _read_grid(values: Any, formulas: Any) -> Any:
    """Return the saved `values` of a worksheet, with an error for each of its `formulas` that has no saved value."""
    values.reset_dimensions()
    formulas.reset_dimensions()
    rows = [
        [
            "#UNCALCULATED!" if (cell.value, cell.data_type, source.data_type) == (None, "n", "f") else cell.value
            for cell, source in zip(*row_pair, strict=True)
        ]
        for row_pair in islice(zip(values.rows, formulas.rows, strict=True), _MAX_ROWS)
    ]
    return pd.DataFrame(rows, dtype=object).to_numpy()
