"""A three-level binary HGF for each option (Mathys et al. 2011). A negative precision makes the run invalid."""

import math

import numpy as np

import trialwise as tw
from trialwise.tasks.one_choice import softmax


@tw.loop_model(
    "one-choice",
    tw.Parameter("omega2", mean=-2, sd=2),
    tw.Parameter("beta", lower=0, mean=1.5, sd=1),
    tw.Parameter("mu3_0", mean=0, sd=1, off=0),
    outputs=["mu3", "pwpe2"],
)
def HGF(trials, omega2, beta, mu3_0):
    n, K, kappa, theta = len(trials.choice), trials.n_options, 0.6, math.exp(-2.0)
    p, vol, pwpe = np.zeros(n), np.zeros(n), np.zeros(n)
    for t in range(n):
        if trials.reset[t]:
            mu2, sa2, mu3, sa3 = np.zeros(K), np.ones(K), mu3_0, 1.0
        c = trials.choice[t]
        m1 = 1 / (1 + np.exp(-mu2))
        p[t], vol[t] = softmax(beta * m1, trials.offered[t], c), mu3
        if not np.isnan(trials.reward[t]):
            v = math.exp(kappa * mu3 + omega2)
            sa2 = sa2 + v
            pihat2 = 1 / sa2[c]
            pi2 = pihat2 + m1[c] * (1 - m1[c])
            pwpe[t] = (trials.reward[t] - m1[c]) / pi2
            mu2[c] += pwpe[t]
            sa2[c] = 1 / pi2
            da2 = (1 / pi2 + pwpe[t] ** 2) * pihat2 - 1
            w2 = v * pihat2
            pi3 = 1 / (sa3 + theta) + 0.5 * kappa**2 * w2 * (w2 + (2 * w2 - 1) * da2)
            if pi3 <= 0:
                pi3 = np.nan
            mu3, sa3 = mu3 + 0.5 * kappa * w2 * da2 / pi3, 1 / pi3
    return p, vol, pwpe
