"""Models of the Iowa gambling task."""

from typing import Any

import numpy as np

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.one_choice import OneChoiceTrials, log_softmax, softmax

PROSPECT = (
    tw.Parameter("shape", 0, 2, mean=-1, sd=1.5),
    tw.Parameter("consistency", 0, 5, mean=-1.5, sd=1.5),
    tw.Parameter("loss_aversion", 0, 10, mean=-2, sd=1.5),
)
PVL: dict[str, Any] = {
    "name": "PVL",
    "outputs": ["value", "utility"],
    "log": True,
    "default": lambda trials: (trials.reward < 0).any() and len(np.unique(np.abs(trials.reward))) > 3,
    "full_name": True,
    "vetted": True,
    "methods": "PVL is prospect valence learning, with a delta or a decay rule (Ahn et al. 2008).",
    "references": ["Ahn, Busemeyer, Wagenmakers & Stout (2008). Cognitive Science 32(8), 1376-1402."],
}


def standardise_outcome(reward: float, midpoint: float, half_range: float) -> float:
    """Return -1 or 1 in a study with two outcomes, and otherwise `reward`. No prior could offset another coding."""
    return (reward - midpoint) / half_range


def compute_utility(reward: float, shape: float, loss_aversion: float) -> float:
    """Return the prospect-theory utility of `reward`: |reward| ** shape, times -loss_aversion for a loss."""
    return 0.0 if reward == 0 else abs(reward) ** shape * (-loss_aversion if reward < 0 else 1.0)


@tw.loop_model("one-choice", tw.Parameter("eta", 0, 1, mean=-1, sd=1.5), *PROSPECT, **PVL)
def pvl_delta(
    trials: OneChoiceTrials, eta: float, shape: float, consistency: float, loss_aversion: float
) -> tuple[Array, ...]:
    log_p, value, utility = np.zeros((3, len(trials.choice)))
    for t in range(len(log_p)):
        if trials.reset[t]:
            values = np.zeros((trials.n_cues, trials.n_options))
        q = values[trials.cue[t]]
        choice = trials.choice[t]
        log_p[t] = log_softmax(q * (3**consistency - 1), trials.offered[t], choice)
        value[t] = q[choice]
        reward = standardise_outcome(trials.reward[t], trials.midpoint, trials.half_range)
        utility[t] = compute_utility(reward, shape, loss_aversion)
        if not np.isnan(trials.reward[t]):
            q[choice] += eta * (utility[t] - q[choice])
    return log_p, value, utility


@tw.loop_model("one-choice", tw.Parameter("retention", 0, 1, mean=0.5, sd=1.5), *PROSPECT, **PVL)
def pvl_decay(
    trials: OneChoiceTrials, retention: float, shape: float, consistency: float, loss_aversion: float
) -> tuple[Array, ...]:
    log_p, value, utility = np.zeros((3, len(trials.choice)))
    for t in range(len(log_p)):
        if trials.reset[t]:
            values = np.zeros((trials.n_cues, trials.n_options))
        q = values[trials.cue[t]]
        choice = trials.choice[t]
        log_p[t] = log_softmax(q * (3**consistency - 1), trials.offered[t], choice)
        value[t] = q[choice]
        reward = standardise_outcome(trials.reward[t], trials.midpoint, trials.half_range)
        utility[t] = compute_utility(reward, shape, loss_aversion)
        if not np.isnan(trials.reward[t]):
            q[:] = q * retention
            q[choice] += utility[t]
    return log_p, value, utility


@tw.loop_model(
    "one-choice",
    tw.Parameter("eta", 0, 1, mean=-1, sd=1.5),
    tw.Parameter("eta_negative", 0, 1, mean=-1, sd=1.5),
    tw.Parameter("forgetting", 0, 5, mean=-1.5, sd=1.5),
    tw.Parameter("beta_frequency"),
    tw.Parameter("beta_perseveration"),
    outputs=["value", "frequency", "prediction_error"],
    default=lambda trials: trials.n_options > 2 and (trials.reward < trials.midpoint).any(),
    full_name=True,
    vetted=True,
    methods="ORL is outcome-representation learning (Haines et al. 2018).",
    references=["Haines, Vassileva & Ahn (2018). Cognitive Science 42(8), 2534-2561."],
)
def ORL(
    trials: OneChoiceTrials,
    eta: float,
    eta_negative: float,
    forgetting: float,
    beta_frequency: float,
    beta_perseveration: float,
) -> tuple[Array, ...]:
    p, value, frequency, error = np.zeros((4, len(trials.choice)))
    for t in range(len(p)):
        if trials.reset[t]:
            state = np.zeros((trials.n_cues, 3, trials.n_options))
        q, f, s = state[trials.cue[t]]  # Expected value, win frequency and perseveration.
        choice = trials.choice[t]
        reward = standardise_outcome(trials.reward[t], trials.midpoint, trials.half_range)
        p[t] = softmax(q + f * beta_frequency + s * beta_perseveration, trials.offered[t], choice)
        value[t] = q[choice]
        frequency[t] = f[choice]
        error[t] = reward - q[choice]
        if not np.isnan(reward):
            chosen_rate = eta_negative if reward < 0 else eta
            unchosen_rate = eta if reward < 0 else eta_negative
            q[choice] += chosen_rate * error[t]
            f[:] = f + (-np.sign(reward) / (trials.n_options - 1) - f) * unchosen_rate
            f[choice] = frequency[t] + chosen_rate * (np.sign(reward) - frequency[t])
            s[choice] = 1.0
            s[:] = s * 3**-forgetting
    return p, value, frequency, error
