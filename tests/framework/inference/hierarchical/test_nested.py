"""Units within subjects, against dense Gaussian algebra and against quadrature."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import block_diag
from scipy.special import log_expit, logsumexp

import trialwise as tw
from trialwise.inference import Cohort, NestedEstimator, Questions
from trialwise.inference.hierarchical.nested_estimator import NestedProblem
from trialwise.inference.hierarchical.nested_mcmc import NestedChainSampler
from trialwise.inference.unit_design import build_session_design


def build_design(parameters, unit_counts, formulas=()):
    subjects = [
        SimpleNamespace(
            id=str(index),
            covariates={"group": "ab"[index % 2]},
            unit_sessions=tuple(map(str, range(count))),
            units=[slice(unit, unit + 1) for unit in range(count)],
            scored=np.ones((1, count), dtype=bool),
            n_observations=count,
        )
        for index, count in enumerate(unit_counts)
    ]
    return build_session_design(Questions(formulas), parameters, subjects, by_unit=True, is_checked=True)


def build_problem(design, likelihoods):
    return NestedProblem(Cohort(likelihoods, lambda points: points), design, lambda points: None)


def compute_dense_marginal(design, noise_covariances, subject_sds, unit_sds):
    """Return the mean and covariance of all units' observations, with the coefficients integrated out."""
    rows = design.unit_matrix.reshape(-1, len(design.terms))
    same_subject = design.unit_subjects[:, None] == design.unit_subjects
    covariance = rows * design.prior[1] ** 2 @ rows.T + block_diag(*noise_covariances)
    covariance += np.kron(same_subject, np.diag(subject_sds**2))
    return rows @ design.prior[0], covariance + np.kron(np.eye(len(same_subject)), np.diag(unit_sds**2))


def test_gaussian_likelihoods_match_dense_algebra():
    rng = np.random.default_rng(0)
    design = build_design(
        [tw.Parameter("a", mean=1), tw.Parameter("b", sd=1)], [3, 2, 3, 1, 3, 3, 2, 3], ["a ~ session"]
    )
    roots = rng.normal(0, 0.4, (20, 2, 2))
    noise = roots @ roots.mT + 0.05 * np.eye(2)
    observed = rng.normal(0, 0.7, (8, 2))[design.unit_subjects] + rng.normal(0, 0.7, (20, 2))
    likelihoods = [
        stats.multivariate_normal(mean, covariance).logpdf for mean, covariance in zip(observed, noise, strict=True)
    ]
    mode = NestedEstimator().find_best_mode(build_problem(design, likelihoods), 0).mode

    def compute_log_posterior(log_sds):
        sds = np.exp(log_sds)
        mean, covariance = compute_dense_marginal(design, noise, sds[:2], sds[2:])
        log_prior = np.sum(log_sds - 0.5 * (sds / [2, 1, 2, 1]) ** 2)
        return stats.multivariate_normal(mean, covariance).logpdf(observed.ravel()) + log_prior

    sds = mode.model.compute_sds(mode.vector)[0]
    for step in 0.1 * np.vstack([np.eye(4), -np.eye(4)]):
        assert compute_log_posterior(np.log(sds) + step) < compute_log_posterior(np.log(sds))
    mean, covariance = compute_dense_marginal(design, noise, sds[:2], sds[2:])
    cross = (design.unit_matrix.reshape(40, -1) * design.prior[1] ** 2).T
    gain = cross @ np.linalg.inv(covariance)
    assert_allclose(mode.vector[:4], design.prior[0] + gain @ (observed.ravel() - mean), atol=2e-3)
    assert_allclose(mode.covariance, np.diag(design.prior[1] ** 2) - gain @ cross.T, atol=2e-3)


@pytest.mark.slow
def test_marginal_likelihood_and_chains_match_quadrature():
    rng = np.random.default_rng(1)
    design = build_design([tw.Parameter("a", sd=1)], [3] * 6)
    observed = rng.normal(0.5, 0.8, 6).repeat(3) + rng.normal(0, 0.7, 18)
    likelihoods = [lambda x, y=y: stats.norm.logpdf(y, x[:, 0], 0.4) for y in observed]
    grid = np.linspace(0.0375, 2.9625, 40)
    log_joint = np.array(
        [
            [
                stats.multivariate_normal(*compute_dense_marginal(design, [0.16] * 18, *np.c_[[a, e]])).logpdf(observed)
                for e in grid
            ]
            for a in grid
        ]
    )
    log_joint += stats.halfnorm.logpdf(grid) + stats.halfnorm.logpdf(grid)[:, None] + 2 * np.log(0.075)
    fit = NestedEstimator().fit(build_problem(design, likelihoods), 0)
    assert fit.log_marginal_likelihood == pytest.approx(logsumexp(log_joint), abs=3 * fit.log_marginal_likelihood_se)
    assert fit.log_marginal_likelihood_se < 0.15

    sampler = NestedChainSampler(NestedEstimator().find_best_mode(build_problem(design, likelihoods), 0), 16)
    draws = sampler.model.compute_quantities(sampler.run(1000, 5000).vectors).reshape(-1, 3)
    assert [row[0] for row in sampler.model.list_quantities()] == ["mean", "sd", "unit_sd"]
    weights = np.exp(log_joint - logsumexp(log_joint))
    assert_allclose(draws[:, 1:].mean(axis=0), [weights.sum(axis=1) @ grid, weights.sum(axis=0) @ grid], atol=0.03)


@pytest.mark.slow
def test_skewed_likelihoods_match_quadrature():
    """With one unit each, the two SDs act as one, and two half-normal priors make a Rayleigh prior on it."""
    rng = np.random.default_rng(2)
    parameters = [tw.Parameter("logit", sd=1.5)]
    successes = rng.binomial(6, stats.logistic.cdf(rng.normal(1.5, 1, 40)))
    likelihoods = [lambda x, k=k: k * log_expit(x[:, 0]) + (6 - k) * log_expit(-x[:, 0]) for k in successes]
    fit = NestedEstimator().fit(build_problem(build_design(parameters, [1] * 40), likelihoods), 0)
    means = np.linspace(-1, 4, 51)
    sds = np.linspace(0.04, 3.96, 50)
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    points = (means[:, None, None] + sds[:, None] * nodes).reshape(-1, 1)
    log_joint = sum(np.log(np.exp(f(points)).reshape(51, 50, 30) @ weights / weights.sum()) for f in likelihoods)
    log_joint += stats.norm.logpdf(means, 0, 1.5)[:, None] + stats.rayleigh.logpdf(sds, scale=1.5) + np.log(0.1 * 0.08)
    assert fit.log_marginal_likelihood == pytest.approx(logsumexp(log_joint), abs=0.5)
    assert fit.means.values[0] == pytest.approx(np.exp(log_joint - logsumexp(log_joint)).sum(axis=1) @ means, abs=0.08)
