import numpy as np

import trialwise as tw


@tw.loop_model("one-choice", tw.Parameter("beta", lower=0, mean=1, sd=1), tw.Parameter("window", lower=1, upper=12))
def Halving(trials, beta, window):
    p = np.zeros(len(trials.choice))
    for t in range(len(p)):
        v = 0.0
        for lag in range(1, min(t, int(window)) + 1):  # In numba, 2 ** -lag is 0.
            v += (
                2**-lag
                * ((trials.reward[t - lag] > 0) - 0.5)
                * (1 if trials.choice[t - lag] == trials.choice[t] else -1)
            )
        p[t] = 1 / (1 + np.exp(-beta * v))
    return p
