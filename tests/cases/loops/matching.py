import numpy as np

import trialwise as tw

PARAMETERS = tw.Parameter("eta", lower=0, upper=1), tw.Parameter("cost", lower=0, upper=1, mean=-4, sd=2)


@tw.loop_model("one-choice", *PARAMETERS)
def WithTry(trials, eta, cost):
    p, q = np.zeros(len(trials.choice)), [1.0, 1.0]
    for t, c in enumerate(trials.choice):
        try:
            share = q[c] / (q[0] + q[1])
        except ZeroDivisionError:
            share = 0.5
        p[t] = 0.05 + 0.9 * share
        if not np.isnan(trials.reward[t]):
            q[c] += eta * (float(trials.reward[t]) - q[c])
        q = [max(v - cost, 0.0) for v in q]
    return p


@tw.loop_model("one-choice", *PARAMETERS)
def WithIf(trials, eta, cost):
    p, q = np.zeros(len(trials.choice)), [1.0, 1.0]
    for t, c in enumerate(trials.choice):
        share = q[c] / (q[0] + q[1]) if q[0] + q[1] > 0 else 0.5
        p[t] = 0.05 + 0.9 * share
        if not np.isnan(trials.reward[t]):
            q[c] += eta * (float(trials.reward[t]) - q[c])
        q = [max(v - cost, 0.0) for v in q]
    return p
