"""Running independent jobs locally or on a cluster. A failed job or a crashed worker affects no other job."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from trialwise.parallel.pool import Job, Pool
from trialwise.parallel.progress import ProgressLog
from trialwise.parallel.workers import start_worker
from trialwise.util.errors import InputError, describe_error

_job_thread_count: ContextVar[int] = ContextVar("job_thread_count", default=1)
QUEUED_PER_WORKER = 3


@dataclass(frozen=True)
class JobFailure:
    """The result of a job that raised an exception or crashed its worker."""

    cause: str


@dataclass(frozen=True)
class JobExecutor:
    """Runs jobs in this process, in worker processes or on a Dask cluster. Results do not depend on which."""

    jobs: int | None = None
    """The number of local worker processes. None or -1 starts one for each core."""
    scheduler: str | None = None
    """The address of a Dask scheduler to use instead of local workers."""
    progress: bool = True
    in_process: bool = False

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1 and self.jobs != -1:
            raise InputError(f"--jobs must be at least 1, not {self.jobs}. Omit it to use every core.")
        if self.scheduler:
            try:
                from trialwise.parallel import cluster
            except ImportError:
                raise InputError("--scheduler needs Dask. Install it with: pip install 'dask[distributed]'") from None
            cluster.connect_client(self.scheduler).close()

    def with_cost_estimate(self, seconds: float) -> JobExecutor:
        """Return an in-process executor if `jobs` is None and the single-core time `seconds` is under 2.

        Starting worker processes takes about a second.
        """
        return replace(self, in_process=True) if self.jobs is None and seconds < 2 else self

    def run(
        self, work: Sequence[Job], label: str, isolate: bool = False, trivial_job_count: int = 0
    ) -> Iterator[tuple[int, Any]]:
        """Yield the index and the result, or `JobFailure`, of each job in `work` as it finishes.

        `label` starts each progress line. A single job runs in this process, unless `isolate` is true, which protects
        the caller from a crash. The cores for `thread_map` are divided among the jobs, not counting the
        `trivial_job_count` jobs that take almost no time.
        """
        if not work:
            return
        with ProgressLog(label, len(work), self.progress) as progress:
            for result in self._iter_results(work, isolate, trivial_job_count):
                progress.finished_count += 1
                yield result

    def map[Result](self, work: Sequence[Callable[[], Result]], label: str) -> list[Result]:
        """Return the results of `work` in order. If any job fails, raise an `InputError` that names `label`."""
        results = dict(self.run(work, label))
        if failures := [result for result in results.values() if isinstance(result, JobFailure)]:
            raise InputError(f"{label} failed: {failures[0].cause}")
        return [results[index] for index in range(len(work))]

    def _iter_results(self, work: Sequence[Job], isolate: bool, trivial_job_count: int) -> Iterator[tuple[int, Any]]:
        from joblib import cpu_count

        core_count = cpu_count() if self.jobs in (None, -1) else self.jobs
        if self.scheduler:
            from trialwise.parallel import cluster

            with cluster.open_pool(self.scheduler, work) as pool:
                yield from _run_on_pool(work, pool, 1)
        elif core_count == 1 or (len(work) == 1 and not isolate) or self.in_process:
            yield from (_try_job(index, job, core_count) for index, job in enumerate(work))
        else:
            worker_count = min(core_count, max(len(work), 2))
            thread_count = max(core_count // max(len(work) - trivial_job_count, 1), 1)
            yield from _run_on_pool(work, _create_local_pool(worker_count), thread_count)


def thread_map[Piece, Result](function: Callable[[Piece], Result], pieces: Iterable[Piece]) -> list[Result]:
    """Apply `function` to each of `pieces`, in threads on the cores that no other job is using.

    Args:
        function: A function of one piece, usually compiled code that releases the GIL.
        pieces: The arguments.

    Returns:
        The results, in order.
    """
    piece_list = list(pieces)
    if _job_thread_count.get() == 1 or len(piece_list) == 1:
        return [function(piece) for piece in piece_list]
    return list(_get_thread_pool(_job_thread_count.get()).map(function, piece_list))


@cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count)


@cache
def _get_threadpool_controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _try_job(index: int, job: Job, thread_count: int) -> tuple[int, Any]:
    """Run `job`, allowing `thread_map` to use `thread_count` threads. Return `index` and the result or failure."""
    token = _job_thread_count.set(thread_count)
    try:
        # The summation order of a multithreaded BLAS depends on the core count.
        with _get_threadpool_controller().limit(limits=1):
            return index, job()
    except (Exception, SystemExit) as error:
        return index, JobFailure(describe_error(error))
    finally:
        _job_thread_count.reset(token)


def _run_pickled_job(payload: bytes) -> Any:
    job = pickle.loads(payload)
    return job()


def _create_local_pool(worker_count: int) -> Pool:
    import cloudpickle
    from joblib import Parallel, delayed, parallel_config

    def run_jobs(jobs: Iterable[Job], max_queued: int) -> Iterator[Any]:
        with parallel_config("loky", inner_max_num_threads=1, initializer=start_worker, initargs=(os.getpid(),)):
            parallel = Parallel(worker_count, return_as="generator_unordered", batch_size=1, pre_dispatch=max_queued)
        yield from parallel(delayed(job)() for job in jobs)

    def serialise_job(job: Job) -> Job:
        return partial(_run_pickled_job, cloudpickle.dumps(job))

    return Pool(worker_count, run_jobs, serialise_job, (BrokenExecutor,))


def _run_on_pool(jobs: Sequence[Job], pool: Pool, thread_count: int) -> Iterator[tuple[int, Any]]:
    """Yield the index and result of each of `jobs`. After a worker crash, retry the queued jobs one at a time."""
    pending = dict(enumerate(jobs))
    max_queued = QUEUED_PER_WORKER * pool.worker_count

    def prepare_job(index: int) -> Job:
        try:
            job = pool.serialise_job(jobs[index])
        except Exception as error:
            job = partial(JobFailure, f"the job cannot be pickled for a worker: {describe_error(error)}")
        return partial(_try_job, index, job, thread_count)

    def run_batch(indices: list[int]) -> Iterator[tuple[int, Any]]:
        for index, result in pool.run_jobs(map(prepare_job, indices), max_queued):
            del pending[index]
            yield index, result

    while pending:
        try:
            yield from run_batch(list(pending))
        except pool.crash_errors:
            # Any submitted job may have caused the crash.
            for index in list(pending)[:max_queued]:
                try:
                    yield from run_batch([index])
                except pool.crash_errors:
                    del pending[index]
                    yield index, JobFailure("the job's worker process died twice, by a crash or for lack of memory")
