"""hBayesDM's seven-parameter model of the two-stage task, with its priors. Every parameter is unbounded."""

import numpy as np

import trialwise as tw

NAMES = ("a1", "beta1", "a2", "beta2", "pi", "w", "lambda")


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def approximate_normal_cdf(x):
    """Return Stan's `Phi_approx` of `x`."""
    return compute_sigmoid(0.07056 * x**3 + 1.5976 * x)


@tw.loop_model("two-stage", *(tw.Parameter(name, sd=1, sd_scale=0.2) for name in NAMES))
def ts_par7(trials, a1, beta1, a2, beta2, pi, w, lambda_):
    rate1 = approximate_normal_cdf(a1)
    rate2 = approximate_normal_cdf(a2)
    trace = approximate_normal_cdf(lambda_) * (1 - approximate_normal_cdf(a2))
    planning = np.exp(beta1) * approximate_normal_cdf(w) * (2 * trials.common_probability - 1)
    habit = np.exp(beta1) * (1 - approximate_normal_cdf(w))
    sticky = 5 * approximate_normal_cdf(pi)
    beta2 = np.exp(beta2)
    p1 = np.ones(len(trials.state))
    p2 = np.ones(len(trials.state))
    for t in range(len(p1)):
        first = trials.action1[t]
        s = trials.state[t]
        second = trials.action2[t]
        r = trials.reward[t]
        if trials.reset[t]:
            q1 = np.zeros(2)
            q2 = np.zeros((2, 2))
            last = -1
        planned = max(q2[1 - first, 0], q2[1 - first, 1]) - max(q2[first, 0], q2[first, 1])
        repeat = int(first == last) - int(1 - first == last)
        p1[t] = compute_sigmoid(planning * planned + habit * (q1[first] - q1[1 - first]) + sticky * repeat)
        if second >= 0:
            p2[t] = compute_sigmoid(beta2 * (q2[s, second] - q2[s, 1 - second]))
        if r >= 0:
            error = r - q2[s, second]
            q1[first] += rate1 * (q2[s, second] - q1[first] + trace * error)
            q2[s, second] += rate2 * error
        last = first
    return p1, p2
