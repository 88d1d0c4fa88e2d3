"""Exclusive access to an output directory, so that no command overwrites another's files or the user's."""

import errno
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trialwise.storage.writers import require_writable_directory, write_bytes
from trialwise.util.errors import InputError
from trialwise.util.logger import log

_LOCKS_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, check that it is writable, and hold its lock. Raise `InputError` if another process does.

    The operating system releases the lock when the process ends. There is no fallback to a lock file's existence,
    because that would outlive a killed process.
    """
    require_writable_directory(directory)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / ".lock", timeout=0, fallback_to_soft=False))
        except Timeout:
            raise InputError(
                f"Another trialwise process is writing to {directory}. Wait for it to finish, or use another directory."
            ) from None
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise
            log.warning("The file system of %s has no locks. Do not run two commands on it at once.", directory)
        else:
            for temporary_file in directory.rglob(".*.[0-9]*.tmp"):  # Left by a killed process.
                temporary_file.unlink()
        yield


def require_empty_directory(directory: Path, study_kind: str = "run") -> None:
    """Raise `InputError` unless `directory` is absent, is empty, or has the marker file `{study_kind}.json`."""
    if not directory.exists():
        return
    if not directory.is_dir():
        raise InputError(f"{directory} is a file. Name a directory with --out.")
    has_files = any(not path.name.startswith(".") for path in directory.iterdir())
    if has_files and not (directory / f"{study_kind}.json").exists():
        raise InputError(f"{directory} holds other files. Name a new or empty directory with --out.")


@contextmanager
def lock_study_directory(directory: Path | None, study_kind: str, identity: Mapping[str, Any] | None) -> Iterator[None]:
    """Lock the output `directory` of `recover`, `power` or `run`, if there is one, and write `{study_kind}.json`.

    Raise `InputError` if that file records a different `identity`. With `identity=None`, any study may be resumed.
    """
    if directory is None:
        yield
        return
    require_empty_directory(directory, study_kind)
    with lock_directory(directory):
        marker = directory / f"{study_kind}.json"
        text = json.dumps(identity or {}, indent=1)
        if identity and marker.exists() and marker.read_text(encoding="utf-8", errors="replace") != text:
            raise InputError(f"{directory} holds a different {study_kind} study. Name another directory with --out.")
        write_bytes(marker, text.encode())
        yield
