"""Calibration of the posterior, condition effects, reliabilities and power. The tests run smaller versions."""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import chisquare

import trialwise as tw
from harness import print_header, print_row
from trialwise.discovery.registry import Registry
from trialwise.extend import to_natural
from two_stage_checks import POPULATIONS, STUDIES, fit_group_difference_study

DAW = "Daw:beta1+eta1+lambda+w+k1"
SETTINGS = {"initial_value": 0, "common_probability": 0.7}
UNCHECKED = SETTINGS | {"check_transitions": False, "nuisance_terms": False}


def simulate_study(name, unconstrained, trials, seed):
    parameters = Registry().model(name).parameters
    subject_parameters = pd.DataFrame(to_natural(parameters, unconstrained), columns=[p.name for p in parameters])
    return tw.simulate(
        name, subject_parameters.assign(subject=range(len(unconstrained))), trials=trials, settings=SETTINGS, seed=seed
    )


def compute_posterior_ranks(seed):
    """Return the true values' ranks among 99 draws, and convergence, for 8 subjects simulated from the prior."""
    import harness  # noqa: F401 - silences the worker

    name = "MB:beta1+eta1+k1"
    rng = np.random.default_rng([1, seed])
    group = np.arange(8) % 2
    centres, scales = np.array([(p.mean, p.sd) for p in Registry().model(name).parameters]).T
    means = rng.normal(centres, scales)
    sds = 0.5 * np.abs(rng.normal(0, scales))
    effect = rng.normal(0, scales[2]) / 0.5
    unconstrained = means + sds * rng.standard_normal((8, 3)) + np.outer(group - 0.5, [0, 0, effect])
    table = pd.DataFrame({"subject": range(8), "group": group})
    options = {"subjects_table": table, "formula": "k1 ~ group", "settings": UNCHECKED, "seed": seed, "jobs": 1}
    results = tw.fit(simulate_study(name, unconstrained, 60, seed), models=[name], **options)
    settings = {"sd_scale": 0.5, "ess": 200, "max_draws": 4000}
    converged = tw.sample(results, models=[name], settings=settings, jobs=1)["converged"].all()
    draws = results.draws(name)
    values = draws.group.reshape(-1, 7)
    thinned = values[np.linspace(0, len(values) - 1, 99).astype(int)]
    return dict(zip(draws.names, np.sum(thinned < [*means, *sds, effect], axis=0), strict=True)), converged


def report_rank_calibration():
    study_ranks, converged = zip(
        *Parallel(-1)(delayed(compute_posterior_ranks)(seed) for seed in range(STUDIES)), strict=True
    )
    print_header(f"Ranks in {STUDIES} studies ({sum(converged)} converged)", "Counts by tenth", "p of uniformity")
    for name, column in pd.DataFrame(study_ranks).items():
        counts = np.bincount(column // 10, minlength=10)
        print_row(f"`{name}`", " ".join(map(str, counts)), f"{chisquare(counts).pvalue:.2f}")


def fit_two_session_study(seed, interaction):
    """Fit 60 subjects with reliability 0.7 and a change of 0.4 in ln beta1, in one group only if `interaction`."""
    import harness  # noqa: F401

    rng = np.random.default_rng([2, seed])
    means, sds = POPULATIONS[DAW]
    group = np.arange(60) % 2
    unconstrained = means + sds * (0.7**0.5 * rng.standard_normal((60, 5)) + 0.3**0.5 * rng.standard_normal((2, 60, 5)))
    unconstrained[1, :, 0] += 0.4 * (group if interaction else 1)
    data = pd.concat(simulate_study(DAW, unconstrained[k], 200, 2 * seed + k).assign(session=k + 1) for k in range(2))
    options = {"within": "session", "settings": UNCHECKED, "seed": seed, "jobs": 1}
    if interaction:
        absent = rng.choice([0, 1, 2], 60, p=[0.8, 0.1, 0.1])
        data = data[data["session"] != absent[data["subject"].astype(int)]]
        options |= {
            "formula": "all ~ group * session",
            "subjects_table": pd.DataFrame({"subject": range(60), "group": group}),
        }
    fit = tw.fit(data, models=[DAW], **options)
    effects = fit.rows("effects", DAW)
    has_effect = (effects["parameter"] == "beta1") & (effects["covariate"] == effects["covariate"].iloc[-1])
    is_converged = fit.rows("models", DAW)["converged"].item()
    return effects.assign(true=0.4 * has_effect), fit.rows("reliability", DAW).assign(true=0.7), is_converged


def report_condition_effects():
    def format_coverage(table):
        covered = table["true"].between(table["lower"], table["upper"])
        by_parameter = covered.groupby(table["parameter"]).mean()
        return f"{covered.mean():.1%} ({by_parameter.min():.1%} to {by_parameter.max():.1%})"

    print_header(
        "Two sessions", "Estimate of 0.4", "Found", "False positives", "Effects", "Reliabilities", "Not converged"
    )
    for name, interaction, n in (("A change", False, STUDIES), ("An interaction", True, STUDIES // 2)):
        *parts, converged = zip(
            *Parallel(-1)(delayed(fit_two_session_study)(s, interaction) for s in range(n)), strict=True
        )
        effects, reliabilities = (pd.concat(part, ignore_index=True) for part in parts)
        true_effects = effects.query("true != 0")
        null_effects = effects.query("parameter != 'beta1'")
        estimate = f"{true_effects['estimate'].mean():.3f} ± {true_effects['estimate'].sem():.3f}"
        significant_rates = (f"{(rows['p'] < 0.05).mean():.1%}" for rows in (true_effects, null_effects))
        print_row(
            f"{name}, {n} studies",
            estimate,
            *significant_rates,
            format_coverage(effects),
            format_coverage(reliabilities),
            n - sum(converged),
        )


def report_power():
    means, sds = POPULATIONS[DAW]
    group = pd.DataFrame({"parameter": DAW.partition(":")[2].split("+"), "mean": means, "sd": sds})
    power_table = tw.power(
        model=DAW, params=group, effect="w:group=1", subjects=[40, 100], repeats=STUDIES, settings=SETTINGS
    )
    print_header("A difference of 1 in `w`", "`power`", "Separately simulated full fits")
    for estimate in power_table.itertuples():
        studies = Parallel(-1)(
            delayed(fit_group_difference_study)(DAW, estimate.subjects, seed) for seed in range(STUDIES)
        )
        significant_rate = np.mean([effects.query("parameter == 'w'")["p"].item() < 0.05 for effects, *_ in studies])
        print_row(
            f"{estimate.subjects} subjects",
            f"{estimate.power:.1%} ({estimate.lower:.1%} to {estimate.upper:.1%})",
            f"{significant_rate:.1%}",
        )


def report_pilot_power(pilot_count=20, repeats=60, true_repeats=400):
    """Count the pilot studies of 10 subjects whose interval from `power` covers the power at the true group values."""
    name = "MB:beta1+eta1"
    group = pd.DataFrame({"parameter": ["beta1", "eta1"], "mean": [1.4, 0], "sd": [0.4, 0.8]})
    options = {"effect": "beta1:group=0.4", "subjects": 30, "trials": 100}
    true_power = tw.power(model=name, params=group, repeats=true_repeats, settings=SETTINGS, **options)["power"].item()
    tables = []
    for seed in range(pilot_count):
        unconstrained = np.random.default_rng([3, seed]).normal(group["mean"], group["sd"], (10, 2))
        pilot = tw.fit(simulate_study(name, unconstrained, 100, seed), models=[name], settings=UNCHECKED, seed=seed)
        tables.append(tw.power(pilot, repeats=repeats, seed=seed, **options))
    table = pd.concat(tables)
    is_covered = (table["lower"] <= true_power) & (true_power <= table["upper"])
    print_header("True power", "Pilots of 10 whose interval covers it", "Median interval", "Range of `power`")
    print_row(
        f"{true_power:.2f}",
        f"{is_covered.sum()} of {pilot_count}",
        f"{table['lower'].median():.2f} to {table['upper'].median():.2f}",
        f"{table['power'].min():.2f} to {table['power'].max():.2f}",
    )


def main():
    report_rank_calibration()
    report_condition_effects()
    report_power()
    report_pilot_power()
