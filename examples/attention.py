"""A learning rate that rises after surprises and falls while outcomes are as expected, as Pearce and Hall proposed."""

import numpy as np

import trialwise as tw
from trialwise.tasks.one_choice import softmax


@tw.loop_model(
    "one-choice",
    tw.Parameter("eta", lower=0, upper=1),
    tw.Parameter("beta", lower=0, mean=1, sd=1),
    tw.Parameter("gamma", lower=0, upper=1, off=0),
    outputs=["attention"],
)
def Attention(trials, eta, beta, gamma):
    p = np.zeros(len(trials.choice))
    attention = np.zeros(len(trials.choice))
    for t in range(len(p)):
        if trials.reset[t]:
            values = np.full((trials.n_cues, trials.n_options), trials.initial_value)
            surprise = 1.0
        q = values[trials.cue[t]]
        choice = trials.choice[t]
        p[t] = softmax(beta * q, trials.offered[t], choice)
        attention[t] = surprise
        if not np.isnan(trials.reward[t]):
            error = trials.reward[t] - q[choice]
            q[choice] += eta * surprise * error
            surprise += gamma * (min(abs(error), 1.0) - surprise)
    return p, attention
