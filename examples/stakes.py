"""A hybrid that plans more when more is at stake. The data need a column `stake`, with 1 for low and 5 for high."""

import numpy as np

import trialwise as tw

PROPORTIONS = [tw.Parameter(name, 0, 1) for name in ("eta", "w_low", "w_high")]


@tw.loop_model("two-stage", tw.Parameter("beta", lower=0, mean=1, sd=1), *PROPORTIONS, columns=["stake"])
def Stakes(trials, beta, eta, w_low, w_high):
    p1 = np.ones(len(trials.state))
    p2 = np.ones(len(trials.state))
    for t in range(len(p1)):
        a1 = trials.action1[t]
        s = trials.state[t]
        a2 = trials.action2[t]
        r = trials.reward[t]
        if trials.reset[t]:
            q1 = np.full(2, 0.5)
            q2 = np.full((2, 2), 0.5)
        w = w_high if trials.stake[t] > 1 else w_low
        planned = (2 * trials.common_probability - 1) * (q2[1 - a1].max() - q2[a1].max())
        p1[t] = 1 / (1 + np.exp(-beta * (w * planned + (1 - w) * (q1[a1] - q1[1 - a1]))))
        if a2 >= 0:
            p2[t] = 1 / (1 + np.exp(-beta * (q2[s, a2] - q2[s, 1 - a2])))
        if r >= 0:
            q1[a1] += eta * (r - q1[a1])
            q2[s, a2] += eta * (r - q2[s, a2])
    return p1, p2
