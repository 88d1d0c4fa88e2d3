"""Calibration of `correlate`, and of a factorial design. The tests run one seed of each study."""

import numpy as np
import pandas as pd
from scipy.special import expit

import trialwise as tw
from choice_checks import NO_SEARCH, RW, build_table, draw_reward_probabilities

PLANNER = "MB:beta1+eta1"
CELL_EFFECTS = {"eta": (0, 0.5, 0), "beta": (0.3, 0, 0)}
"""Of the drug, the stake and their interaction, on the unconstrained scale."""


def fit_simulated_task(model, truth, trials, seed, design=None, **options):
    truth = pd.DataFrame(truth).rename_axis("subject").reset_index()
    data = tw.simulate(model, truth, trials=trials, settings=design, seed=seed, jobs=1).filter(regex="^(?!true_)")
    return tw.fit(data, models=[model], settings=NO_SEARCH, seed=seed, jobs=1, **options)


def correlate_tasks(seed, correlation, random_count=0, subject_count=100, with_sequences=False, age_weight=0):
    """Return the row of `correlate` for RW's `beta` and either MB's `beta1` or Trigram's `b_surprisal`.

    The first `random_count` subjects choose at random on both tasks. Age raises both parameters by `age_weight` SDs.
    """
    z = np.random.default_rng([9, seed]).standard_normal((6, subject_count))
    first = 0.5 * (z[0] + age_weight * z[5])
    second = 0.5 * (correlation * z[0] + (1 - correlation**2) ** 0.5 * z[1] + age_weight * z[5])
    is_learner = np.arange(subject_count) >= random_count
    options = {}
    if age_weight:
        options = {
            "subjects_table": pd.DataFrame({"subject": range(subject_count), "age": z[5]}),
            "formula": "all ~ age",
        }
    bandit = {"eta": expit(0.7 * z[2]), "beta": np.exp(0.8 + first) * is_learner}
    fits = [fit_simulated_task(RW, bandit, 150, 2 * seed, **options)]
    if with_sequences:
        model = "Trigram"
        parameter = "b_surprisal"
        truth = {"alpha": 4 * np.exp(0.3 * z[3]), "tau": 200 * np.exp(0.3 * z[4]), parameter: 40 * np.exp(second)}
        fits.append(fit_simulated_task(model, truth, 850, 2 * seed + 1, **options))
    else:
        model = PLANNER
        parameter = "beta1"
        truth = {parameter: np.exp(1.4 + second) * is_learner, "eta1": expit(0.8 * z[3])}
        fits.append(fit_simulated_task(model, truth, 150, 2 * seed + 1, {"common_probability": 0.7}, **options))
    table = tw.correlate(*fits, models=[RW, model], seed=seed, jobs=1)
    return table.set_index(["parameter", "other"]).loc["beta", parameter]


def fit_factorial_design(seed, subject_count=24):
    """Fit a drug in two sessions of 120 trials, crossed with a stake that changes at random."""
    rng = np.random.default_rng([10, seed])
    drug, stake = np.indices((2, 2))
    cells = {}
    for (name, effects), mean, sd in zip(CELL_EFFECTS.items(), (-0.5, 1.4), (0.6, 0.4), strict=True):
        deviations = 0.8 * rng.standard_normal(subject_count) + 0.6 * rng.standard_normal((2, 2, subject_count))
        cells[name] = (mean + np.tensordot(effects, [drug, stake, drug * stake], 1))[..., None] + sd * deviations
    subjects = np.arange(subject_count)
    sessions = []
    for session in range(2):
        pays = draw_reward_probabilities("drifting", (120, subject_count, 2), rng)
        stakes, choices, rewards = rng.integers(2, size=(3, 120, subject_count))
        drugs = (subjects + session) % 2
        values = np.full((subject_count, 2), 0.5)
        for t in range(120):
            cell = (drugs, stakes[t], subjects)
            choices[t] = rng.random(subject_count) < expit(np.exp(cells["beta"][cell]) * (values[:, 1] - values[:, 0]))
            rewards[t] = rng.random(subject_count) < pays[t, subjects, choices[t]]
            values[subjects, choices[t]] += expit(cells["eta"][cell]) * (rewards[t] - values[subjects, choices[t]])
        table = build_table(choice=choices + 1, reward=rewards, stake=stakes, drug=np.tile(drugs, (120, 1)))
        sessions.append(table.assign(session=session + 1))
    return tw.fit(pd.concat(sessions), models=[RW], within=["drug", "stake"], settings=NO_SEARCH, seed=seed, jobs=1)


def fit_factorial_study(seed):
    """Return the effects of `fit_factorial_design`, with their true values."""
    effects = fit_factorial_design(seed).rows("effects", RW)
    return effects.assign(true=np.transpose(list(CELL_EFFECTS.values())).ravel())


def summarise_rows(table, true_values, column):
    """Return the bias of `column` in `table`, and the proportions of intervals that cover and that exclude zero."""
    is_covered = (table["lower"] < true_values) & (true_values < table["upper"])
    return (
        f"{(table[column] - true_values).mean():+.3f}",
        f"{is_covered.mean():.1%}",
        f"{(table['p'] < 0.05).mean():.1%}",
    )


def main():
    from harness import print_header, print_row

    print_header("Study", "Bias", "Covered", "Significant")
    effects = pd.concat(map(fit_factorial_study, range(100)))
    for label, rows in effects.groupby(effects["true"].map(bool).map({True: "true", False: "null"})):
        print_row(f"2 x 2, {label} effects", *summarise_rows(rows, rows["true"], "estimate"))
    for label, (count, correlation, options) in {
        "A correlation of 0.6": (60, 0.6, {}),
        "None": (60, 0, {}),
        "None, with 10 people random on both tasks": (60, 0, {"random_count": 10}),
        "0.6, with Trigram": (20, 0.6, {"with_sequences": True}),
    }.items():
        table = pd.DataFrame([correlate_tasks(seed, correlation, **options) for seed in range(count)])
        print_row(label, *summarise_rows(table, correlation, "correlation"))
