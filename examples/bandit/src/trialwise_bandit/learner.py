"""Q-learning, with an optional second learning rate for losses."""

import numpy as np

import trialwise as tw


@tw.loop_model(
    "bandit",
    tw.Parameter("beta", lower=0, mean=1, sd=1),
    tw.Parameter("eta", 0, 1),
    tw.Parameter("eta_loss", 0, 1, tied_to="eta"),
)
def QLearner(trials, beta, eta, eta_loss):
    p = np.empty(len(trials.arm))
    q = np.full(2, 0.5)
    for t in range(len(p)):
        arm = trials.arm[t]
        payout = trials.payout[t]
        p[t] = 1 / (1 + np.exp(-beta * (q[arm] - q[1 - arm])))
        q[arm] += (eta if payout else eta_loss) * (payout - q[arm])
    return p
