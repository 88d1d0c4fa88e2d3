"""`sample` beside NumPyro and on a large study, and the time of `power`."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import trialwise as tw
from harness import HYBRID, NUSSENBAUM, get_data_path, make_temp_path, print_header, print_row, time_command, time_fit
from two_stage_checks import NO_CLASS

ROOT = Path(__file__).parent.parent


def compare_with_nuts():
    data = get_data_path("two_stage/hbayesdm.txt")
    plugins = [ROOT / "examples/ts_par7.py"]
    process = subprocess.run([sys.executable, ROOT / "benchmarks/nuts.py", data], check=True, stdout=subprocess.PIPE)
    seconds, bulk, tail, means = json.loads(process.stdout)
    print_header(
        "`ts_par7` on `hbayesdm.txt`", "CPU time", "Least bulk ESS", "Least tail ESS", "Bulk ESS per second", "Ratio"
    )
    print_row("NumPyro's NUTS", seconds, f"{bulk:.0f}", f"{tail:.0f}", f"{bulk / seconds:.1f}", "")
    tw.sample(
        tw.fit(data, models=["ts_par7"], plugins=plugins), plugins=plugins, settings={"max_draws": 50}
    )  # Imports.
    runs = []
    converged_count = 0
    for seed in range(10):
        start = time.process_time()
        results = tw.fit(data, models=["ts_par7"], plugins=plugins, settings=NO_CLASS, seed=seed, jobs=1)
        table = tw.sample(results, plugins=plugins, settings={"ess": 2000}, jobs=1)
        runs.append((time.process_time() - start, table["ess_bulk"].min(), table["ess_tail"].min()))
        converged_count += table["converged"].all()
        assert (np.abs(table["estimate"] - means) < 0.3 * table["sd"]).all()
    runs.sort(key=lambda run: run[1] / run[0])
    for label, (run_seconds, *sizes) in {"slowest": runs[0], "median": runs[4], "fastest": runs[-1]}.items():
        rate = sizes[0] / run_seconds
        figures = (f"{value:.0f}" for value in (*sizes, rate, rate * seconds / bulk))
        print_row(f"`fit` and `sample`, `ess=2000`, {label} of 10 seeds", run_seconds, *figures)
    print(f"\n{converged_count} of 10 seeds converged.")


def report_large_study():
    data = get_data_path("two_stage/nussenbaum2020.csv"), *NUSSENBAUM, "--set", "initial_value=0"
    hybrid = make_temp_path()
    smaller = make_temp_path()
    time_fit(*data, "--models", HYBRID, out=hybrid)
    time_fit(*data, "--models", "Daw:beta1+eta1+lambda+w+k1", out=smaller)
    print_header("On `nussenbaum2020.csv`", "Time")
    for seed in range(3):
        print_row(f"`sample` of the 7-parameter hybrid, seed {seed}", time_command("sample", hybrid, "--seed", seed))
    sizes = "--subjects", 50, 100, 200
    print_row(
        "`power` of 5 parameters",
        time_command("power", smaller, "--effect", "w:group=1", *sizes, "--out", make_temp_path()),
    )


def main():
    compare_with_nuts()
    report_large_study()
