"""The interface that local worker processes and a Dask cluster share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Job = Callable[[], Any]


class Pool(NamedTuple):
    """A set of workers that run jobs."""

    worker_count: int
    run_jobs: Callable[[Iterable[Job], int], Iterator[Any]]
    """Takes jobs and the maximum number that may be submitted but unfinished. Yields results as they complete."""
    serialise_job: Callable[[Job], Job]
    """Pickles a job before submission, so that an unpicklable job fails without affecting the rest."""
    crash_errors: tuple[type[BaseException], ...]
    """The exceptions that `run_jobs` raises when a worker process dies."""
