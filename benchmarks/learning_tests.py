"""False-positive rates and power of the model-free tests of learning, when groups differ in speed or noise."""

from typing import NamedTuple

import numpy as np
import pandas as pd

import trialwise as tw
from harness import print_header, print_row

GROUPS = pd.DataFrame({"subject": range(24), "group": ["a", "b"] * 12})
ANALYSES = {
    "asrt": (
        "learning-curve",
        "learning-scores",
        "trigram-effect",
        "smoothing-effect",
        "higher-order-effect",
        "interference",
        "errors",
    ),
    "interleaved": ("learning-curve", "learning-scores"),
    "blocked": ("learning-curve", "learning-scores"),
}


class Scenario(NamedTuple):
    """The second group's reaction times. The defaults are those of the first group."""

    added_ms: float = 0
    factor: float = 1
    sd_log_rt: float = 0.1
    effect_ms: float = 60


SCENARIOS = {
    "700 ms slower": Scenario(added_ms=700),
    "2.5 times slower": Scenario(factor=2.5),
    "SD of ln RT 0.3": Scenario(sd_log_rt=0.3),
    "700 ms slower, SD 0.3": Scenario(added_ms=700, sd_log_rt=0.3),
    "Effect of 30 ms": Scenario(effect_ms=30),
}


def simulate_subject(design, scenario, rng):
    """Simulate two sessions of five blocks. The ASRT's pattern changes in the second."""
    trial = np.arange(850)
    session = trial // 425
    stimulus = rng.integers(4, size=len(trial))
    if design == "asrt":
        is_pattern = trial % 85 % 2 == 1
        cycles = rng.permutation(4)[[[0, 1, 2, 3], [1, 0, 2, 3]]]
        stimulus = np.where(is_pattern, cycles[session, trial % 85 // 2 % 4], stimulus)
        successors = np.take_along_axis(np.roll(cycles, -1, axis=1), cycles.argsort(axis=1), axis=1)
        is_predictable = stimulus == successors[session, np.roll(stimulus, 2)]
    else:
        is_pattern = trial // 85 % 5 != 3 if design == "blocked" else rng.random(len(trial)) < 0.8
        stimulus = np.cumsum(np.where(is_pattern, 1, stimulus)) % 4
        is_predictable = is_pattern
    practice_ms = rng.normal(40, 10) * (1 - trial / len(trial))
    mean_rt = rng.normal(400, 30) + practice_ms - rng.normal(scenario.effect_ms, 10) * is_predictable
    mean_rt += rng.normal(10, 3) * ~is_pattern * (design == "asrt")
    noise = np.exp(scenario.sd_log_rt * rng.standard_normal(len(trial)))
    is_error = rng.random(len(trial)) < np.where(is_predictable, 0.06, 0.12)
    return pd.DataFrame(
        {
            "session": session + 1,
            "block": trial // 85 + 1,
            "trial_type": np.where(is_pattern, "pattern", "random"),
            "stimulus": stimulus + 1,
            "response": (stimulus + is_error * rng.integers(1, 4, size=len(trial))) % 4 + 1,
            "rt": (scenario.factor * mean_rt + scenario.added_ms) * noise,
        }
    )


def compute_group_p_values(design, scenario, seed):
    """Return the p value of each group test of learning in one simulated study, indexed by the test's labels."""
    rng = np.random.default_rng(seed)
    subjects = [
        simulate_subject(design, scenario if index % 2 else Scenario(), rng).assign(subject=index)
        for index in GROUPS["subject"]
    ]
    tables = tw.analyse(tw.read(pd.concat(subjects), subjects_table=GROUPS), only=ANALYSES[design], jobs=1)
    p_values = {}
    for name in ANALYSES[design]:
        tests = tables[f"{name}-tests"]
        for labels, p in zip(tests.loc[:, :"term"].to_numpy(), tests["p"], strict=True):
            tests_speed = name == "learning-curve" and labels[-1] == "group"
            if labels[-1].startswith("group") and not tests_speed:
                p_values[" ".join([name, *labels[1:]])] = p
    return pd.Series(p_values)


def report_scenario(design, name, study_count):
    p_values = pd.DataFrame([compute_group_p_values(design, SCENARIOS[name], seed) for seed in range(study_count)])
    rates = (p_values < 0.05).sum() / p_values.count()
    score_rate = rates[f"learning-scores rt {'triplet' if design == 'asrt' else 'rule'} effect group"]
    print_row(design, name, study_count, len(rates), f"{score_rate:.0%}", f"{rates.mean():.1%}", f"{rates.max():.0%}")
    return rates


def main():
    print_header("Design", "Second group", "Studies", "Tests", "Main score", "Mean over tests", "Highest")
    for name in ("700 ms slower", "SD of ln RT 0.3"):
        report_scenario("asrt", name, 60)
    for name in ("2.5 times slower", "Effect of 30 ms"):
        report_scenario("asrt", name, 10)
    for design in ("interleaved", "blocked"):
        report_scenario(design, "700 ms slower, SD 0.3", 20)
        report_scenario(design, "Effect of 30 ms", 5)
