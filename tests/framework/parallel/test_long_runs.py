"""A run that is killed, loses a worker or fills the disk produces the same tables as an uninterrupted run."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import trialwise as tw
from helpers import ROOT, assert_same_tables
from trialwise.parallel.executor import JobExecutor, JobFailure
from trialwise.storage.locking import lock_directory

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")
MODELS = ["MB", "MF", "H"]
FIT = ["fit", "data.csv", "--out", "run", *(part for name in MODELS for part in ("--models", name))]
FIT += ["--set", "nuisance_terms=false"]  # As in this process.
MODEL_TEMPLATE = """
import os, pathlib, time
import numpy as np
import trialwise as tw

class Coin(tw.Model):
    name = family = "Coin"
    task, parameters = "two-stage", (tw.Parameter("x"),)

    def likelihood(self, subject):
        {fault}
        return lambda vectors: np.log(0.5) * subject.n_observations - vectors[:, 0] ** 2

    def predict(self, subject, vectors, seed): ...

coin = Coin()
"""
CRASH_ONCE = "if (mark := pathlib.Path({!r})).exists():\n            mark.unlink()\n            os._exit(1)"
BLOCK_WHILE_FILE_EXISTS = "while pathlib.Path({!r}).exists():\n            time.sleep(0.01)"


@pytest.fixture(scope="module")
def reference_results(choices):
    return tw.fit(choices, models=MODELS, jobs=1)


@pytest.fixture(autouse=True)
def _data(cli, choices):
    choices.to_csv("data.csv", index=False)


@contextmanager
def start_process(*arguments, module="trialwise", **options):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    # A shell's background job ignores Ctrl-C, and so would its children.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, start_new_session=True, text=True, preexec_fn=restore_sigint, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def count_saved_jobs():
    return len(list(Path("run").glob("work/*.json")))


@pytest.fixture
def blocking_model_options(_data):
    """Return the options that add a model whose fit blocks while the file `hold` exists."""
    Path("coin.py").write_text(MODEL_TEMPLATE.format(fault=BLOCK_WHILE_FILE_EXISTS.format(str(Path("hold").resolve()))))
    Path("hold").touch()
    return ["--models", "Coin", "--plugin", "coin.py"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
def test_fit_resumes_after_repeated_signals(cli, choices, blocking_model_options, signal_number):
    for stop_condition in (
        lambda: Path("run/run.json").exists(),
        lambda: count_saved_jobs() >= 3,
        lambda: count_saved_jobs() >= 25,
    ):
        with start_process(*FIT, *blocking_model_options, "--jobs", 2, stderr=subprocess.DEVNULL) as process:
            wait_until(stop_condition)
            os.killpg(process.pid, signal_number)
            assert process.wait(60) in (-signal.SIGKILL, 130)
        assert "has not finished" in cli("compare", "run", status=2)
    Path("hold").unlink()
    assert "Resuming" in cli(*FIT, *blocking_model_options, "--jobs", 1)
    assert_same_tables(tw.load("run"), tw.fit(choices, models=[*MODELS, "Coin"], plugins=["coin.py"], jobs=1))


@pytest.mark.slow
@pytest.mark.parametrize("last_write", [10, "parameters.csv"])
def test_fit_resumes_after_disk_full_error(cli, reference_results, monkeypatch, last_write):
    replace = Path.replace

    def replace_until_full(self, target):
        if last_write in (count_saved_jobs(), target.name):
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_full)
        assert "No space left" in cli(*FIT, "--jobs", 1, status=1)
    assert "has not finished" in cli("compare", "run", status=2)
    next(Path("run/work").iterdir()).write_text("")  # A power failure can leave an empty file.
    cli(*FIT, "--jobs", 1)
    assert_same_tables(tw.load("run"), reference_results)


@pytest.mark.slow
def test_adding_models_fits_only_the_new_ones(cli, reference_results):
    cli("fit", "data.csv", "--out", "run", "--models", "MF", "--jobs", 1)
    before = {path: path.stat().st_mtime_ns for path in Path("run/work").iterdir()}
    cli("fit", "data.csv", "--out", "run", "--models", "H", "--models", "MB", "--jobs", 1)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert_same_tables(tw.load("run"), reference_results)
    assert "already in" in cli(*FIT)


@pytest.mark.slow
def test_fit_exits_2_when_output_directory_is_locked():
    with lock_directory(Path("run")), start_process(*FIT, stderr=subprocess.PIPE) as process:
        assert "Another trialwise process" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.slow
def test_job_is_retried_after_worker_crash(cli, choices):
    Path("coin.py").write_text(MODEL_TEMPLATE.format(fault=CRASH_ONCE.format(str(Path("mark").resolve()))))
    Path("mark").touch()
    cli(*FIT, "--models", "Coin", "--plugin", "coin.py", "--jobs", 2)
    assert not Path("mark").exists()
    assert_same_tables(tw.load("run"), tw.fit(choices, models=[*MODELS, "Coin"], plugins=["coin.py"], jobs=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected_text"), [("os._exit(1)", "worker process died"), ("assert subject.id != '2'", "(subjects 2)")]
)
@pytest.mark.parametrize("fitter", ["laplace-em", "random-search"])
def test_failed_model_is_reported_and_other_fits_are_saved(cli, fault, expected_text, fitter):
    Path("coin.py").write_text(MODEL_TEMPLATE.format(fault=fault))
    options = ["--models", "Coin", "--models", "MB:beta1+eta1", "--plugin", "coin.py", "--fitter", fitter, "--jobs", 2]
    keep = ["--keep", "subject=1", "--keep", "subject=2", "--set", "common_probability=0.7"]
    assert expected_text in cli("fit", "data.csv", "--out", "run", *options, *keep, status=1)
    results = tw.load("run")
    assert results.models["score"].isna().tolist() == [False, True]
    assert results.evidence["log_evidence"].notna().tolist() == [True, True, "assert" in fault, False]
    assert tw.compare("run", by="bms")["frequency"].isna().tolist() == [False, True]
    cli("report", "run")


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.long
def test_cluster_results_match_local_results_after_worker_loss(choices, blocking_model_options, tmp_path_factory):
    from distributed import Client

    address = find_free_address()
    worker_directory = tmp_path_factory.mktemp("another-disk")
    shutil.copy(ROOT / "examples/win_stay.py", "mine.py")
    dashboard_options = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", 1, "--no-nanny", "--host", "127.0.0.1", *dashboard_options]
    with ExitStack() as stack:
        _, first_worker, _ = (
            stack.enter_context(start_process(*command, module="dask", cwd=worker_directory, stderr=subprocess.DEVNULL))
            for command in (["scheduler", "--host", address, *dashboard_options], worker, worker)
        )
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        with start_process(
            *FIT, *blocking_model_options, "--models", "WinStay", "--plugin", "mine.py", "--scheduler", address
        ) as process:
            wait_until(lambda: count_saved_jobs() >= 8)
            first_worker.kill()
            assert process.poll() is None
            Path("hold").unlink()
            assert process.wait(180) == 0
        tables = tw.analyse(
            "run", only=["stage1-stay"], models=["WinStay", "MB"], plugins=["mine.py"], scheduler=address
        )
    expected = tw.fit(choices, models=[*MODELS, "WinStay", "Coin"], plugins=["mine.py", "coin.py"], jobs=1)
    assert_same_tables(tw.load("run"), expected)
    local_tables = tw.analyse(expected, only=["stage1-stay"], models=["WinStay", "MB"], plugins=["mine.py"])
    pd.testing.assert_frame_equal(tables["stage1-stay"], local_tables["stage1-stay"])


@pytest.mark.slow
def test_single_worker_cluster_runs_jobs_remotely_and_isolates_failures():
    from distributed import LocalCluster

    crash = partial(os._exit, 1)
    unpicklable = partial(print, threading.Lock())
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"allowed_failures": 0}}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        executor = JobExecutor(scheduler=cluster.scheduler_address, progress=False)
        results = dict(executor.run([crash, unpicklable, *[os.getpid] * 6], "Test"))
    assert "worker process died twice" in results.pop(0).cause
    assert "cannot be pickled" in results.pop(1).cause
    assert sorted(results) == list(range(2, 8))
    assert not any(isinstance(result, JobFailure) or result == os.getpid() for result in results.values())


@pytest.mark.slow
def test_fit_exits_2_when_scheduler_is_unreachable(cli):
    assert "No Dask scheduler answers" in cli(*FIT, "--scheduler", find_free_address(), status=2)
    assert not Path("run").exists()


@pytest.mark.long
def test_fit_succeeds_without_writable_cache_directory(reference_results):
    """A path under a regular file cannot be created, even by root."""
    invalid_path = str(Path("data.csv/nowhere").resolve())
    names = ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "NUMBA_CACHE_DIR")
    with start_process(*FIT, "--jobs", 2, env=os.environ | dict.fromkeys(names, invalid_path)) as process:
        assert process.wait() == 0
    assert_same_tables(tw.load("run"), reference_results)
