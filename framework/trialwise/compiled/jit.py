"""Compilation with a disk cache that cannot go stale."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core.caching import FunctionCache
from numba.core.codegen import get_host_cpu_features
from platformdirs import user_cache_dir

from trialwise.util.hashing import compute_digest, compute_package_digest

# Only fused multiply-adds: full fastmath would make NaN compare as a number.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper that kernels inline. It allocates nothing and cannot be called from Python.

    Args:
        function: A function that numba can compile.

    Returns:
        The compiled function.
    """
    return numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function on its first call and keep it on disk. It allocates nothing and checks no index.

    Args:
        function: A function that numba can compile.

    Returns:
        The compiled function.
    """
    compiled = numba.njit(_nrt=False, **_OPTIONS)(function)
    return enable_disk_cache(compiled, compute_package_digest(function.__module__))


class _FaultTolerantCache(FunctionCache):
    """A numba disk cache that recompiles when a cache file is corrupt or cannot be written."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a corrupt file can raise any type.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


@cache
def _describe_machine() -> tuple[Any, ...]:
    """Return what compiled code depends on. Cluster nodes may share a home directory but not a processor type."""
    processor = (
        numba.config.CPU_NAME or binding.get_host_cpu_name(),
        numba.config.CPU_FEATURES or get_host_cpu_features(),
    )
    return *processor, numba.__version__, sys.version_info[:2]


def enable_disk_cache(compiled: Any, sources: str) -> Any:
    """Cache a numba function in a directory named after the processor, and all the sources that it may draw on.

    numba itself looks only at the function's own file, and would serve old code after an edit to a helper.
    """
    root = os.environ.get("NUMBA_CACHE_DIR") or user_cache_dir("trialwise")
    previous_directory = numba.config.CACHE_DIR
    directory = Path(root, compute_digest(sources, compute_package_digest(__name__), _describe_machine()))
    with suppress(OSError):  # With nowhere to write, each process compiles for itself.
        directory.mkdir(parents=True, exist_ok=True)
    if os.access(directory, os.W_OK):
        numba.config.CACHE_DIR = str(directory)
        with suppress(RuntimeError):  # A function that was typed at a prompt has no file to be cached under.
            compiled._cache = _FaultTolerantCache(compiled.py_func)
        numba.config.CACHE_DIR = previous_directory
    return compiled
