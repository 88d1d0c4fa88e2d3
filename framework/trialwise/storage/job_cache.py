"""The cache of finished jobs, from which `fit`, `recover`, `power`, `sample` and `run` resume."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trialwise.core.settings import Component
from trialwise.parallel.executor import JobExecutor, JobFailure
from trialwise.storage.posterior_draws import ModelDraws
from trialwise.storage.writers import compute_file_digest, require_writable_directory, write_bytes
from trialwise.util.hashing import compute_digest, compute_package_digest


def compute_cache_key(components: Iterable[Component], *inputs: object) -> str:
    """Return a digest of the framework's code, of each component's name, settings and code, and of `inputs`."""
    identities = [
        (component.name, list(map(dict, component.list_settings())), component.source_digest())
        for component in components
    ]
    return compute_digest(compute_package_digest(__name__), identities, *inputs)


class EntryFormat(NamedTuple):
    """How a `JobCache` stores the return value of one kind of job."""

    subdirectory: str
    suffix: str
    write: Callable[[Any, Path], None]
    read: Callable[[Path], Any]
    """Raises `FileNotFoundError` or `ValueError` if the file is missing or corrupt."""
    decode: Callable[[Any], Any]
    """Converts a job's return value to what the cache returns."""


JSON_ENTRIES = EntryFormat(
    "work", ".json", lambda text, path: write_bytes(path, text.encode()), Path.read_bytes, json.loads
)
DRAW_ENTRIES = EntryFormat("posterior", ".npz", ModelDraws.save, ModelDraws.load, lambda draws: draws)


class JobCache:
    """Job results by cache key, stored under `directory`, or in memory if that is None."""

    def __init__(self, directory: Path | None, entry_format: EntryFormat = JSON_ENTRIES) -> None:
        self._directory = directory
        self._format = entry_format
        self._memory: dict[str, Any] = {}

    def get_file_name(self, key: str) -> str:
        """Return the path of the entry for `key`, relative to the cache's directory."""
        return f"{self._format.subdirectory}/{key}{self._format.suffix}"

    def require_writable(self) -> None:
        """Raise `InputError` if entries cannot be written."""
        if self._directory:
            require_writable_directory(self._directory / self._format.subdirectory)

    def get_result(self, key: str) -> Any | None:
        """Return the decoded result for `key`, or None if its entry is missing or corrupt, as after a power failure."""
        if self._directory is None:
            return self._format.decode(self._memory[key]) if key in self._memory else None
        try:
            return self._format.decode(self._format.read(self._directory / self.get_file_name(key)))
        except FileNotFoundError, ValueError:
            return None

    def store_result(self, key: str, result: Any) -> None:
        """Store a job's return value under `key`."""
        if self._directory:
            self._format.write(result, self._directory / self.get_file_name(key))
        else:
            self._memory[key] = result

    def run_jobs(
        self, jobs: Mapping[str, Callable[[], Any]], executor: JobExecutor, label: str, **options: Any
    ) -> Iterator[tuple[str, Any]]:
        """Run all `jobs`, and store each result as it arrives. Yield (key, decoded result or `JobFailure`).

        `label` and `options` are passed to `executor.run`.
        """
        keys = list(jobs)
        for index, result in executor.run(list(jobs.values()), label, **options):
            if not isinstance(result, JobFailure):
                self.store_result(keys[index], result)
                result = self._format.decode(result)
            yield keys[index], result

    def resume_jobs(
        self, jobs: Mapping[str, Callable[[], Any]], executor: JobExecutor, label: str
    ) -> Iterator[tuple[str, Any]]:
        """Yield (key, result) for the `jobs` that are cached, and then run the others as `run_jobs` does."""
        pending_jobs = {}
        for key, job in jobs.items():
            if (result := self.get_result(key)) is None:
                pending_jobs[key] = job
            else:
                yield key, result
        yield from self.run_jobs(pending_jobs, executor, label)

    def collect_results(
        self, jobs: Mapping[str, Callable[[], Any]], executor: JobExecutor, label: str
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Resume `jobs`. Return the results and the causes of failures, each by key in the order of `jobs`."""
        outcomes = dict(self.resume_jobs(jobs, executor, label))
        failures = {key: outcomes[key].cause for key in jobs if isinstance(outcomes[key], JobFailure)}
        return {key: outcomes[key] for key in jobs if key not in failures}, failures

    def store_step(self, key: str, file_names: Iterable[str], metadata: Any = True) -> None:
        """Record that the step with `key` wrote `file_names`, which are relative to the cache's directory."""
        assert self._directory is not None
        digests = {name: compute_file_digest(self._directory / name) for name in file_names}
        self.store_result(key, json.dumps({"digests": digests, "metadata": metadata}))

    def get_step(self, key: str) -> Any | None:
        """Return the `metadata` given to `store_step`, or None if the step has not run or its files have changed."""
        assert self._directory is not None
        step = self.get_result(key)
        if step is None:
            return None
        for name, digest in step["digests"].items():
            path = self._directory / name
            if not path.is_file() or compute_file_digest(path) != digest:
                return None
        return step["metadata"]
