import time
from threading import Barrier

import pytest

from trialwise.parallel import progress
from trialwise.parallel.executor import JobExecutor, thread_map


@pytest.mark.parametrize("enabled", [True, False])
def test_single_long_job_logs_progress_outside_a_terminal(monkeypatch, capsys, enabled):
    monkeypatch.setattr(progress, "MIN_INTERVAL_SECONDS", 0.02)
    JobExecutor(1, progress=enabled).map([lambda: time.sleep(0.3)], "Fitting")
    assert ("Fitting: running, 0:00:00 elapsed\n" in capsys.readouterr().err) == enabled


@pytest.mark.parametrize("trivial_job_count", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_single_costly_job_gets_every_core(monkeypatch, trivial_job_count):
    def wait_for_two_threads():
        barrier = Barrier(2, timeout=5)
        return sorted(thread_map(lambda _: barrier.wait(), range(2)))

    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    jobs = [wait_for_two_threads, *[list] * trivial_job_count]
    executor = JobExecutor().with_cost_estimate(60)
    assert dict(executor.run(jobs, "Fitting", trivial_job_count=trivial_job_count))[0] == [0, 1]
