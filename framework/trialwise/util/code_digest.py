"""Digests of user code, which detect edits that invalidate cached results."""

import sys
import sysconfig
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from trialwise.util.ast_normalisation import normalise_code
from trialwise.util.hashing import compute_digest

PLUGIN_MODULE_PREFIX = "trialwise_plugin_"
_STDLIB_PATHS = sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")
# The attributes in which caches, partials, methods and properties store the wrapped object.
_WRAPPER_ATTRIBUTES = ("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords")
_loop_helpers: set[Any] = set()
path_loaded_modules: set[str] = set()
"""The names of the modules that were imported from a plugin file or directory."""


def is_outside_package(value: Any) -> bool:
    """Return whether `value` was defined in a script, notebook or plugin path, not in an installed package."""
    return value.__module__ in path_loaded_modules or str(value.__module__).startswith(
        ("__main__", PLUGIN_MODULE_PREFIX)
    )


def mark_loop_helper[Helper](function: Helper) -> Helper:
    """Mark a library `function` to be traced and compiled with the loop that calls it."""
    _loop_helpers.add(function)
    return function


def is_user_code(value: Any, root: Any) -> bool:
    """Return whether the function, class or module `value` is user code. The package of `root` counts as such."""
    if isinstance(value, FunctionType) and value in _loop_helpers:
        return True
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    package = name.partition(".")[0]
    if package == str(root.__module__).partition(".")[0] or package.startswith(("__main__", PLUGIN_MODULE_PREFIX)):
        return True
    module = value if isinstance(value, ModuleType) else sys.modules.get(name)
    if module is None:  # It was pickled by value, which happens only to user code.
        return True
    file = getattr(module, "__file__", None)
    installed = (
        file is None or file.startswith(_STDLIB_PATHS) or {"site-packages", "dist-packages"} & set(Path(file).parts)
    )
    return package != "trialwise" and not installed


def list_referenced_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    return {
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in list_referenced_names(inner)),
    }


def compute_code_digest(root: Any) -> str:
    """Return a digest of `root` and of all the user code and constants that it references."""
    seen: dict[Any, Any] = {}

    def describe_value(value: Any, referenced_names: frozenset[str] = frozenset()) -> Any:
        value = getattr(value, "py_func", value) if callable(value) else value
        if isinstance(value, str | bytes | int | float | complex | np.generic | None):
            return value
        if isinstance(value, np.ndarray) and value.dtype != object:
            return compute_digest(value.shape, str(value.dtype), value)
        key = (id(value), referenced_names if isinstance(value, ModuleType) else None)
        if key in seen:
            return "seen"
        seen[key] = value
        if isinstance(value, ModuleType):
            used_names = sorted(referenced_names & vars(value).keys()) if is_user_code(value, root) else []
            return [value.__name__, *(describe_value(vars(value)[name], referenced_names) for name in used_names)]
        if isinstance(value, CodeType):
            return normalise_code(value)
        if isinstance(value, dict):
            return [
                (str(key), describe_value(item, referenced_names))
                for key, item in value.items()
                if not str(key).startswith(("_abc", "__pydantic", "__annotate"))
            ]
        if isinstance(value, tuple | list | np.ndarray):
            return [describe_value(item, referenced_names) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, FunctionType | type) and not is_user_code(value, root):
            return value.__module__, value.__qualname__
        if isinstance(value, FunctionType):
            names = frozenset(list_referenced_names(value.__code__))
            referenced_globals = {name: value.__globals__[name] for name in sorted(names & value.__globals__.keys())}
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return describe_value(
                [value.__code__, referenced_globals, cells, value.__defaults__, value.__kwdefaults__], names
            )
        if isinstance(value, type):
            members = {
                name: member for name, member in vars(value).items() if callable(member) or not name.startswith("__")
            }
            return describe_value([members, value.__bases__])
        if wrapped := [
            getattr(value, name)
            for name in _WRAPPER_ATTRIBUTES
            if hasattr(type(value), name) or name in getattr(value, "__dict__", ())
        ]:
            return describe_value(wrapped, referenced_names)
        if is_user_code(type(value), root):
            return describe_value([type(value), getattr(value, "__dict__", {})], referenced_names)
        if isinstance(value, BaseModel):
            return repr(value)
        if hasattr(value, "to_csv"):  # The repr of a DataFrame omits rows.
            return value.to_csv()
        return _serialise_value(value)

    return compute_digest(describe_value(root))


def _serialise_value(value: Any) -> object:
    """Return the pickled bytes of `value`, or its type name if it cannot be pickled."""
    import cloudpickle

    try:
        return cloudpickle.dumps(value, protocol=4)
    except Exception:  # Pickling calls the user's `__reduce__`. An unpicklable object, such as a lock, is no data.
        return type(value).__qualname__
