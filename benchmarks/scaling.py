"""Large studies, and how time and memory grow."""

from pathlib import Path

import pandas as pd

import trialwise as tw
from harness import (
    AGENT,
    NUSSENBAUM,
    get_data_path,
    make_temp_path,
    print_header,
    print_row,
    time_call,
    time_command,
    time_fit,
    write_asrt_csv,
    write_two_stage_csv,
)


def report_large_study():
    out = make_temp_path()
    data = get_data_path("two_stage/nussenbaum2020.csv")
    print_header("536 variants on `nussenbaum2020.csv` (151 people)", "Whole command")
    print_row("`fit`", time_fit(data, *NUSSENBAUM, out=out))
    print_row("The same `fit` again", time_fit(data, *NUSSENBAUM, out=out))
    print_row("`compare --by bms`", time_command("compare", out, "--by", "bms"))
    print_row(
        "`report`", f"{time_command('report', out)}; the page is {(out / 'report.html').stat().st_size / 1e6:.2f} MB"
    )
    print_row("`analyse`", time_command("analyse", out))


def report_tenfold_scaling():
    print_header(
        "Ten times the size, on one core",
        "Before, in process",
        "After",
        "Ratio",
        "Memory of the command, before and after",
    )
    search = {"models": ["HCRP"], "jobs": 1}
    for name, small, large, options in [
        (
            "Two-stage subjects, 60 to 600",
            write_two_stage_csv(60, 200),
            write_two_stage_csv(600, 200),
            {"models": [AGENT], "jobs": 1},
        ),
        (
            "Two-stage trials, 1,000 to 10,000",
            write_two_stage_csv(6, 1000),
            write_two_stage_csv(6, 10_000),
            {"models": [AGENT], "jobs": 1},
        ),
        ("HCRP units of 2,125 trials, 10 to 100", write_asrt_csv(1, 21_250), write_asrt_csv(1, 212_500), search),
        (
            "HCRP trials in each of 10 units, 850 to 8,500",
            *(write_asrt_csv(1, 850 * b, blocks_per_session=b) for b in (10, 100)),
            search,
        ),
    ]:
        tw.fit(small, **options)
        before, after = (
            time_call(lambda data=data, options=options: tw.fit(data, **options)) for data in (small, large)
        )
        memory = [time_fit(data, "--models", *options["models"], "--jobs", 1).megabytes for data in (small, large)]
        print_row(name, before, after, f"{after / before:.1f}", f"{memory[0]:.0f} MB, {memory[1]:.0f} MB")


def report_other_limits():
    print_header("Work", "Result")
    wide = write_asrt_csv(2, 20_825, n_stimuli=9)
    print_row(
        "`fit` of four predictors: 9 stimuli, 6 levels, 2 people x 20,825 trials", time_fit(wide, "--set", "levels=6")
    )
    directory = make_temp_path()
    directory.mkdir()
    for subject, rows in pd.read_csv(write_two_stage_csv(1000, 1000)).groupby("subject"):
        rows.drop(columns="subject").to_csv(directory / f"{subject:04}.csv", index=False)
    print_row("`trialwise.read` of a million rows in 1,000 files", time_call(lambda: tw.read(directory).subjects))
    plugin = Path(__file__).parent.parent / "examples/daw_hybrid.py"
    name = "Hybrid:beta1+beta2+eta1+alpha1+lambda+w+k1"
    data = get_data_path("two_stage/hbayesdm.txt")
    time_fit(data, "--models", name, "--plugin", plugin)
    in_process = time_call(lambda: tw.fit(data, models=[name], plugins=[plugin]), repeats=3)
    print_row("The 7-parameter hybrid as a plugin's plain loop, in process", in_process)
    print_row("The same, as a whole command", time_fit(data, "--models", name, "--plugin", plugin))


def main():
    report_tenfold_scaling()
    report_other_limits()
    report_large_study()
