"""Every command and its Python equivalent, on small and large inputs, with built-in models and with a plugin's."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import trialwise as tw
from harness import (
    AGENT,
    HCRP,
    PAPER_SEARCH,
    PAPER_UNITS,
    make_temp_path,
    print_header,
    print_row,
    time_call,
    time_command,
    time_fit,
    write_asrt_csv,
)

ROOT = Path(__file__).parent.parent


class Case(NamedTuple):
    """A benchmark configuration. The data are simulated from `models[0]`; `sizes` holds (subjects, trials)."""

    task: str
    models: list[str]
    values: dict[str, float]
    sizes: list[tuple[int, int]]
    plugins: tuple[Path, ...] = ()


CHOICE_SIZES = [(14, 130), (140, 130)]
CASES = [
    Case("one-choice", ["RW:eta+beta+decay", "WSLS"], {"eta": 0.4, "beta": 2, "decay": 0.2}, CHOICE_SIZES),
    Case("two-stage", [AGENT, "MB:beta1+eta1+k1"], {"beta1": 4, "eta1": 0.5, "k2": 0.8, "phi": 0.5}, CHOICE_SIZES),
    Case("serial-rt", ["Trigram"], {"tau": 200, "alpha": 4}, [(6, 1275), (60, 1275)]),
    Case(
        "one-choice",
        ["Attention:eta+beta+gamma", "WSLS"],
        {"eta": 0.5, "beta": 2, "gamma": 0.3},
        CHOICE_SIZES[:1],
        (ROOT / "examples/attention.py",),
    ),
]
COMMANDS = "simulate", "describe", "score", "fit", "bms", "held-out", "analyse", "report", "recover", "sample", "power"


def time_command_and_function(arguments, function):
    return f"{time_command(*arguments, memory=False).seconds:.1f} / {time_call(function):.2f}"


def time_commands(case, subjects, trials):
    model = case.models[0]
    data = make_temp_path(".csv")
    params = make_temp_path(".csv")
    cli_output = make_temp_path()
    api_output = make_temp_path()
    spread = np.random.default_rng(1).uniform(0.7, 1.3, (subjects, len(case.values)))
    (pd.DataFrame([case.values] * subjects) * spread).assign(subject=range(subjects)).to_csv(params, index=False)
    model_options = ["--model", model, "--params", params]
    patterns = [part for name in case.models for part in ("--models", name)]

    def time_with_plugins(arguments, function, *positional, **options):
        flags = [part for plugin in case.plugins for part in ("--plugin", plugin)]
        return time_command_and_function(
            [*arguments, *flags], lambda: function(*positional, **options, plugins=case.plugins)
        )

    tw.simulate(model, params, task=case.task, trials=50, plugins=case.plugins)  # Warms the compile cache.
    simulation = ["simulate", *model_options, "--task", case.task, "--trials", trials, "--out", data]
    yield time_with_plugins(simulation, tw.simulate, model, params, task=case.task, trials=trials)
    yield time_with_plugins(["describe", data, "--out", make_temp_path()], tw.describe, data, make_temp_path())
    yield time_with_plugins(
        ["score", data, *model_options, "--out", make_temp_path(".csv")], tw.score, data, params, model=model
    )
    yield time_with_plugins(["fit", data, *patterns, "--out", cli_output], tw.fit, data, api_output, models=case.models)
    for by in ("bms", "held-out"):
        yield time_with_plugins(["compare", cli_output, "--by", by], tw.compare, api_output, by=by)
    yield time_with_plugins(["analyse", cli_output], tw.analyse, api_output)
    yield time_with_plugins(["report", cli_output], tw.report, api_output)
    recovery = ["recover", cli_output, "--models", model, "--repeats", 1, "--out", make_temp_path()]
    yield time_with_plugins(recovery, tw.recover, api_output, models=[model], repeats=1)
    yield time_with_plugins(["sample", cli_output, "--models", model], tw.sample, api_output, models=[model])
    effect = f"{next(iter(case.values))}:group=0.5"
    plan = ["power", cli_output, "--model", model, "--effect", effect, "--subjects", subjects, "--repeats", 4]
    yield time_with_plugins(
        [*plan, "--out", make_temp_path()],
        tw.power,
        api_output,
        model=model,
        effect=effect,
        subjects=subjects,
        repeats=4,
    )


def report_large_studies():
    study = write_asrt_csv(25, 20_825)
    output_directory = make_temp_path()
    print_header("Large studies of reaction times", "Whole command")
    print_row("`fit` of 25 people", time_fit(study, "--set", PAPER_UNITS, out=output_directory))
    print_row("`analyse`", time_command("analyse", output_directory))
    print_row("The paper's search", time_fit(study, *PAPER_SEARCH))
    data = write_asrt_csv(100, 20_000)
    params = make_temp_path(".csv")
    pd.DataFrame([HCRP]).to_csv(params, index=False)
    print_row("`describe` of 100 people", time_command("describe", data, "--out", make_temp_path()))
    model_options = "--model", "HCRP", "--params", params
    print_row("`score`", time_command("score", data, *model_options, "--out", make_temp_path(".csv")))


def main():
    print_header("Seconds: command / Python", *COMMANDS)
    for case in CASES:
        for subjects, trials in case.sizes:
            name = f"{case.models[0].partition(':')[0]}{' (plugin)' if case.plugins else ''}"
            print_row(f"{name}, {subjects} x {trials:,}", *time_commands(case, subjects, trials))
    plugin = make_temp_path("-plugin").with_name("my-plugin")
    print_header("Other commands", "Seconds: command / Python")
    print_row("list", time_command_and_function(["list"], tw.catalogue))
    print_row(
        "new-plugin",
        time_command_and_function(["new-plugin", plugin], lambda: tw.new_plugin(plugin.with_name("another"))),
    )
    print_row(
        "check, with its compilation",
        time_command_and_function(["check", plugin], lambda: tw.check(plugin.with_name("another"))),
    )
    print_row("demo", time_command_and_function(["demo", "--out", make_temp_path()], lambda: tw.demo(make_temp_path())))
    report_large_studies()
