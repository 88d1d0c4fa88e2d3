"""Atomic file writes, and CSV files whose text cells a spreadsheet cannot evaluate as formulas."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
from pandas.api.types import infer_dtype, is_bool_dtype, is_numeric_dtype

from trialwise.ingestion.sheet import BINARY_SUFFIXES
from trialwise.util.errors import InputError
from trialwise.util.hashing import compute_digest
from trialwise.util.paths import as_path

# Text that starts like a formula gets a leading apostrophe, and so does text that starts with one.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")
_CHUNK_ROWS = 50_000  # Formatting numbers is the slow step, so a longer table is formatted on two threads.
_ARROW_TYPES = {
    "text": pyarrow.string(),
    "integer": pyarrow.int64(),
    "number": pyarrow.float64(),
    "boolean": pyarrow.bool_(),
}


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_bytes(content)


def require_writable_directory(directory: Path) -> None:
    """Create `directory` if it is absent. Raise `InputError` if a file cannot be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory, prefix=".").close()
    except OSError as error:
        raise InputError(f"Cannot write to the directory {directory}: {error.strerror}.") from None


def compute_file_digest(path: Path) -> str:
    """Return a digest of the file's content. A CSV file's line endings are ignored, as Git may convert them."""
    content = path.read_bytes()
    return compute_digest(content.replace(b"\r\n", b"\n") if path.suffix == ".csv" else content)


def escape_text(text: object) -> object:
    return f"'{text}" if isinstance(text, str) and text.startswith(_ESCAPED_PREFIXES) else text


def unescape_text(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(_ESCAPED_PREFIXES) else text


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` atomically, with numbers at full precision. Arrow is ten times as fast at this as pandas."""
    columns = []
    needs_quotes = False
    for _, column in table.items():
        if is_numeric_dtype(column) and not is_bool_dtype(column):
            columns.append(pyarrow.array(column))
        else:
            codes, distinct = pd.factorize(column)
            texts = [str(escape_text(value)) for value in distinct]
            needs_quotes |= any(character in text for text in texts for character in ',"\r\n')
            indices = pyarrow.array(codes.astype(np.min_scalar_type(-len(texts) - 1)), mask=codes < 0)
            columns.append(pyarrow.DictionaryArray.from_arrays(indices, pyarrow.array(texts, pyarrow.string())))
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if needs_quotes else "none")
    arrow_table = pyarrow.table(columns, names=list(map(str, table.columns)))

    def format_chunk(first_row: int) -> Any:
        text = pyarrow.BufferOutputStream()
        pyarrow.csv.write_csv(arrow_table.slice(first_row, _CHUNK_ROWS), text, options)
        return text.getvalue()

    with replace_atomically(path) as temporary, temporary.open("wb") as file, ThreadPoolExecutor(2) as threads:
        file.write(_format_header(table))
        map_chunks = partial(threads.map, buffersize=4) if len(table) > _CHUNK_ROWS else map
        file.writelines(map_chunks(format_chunk, range(0, len(table), _CHUNK_ROWS)))


def write_result(
    out: str | os.PathLike[str] | None, table: pd.DataFrame, header_pattern: str, inputs: Iterable[object] = ()
) -> None:
    """Write a command's `table` to the user's path `out`, unless that is None.

    An existing file is replaced only if it is not among `inputs`, and its header is that of `table` or matches
    `header_pattern`, which identifies the command's previous output.
    """
    if out is None:
        return
    path = as_path(out).resolve()
    if path.suffix.lower() in BINARY_SUFFIXES:
        raise InputError(f"The table is written as CSV, so --out must end in .csv, not {out}.")
    if path.exists() and not path.is_file():
        raise InputError(f"{out} is a directory or a device. Name a file to write to, such as table.csv.")
    if path.exists():
        if any(isinstance(source, str | os.PathLike) and Path(source).resolve() == path for source in inputs):
            raise InputError(f"{out} is one of the inputs, and would be overwritten. Name another file with --out.")
        with path.open("rb") as file:
            header = file.readline(1 << 16)
        if header and header != _format_header(table) and not re.match(header_pattern.encode(), header):
            raise InputError(f"{out} holds something that this command did not write. Delete it, or name another file.")
    write_csv(path, table)


def _format_header(table: pd.DataFrame) -> bytes:
    return table[:0].rename(columns=escape_text).to_csv(index=False, lineterminator="\n").encode()


def get_column_types(table: pd.DataFrame) -> dict[str, str]:
    """Return each column's type for `read_csv`, because CSV does not distinguish the label "1" from the number."""
    kinds = {"boolean": "boolean", "integer": "integer", "floating": "number", "mixed-integer-float": "number"}
    return {
        str(name): "number"
        if column.dtype == object and column.isna().all()
        else kinds.get(infer_dtype(column), "text")
        for name, column in table.items()
    }


def read_csv(path: Path, types: Mapping[str, str]) -> pd.DataFrame:
    """Read a file from `write_csv` exactly, given the column `types` from `get_column_types`."""
    options = pyarrow.csv.ConvertOptions(
        column_types={escape_text(name): _ARROW_TYPES[kind] for name, kind in types.items() if kind in _ARROW_TYPES},
        null_values=[""],
    )
    try:
        arrow_table = pyarrow.csv.read_csv(
            path, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True), convert_options=options
        )
    except (pyarrow.ArrowInvalid, UnicodeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and run the command that wrote it again.") from None
    table = arrow_table.to_pandas()
    for name, column in zip(arrow_table.column_names, arrow_table.columns, strict=True):
        if column.type == pyarrow.string():
            codes, distinct = pd.factorize(table[name])
            table[name] = pd.Index([unescape_text(text) for text in distinct], dtype=str).take(codes)
        elif column.type == pyarrow.int64() and (column.null_count or name == "unit"):
            table[name] = table[name].astype("Int64")
    return table.rename(columns=unescape_text)
