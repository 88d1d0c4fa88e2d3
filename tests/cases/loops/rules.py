import numpy as np

import trialwise as tw

PARAMETERS = (
    tw.Parameter("eta", lower=0, upper=1),
    tw.Parameter("beta", lower=0, mean=1, sd=1),
    tw.Parameter("limit", lower=0, mean=1, sd=1),
)


def delta(q, eta, c, r):
    q[c] += eta * (r - q[c])


@tw.loop_model("one-choice", *PARAMETERS)
def Direct(trials, eta, beta, limit):
    """Errors beyond the limit are taken for outliers, and ignored."""
    p, q = np.zeros(len(trials.choice)), np.full(2, 0.5)
    for t, c in enumerate(trials.choice):
        p[t] = 1 / (1 + np.exp(-beta * (q[c] - q[1 - c])))
        if abs(trials.reward[t] - q[c]) < limit:
            delta(q, eta, c, trials.reward[t])
    return p


def step(q, eta, c, r):
    q[c] += eta * (r - q[c])


RULES = {"delta": step}  # functools.partial, or an object with __call__, fails alike.


@tw.loop_model("one-choice", *PARAMETERS)
def ByTable(trials, eta, beta, limit):
    """The same model."""
    p, q = np.zeros(len(trials.choice)), np.full(2, 0.5)
    for t, c in enumerate(trials.choice):
        p[t] = 1 / (1 + np.exp(-beta * (q[c] - q[1 - c])))
        if abs(trials.reward[t] - q[c]) < limit:
            RULES["delta"](q, eta, c, trials.reward[t])
    return p
