"""Garbage collector settings for the processes that trialwise owns: the command line and its workers."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def reduce_gc() -> None:
    """Collect less often, and skip collection at exit. numba and pandas create many long-lived objects."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection within the block, for code that allocates many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
