import numpy as np

import trialwise as tw

PARAMETERS = tw.Parameter("eta", lower=0, upper=1), tw.Parameter("epsilon", lower=0, upper=1)


@tw.loop_model("one-choice", *PARAMETERS)
def GreedyInt(trials, eta, epsilon):
    p, q = np.zeros(len(trials.choice)), [0, 0]  # The only difference from the twin below.
    for t, c in enumerate(trials.choice):
        p[t] = epsilon / 2 + (1 - epsilon) * (q.index(max(q)) == c)
        q[c] += eta * (trials.reward[t] - q[c])
    return p


@tw.loop_model("one-choice", *PARAMETERS)
def GreedyFloat(trials, eta, epsilon):
    p, q = np.zeros(len(trials.choice)), [0.0, 0.0]
    for t, c in enumerate(trials.choice):
        p[t] = epsilon / 2 + (1 - epsilon) * (q.index(max(q)) == c)
        q[c] += eta * (trials.reward[t] - q[c])
    return p
