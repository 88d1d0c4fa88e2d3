"""One worker, two workers, and two Dask workers on this machine."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from statistics import median

from distributed import Client

from harness import (
    NUSSENBAUM,
    PAPER_UNITS,
    get_data_path,
    make_temp_path,
    print_header,
    print_row,
    time_command,
    time_fit,
    write_asrt_csv,
    write_two_stage_csv,
)


@contextmanager
def start_cluster():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    local = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", "1", "--no-nanny", "--host", "127.0.0.1"]
    with ExitStack() as stack:
        for arguments in (["scheduler", "--host", address], worker, worker):
            process = subprocess.Popen([sys.executable, "-m", "dask", *arguments, *local], stderr=subprocess.DEVNULL)
            stack.callback(process.kill)
        with Client(address, timeout=60) as client:
            client.wait_for_workers(2)
        yield address


def time_execution_modes(job):
    """Return the seconds of `job` on one worker, two workers and Dask. Memory sampling is off: it slows two workers."""
    local = [time_fit(*job, "--jobs", jobs, memory=False).seconds for jobs in (1, 2)]
    with start_cluster() as address:
        return *local, time_fit(*job, "--scheduler", address, memory=False).seconds


def main():
    print_header("Whole command", "One worker", "Two", "Speed-up", "Two Dask workers", "Dask's cost")
    for name, job in {
        "536 variants on `hbayesdm.txt`": [get_data_path("two_stage/hbayesdm.txt")],
        "The 64 of H-MB on `nussenbaum2020.csv`": [
            get_data_path("two_stage/nussenbaum2020.csv"),
            *NUSSENBAUM,
            "--models",
            "H-MB",
        ],
        "Four predictors, 12 people x 20,825 trials": [write_asrt_csv(12, 20_825), "--set", PAPER_UNITS],
    }.items():
        serial, parallel, dask = map(median, zip(*(time_execution_modes(job) for _ in range(3)), strict=True))
        print_row(name, serial, parallel, f"{serial / parallel:.2f}", dask, f"{dask / parallel - 1:+.0%}")
    study = make_temp_path(".toml")
    study.write_text(
        f"out = '{make_temp_path()}'\n[[fit]]\nname = 'a'\ndata = '{write_two_stage_csv(8, 135)}'\n"
        f"[[fit]]\nname = 'b'\ndata = '{write_asrt_csv(4, 4250)}'\n[[compare]]\nname = 'c'\nfits = 'a'\nby = 'bms'\n"
    )
    print_header("`run` of a study file: 536 variants on 8 x 135, and four predictors on 4 x 4,250", "Whole command")
    print_row("First run", time_command("run", study))
    print_row("Rerun", time_command("run", study))
