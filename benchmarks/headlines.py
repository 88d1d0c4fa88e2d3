"""The main jobs, each beside a baseline that is timed in the same run."""

import baselines
import trialwise as tw
from harness import (
    HYBRID,
    PAPER_SEARCH,
    format_seconds,
    get_data_path,
    make_temp_path,
    print_header,
    print_row,
    time_call,
    time_command,
    time_fit,
    write_asrt_csv,
)
from trialwise_rl_two_stage.models.families import build_agents

CORES = 2  # The baselines run on one core, and are credited with a perfect speed-up on this many.


def time_plain_em(model, subjects):
    likelihoods = [baselines.build_scalar_likelihood(model, subject) for subject in subjects]
    return time_call(lambda: baselines.run_plain_em(likelihoods, len(model.parameters)))


def main():
    data = get_data_path("two_stage/hbayesdm.txt")
    study = write_asrt_csv(25, 20825)
    subjects = tw.read(data).subjects
    time_fit(data, "--models", HYBRID)  # Warms the compile cache, like the next line.
    time_fit(write_asrt_csv(1, 20825), *PAPER_SEARCH)
    print_header("Work", "trialwise", "Baseline", "Ratio")

    timing = time_fit(data)
    sample = [model for model in build_agents() if model.default][11::45]
    baseline = sum(time_plain_em(model, subjects) for model in sample) * 536 / len(sample) / CORES
    print_row("536 variants on `hbayesdm.txt`", timing, baseline, f"{baseline / timing.seconds:.0f}")

    single_model_seconds = time_call(lambda: tw.fit(data, models=[HYBRID]), repeats=9)
    baseline = time_plain_em(next(model for model in build_agents() if model.name == HYBRID), subjects)
    print_row(
        "One 7-parameter hybrid on that file, in process",
        single_model_seconds,
        baseline,
        f"{baseline / single_model_seconds:.0f}",
    )

    timing = time_fit(study, *PAPER_SEARCH)
    [subject] = tw.read(write_asrt_csv(1, 20825), settings={"split_sessions": "1,9,10"}).subjects
    baselines.run_plain_search(subject, draws=1)
    baseline = time_call(lambda: baselines.run_plain_search(subject, draws=40)) * 25 * 1000 / 40 / CORES
    print_row(
        "HCRP search: 25 people x 20,825 trials x 1,000 draws x 5 seatings",
        timing,
        baseline,
        f"{baseline / timing.seconds:.0f}",
    )

    small = [(data, "--models", HYBRID), (write_asrt_csv(1, 4250), "--models", "HCRP", "--set", "refine=false")]
    empty_cache = str(make_temp_path())
    cold, warm = (sum(time_fit(*job, NUMBA_CACHE_DIR=empty_cache).seconds for job in small) for _ in range(2))
    print_row("Compiling the kernels of both tasks, once", cold - warm, "", "")
    print_row("`trialwise --help`", format_seconds(time_call(lambda: time_command("--help"), repeats=5)), "", "")
