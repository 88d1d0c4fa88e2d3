"""Expansion of paths, directories, globs and DataFrames into sheets."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Sequence, Set
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.ingestion import file_readers, matlab_reader
from trialwise.ingestion.sheet import BINARY_SUFFIXES, Sheet, Sources
from trialwise.util import limits
from trialwise.util.errors import InputError, short_list, unknown
from trialwise.util.paths import as_path
from trialwise.util.text import get_natural_sort_key

COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2|xz|zip)$", re.I)
BIDS_TRIAL_FILE = re.compile(r"sub-.*_(events|beh)\.tsv")
_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".json", *BINARY_SUFFIXES}
_PARQUET_SUFFIXES = (".parquet", ".pq")
_RESULT_FILES = {"run.json", "study.json", "power.json", "recovery.json"}
_SUBJECT_OR_SESSION = re.compile("(?!.*(old|backup|copy|pilot|exclu)).*[0-9].*|pre|post|ses-.*|beh|func", re.I)


def read_sheets(
    sources: Sources,
    known_keys: Set[str],
    notes: list[str] | None = None,
    delimiter: str | None = None,
    parts: Sequence[str] = (),
) -> list[Sheet]:
    """Read `sources`, and append the files that are skipped to `notes`.

    The header is the row with the most `known_keys`. `parts` selects worksheets or MATLAB variables.
    """
    notes = [] if notes is None else notes
    is_list = isinstance(sources, Iterable) and not isinstance(sources, str | pd.DataFrame)
    inputs: dict[object, Path | pd.DataFrame] = {}
    for source in sources if is_list else [sources]:  # type: ignore[union-attr]
        if isinstance(source, pd.DataFrame):
            inputs[len(inputs)] = source
        elif isinstance(source, str | os.PathLike) and "\0" not in str(source):
            paths = _call_reader(_expand_path, as_path(source), notes)
            inputs |= {path.resolve(): path for path in sorted(paths, key=get_natural_sort_key)}
        else:
            raise InputError(f"A {type(source).__name__} object is no table. Give paths or DataFrames.")
    size = sum(source.stat().st_size for source in inputs.values() if isinstance(source, Path))
    limits.check_limit("bytes", size, limits.MAX_BYTES)
    row_count = 0
    for source in inputs.values():
        row_count += _call_reader(_count_rows, source, size) if isinstance(source, Path) else len(source)
        limits.check_limit("rows or more", row_count, limits.MAX_TRIALS)
    sheets = [
        sheet for source in inputs.values() for sheet in _call_reader(_read_source, source, known_keys, delimiter)
    ]
    if not sheets:
        raise InputError(f"The data are empty ({short_list(inputs) or 'no path'}). Give a file, directory or glob.")
    if absent := [part for part in parts if not any(sheet.part and fnmatchcase(sheet.part, part) for sheet in sheets)]:
        raise unknown("sheet", absent[0], [sheet.part for sheet in sheets if sheet.part])
    sheets = [s for s in sheets if not (parts and s.part) or any(fnmatchcase(s.part, part) for part in parts)]
    return _select_trial_sheets(sheets, known_keys, notes)


def _call_reader[Result](read: Callable[..., Result], source: Any, *arguments: Any) -> Result:
    """Call `read`, and convert to `InputError` the undocumented exceptions that parsers raise on a damaged file."""
    try:
        return read(source, *arguments)
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{source} cannot be read as a table: {str(error).strip() or type(error).__name__}") from None


def _get_suffix(path: Path) -> str:
    """Return the suffix that gives the file type. A directory is a partitioned Parquet data set."""
    return ".parquet" if path.is_dir() else Path(COMPRESSION_SUFFIX.sub("", path.name)).suffix.lower()


def _is_table(path: Path) -> bool:
    is_auxiliary = path.name.lower().startswith((".", "~$", "readme", "license"))
    if is_auxiliary or not path.is_file() or _get_suffix(path) not in _SUFFIXES:
        return False
    with path.open("rb") as file:  # A JSON table is an array. An object is metadata.
        return path.suffix.lower() != ".json" or file.read(100).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")


def _expand_path(path: Path, notes: list[str]) -> list[Path]:
    """Return the tables that `path` denotes. Only the part of it that does not exist is treated as a glob."""
    if path.exists():
        is_partitioned = any(_get_suffix(file) in _PARQUET_SUFFIXES for file in path.glob("*=*/**/*.*"))
        return _list_directory(path, notes) if path.is_dir() and not is_partitioned else [path]
    root = next(parent for parent in [*path.parents, Path()] if parent.is_dir())
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    files = [root / name for name in names if (root / name).is_file() and fnmatchcase(Path(name).name, path.name)]
    if not files:
        raise InputError(f"There is no file {path}. Check the path.")
    tables = [file for file in files if _is_table(file) and "derivatives" not in file.relative_to(root).parts] or files
    if skipped := sorted(set(files) - set(tables)):
        notes.append(f"Not read, as their names are not those of raw tables: {short_list(skipped)}.")
    return tables


def _list_directory(directory: Path, notes: list[str]) -> list[Path]:
    """Return the tables in `directory`, and those of its subject and session directories if it has none or is BIDS."""
    parents: dict[Path, tuple[str, ...]] = {}
    for parent, subdirectories, names in directory.walk():
        parts = parent.relative_to(directory).parts
        is_result = bool(parts) and not _RESULT_FILES.isdisjoint(names)
        subdirectories[:] = [name for name in subdirectories if not is_result and not name.startswith(".")]
        parents |= {parent / name: parts for name in names if not is_result and _is_table(parent / name)}
    tables = [path for path, parts in parents.items() if not parts or parts[0].startswith("sub-")]
    if bids_tables := [path for path in tables if BIDS_TRIAL_FILE.match(path.name)]:
        metadata = [path.name for path in tables if not BIDS_TRIAL_FILE.match(path.name)]
        notes += [f"Not read, as BIDS keeps no trials in them: {short_list(metadata)}."] if metadata else []
    elif not tables and all(_SUBJECT_OR_SESSION.fullmatch(part) for parts in parents.values() for part in parts):
        tables = list(parents)
    skipped = sorted({parents[path][0] for path in parents.keys() - set(tables)})
    hint = f"The directories in {directory} ({short_list(skipped)}) are not read. A glob can: '{directory}/**/*.csv'."
    notes += [hint] if skipped else []
    if not tables:
        raise InputError(f"{directory} holds no table ({short_list(sorted(_SUFFIXES), 12)}). {hint if skipped else ''}")
    return bids_tables or tables


def _open_parquet(path: Path) -> Any:
    """Return a pyarrow data set whose partition keys are text, so that the id `001` keeps its zeros."""
    import pyarrow.dataset

    keys = dict.fromkeys(partition.name.partition("=")[0] for partition in path.glob("**/*=*/"))
    partitioning = pyarrow.dataset.partitioning(pyarrow.schema([(key, "string") for key in keys]), flavor="hive")
    return pyarrow.dataset.dataset(path, partitioning=partitioning if keys else None)


def _count_rows(path: Path, total_size: int) -> int:
    """Count the rows of `path` without loading them. Return 0 if they cannot exceed the limit or cannot be counted."""
    if _get_suffix(path) in _PARQUET_SUFFIXES:
        return _open_parquet(path).count_rows()
    can_exceed_limit = total_size > limits.MAX_TRIALS or COMPRESSION_SUFFIX.search(path.name)
    return file_readers.count_rows(path) if can_exceed_limit and _get_suffix(path) not in BINARY_SUFFIXES else 0


def _read_source(source: Path | pd.DataFrame, known_keys: Set[str], delimiter: str | None) -> list[Sheet]:
    match _get_suffix(source) if isinstance(source, Path) else None:
        case None:
            return [Sheet.from_frame(source, None)]
        case ".parquet" | ".pq":
            return [Sheet.from_frame(_open_parquet(source).to_table().to_pandas(), source)]
        case ".json":
            frame = pd.read_json(source, dtype=False, precise_float=True, encoding="utf-8-sig")
            return [Sheet.from_frame(frame, source)]
        case ".xlsx" | ".xlsm":
            return file_readers.read_workbook(source, known_keys)
        case ".mat":
            return matlab_reader.read_variables(source, known_keys)
    return [file_readers.read_delimited(source, known_keys, delimiter)]


def _select_trial_sheets(sheets: list[Sheet], known_keys: Set[str], notes: list[str]) -> list[Sheet]:
    """Drop sheets such as participant lists. A sheet with the shape of a trial sheet stays, and is validated later."""
    reference = max(sheets, key=lambda sheet: (len(sheet.keys & known_keys), -len(sheet)))
    keys = reference.keys & known_keys
    skipped = {
        id(sheet): sheet.name
        for sheet in sheets
        if sheet.path
        and 2 * len(sheet.keys & keys) < len(keys)
        and (abs(len(sheet.header) - len(reference.header)) > 1 or 2 * len(sheet) < len(reference))
    }
    if skipped:
        notes.append(f"Not read, as they lack the others' columns: {short_list(skipped.values(), 20)}.")
    return [sheet for sheet in sheets if id(sheet) not in skipped]
