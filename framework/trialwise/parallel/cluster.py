"""Running jobs on a Dask cluster that shares no disk with this machine."""

import io
import pickle
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import cloudpickle
from distributed import Client, KilledWorker, WorkerPlugin, as_completed
from distributed.client import FutureCancelledError

from trialwise.core.subject import Subject
from trialwise.parallel.pool import Job, Pool
from trialwise.util.errors import InputError
from trialwise.util.hashing import compute_package_digest
from trialwise.util.logger import log

_CONNECT_TIMEOUT_SECONDS = 4
_WORKER_TIMEOUT_SECONDS = 60
_subjects_by_plugin: dict[str, dict[int, Subject]] = {}


class _SubjectBroadcastPlugin(WorkerPlugin):
    """Sends `subjects` once to every worker, including any that joins or restarts later."""

    def __init__(self, subjects: dict[int, Subject]) -> None:
        self.name = f"trialwise-{uuid.uuid4()}"
        self.payload = cloudpickle.dumps(subjects)

    def setup(self, worker: Any) -> None:
        _subjects_by_plugin[self.name] = pickle.loads(self.payload)

    def teardown(self, worker: Any) -> None:
        _subjects_by_plugin.pop(self.name, None)


class _JobPickler(cloudpickle.Pickler):
    """Pickles each `Subject` as its object id, and stores it in `subjects` under that id."""

    def __init__(self, file: io.BytesIO, subjects: dict[int, Subject]) -> None:
        super().__init__(file)
        self.subjects = subjects

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Subject):
            self.subjects[id(value)] = value
            return id(value)
        return None


def _dump_job(job: Job, subjects: dict[int, Subject]) -> bytes:
    """Pickle `job` without its subjects, which are added to `subjects`."""
    buffer = io.BytesIO()
    _JobPickler(buffer, subjects).dump(job)
    return buffer.getvalue()


def _run_pickled_job(payload: bytes, plugin_name: str, package_digest: str) -> Any:
    """On a worker, run the job in `payload` with the subjects that the plugin `plugin_name` broadcast."""
    if compute_package_digest(__name__) != package_digest:
        raise InputError("a worker has another version of trialwise. Install the same one everywhere, and restart it")

    class JobUnpickler(pickle.Unpickler):
        def persistent_load(self, object_id: int) -> Subject:
            return _subjects_by_plugin[plugin_name][object_id]

    job = JobUnpickler(io.BytesIO(payload)).load()
    return job()


def _wait_for_worker(client: Client, address: str) -> None:
    """Block until the scheduler at `address` has a worker, or raise `TimeoutError`."""
    if not client.nthreads():
        log.info("Waiting up to %d s for a worker to join %s.", _WORKER_TIMEOUT_SECONDS, address)
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)


def _run_jobs(client: Client, address: str, jobs: Iterable[Job], max_queued: int) -> Iterator[Any]:
    """Yield the results of `jobs` as they complete, with at most `max_queued` submitted and unfinished."""
    _wait_for_worker(client, address)
    submissions = (client.submit(job, pure=False) for job in jobs)
    futures = as_completed(islice(submissions, max_queued), loop=client.loop)
    try:
        for future in futures:
            result = future.result()
            futures.update(list(islice(submissions, 1)))
            yield result
    finally:
        futures.clear()  # Dask cancels a task when its last future is released.


def connect_client(address: str) -> Client:
    """Connect to the Dask scheduler at `address`, or raise `InputError`."""
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Check the address, and that the scheduler is running. ({error})"
        ) from None


@contextmanager
def open_pool(address: str, jobs: Sequence[Job]) -> Iterator[Pool]:
    """Yield a `Pool` on the scheduler at `address`, after broadcasting the subjects that `jobs` reference."""
    subjects: dict[int, Subject] = {}
    for job in jobs:
        with suppress(Exception):  # Pickling runs user code. The failure is recorded when the job is submitted.
            _dump_job(job, subjects)
    plugin = _SubjectBroadcastPlugin(subjects)

    def serialise_job(job: Job) -> Job:
        return partial(_run_pickled_job, _dump_job(job, subjects), plugin.name, compute_package_digest(__name__))

    with connect_client(address) as client:
        try:
            _wait_for_worker(client, address)
            client.register_plugin(plugin)
            thread_count = sum(client.nthreads().values())
            yield Pool(max(thread_count, 1), partial(_run_jobs, client, address), serialise_job, (KilledWorker,))
        except (CancelledError, FutureCancelledError, TimeoutError) as error:
            raise ConnectionError(f"The cluster at {address} is unreachable or has no workers ({error})") from None
        finally:
            if client.status == "running":
                with suppress(OSError, ValueError, KeyError):
                    client.unregister_worker_plugin(plugin.name)
