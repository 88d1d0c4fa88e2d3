"""Loading a plugin from a file or a project directory, without installing it."""

import importlib
import importlib.machinery
import importlib.util
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType

from trialwise.util.code_digest import PLUGIN_MODULE_PREFIX, path_loaded_modules
from trialwise.util.hashing import compute_digest


def list_entry_points() -> list[EntryPoint]:
    """Return the entry points of installed plugins, by name. Installing or removing a package renews the list."""
    directories = [Path(entry).absolute() for entry in sys.path]
    return _read_entry_points(tuple((path, path.stat().st_mtime_ns) for path in directories if path.exists()))


@lru_cache(maxsize=1)
def _read_entry_points(search_path_state: tuple[tuple[Path, int], ...]) -> list[EntryPoint]:
    """Read every distribution's metadata, which takes as long as a small fit. The argument is only the cache key."""
    return sorted(entry_points(group="trialwise"), key=lambda entry: entry.name)


def load_file(path: Path) -> ModuleType:
    """Execute the plugin file at `path` as a module, bypassing the bytecode cache, which can miss a recent edit."""
    source = path.read_bytes()
    name = f"{PLUGIN_MODULE_PREFIX}{compute_digest(str(path), source)}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, origin=str(path)))
    module.__file__ = str(path)
    with _import_from(path.parent):
        sys.modules[name] = module
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def load_package(directory: Path) -> dict[str, ModuleType]:
    """Import the plugins that `directory/pyproject.toml` declares, and return them by entry point name."""
    project = tomllib.loads((directory / "pyproject.toml").read_text(encoding="utf-8")).get("project", {})
    entries = project.get("entry-points", {}).get("trialwise")
    if not entries:
        raise ValueError("its pyproject.toml has no [project.entry-points.trialwise]")
    for name in [name for name in sys.modules if name.partition(".")[0] in entries.values()]:
        del sys.modules[name]  # The version in `directory` takes precedence over an installed one.
    with _import_from(directory / "src" if (directory / "src").is_dir() else directory):
        return {name: importlib.import_module(module) for name, module in entries.items()}


@contextmanager
def _import_from(directory: Path) -> Iterator[None]:
    """Within the block, import modules from `directory` anew, and register them to be pickled by value for workers."""
    import cloudpickle

    for name in path_loaded_modules:
        sys.modules.pop(name, None)
    previous_modules = dict(sys.modules)
    previous_dont_write_bytecode = sys.dont_write_bytecode
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        sys.dont_write_bytecode = previous_dont_write_bytecode
    for name, module in list(sys.modules.items()):
        file = Path(getattr(module, "__file__", None) or "built-in")
        package_path = directory / name.partition(".")[0]
        is_from_directory = name.startswith(PLUGIN_MODULE_PREFIX) or package_path in (
            file.with_suffix(""),
            *file.parents,
        )
        if is_from_directory and previous_modules.get(name) is not module:
            cloudpickle.register_pickle_by_value(module)
            path_loaded_modules.add(name)
