import numpy as np

import trialwise as tw


@tw.loop_model("one-choice", tw.Parameter("eta", lower=0, upper=1), tw.Parameter("beta", lower=0, mean=1, sd=1))
def Plain(trials, eta, beta):
    p, q = np.zeros(len(trials.choice)), np.zeros(2)
    for t, c in enumerate(trials.choice):
        p[t] = 1 / (1 + np.exp(-beta * (q[c] - q[1 - c])))
        q[c] += eta * (trials.reward[t] - q[c])
    return p
