import numpy as np
from scipy.special import ndtr

import trialwise as tw


@tw.loop_model("one-choice", tw.Parameter("b"))
def Probit(trials, b):
    p = np.zeros(len(trials.choice))
    for t in range(len(p)):
        p[t] = ndtr(b if trials.choice[t] == 0 else -b)
    return p
