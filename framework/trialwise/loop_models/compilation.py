"""Compilation of a user's loop, and of the helper functions that it calls, with numba."""

from collections import namedtuple
from collections.abc import Mapping
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np

from trialwise.compiled.jit import enable_disk_cache
from trialwise.loop_models.tracing.rewrite import get_code_key
from trialwise.util.arrays import Columns
from trialwise.util.code_digest import is_user_code, list_referenced_names

_CLASS_NAME_PREFIX = "Trials:"
_dispatcher_cache: dict[str, Any] = {}


def compile_loop(function: Any, file: str, source_digest: str, codes: Mapping[Any, CodeType]) -> Any:
    """Return a bounds-checked numba dispatcher for `function`, cached in memory and on disk by `source_digest`.

    `codes` has replacements for the code of `function` and its helpers, by `get_code_key`.
    """
    if source_digest not in _dispatcher_cache:
        # numba caches a function only if it has a file name, which pickling for a worker discards.
        function.__code__ = function.__code__.replace(co_filename=file)
        _dispatcher_cache[source_digest] = enable_disk_cache(
            _compile_copy(function, function, source_digest, codes, {}), source_digest
        )
    return _dispatcher_cache[source_digest]


def _compile_copy(
    function: Any, root: Any, tag: str, codes: Mapping[Any, CodeType], dispatchers: dict[Any, Any]
) -> Any:
    """Compile a copy of `function` in this module, because a worker cannot import the module that defines it."""
    if function not in dispatchers:
        scope = {"__name__": __name__}
        code = codes.get(get_code_key(function.__code__), function.__code__)
        function_copy = FunctionType(code, scope, function.__name__, function.__defaults__, function.__closure__)
        function_copy.__qualname__ = f"{function.__name__}_{tag}"
        dispatchers[function] = numba.njit(function_copy, boundscheck=True)
        for name in list_referenced_names(function.__code__) & function.__globals__.keys():
            value = function.__globals__[name]
            helper = getattr(value, "py_func", value)
            is_user_function = isinstance(helper, FunctionType) and is_user_code(helper, root)
            scope[name] = _compile_copy(helper, root, tag, codes, dispatchers) if is_user_function else value
    return dispatchers[function]


def make_read_only(trials: Any, extra_columns: Columns | None = None) -> Any:
    """Return read-only views of `trials` and `extra_columns` in a named tuple that every process can import."""
    fields_by_name = trials._asdict() | (extra_columns or {})
    fields = [field.view() if isinstance(field, np.ndarray) else field for field in fields_by_name.values()]
    for field in (field for field in fields if isinstance(field, np.ndarray)):
        field.flags.writeable = False
    return __getattr__(_CLASS_NAME_PREFIX + ",".join(fields_by_name))(*fields)


@cache
def __getattr__(name: str) -> Any:
    """Create the named tuple class whose fields `name` lists. numba's cache refers to a class by its name."""
    if not name.startswith(_CLASS_NAME_PREFIX):
        raise AttributeError(name)
    Trials = namedtuple("Trials", name.removeprefix(_CLASS_NAME_PREFIX), module=__name__)  # type: ignore[misc]
    Trials.__qualname__ = name
    return Trials
