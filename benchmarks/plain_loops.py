"""Time a traced user loop against the built-in kernel."""

import runpy
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import trialwise as tw
from harness import (
    HYBRID,
    NUSSENBAUM,
    get_data_path,
    make_temp_path,
    print_header,
    print_row,
    time_call,
    time_fit,
    write_asrt_csv,
    write_two_stage_csv,
)
from trialwise.discovery.registry import Registry

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples/daw_hybrid.py"


def report_simulation(example):
    truth = {parameter.name: 0.5 for parameter in example[-1].parameters} | {"beta1": 4, "beta2": 4}
    times = [
        time_call(partial(tw.simulate, example[-1], truth, subjects=10, trials=n, jobs=1), 3)
        for n in (200, 2000, 20_000)
    ]
    print_header("Simulating the hybrid loop", "200 trials", "2,000", "20,000")
    print_row("10 subjects", *times)


def time_likelihood(model, dataset):
    """Return the median nanoseconds per trial and vector of `model` on the last subject of `dataset`."""
    subject = dataset.subjects[-1]
    model = model.prepared(dataset.task, subject)
    rng = np.random.default_rng(0)
    likelihood = model.likelihood(subject)
    vectors = np.column_stack([p.natural(rng.normal(p.mean, p.sd, 512)) for p in model.parameters])
    if model.single_precision:  # As in a fit.
        vectors = vectors.astype(np.float32)
    likelihood(vectors[:1])
    times = []
    while len(times) < 25 and sum(times) < 1:
        start = time.perf_counter()
        likelihood(vectors)
        times.append(time.perf_counter() - start)
    return 1e9 * np.median(times) / len(vectors) / subject.n_trials


def report_loop_styles(example):
    sys.path.append(str(ROOT / "tests"))
    import loops

    datasets = map(tw.read, (write_two_stage_csv(4, 200), write_asrt_csv(1, 20_000)))
    data = {dataset.task.name: dataset for dataset in datasets}
    print_header("Model", "For each trial and vector")
    for model in (Registry().model(HYBRID), *(variants[-1] for variants in (example, *loops.STYLES))):
        print_row(model.family, f"{time_likelihood(model, data[model.task]):.1f} ns")


def report_whole_fits(example):
    for model in (example[-1], HYBRID):  # Loads the compiled code.
        tw.fit(write_two_stage_csv(4, 200), models=[model], jobs=1)
    print_header("The 7-parameter hybrid, in process", "As a loop", "Its tapes already recorded", "Built in", "Ratios")
    columns = dict(pair.split("=") for pair in NUSSENBAUM[1::2])
    for name, column_names in (("hbayesdm.txt", None), ("nussenbaum2020.csv", columns)):
        data = tw.read(get_data_path(f"two_stage/{name}"), columns=column_names)
        first, repeated = (time_call(partial(tw.fit, data, models=[example[-1]], jobs=1)) for _ in range(2))
        built_in = time_call(partial(tw.fit, data, models=[HYBRID], settings={"initial_value": 0}, jobs=1), 3)
        print_row(f"`{name}`", first, repeated, built_in, f"{first / built_in:.1f} and {repeated / built_in:.1f}")
    job = (get_data_path("two_stage/hbayesdm.txt"), "--plugin", EXAMPLE, "--models", example[-1].name)
    cache = str(make_temp_path())
    cold, warm = (time_fit(*job, NUMBA_CACHE_DIR=cache).seconds for _ in range(2))
    print_row("What an empty cache adds to the command", cold - warm, "", "", "")


def main():
    example = runpy.run_path(str(EXAMPLE), run_name="trialwise_plugin_example")["Hybrid"]
    report_loop_styles(example)
    report_whole_fits(example)
    report_simulation(example)
