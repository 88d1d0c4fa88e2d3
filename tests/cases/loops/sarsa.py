import numpy as np

import trialwise as tw


@tw.loop_model("two-stage", tw.Parameter("eta", lower=0, upper=1), tw.Parameter("beta", lower=0, mean=1, sd=1))
def Sarsa(trials, eta, beta):
    n = len(trials.action1)
    p1, p2, q1, q2 = np.zeros(n), np.zeros(n), [0, 0], [[0, 0], [0, 0]]
    for t in range(n):
        a, s, b, r = trials.action1[t], trials.state[t], trials.action2[t], trials.reward[t]
        p1[t] = 1 / (1 + np.exp(-beta * (q1[a] - q1[1 - a])))
        if b >= 0:
            p2[t] = 1 / (1 + np.exp(-beta * (q2[s][b] - q2[s][1 - b])))
            if r >= 0:
                q1[a] += eta * (r - q1[a])
                q2[s][b] += eta * (r - q2[s][b])
    return p1, p2
