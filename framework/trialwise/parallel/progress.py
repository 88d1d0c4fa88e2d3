"""Progress as plain log lines, which suit a terminal, a notebook and a batch job's log file alike."""

import time
from datetime import timedelta
from threading import Event, Thread
from typing import Self

from trialwise.util.logger import log

MIN_INTERVAL_SECONDS = 5.0
MAX_INTERVAL_SECONDS = 60.0


class ProgressLog:
    """A context that, if `enabled`, logs `finished_count` out of `job_count` at intervals.

    It logs from a thread, so lines appear during a single long job too. The interval is a tenth of the elapsed time,
    from `MIN_INTERVAL_SECONDS` to `MAX_INTERVAL_SECONDS`.
    """

    def __init__(self, label: str, job_count: int, enabled: bool) -> None:
        self.finished_count = 0
        self._label = label
        self._job_count = job_count
        self._enabled = enabled
        self._stopped = Event()

    def __enter__(self) -> Self:
        if self._enabled:
            Thread(target=self._log_until_stopped, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()

    def _log_until_stopped(self) -> None:
        start_time = time.monotonic()
        interval = MIN_INTERVAL_SECONDS
        while not self._stopped.wait(interval):
            elapsed_seconds = time.monotonic() - start_time
            status = f"{self.finished_count} of {self._job_count} jobs done" if self._job_count > 1 else "running"
            log.info("%s: %s, %s elapsed", self._label, status, timedelta(seconds=round(elapsed_seconds)))
            interval = min(max(elapsed_seconds / 10, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)
