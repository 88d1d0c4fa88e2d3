"""Models from studies of reversal learning."""

import numpy as np

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.one_choice import OneChoiceTrials, softmax
from trialwise_choice_models.models.coding import OutcomeUnits


@tw.loop_model(
    "one-choice",
    tw.Parameter("eta", 0, 1, mean=-0.5, sd=1.5),
    tw.Parameter("beta", lower=0, mean=0.5, sd=1.2),
    tw.Parameter("eta_negative", 0, 1, mean=-0.5, sd=1.5, tied_to="eta"),
    tw.Parameter("indecision", sd=0.5, off=0),
    outputs=["value", "prediction_error"],
    needs=lambda trials: None if trials.n_options == 2 else "two options",
    adapt=OutcomeUnits(weights=["beta"], differences=["indecision"]),
    default=lambda trials: trials.n_cues == 1,
    vetted=True,
    methods="Fictitious also moves the other option's value, toward the opposite outcome (Gläscher et al. 2009).",
    references=["Gläscher, Hampton & O'Doherty (2009). Cerebral Cortex 19(2), 483-495."],
)
def Fictitious(
    trials: OneChoiceTrials, eta: float, beta: float, eta_negative: float, indecision: float
) -> tuple[Array, ...]:
    p, value, error = np.zeros((3, len(trials.choice)))
    for t in range(len(p)):
        if trials.reset[t]:
            values = np.full((trials.n_cues, 2), trials.midpoint)
        q = values[trials.cue[t]]
        choice = trials.choice[t]
        reward = trials.reward[t]
        p[t] = softmax(np.array([beta * (q[0] - q[1] - indecision), 0.0]), trials.offered[t], choice)
        value[t] = q[choice]
        error[t] = reward - q[choice]
        if not np.isnan(reward):
            rate = eta_negative if reward < q[choice] else eta
            q[choice] += rate * (reward - q[choice])
            q[1 - choice] += rate * (2 * trials.midpoint - reward - q[1 - choice])
    return p, value, error


@tw.loop_model(
    "one-choice",
    tw.Parameter("phi", 0, 1, sd=1.5),
    tw.Parameter("rho", 0, 1, sd=1.5),
    tw.Parameter("beta", lower=0, mean=0.5, sd=1.2),
    outputs=["value", "experience"],
    adapt=OutcomeUnits(weights=["beta"]),
    default=lambda trials: trials.n_options == 2 and trials.n_cues == 1,
    full_name=True,
    vetted=True,
    methods="EWA is experience-weighted attraction (den Ouden et al. 2013).",
    references=[
        "den Ouden, Daw, Fernandez, Elshout, Rijpkema, Hoogman, Franke & Cools (2013). Neuron 80(4), 1090-1100."
    ],
)
def EWA(trials: OneChoiceTrials, phi: float, rho: float, beta: float) -> tuple[Array, ...]:
    p, value, experience = np.zeros((3, len(trials.choice)))
    for t in range(len(p)):
        if trials.reset[t]:
            values, weights = np.zeros((2, trials.n_cues, trials.n_options))
        q = values[trials.cue[t]]
        n = weights[trials.cue[t]]
        choice = trials.choice[t]
        p[t] = softmax(q * beta, trials.offered[t], choice)
        value[t] = q[choice]
        experience[t] = n[choice]
        if not np.isnan(trials.reward[t]):
            n[choice] = rho * experience[t] + 1
            q[choice] = (phi * experience[t] * q[choice] + (trials.reward[t] - trials.midpoint)) / n[choice]
    return p, value, experience
