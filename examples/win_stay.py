"""Repeat what was rewarded and switch from what was not, with no values and no plan."""

import numpy as np

import trialwise as tw


@tw.loop_model("two-stage", tw.Parameter("win", 0, 1), tw.Parameter("lose", 0, 1, tied_to="win"))
def WinStay(trials, win, lose):
    p = np.full((2, len(trials.action1)), 0.5)
    for t in range(p.shape[1]):
        if trials.reset[t]:  # One entry for the first stage, and one for each second-stage state.
            last_action = np.full(3, -1)
            last_reward = np.full(3, -1)
        for stage, index, action in ((0, 0, trials.action1[t]), (1, 1 + trials.state[t], trials.action2[t])):
            if action >= 0:
                if last_reward[index] >= 0:
                    stay = win if last_reward[index] == 1 else 1 - lose
                    p[stage, t] = stay if action == last_action[index] else 1 - stay
                last_action[index] = action
                last_reward[index] = trials.reward[t]
    return p[0], p[1]
