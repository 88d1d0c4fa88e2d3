"""The sampler and the marginal likelihood against posteriors that can be computed another way."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import log_ndtr, logsumexp

import trialwise as tw
from trialwise.inference import Cohort, Design, HierarchicalEstimator, HierarchicalProblem
from trialwise.inference.hierarchical.mcmc import ChainSampler


def assert_engine_matches(problem, quantities, log_weights):
    """`log_weights` are prior probability times likelihood, for the rows of `quantities`."""
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(quantities, axis=0, weights=weights)
    sd = np.average((quantities - mean) ** 2, axis=0, weights=weights) ** 0.5
    estimator = HierarchicalEstimator(evidence_error=0.05)
    [search] = estimator.find_modes(problem, 0, problem.log_chance is not None)
    sampler = ChainSampler(search, 16)
    draws = np.vstack(sampler.model.compute_quantities(sampler.run(400, 700).vectors))[:, : len(mean)]
    assert (draws.mean(axis=0) - mean) / sd == pytest.approx(0, abs=0.1)
    assert draws.std(axis=0) == pytest.approx(sd, rel=0.1)
    if not sampler.model.has_stratum_sds:
        fit = estimator.fit(problem, 0)
        assert fit.log_marginal_likelihood == pytest.approx(logsumexp(log_weights), abs=0.15)


def build_scalar_design(n_subjects, **strata):
    parameter = tw.Parameter("x", sd_scale=0.5)
    zero = np.zeros(1, int)
    return Design(np.ones((n_subjects, 1, 1)), (parameter,), ("",), zero, zero, ("",), np.eye(1), **strata)


@pytest.mark.slow
def test_skewed_likelihoods_match_quadrature():
    """Two of these subjects never fail, so that their likelihoods level off."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    likelihoods = [lambda x, k=k: k * x[..., 0] - 6 * np.logaddexp(0, x[..., 0]) for k in (6, 6, 4, 2, 5)]
    grid = np.stack(np.meshgrid(np.arange(-4, 7, 0.1), np.arange(0.01, 5, 0.02)), -1).reshape(-1, 2)
    points = (grid[:, :1] + grid[:, 1:] * nodes)[..., None]
    log_prior = stats.norm(0, 2).logpdf(grid[:, 0]) + stats.halfnorm.logpdf(grid[:, 1]) + np.log(0.1 * 0.02)
    log_likelihood = sum(np.log(np.exp(likelihood(points)) @ weights / weights.sum()) for likelihood in likelihoods)
    problem = HierarchicalProblem(Cohort(likelihoods, lambda x: x), build_scalar_design(5))
    assert_engine_matches(problem, grid, log_prior + log_likelihood)


def build_gaussian_cohort(measured, noise):
    constant = np.log(2 * np.pi * noise**2)
    return Cohort(
        [lambda x, y=y: -np.sum(((x - y) / noise) ** 2 + constant, axis=1) / 2 for y in measured], lambda x: x
    )


@pytest.mark.slow
def test_effect_and_correlation_match_weighted_draws_from_the_prior():
    rng = np.random.default_rng(0)
    measured = rng.multivariate_normal([0, 0.6], [[1, 0.7], [0.7, 1]], 8)
    parameters = (tw.Parameter("x", sd=1),) * 2
    matrix = np.broadcast_to([[1.0, -1], [1, 1]], (8, 2, 2))
    design = Design(matrix, parameters, ("a", "b"), np.zeros(2, int), np.zeros(2, int), ("", "b"), np.diag([1, 0.5]))
    centre, half = rng.normal(size=(2, 300_000))
    sds = np.abs(rng.normal(size=(2, 300_000)))
    correlation = rng.uniform(-1, 1, 300_000)
    first, second = sds**2 + 0.25
    both = correlation * sds[0] * sds[1]
    log_weights = sum(
        stats.norm.logpdf(a, centre - half, first**0.5)
        + stats.norm.logpdf(b, centre + half + both / first * (a - centre + half), (second - both**2 / first) ** 0.5)
        for a, b in measured
    )
    quantities = np.column_stack([centre - half, centre + half, *sds, 2 * half, correlation])
    problem = HierarchicalProblem(build_gaussian_cohort(measured, 0.5), design)
    assert_engine_matches(problem, quantities, log_weights - np.log(300_000))


@pytest.mark.slow
def test_random_responders_match_weighted_draws_from_the_prior():
    rng = np.random.default_rng(1)
    measured = np.array([1.2, 1.5, 0.9, 1.4, 1.1, 1.8, 0.2, -2.5])[:, None]
    log_chance = np.array([-6, -6, -4, -6, -6, -6, -1, 0.0])
    mean = rng.normal(0, 2, 300_000)
    sd = np.abs(rng.normal(size=300_000))
    proportion = rng.beta(1, 9, 300_000)
    densities = stats.norm.pdf(measured, mean, np.hypot(sd, 0.3))
    log_weights = np.log((1 - proportion) * densities + proportion * np.exp(log_chance)[:, None]).sum(axis=0)
    problem = HierarchicalProblem(build_gaussian_cohort(measured, 0.3), build_scalar_design(8), log_chance)
    assert_engine_matches(problem, np.column_stack([mean, sd, proportion]), log_weights - np.log(300_000))


@pytest.mark.slow
def test_stratum_sds_match_weighted_draws_from_the_prior():
    rng = np.random.default_rng(2)
    strata = np.arange(12) % 2
    measured = rng.normal(0, np.where(strata, 1.5, 0.3))[:, None]
    mean = rng.normal(0, 2, 300_000)
    sds = np.abs(rng.normal(size=300_000)) * np.exp(rng.normal(0, 0.5, (2, 300_000)))
    log_weights = stats.norm.logpdf(measured, mean, np.hypot(sds[strata], 0.3)).sum(axis=0)
    design = build_scalar_design(12, stratum_labels=("a", "b"), stratum_indices=strata)
    quantities = np.column_stack([mean, np.mean(sds**2, axis=0) ** 0.5, *sds])
    assert_engine_matches(HierarchicalProblem(build_gaussian_cohort(measured, 0.3), design), quantities, log_weights)


@pytest.mark.parametrize(("n_subjects", "noise"), [(100, 1.0), (30, 0.5)])
def test_marginal_likelihood_matches_quadrature_where_the_likelihood_has_a_boundary(n_subjects, noise):
    boundary = 0.5
    measured = np.random.default_rng(0).normal(0, noise, n_subjects)
    likelihoods = [
        lambda x, y=y: np.where(x[:, 0] < boundary, -0.5 * ((x[:, 0] - y) / noise) ** 2, np.nan) for y in measured
    ]
    mean, sd = np.meshgrid(np.arange(-1.5, 1.5, 0.02), np.arange(0.005, 1.5, 0.01))
    variance = 1 / (1 / sd**2 + 1 / noise**2)
    log_posterior = stats.norm(0, 2).logpdf(mean) + stats.halfnorm.logpdf(sd) + np.log(0.02 * 0.01)
    for y in measured:
        log_posterior += np.log(variance**0.5 / sd) - 0.5 * (y - mean) ** 2 / (sd**2 + noise**2)
        log_posterior += log_ndtr((boundary - variance * (mean / sd**2 + y / noise**2)) / variance**0.5)
    problem = HierarchicalProblem(Cohort(likelihoods, lambda x: x), build_scalar_design(n_subjects))
    fits = [HierarchicalEstimator().fit(problem, seed) for seed in range(4)]
    assert all(fit.converged for fit in fits)
    assert np.mean([fit.log_marginal_likelihood for fit in fits]) == pytest.approx(logsumexp(log_posterior), abs=0.2)
