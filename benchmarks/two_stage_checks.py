"""Accuracy of the evidence and the marginal likelihood, and calibration of errors and intervals."""

import copy
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import stats
from scipy.special import logsumexp

import trialwise as tw
from harness import NUSSENBAUM, get_data_path, print_header, print_row
from trialwise.discovery.registry import Registry
from trialwise.extend import to_natural
from trialwise.inference import Cohort, ImportanceSampler
from trialwise_rl_two_stage.laplace_em.fitter import LaplaceEM
from trialwise_rl_two_stage.models.families import build_agents

VARIANTS = [
    "H-MB-MF:beta1+beta2+eta1+eta2+alpha1+lambda+w+k1+k2+phi+interrupt",
    "Daw:beta1+beta2+eta1+alpha1+lambda+w+k1",
    "Daw:beta1+beta2+eta1+lambda+w+k1",
    "Daw:beta1+eta1+alpha1+lambda+w+k1",
    "Daw:beta1+beta2+eta1+alpha1+w+k1",
]
# Group means and SDs on the unconstrained scale.
POPULATIONS = {
    "Daw:beta1+eta1+lambda+w+k1": ([0.83, -0.64, 0.68, -0.43, 0.71], [0.69, 1.28, 1.31, 1.33, 0.71]),
    "H-MB-MF:beta1+eta1+lambda+w+k1+k2": ([1.4, -0.2, 0.3, 0.2, 0.7, 0.8], [0.6, 1.2, 1.3, 1.3, 0.7, 0.7]),
}
STUDIES = 200
NO_SEARCH = {"nuisance_terms": False}
NO_CLASS = NO_SEARCH | {"random_responders": False}


def read_study(name):
    columns = dict(pair.split("=") for pair in NUSSENBAUM[1::2]) if "nussenbaum" in name else None
    return tw.read(get_data_path(f"two_stage/{name}"), columns=columns)


def import_literal():
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    return import_module("literal")


def compare_with_laplace_em(name):
    data = read_study("nussenbaum2020.csv")
    rows = [
        tw.fit(data, models=[name], settings=settings, jobs=1).rows("models", name).iloc[0]
        for settings in (NO_SEARCH | {"refine": False}, NO_CLASS, NO_SEARCH)
    ]
    return f"`{name}`", *(f"{row['log_evidence']:.1f} ± {row['log_evidence_se']:.1f}" for row in rows)


def report_evidence():
    print_header("Evidence on `nussenbaum2020.csv`", "`refine=false`", "`random_responders=false`", "By default")
    for name in VARIANTS:
        print_row(*compare_with_laplace_em(name))


def estimate_marginal_slowly(name, data, vector_count=3000):
    """Return the log marginal likelihood and its error, with each subject sampled anew at every hyperparameter vector.

    The vectors come from a Student t that is fitted to MCMC draws. Nothing is transported, and no surrogate is used.
    """
    results = tw.fit(data, models=[name], settings=NO_CLASS, jobs=1)
    tw.sample(results, settings={"max_draws": 1500}, jobs=1)
    chain_draws = np.vstack(results.draws().group)
    model = Registry().model(name)
    size = len(model.parameters)
    chain_draws[:, size:] **= 0.5
    proposal = stats.multivariate_t(chain_draws.mean(axis=0), np.cov(chain_draws.T), df=10, seed=0)
    vectors = proposal.rvs(vector_count)
    means, root_sds = np.split(vectors[(vectors[:, size:] > 0.03).all(axis=1)], 2, axis=1)
    log_priors = stats.norm(0, 2).logpdf(means) + stats.halfnorm(scale=2).logpdf(root_sds**2) + np.log(2 * root_sds)
    likelihoods = [model.likelihood(subject) for subject in data.subjects]
    cohort = Cohort(likelihoods, partial(to_natural, model.parameters), single_precision=True)
    group = results.rows("group", name)
    start = np.tile(group["mean"], (len(cohort), 1))
    adapted = ImportanceSampler(cohort, start, np.diag(group["sd"] ** -2), np.random.default_rng(0))
    adapted.explore(2000, 3)
    adapted.integrate(0.03, 100_000)
    log_evidence = []
    for mean, root_sd in zip(means, root_sds, strict=True):
        sampler = copy.deepcopy(adapted, {id(cohort): cohort, id(adapted.rng): adapted.rng})
        sampler.proposal.set_prior(np.tile(mean, (len(cohort), 1)), np.diag(root_sd**-4))
        sampler.sample(100, 1000)
        log_evidence.append(sampler.sample(200, 2000).log_evidence.sum())
    log_weights = log_evidence + log_priors.sum(axis=1) - proposal.logpdf(np.hstack([means, root_sds]))
    log_total = logsumexp(log_weights)
    return log_total - np.log(vector_count), np.linalg.norm(np.exp(log_weights - log_total))


def print_marginal_row(label, name, data, reference, seed_count=12):
    fits = pd.concat(
        tw.fit(data, models=[name], settings=NO_CLASS, seed=seed, jobs=1).rows("models", name)
        for seed in range(seed_count)
    )
    errors = fits["log_marginal_likelihood"] - reference
    statistics = (errors.mean(), errors.abs().max(), errors.std(), fits["log_marginal_likelihood_se"].mean())
    print_row(label, f"{reference:.2f}", *(f"{value:.2f}" for value in statistics))


def report_quadrature():
    print_header("Against quadrature", "Reference", "Mean error", "Largest", "SD over seeds", "Mean stated error")
    for name in ("MB:beta1+eta1", "MB:beta1+eta1+k1"):
        model = Registry().model(name)
        size = len(model.parameters)
        for n_subjects in (8, 40):
            points = np.random.default_rng(n_subjects).normal([1.4, 0, 0.5], [0.4, 0.8, 0.3], (n_subjects, 3))
            truth = pd.DataFrame(to_natural(model.parameters, points[:, :size]), columns=["beta1", "eta1", "k1"][:size])
            trials = tw.simulate(name, truth.assign(subject=range(n_subjects)), trials=150)
            data = tw.read(trials, settings={"common_probability": 0.7})
            reference = import_literal().integrate_marginal_likelihood(model, data.subjects)
            print_marginal_row(f"{size} parameters, {n_subjects} subjects", name, data, reference)


def report_slow_estimates():
    print_header("On `hbayesdm.txt`", "Reference", "Mean error", "Largest", "SD over seeds", "Mean stated error")
    data = read_study("hbayesdm.txt")
    for name in VARIANTS[1::-1]:
        reference, error = estimate_marginal_slowly(name, data)
        print_marginal_row(f"{name.count('+') + 1} parameters (reference ± {error:.2f})", name, data, reference)


def fit_at_each_precision(model, subjects):
    """Return the log marginal likelihood of `model` and its error, with fewer, default and more draws."""
    fitter = LaplaceEM()
    fitters = (fitter.with_fewer_draws(), fitter, fitter.with_more_draws())
    fits = [configured.fit(model, subjects, seed) for seed, configured in enumerate(fitters)]
    return [(fit.log_marginal_likelihood, fit.log_marginal_likelihood_se) for fit in fits]


def report_error_calibration():
    print_header(
        "Against a fit with more draws", "Mean difference", "Root mean square", "Mean stated error", "Within two"
    )
    for name, step in (("hbayesdm.txt", 13), ("nussenbaum2020.csv", 90)):
        models = [model for model in build_agents() if model.default and model.parameters][5::step]
        subjects = read_study(name).subjects
        estimates = np.array([fit_at_each_precision(model, subjects) for model in models])
        for index, kind in enumerate(("screened", "in full")):
            difference = estimates[:, index, 0] - estimates[:, 2, 0]
            errors = estimates[:, index, 1]
            within = np.sum(np.abs(difference) < 2 * np.hypot(errors, estimates[:, 2, 1]))
            statistics = (difference.mean(), np.mean(difference**2) ** 0.5, errors.mean())
            print_row(f"`{name}`, {kind}", *(f"{value:.2f}" for value in statistics), f"{within} of {len(models)}")


def fit_group_difference_study(name, n_subjects, seed):
    """Simulate and fit two groups that differ only in w, by 1 on the unconstrained scale."""
    import harness  # noqa: F401 - silences the worker

    means, sds = POPULATIONS[name]
    parameters = Registry().model(name).parameters
    group = np.arange(n_subjects) % 2
    true_effects = np.array([float(parameter.name == "w") for parameter in parameters])
    z = np.random.default_rng([n_subjects, seed]).standard_normal((n_subjects, len(means)))
    truth = to_natural(parameters, means + sds * z + np.outer(group - 0.5, true_effects))
    subject_parameters = pd.DataFrame(truth, columns=[p.name for p in parameters]).assign(
        subject=range(n_subjects), group=group
    )
    settings = {"initial_value": 0, "common_probability": 0.7}
    data = tw.simulate(name, subject_parameters, trials=200, settings=settings, seed=seed)
    settings |= {"covariates": "group", "check_transitions": False, "nuisance_terms": False}
    fit = tw.fit(
        data,
        models=[name],
        subjects_table=subject_parameters[["subject", "group"]],
        settings=settings,
        seed=seed,
        jobs=1,
    )
    return (
        fit.rows("effects", name).assign(true=true_effects),
        fit.rows("parameters", name).assign(true=truth.ravel()),
        fit.rows("group", name).assign(true=means),
    )


def format_coverage(table):
    covered = table["true"].between(table["lower"], table["upper"])
    return f"{covered.mean():.1%} ({covered.groupby(table['parameter']).mean().min():.1%})"


def report_calibration():
    print_header(
        "Model", "Subjects", "Bias of the `w` effect", "SD of `w`", "Effects", "Subjects' parameters", "Group means"
    )
    daw, other = POPULATIONS
    for name, n_subjects in ((daw, 10), (daw, 40), (other, 10), (other, 40), (daw, 300)):
        studies = Parallel(-1)(delayed(fit_group_difference_study)(name, n_subjects, seed) for seed in range(STUDIES))
        tables = [pd.concat(parts, ignore_index=True) for parts in zip(*studies, strict=True)]
        estimates = tables[0].query("parameter == 'w'")["estimate"]
        sd = tables[2].query("parameter == 'w'")["sd"]
        bias = f"{estimates.mean() - 1:+.3f} ± {estimates.sem():.3f}"
        print_row(name.partition(":")[0], n_subjects, bias, f"{sd.median():.2f}", *map(format_coverage, tables))


def main():
    report_evidence()
    report_quadrature()
    report_slow_estimates()
    report_error_calibration()
    report_calibration()
