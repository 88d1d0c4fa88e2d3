import numpy as np
import pytest
from scipy.stats import binomtest, norm

from trialwise.workflows.population import Population
from trialwise.workflows.power_summary import compute_power_interval, smooth_standard_errors


@pytest.mark.parametrize("detected_count", [0, 1, 40, 100])
def test_interval_is_clopper_pearson_without_uncertainty(detected_count):
    expected = binomtest(detected_count, 100).proportion_ci()
    assert compute_power_interval(detected_count, 100, np.zeros(1)) == pytest.approx(tuple(expected))
    assert compute_power_interval(detected_count, 100, np.array([2, 2.001])) == pytest.approx(tuple(expected), abs=2e-3)


def test_interval_tends_to_quantiles_of_true_power():
    noncentralities = np.random.default_rng(0).normal(2.5, 0.6, 20_000)
    powers = norm.cdf(noncentralities - 1.96)
    interval = compute_power_interval(round(powers.sum()), len(powers), noncentralities)
    assert interval == pytest.approx(np.quantile(powers, [0.025, 0.975]), abs=0.005)


@pytest.mark.parametrize("slope", [0, 0.3])
def test_smoothing_keeps_only_variance_due_to_group_values(slope):
    rng = np.random.default_rng(0)
    variances = []
    for _ in range(200):
        values = rng.standard_normal((100, 14))
        errors = np.exp(slope * values[:, 0] + rng.normal(0, 0.2, 100))
        variances.append(np.log(smooth_standard_errors(errors, values)).var())
    assert np.mean(variances) == pytest.approx(slope**2, abs=0.003)


def test_sampled_group_values_match_their_intervals():
    key = ("beta", "")
    pair = ("beta", "eta")
    population = Population(
        means={key: 1.0},
        sds={key: 0.5},
        correlations={pair: 0.6},
        mean_intervals={key: (0.5, 1.5)},
        sd_intervals={key: (0.0, 1.2)},
        correlation_intervals={pair: (-0.1, 0.9)},
    )
    rng = np.random.default_rng(0)
    draws = [population.sample_group_values(rng).list_uncertain_values() for _ in range(4000)]
    expected = np.array([[0.5, 0, -0.1], [1, 0.5, 0.6], [1.5, 1.2, 0.9]])
    assert np.quantile(draws, [0.025, 0.5, 0.975], axis=0) == pytest.approx(expected, abs=0.04)


def test_sampled_correlations_form_a_valid_matrix():
    pairs = [("a", "b"), ("a", "c"), ("b", "c")]
    intervals = dict.fromkeys(pairs, (-0.9, 1.0))
    population = Population(correlations=dict.fromkeys(pairs, 0.5), correlation_intervals=intervals)
    rng = np.random.default_rng(0)
    for _ in range(100):
        ab, ac, bc = population.sample_group_values(rng).list_uncertain_values()
        assert np.linalg.eigvalsh([[1, ab, ac], [ab, 1, bc], [ac, bc, 1]]).min() > -1e-12
