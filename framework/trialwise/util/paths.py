"""Conversion of user-supplied paths."""

import os
from pathlib import Path


def as_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded. Unlike `Path.expanduser`, leave `~name` unchanged if no such user exists."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
