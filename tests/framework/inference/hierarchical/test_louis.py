"""Louis's derivatives against differences of the marginal likelihood itself."""

from itertools import product

import numdifftools
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp

from trialwise.inference import GroupPrior, Moves, derivatives

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
Z = np.array(list(product(NODES, NODES))).T
LOG_WEIGHTS = np.log(np.outer(WEIGHTS, WEIGHTS).ravel())
DESIGN = np.c_[np.ones(5), [-1.5, -0.2, 0, 0.7, 1]]


def evaluate_skewed(centre):
    return -4 * (expit(2 * Z[0]) - expit(centre)) ** 2 - 0.5 * (Z[1] - centre * expit(Z[0])) ** 2


def evaluate_gaussian(centre):
    return -0.3 * (Z[0] - centre) ** 2 - 0.2 * (Z[1] + Z[0] - 2 * centre) ** 2


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("shape", "noisy"), [(evaluate_skewed, False), (evaluate_gaussian, True)])
def test_derivatives_match_finite_differences(shape, noisy, full):
    moves = Moves(4, np.array([0, not full]))
    joint = np.array([shape(centre) + LOG_WEIGHTS for centre in (-2, -1, 0.5, 1, 3)])

    def compute_marginal(move):
        stretch = np.diag(move[4:6]) + (move[6] * (1 - np.eye(2)) if full else 0)
        priors = [
            stats.multivariate_normal(row @ (prior.axes @ move[:4]).reshape(2, 2), np.eye(2) + stretch)
            for row in DESIGN
        ]
        return logsumexp(joint + [density.logpdf(Z.T) + (Z**2).sum(axis=0) / 2 for density in priors], axis=1).sum()

    statistics = moves.statistics(Z)
    posteriors = np.exp(joint - logsumexp(joint, axis=1, keepdims=True))
    covariances = np.array([np.cov(statistics, aweights=weights, ddof=0) for weights in posteriors])
    prior = GroupPrior(np.array([np.kron(row, np.eye(2)) for row in DESIGN]), np.zeros(4), np.eye(2))
    actual = derivatives(moves, prior, posteriors @ statistics.T, covariances, np.ones(5), np.full(2, noisy))
    origin = np.zeros(6 + full)
    assert_allclose(actual.gradient, numdifftools.Gradient(compute_marginal, step=1e-4)(origin), atol=1e-5)
    assert_allclose(actual.information, -numdifftools.Hessian(compute_marginal, step=1e-3)(origin), atol=1e-3)
