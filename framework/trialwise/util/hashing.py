"""Digests of data and code, which decide whether saved work and compiled kernels are still valid."""

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np


def compute_digest(*parts: object) -> str:
    """Return a 24-character hash of `parts` that is identical across machines and processes."""
    return compute_stream_digest(parts)


def compute_stream_digest(parts: Iterable[object]) -> str:
    """Return `compute_digest` of `parts`, holding only one of them at a time."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = (
                np.ascontiguousarray(part).ravel().view(np.uint8).data if part.dtype.kind in "fiub" else part.tobytes()
            )
        data = part if isinstance(part, bytes | memoryview) else repr(part).encode()
        state.update(len(data).to_bytes(8))
        state.update(data)
    return state.hexdigest()[:24]


def compute_package_digest(module: str) -> str:
    """Return a digest of every source file in the top-level package, or single file, that contains `module`."""
    return _compute_source_digest(sys.modules.get(module.partition(".")[0]))


@cache
def _compute_source_digest(package: ModuleType | None) -> str:
    """Hash the source files of `package`. The cache key is the module object, as an edited plugin is re-imported."""
    file = getattr(package, "__file__", None)
    if file is None or not Path(file).is_file():
        return ""
    path = Path(file)
    sources = sorted(path.parent.rglob("*.py"), key=Path.as_posix) if path.name == "__init__.py" else [path]
    return compute_digest(*(source.read_bytes().replace(b"\r\n", b"\n") for source in sources))


def derive_seed(seed: int, *names: object) -> int:
    """Derive the seed of one named job, so that no result depends on the order of jobs or on the worker.

    Args:
        seed: The study's seed.
        names: Values that identify the job.

    Returns:
        A new seed.
    """
    return int(compute_digest(int(seed), *map(str, names)), 16)
