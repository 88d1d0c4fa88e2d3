"""The hierarchical fit on populations with random responders, unequal variances, weak learners or few subjects."""

from functools import partial

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit
from scipy.stats import norm

import trialwise as tw
from harness import print_header, print_row
from trialwise.reporting.significance_summary import apply_holm_correction

PLANNER = "MB:beta1+eta1"
SETTINGS = {"common_probability": 0.7, "check_transitions": False, "nuisance_terms": False}
STUDIES = 200
SAMPLED_STUDIES = 60
# The arguments of `fit_groups`.
GROUP_STUDIES = {
    "6 of 30 patients choose at random": {"n_random": 6},
    "45 controls, and 15 patients with doubled SDs": {"sizes": (45, 15), "sd_ratio": 2},
    "An effect of 0.4 in ln beta1": {"effect": 0.4},
    "The same among weak learners": {"effect": 0.4, "log_beta": 0},
}


def run_studies(function, count):
    """Return a table of the rows that `function` gives for each seed."""
    return pd.DataFrame(Parallel(-1)(delayed(function)(seed) for seed in range(count)))


def simulate_planners(log_betas, logit_etas, seed):
    truth = pd.DataFrame({"subject": range(len(log_betas)), "beta1": np.exp(log_betas), "eta1": expit(logit_etas)})
    return tw.simulate(PLANNER, truth, trials=150, settings={"common_probability": 0.7}, seed=seed)


def fit_groups(seed, sizes=(30, 30), n_random=0, sd_ratio=1, effect=0, log_beta=1.4, sample=False):
    is_patient = np.repeat([False, True], sizes)
    z = np.random.default_rng([5, seed]).standard_normal((2, len(is_patient))) * np.where(is_patient, sd_ratio, 1)
    log_betas = log_beta + 0.4 * z[0] + effect * is_patient
    log_betas[len(log_betas) - n_random :] = -np.inf
    people = pd.DataFrame({"subject": range(len(is_patient)), "group": np.where(is_patient, "patient", "control")})
    data = simulate_planners(log_betas, 0.8 * z[1], seed)
    options = {"subjects_table": people, "formula": "all ~ group", "settings": SETTINGS, "seed": seed, "jobs": 1}
    results = tw.fit(data, models=[PLANNER], **options)
    effects = results.rows("effects", PLANNER)
    if sample:
        posterior = tw.sample(results, models=[PLANNER], settings={"max_draws": 250}, jobs=1)
        effects = posterior[posterior["quantity"] == "group[T.patient]"]
        effects = effects.assign(p=2 * norm.sf((effects["estimate"] / effects["sd"]).abs()))
    is_significant = apply_holm_correction(effects["p"]).to_numpy() < 0.05
    has_class = results.rows("evidence", PLANNER)["p_random"].any()
    estimates = dict(zip(effects["parameter"], effects["estimate"], strict=True))
    return {"significant": is_significant[0] if effect else is_significant.any(), "has_class": has_class, **estimates}


def report_groups(labels=GROUP_STUDIES, sample=False):
    print_header("`sample`" if sample else "`fit`", "Significant", "Effect on beta1", "On eta1", "Class kept")
    for label in labels:
        fit_study = partial(fit_groups, **GROUP_STUDIES[label], sample=sample)
        means = run_studies(fit_study, SAMPLED_STUDIES if sample else STUDIES).mean()
        effects = (f"{means[name]:.3f}" for name in ("beta1", "eta1"))
        print_row(label, f"{means['significant']:.1%}", *effects, f"{means['has_class']:.0%}")


def fit_two_rates(seed):
    """Return the lead of the true model, with two learning rates, over that with one."""
    z = np.random.default_rng([6, seed]).standard_normal((3, 20))
    truth = {"eta": expit(0.5 * z[0]), "eta_negative": expit(-0.7 + 0.5 * z[1]), "beta": np.exp(1.4 + 0.4 * z[2])}
    models = ["RW:eta+beta+eta_negative", "RW:eta+beta"]
    people = pd.DataFrame(truth).assign(subject=range(20))
    data = tw.simulate(models[0], people, trials=100, settings={"environment": "bandit"}, seed=seed)
    fits = tw.fit(data, models=models, seed=seed, jobs=1).models.query("family == 'RW'").sort_values("n_parameters")
    return {name: fits[name].diff().iloc[1] for name in ("log_marginal_likelihood", "score")}


def report_two_rates():
    leads = run_studies(fit_two_rates, STUDIES)
    print_header("Two learning rates, ranked by", "The true model leads", "One rate leads by 3 or more")
    for name, values in leads.items():
        print_row(f"`{name}`", f"{(values > 0).mean():.1%}", f"{(values <= -3).mean():.1%}")


def fit_reliability(seed):
    """Fit 40 subjects in two sessions with a reliability of 0.3, of whom 4 are random in both."""
    z = np.random.default_rng([7, seed]).multivariate_normal([0, 0], [[1, 0.3], [0.3, 1]], (2, 40))
    log_betas = 1.4 + 0.4 * z[0]
    log_betas[:4] = -np.inf
    sessions = [
        simulate_planners(log_betas[:, i], 0.8 * z[1, :, i], 2 * seed + i).assign(session=i + 1) for i in (0, 1)
    ]
    results = tw.fit(pd.concat(sessions), models=[PLANNER], within="session", settings=SETTINGS, seed=seed, jobs=1)
    return results.rows("reliability", PLANNER).set_index("parameter")["correlation"].to_dict()


def report_reliability():
    means = run_studies(fit_reliability, STUDIES).mean()
    print_header("4 of 40 random in both sessions", *means.index)
    print_row("Mean estimate of a reliability of 0.3", *(f"{value:.2f}" for value in means))


def fit_ten_subjects(seed, true_sd):
    z = np.random.default_rng([8, seed]).standard_normal((2, 10))
    data = simulate_planners(1.4 + 0.4 * z[0], true_sd * z[1], seed)
    return tw.fit(data, models=[PLANNER], settings=SETTINGS, seed=seed, jobs=1).rows("group", PLANNER).iloc[1].to_dict()


def report_small_studies():
    print_header("True SD of eta1 in 10 subjects", "Median estimate", "Differences claimed", "Interval covers it")
    for true_sd in (0, 1.3):
        rows = run_studies(partial(fit_ten_subjects, true_sd=true_sd), STUDIES)
        is_covered = (rows["sd_lower"] <= true_sd) & (true_sd <= rows["sd_upper"])
        proportions = (f"{values.mean():.1%}" for values in (rows["sd_lower"] > 0, is_covered))
        print_row(f"{true_sd}", f"{rows['sd'].median():.2f}", *proportions)


def main():
    report_two_rates()
    report_groups()
    report_groups(list(GROUP_STUDIES)[:2], sample=True)
    report_reliability()
    report_small_studies()
