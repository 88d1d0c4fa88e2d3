"""Choices and their reaction times: ln RT is Gaussian, and rises as the two first actions come closer in value."""

import numpy as np

import trialwise as tw


def draw_rt(rng, mean_log_rt, sigma):
    return np.exp(rng.normal(mean_log_rt, sigma))


@tw.loop_model(
    "two-stage",
    tw.Parameter("beta", lower=0, mean=1, sd=1),
    tw.Parameter("eta", 0, 1),
    tw.Parameter("base", sd=1),
    tw.Parameter("slowing", sd=0.5),
    tw.Parameter("sigma", lower=0, mean=-1, sd=1),
    columns=["rt"],
    scores=["action1", "action2", "rt"],
    outputs=["mean_log_rt"],
    log=True,
    draw=draw_rt,
)
def Slowing(trials, beta, eta, base, slowing, sigma):
    log_p1, log_p2, log_density_rt, mean = np.zeros((4, len(trials.rt)))
    for t in range(len(mean)):
        a1 = trials.action1[t]
        s = trials.state[t]
        a2 = trials.action2[t]
        r = trials.reward[t]
        if trials.reset[t]:
            q1 = np.full(2, 0.5)
            q2 = np.full((2, 2), 0.5)
        log_p1[t] = -np.logaddexp(0, beta * (q1[1 - a1] - q1[a1]))
        mean[t] = base - slowing * abs(q1[0] - q1[1])
        log_rt = np.log(trials.rt[t])
        log_density_rt[t] = -0.5 * ((log_rt - mean[t]) / sigma) ** 2 - np.log(sigma * np.sqrt(2 * np.pi)) - log_rt
        if a2 >= 0:
            log_p2[t] = -np.logaddexp(0, beta * (q2[s, 1 - a2] - q2[s, a2]))
        if r >= 0:
            q1[a1] += eta * (r - q1[a1])
            q2[s, a2] += eta * (r - q2[s, a2])
    return log_p1, log_p2, log_density_rt, mean
