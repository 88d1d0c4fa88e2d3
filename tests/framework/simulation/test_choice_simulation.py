"""Drawing choices from a model's probabilities."""

import numpy as np
from scipy.special import expit

from trialwise.simulation import settle


def test_binary_choices_match_sequential_simulation():
    def compute_probabilities(choices):
        p_one = expit(3 * np.sin(np.r_[0, np.cumsum(choices)[:-1]]))
        return np.where(choices == 1, p_one, 1 - p_one)

    expected = []
    for uniform in np.random.default_rng(1).random(300):
        expected.append(int(uniform < expit(3 * np.sin(sum(expected)))))
    assert settle(compute_probabilities, np.random.default_rng(1).random(300)).tolist() == expected


def test_four_option_choices_match_sequential_simulation():
    def compute_probabilities(choices):  # The last choice is repeated 70% of the time.
        return np.where(choices == np.r_[0, choices[:-1]], 0.7, 0.1)

    uniforms = np.random.default_rng(1).random(200)
    expected = [0]
    for uniform in uniforms:
        cumulative_probabilities = np.cumsum([0.7 if option == expected[-1] else 0.1 for option in (3, 2, 1, 0)])
        expected.append(3 - np.searchsorted(cumulative_probabilities, uniform))
    assert settle(compute_probabilities, uniforms, n_options=4).tolist() == expected[1:]
