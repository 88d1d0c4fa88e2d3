"""Go/no-go learning, with a Pavlovian bias toward go for cues that predict reward."""

import numpy as np

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.one_choice import OneChoiceTrials, softmax
from trialwise_choice_models.models.coding import OutcomeUnits


@tw.loop_model(
    "one-choice",
    tw.Parameter("eta", 0, 1, mean=-1, sd=1.5),
    tw.Parameter("rho", lower=0, mean=1.5, sd=1.2),
    tw.Parameter("lapse", 0, 1, mean=-3, sd=1.5),
    tw.Parameter("go_bias", sd=1, off=0),
    tw.Parameter("pavlovian", sd=1, off=0),
    tw.Parameter("rho_negative", lower=0, mean=1.5, sd=1.2, tied_to="rho"),
    outputs=["value", "cue_value", "prediction_error"],
    needs=lambda trials: None if trials.n_options == 2 else "two options",
    adapt=OutcomeUnits(weights=["rho", "rho_negative"]),
    default=lambda trials: trials.n_cues > 1,
    vetted=True,
    methods="GoNoGo follows Guitart-Masip et al. (2012), with the second option as go.",
    references=["Guitart-Masip, Huys, Fuentemilla, Dayan, Duzel & Dolan (2012). NeuroImage 62(1), 154-166."],
)
def GoNoGo(
    trials: OneChoiceTrials, eta: float, rho: float, lapse: float, go_bias: float, pavlovian: float, rho_negative: float
) -> tuple[Array, ...]:
    p, value, cue_value, error = np.zeros((4, len(trials.choice)))
    for t in range(len(p)):
        if trials.reset[t]:
            q = np.zeros((trials.n_cues, 2))
            v = np.zeros(trials.n_cues)
        cue = trials.cue[t]
        choice = trials.choice[t]
        reward = trials.reward[t] - trials.midpoint
        logits = np.array([q[cue, 0], q[cue, 1] + go_bias + pavlovian * v[cue]])
        p[t] = softmax(logits, trials.offered[t], choice, lapse)
        scaled_reward = reward * (rho_negative if reward < 0 else rho)
        value[t] = q[cue, choice]
        cue_value[t] = v[cue]
        error[t] = scaled_reward - q[cue, choice]
        if not np.isnan(reward):
            q[cue, choice] += eta * error[t]
            v[cue] += eta * (scaled_reward - v[cue])
    return p, value, cue_value, error
