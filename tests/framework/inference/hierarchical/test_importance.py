"""Adaptive importance sampling against integrals that have a closed form."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp

from trialwise.inference import Cohort, ImportanceSampler


def build_mixture_likelihood(centres, widths):
    """Return a likelihood that is a sum of Gaussians, and its exact log evidence under a standard normal prior."""
    centres = np.array(centres)[:, None]
    widths = np.array(widths)[:, None]
    exact = logsumexp(stats.norm(0, np.hypot(1, widths)).logpdf(centres).sum(axis=2))
    log_scales = np.log(widths * np.sqrt(2 * np.pi))
    return lambda z: np.logaddexp.reduce(np.sum(-0.5 * ((z - centres) / widths) ** 2 - log_scales, axis=2)), exact


def build_sampler(likelihoods, size, **options):
    cohort = Cohort(likelihoods, lambda points: points, **options)
    return ImportanceSampler(cohort, np.zeros((len(likelihoods), size)), np.eye(size), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("centres", "widths"),
    [
        ([[1.0]], [[0.01]]),
        ([[1, -1, 0.5, 2, 0, 0, 0, 0]], [[0.05, 0.1, 0.1, 0.2, 1, 5, 5, 5]]),
        ([[1.5, 0, 0], [-1.5, 1, 0]], [[0.2, 0.3, 1], [0.3, 0.2, 2]]),
    ],
)
def test_stated_error_is_met_and_covers_the_actual_error(centres, widths):
    likelihood, exact = build_mixture_likelihood(centres, widths)
    sampler = build_sampler([likelihood] * 60, len(centres[0]))
    sampler.explore(512, 3)
    posteriors = sampler.integrate(0.05, 100_000)
    scores = (posteriors.log_evidence - exact) / posteriors.errors
    assert posteriors.errors.max() <= 0.05
    assert abs(scores.mean()) < 0.5
    assert 0.25 < scores.std() < 1.3  # The stated error ignores the gain from stratified draws.


def test_exploration_finds_a_narrow_mode_far_out_in_the_prior():
    near, near_exact = build_mixture_likelihood([[0, 0, 0]], [[0.4, 0.4, 1]])
    far, far_exact = build_mixture_likelihood([[3.8, -2.5, 0]], [[0.15, 0.3, 1]])
    sampler = build_sampler([lambda z: np.logaddexp(near(z), far(z) + 25)] * 30, 3)
    sampler.explore(512, 3)
    assert_allclose(sampler.integrate(0.1, 100_000).log_evidence, np.logaddexp(near_exact, far_exact + 25), atol=0.4)


def test_moments_and_draws_follow_a_changed_prior():
    likelihood, _ = build_mixture_likelihood([[1, -1]], [[0.5, 2]])
    sampler = build_sampler([likelihood], 2)
    sampler.integrate(0.1, 100_000)
    prior_mean = np.array([0.5, 1.0])
    prior_precision = np.array([[4, -1], [-1, 2.0]])
    sampler.proposal.set_prior(prior_mean[None], prior_precision)
    posteriors = sampler.sample(20_000, 100_000, lambda deviations: deviations, point_count=4096)
    covariance = np.linalg.inv(prior_precision + np.diag([4, 0.25]))
    mean = covariance @ (prior_precision @ prior_mean + [4, -0.25])
    assert_allclose(posteriors.means[0] + prior_mean, mean, atol=0.015)
    assert_allclose(posteriors.covariances[0], covariance, atol=0.015)
    assert_allclose(posteriors.points[0].mean(axis=1), mean, atol=0.04)


def test_exhausted_draws_show_in_the_error():
    likelihood, _ = build_mixture_likelihood([[1] * 10], [[1e-3] * 10])
    assert build_sampler([likelihood], 10).integrate(0.05, 2000).errors[0] > 0.3


def test_undefined_likelihood_is_reported():
    likelihoods = [lambda z: np.where(z[:, 0] > 1, np.nan, 0), lambda z: 0 * z[:, 0]]
    posteriors = build_sampler(likelihoods, 1).integrate(0.02, 100_000)
    assert posteriors.is_partly_undefined.tolist() == [True, False]
    assert_allclose(posteriors.log_evidence, [stats.norm.logcdf(1), 0], atol=0.05)
    with pytest.raises(ArithmeticError, match="every parameter vector"):
        build_sampler([lambda z: np.full(len(z), np.nan)], 1).sample(50, 1000)


def test_inaccurate_single_precision_gives_way_to_double_for_that_subject():
    likelihood, exact = build_mixture_likelihood([[0.5]], [[0.3]])
    likelihoods = [
        likelihood,
        lambda z: likelihood(z) + 0.5 * (z.dtype == np.float32),
        lambda z: np.where((z.dtype == np.float32) & (z[:, 0] > 0.5), -np.inf, likelihood(z)),
    ]
    sampler = build_sampler(likelihoods, 1, single_precision=True)
    assert_allclose(sampler.integrate(0.02, 100_000, point_count=64).log_evidence, exact, atol=0.06)
    assert sampler.cohort.uses_single.tolist() == [True, False, True]


def test_draws_do_not_depend_on_the_number_of_threads():
    likelihood, _ = build_mixture_likelihood([[1, -1]], [[0.5, 2]])
    with ThreadPoolExecutor(3) as pool:
        threaded = build_sampler([likelihood] * 200, 2, map_function=lambda *job: list(pool.map(*job)))
        actual = threaded.integrate(0.1, 100_000).log_evidence
    assert_array_equal(actual, build_sampler([likelihood] * 200, 2).integrate(0.1, 100_000).log_evidence)


def test_sampling_leaves_denormal_numbers_enabled_for_the_caller():
    likelihood, _ = build_mixture_likelihood([[0.5]], [[0.3]])
    build_sampler([likelihood], 1, single_precision=True).sample(50, 1000)
    assert np.float32(1e-30) * np.float32(1e-10) > 0
