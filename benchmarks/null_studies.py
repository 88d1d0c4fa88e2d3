"""False-positive rates and power on simulated reaction-time studies, with and without a true effect."""

import numpy as np
import pandas as pd

import trialwise as tw
from harness import HCRP, print_header, print_row
from pooled_studies import compute_lead

SPEEDING = {
    "power law": lambda t, rng: rng.uniform(100, 300) * (t + rng.uniform(1, 30)) ** -rng.uniform(0.2, 0.5),
    "exponential": lambda t, rng: rng.uniform(40, 120) * np.exp(-t / rng.uniform(100, 1000)),
    "random walk": lambda t, rng: rng.normal(-0.02, 0.7, len(t)).cumsum(),
}


def simulate_study(b_surprisal, speeding, seed):
    """Simulate one session of 8 subjects, and add subject-specific speeding, key offsets and fatigue in ms."""
    table = tw.simulate("HCRP", HCRP, subjects=8, trials=2125, settings={"b_surprisal": b_surprisal}, seed=seed)
    rng = np.random.default_rng(seed)
    t = np.arange(2125)
    keys = table["response"].to_numpy().reshape(8, -1) - 1
    nuisance_ms = [
        SPEEDING[speeding](t, rng) + rng.normal(0, 15, 4)[subject_keys] + rng.uniform(0, 0.4) * (t % 85)
        for subject_keys in keys
    ]
    return table.assign(rt=table["rt"] + np.concatenate(nuisance_ms))


def report_learning_detection(n_studies=20, models=(), conditions=(("No learning", 0), ("HCRP at 40 ms per nat", 40))):
    print_header(f"Studies of {n_studies} in which a learner leads by 3, and the least and greatest lead", *SPEEDING)
    for name, b_surprisal in conditions:
        cells = []
        for number, speeding in enumerate(SPEEDING):
            leads = [
                compute_lead(tw.fit(simulate_study(b_surprisal, speeding, seed), models=models, seed=seed, jobs=1))
                for seed in range(20 * number, 20 * number + n_studies)
            ]
            cells.append(f"{np.sum(np.array(leads) >= 3)} ({min(leads):.0f} to {max(leads):.0f})")
        print_row(name, *cells)


def report_parameter_change(name, truth, tested, taus, n_studies):
    covered = []
    significant = []
    for seed in range(n_studies):
        trajectory = pd.DataFrame(truth | {"unit": [1, 2, 3], tested: taus})
        data = tw.simulate(name, trajectory, subjects=16, trials=6375, seed=seed)
        results = tw.fit(data, models=[name], formula="all ~ session", seed=seed)
        first = results.parameters.query("parameter == @tested and unit == 1")
        covered.append(((first["lower"] < taus[0]) & (taus[0] < first["upper"])).mean())
        tests = tw.analyse(results, only=["parameter-change"])["parameter-change-tests"]
        significant.append(tests.set_index(["parameter", "term"]).loc[(tested, "session"), "p"] < 0.05)
    print_row(
        f"{name}, `{tested}`",
        ", ".join(map(str, taus)),
        f"{np.mean(covered):.1%}",
        f"{sum(significant)} of {n_studies}",
    )


def main():
    report_learning_detection()
    print_header(
        "16 people, 3 sessions", "True values", "First-session intervals that hold it", "Session is significant"
    )
    report_parameter_change("Trigram", {"alpha": 3}, "tau", [200, 200, 200], 100)
    report_parameter_change("Trigram", {"alpha": 3}, "tau", [50, 160, 500], 20)
    report_parameter_change("HCRP", HCRP, "tau2", [200, 200, 200], 20)
    report_parameter_change("HCRP", HCRP, "tau2", [50, 160, 500], 10)
