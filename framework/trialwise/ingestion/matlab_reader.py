"""The reader of MATLAB files. It returns a sheet for each table among the variables."""

import math
from collections.abc import Callable, Iterator, Set
from concurrent.futures import BrokenExecutor, Executor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from trialwise.ingestion.sheet import Sheet, normalise_column_name
from trialwise.util import limits
from trialwise.util.errors import InputError, short_list


@cache
def _get_parser_process() -> Executor:
    from joblib.externals.loky import ProcessPoolExecutor

    return ProcessPoolExecutor(1, timeout=10, env={"PYTHONWARNINGS": "ignore", "PYTHONFAULTHANDLER": ""})


def _call_parser(parse: Callable[..., Any], path: Path, **options: Any) -> Any:
    """Call `parse` on `path` in a child process, because SciPy's parser can segfault on a corrupt file."""
    try:
        return _get_parser_process().submit(parse, path.absolute(), **options).result()
    except BrokenExecutor:
        _get_parser_process.cache_clear()
        raise InputError(f"{path} is corrupt, and crashed the MATLAB parser. Save it again.") from None


def read_variables(path: Path, known_keys: Set[str]) -> list[Sheet]:
    from scipy.io import matlab

    if matlab.matfile_version(path)[0] == 2:
        raise InputError(f"{path} is in MATLAB's version 7.3. Save it with save(..., '-v7').")
    with suppress(TypeError):  # whosmat fails on an object such as a `string`, which loadmat skips.
        size = 8 * sum(math.prod(shape) for _, shape, _ in _call_parser(matlab.whosmat, path))
        limits.check_limit(f"bytes in {path}, unpacked", size, limits.MAX_BYTES)
    contents = _call_parser(matlab.loadmat, path, simplify_cells=True)
    variables = {name: value for name, value in contents.items() if name[:2] != "__" and name != "None"}
    if not (sheets := list(_iter_sheets(variables, "", path, known_keys, {}))):
        raise InputError(
            f"{path} holds no vectors, struct or matrix of trials (it has {short_list(variables) or 'nothing'}). "
            "Save a MATLAB table with writetable, or after table2struct."
        )
    return sheets if len(sheets) > 1 else [replace(sheets[0], part="")]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | np.generic) or (isinstance(value, np.ndarray) and not value.size)


def _to_cells(values: Any) -> np.ndarray:
    return np.array([value if np.isscalar(value) else None for value in values], dtype=object)


def _iter_sheets(value: Any, name: str, path: Path, known_keys: Set[str], scalars: dict[str, Any]) -> Iterator[Sheet]:
    """Yield the tables in `value`. `scalars` holds the scalar fields of the enclosing structs, such as a subject id."""
    if isinstance(value, dict):
        scalars = scalars | {key: field for key, field in value.items() if _is_scalar(field)}
        yield from (sheets := _join_vectors(scalars | value, name, path, known_keys))
        for key, field in value.items():
            if not (sheets and isinstance(field, np.ndarray) and field.dtype != object):
                yield from _iter_sheets(field, f"{name}.{key}".lstrip("."), path, known_keys, scalars)
    elif isinstance(value, list) and _is_trial_array(value, known_keys):
        fields = {key: _to_cells(row[key] for row in value) for key in value[0]}
        yield from _join_vectors(scalars | fields, name, path, known_keys)
    elif isinstance(value, list) or (np.ndim(value) == 1 and value.dtype == object):
        for number, element in enumerate(value, 1):
            yield from _iter_sheets(element, f"{name}({number})", path, known_keys, scalars)
    elif np.ndim(value) == 2 and value.dtype == object and value.size and all(map(_is_scalar, value.flat)):
        yield Sheet.from_grid(_to_cells(value.flat).reshape(value.shape), path, known_keys, name)
    elif np.ndim(value) == 2 and value.dtype.kind in "fiub" and value.size:
        yield Sheet(path, [f"column{index + 1}" for index in range(value.shape[1])], [*value.T.astype(object)], 1, name)


def _is_trial_array(rows: list[Any], known_keys: Set[str]) -> bool:
    is_struct_array = bool(rows) and all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows)
    keys = [key for key in rows[0] if normalise_column_name(key) in known_keys] if is_struct_array else []
    return len(keys) > 1 and all(_is_scalar(row[key]) for row in rows for key in keys)


def _join_vectors(fields: dict[str, Any], name: str, path: Path, known_keys: Set[str]) -> list[Sheet]:
    """Return a sheet of the equally long vectors in `fields`, with scalars repeated; or none if there are under two."""
    lengths = {
        key: len(field)
        for key, field in fields.items()
        if isinstance(field, np.ndarray) and field.ndim == 1 and field.size and all(map(_is_scalar, field))
    }
    known_lengths = {key: length for key, length in lengths.items() if normalise_column_name(key) in known_keys}
    if len(set(known_lengths.values())) > 1:
        listing = short_list((f"{key} has {length}" for key, length in known_lengths.items()), 12)
        raise InputError(f"{path}: the vectors of {name or 'the file'} differ in length ({listing}).")
    if len(lengths) < 2:
        return []
    size = max(sizes := list((known_lengths or lengths).values()), key=sizes.count)
    columns = [
        _to_cells(field)  # A string with one character per trial is a vector too.
        if lengths.get(key) == size or (isinstance(field, str) and len(field) == size > 20)
        else _to_cells([field]).repeat(size)
        for key, field in fields.items()
    ]
    return [Sheet(path, list(fields), columns, 1, name)]
