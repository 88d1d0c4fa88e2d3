"""Timing whole commands and in-process calls, and printing the figures as Markdown."""

import logging
import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil

import trialwise as tw
from trialwise.util.logger import log

log.setLevel(logging.ERROR)
_temp_directory = tempfile.TemporaryDirectory(prefix="trialwise-benchmarks-")
_path_counter = count()

HYBRID = "Daw:beta1+beta2+eta1+alpha1+lambda+w+k1"
AGENT = "H-MB:beta1+eta1+k2+phi"
NUSSENBAUM = ["--column", "subject=subject_id", "--column", "action1=choice_1", "--column", "action2=choice_2"]
PAPER_UNITS = "split_sessions=1,9,10"
_PAPER_SETTINGS = (PAPER_UNITS, "refine=false", "regressors=paper", "prior=paper")
PAPER_SEARCH = ["--models", "HCRP", *(part for setting in _PAPER_SETTINGS for part in ("--set", setting))]
HCRP = {"alpha0": 20, "alpha1": 8, "alpha2": 4, "alpha3": 20, "tau0": 20, "tau1": 15, "tau2": 600, "tau3": 100}


class Timing(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self):
        return f"{format_seconds(self.seconds)}, {self.megabytes:.0f} MB"


def format_seconds(value):
    return f"{value:.3g} s" if value < 1000 else f"{value:,.0f} s"


def make_temp_path(suffix=""):
    """Return a new, unused path in the temporary directory."""
    return Path(_temp_directory.name, f"{next(_path_counter)}{suffix}")


def get_data_path(name):
    """Return the path of the real data file `name` under TRIALWISE_REFERENCE."""
    if "TRIALWISE_REFERENCE" not in os.environ:
        sys.exit("Set TRIALWISE_REFERENCE to the directory that holds data/.")
    return Path(os.environ["TRIALWISE_REFERENCE"], "data", name)


@cache
def write_two_stage_csv(subjects, trials, seed=0):
    """Simulate a two-stage study whose subjects' parameters differ, and return the path of its CSV file."""
    import numpy as np
    import pandas as pd

    z = np.random.default_rng(seed).standard_normal((4, subjects))
    truth = {
        "beta1": 4 * np.exp(0.3 * z[0]),
        "eta1": 1 / (1 + np.exp(0.6 * z[1])),
        "k2": 0.8 + 0.3 * z[2],
        "phi": 0.5 + 0.3 * z[3],
    }
    table = tw.simulate(AGENT, pd.DataFrame(truth).assign(subject=range(subjects)), trials=trials, seed=seed)
    path = make_temp_path(".csv")
    table.filter(regex="^(?!true_)").to_csv(path, index=False)
    return path


@cache
def write_asrt_csv(subjects, trials, **design):
    """Simulate an ASRT study with the settings `design`, and return the path of its CSV file."""
    table = tw.simulate("HCRP", HCRP, subjects=subjects, trials=trials, settings=design)
    path = make_temp_path(".csv")
    table.filter(regex="^(?!true_)").round(1).to_csv(path, index=False)
    return path


def time_command(*arguments, memory=True, **environment):
    """Run `trialwise` with `arguments`; return its time and its peak proportional set size, including workers."""
    start = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile() as output:
        command_line = [Path(sys.executable).with_name("trialwise"), *map(str, arguments)]
        process = psutil.Popen(command_line, stdout=output, stderr=output, env=os.environ | environment)
        status = None if memory else process.wait()
        while status is None:
            try:
                status = process.wait(0.25 if time.perf_counter() - start < 2 else 1)  # Sampling memory takes CPU time.
            except psutil.TimeoutExpired:
                with suppress(psutil.Error):
                    sizes = [member.memory_full_info() for member in (process, *process.children(recursive=True))]
                    peak = max(peak, sum(getattr(size, "pss", size.rss) for size in sizes))
        if status:
            output.seek(0)
            sys.exit(output.read().decode())
    return Timing(time.perf_counter() - start, peak / 1e6)


def time_fit(data, *options, out=None, **command_options):
    return time_command("fit", data, "--out", out or make_temp_path(), *options, **command_options)


def time_call(function, repeats=1):
    """Return the median time of `repeats` calls of `function`, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2]


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    """Print `cells` as a Markdown table row. A float is formatted as seconds."""
    texts = [format_seconds(cell) if isinstance(cell, float) else str(cell) for cell in cells]
    print("| " + " | ".join(texts) + " |", flush=True)
