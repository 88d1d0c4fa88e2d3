"""The hybrid of Daw et al. (2011) as a plain loop: 16 variants, with prediction errors for `score`."""

import numpy as np

import trialwise as tw

INITIAL_VALUE = 0.0


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


@tw.loop_model(
    "two-stage",
    tw.Parameter("beta1", lower=0, mean=1, sd=1),
    tw.Parameter("beta2", lower=0, mean=1, sd=1, tied_to="beta1"),
    tw.Parameter("eta1", 0, 1),
    tw.Parameter("alpha1", 0, 1, tied_to="eta1"),
    tw.Parameter("lambda", 0, 1, off=0),
    tw.Parameter("w", 0, 1),
    tw.Parameter("k1", off=0),
    outputs=["reward_error"],
)
def Hybrid(trials, beta1, beta2, eta1, alpha1, lambda_, w, k1):
    n = len(trials.action1)
    p1 = np.ones(n)
    p2 = np.full(n, np.nan)
    error = np.full(n, np.nan)
    for t in range(n):
        a1 = trials.action1[t]
        s = trials.state[t]
        a2 = trials.action2[t]
        r = trials.reward[t]
        if trials.reset[t]:
            q1 = np.full(2, INITIAL_VALUE)
            q2 = np.full((2, 2), INITIAL_VALUE)
            last = -1
        # Action a commonly leads to state 1 - a. Each term is the chosen action's lead over the other.
        planned = (2 * trials.common_probability - 1) * (max(q2[1 - a1, 0], q2[1 - a1, 1]) - max(q2[a1, 0], q2[a1, 1]))
        repeat = int(a1 == last) - int(1 - a1 == last)
        p1[t] = compute_sigmoid(beta1 * (w * planned + (1 - w) * (q1[a1] - q1[1 - a1])) + k1 * repeat)
        if a2 >= 0:
            p2[t] = compute_sigmoid(beta2 * (q2[s, a2] - q2[s, 1 - a2]))
        if r >= 0:
            error[t] = r - q2[s, a2]
            q1[a1] += alpha1 * (q2[s, a2] - q1[a1] + lambda_ * error[t])
            q2[s, a2] += eta1 * error[t]
        last = a1
    return p1, p2, error
