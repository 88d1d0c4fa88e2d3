"""Values that move toward each outcome by a proportion of the prediction error."""

import numpy as np

import trialwise as tw
from trialwise.extend import Array, Example
from trialwise.tasks.one_choice import OneChoiceTrials, softmax
from trialwise_choice_models.models import nuisance
from trialwise_choice_models.models.coding import STARTING_VALUE, OutcomeUnits


@tw.loop_model(
    "one-choice",
    tw.Parameter("eta", 0, 1, mean=-0.5, sd=1.5),
    tw.Parameter("beta", lower=0, mean=1, sd=1.2),
    tw.Parameter("eta_negative", 0, 1, mean=-0.5, sd=1.5, tied_to="eta"),
    tw.Parameter("decay", 0, 1, mean=-1.5, sd=1.5, off=0),
    tw.Parameter("perseveration", sd=1, off=0),
    tw.Parameter("lapse", 0, 1, mean=-3, sd=1.5, off=0),
    *nuisance.BIASES,
    *nuisance.TRACE,
    STARTING_VALUE,
    outputs=["value", "prediction_error"],
    on_request=[*nuisance.BIAS_NAMES, *nuisance.TRACE_NAMES, "q0"],
    nuisance_terms=lambda trials: [*nuisance.list_nuisance_terms(trials), ("q0",)],
    adapt=OutcomeUnits(weights=["beta"]),
    default=True,
    vetted=True,
    methods="RW is the delta rule of Rescorla & Wagner (1972) with a softmax choice.",
    references=["Rescorla & Wagner (1972). In Black & Prokasy (eds), Classical Conditioning II, 64-99."],
)
def RW(
    trials: OneChoiceTrials,
    eta: float,
    beta: float,
    eta_negative: float,
    decay: float,
    perseveration: float,
    lapse: float,
    bias: float,
    bias2: float,
    bias3: float,
    bias4: float,
    bias5: float,
    bias6: float,
    bias7: float,
    trace_weight: float,
    trace_rate: float,
    q0: float,
) -> tuple[Array, ...]:
    p, value, error = np.zeros((3, len(trials.choice)))
    for t in range(len(p)):
        if trials.reset[t]:
            values = np.full((trials.n_cues, trials.n_options), q0)
            traces = np.zeros((trials.n_cues, trials.n_options))
            last_choice = np.full(trials.n_cues, -1)
        cue = trials.cue[t]
        choice = trials.choice[t]
        q = values[cue]
        logits = q * beta + traces[cue] * trace_weight
        nuisance.add_biases(logits, (bias, bias2, bias3, bias4, bias5, bias6, bias7))
        if last_choice[cue] >= 0:
            logits[last_choice[cue]] += perseveration
        p[t] = softmax(logits, trials.offered[t], choice, lapse)
        value[t] = q[choice]
        error[t] = trials.reward[t] - q[choice]
        last_choice[cue] = choice
        traces[cue] *= 1 - trace_rate
        traces[cue, choice] += trace_rate
        if not np.isnan(trials.reward[t]):
            for option, outcome in enumerate(trials.shown[t]):
                if np.isnan(outcome):
                    q[option] += decay * (q0 - q[option])
                else:
                    q[option] += (eta_negative if outcome < q[option] else eta) * (outcome - q[option])
    return p, value, error


RW[0].example = Example({"eta": 0.4, "beta": 2}, 12, 120, {}, ("RW:eta+beta+lapse", "EWA", "WSLS"))


@tw.loop_model(
    "one-choice",
    tw.Parameter("eta", 0, 1, mean=-0.5, sd=1.5),
    tw.Parameter("rho", lower=0, mean=1, sd=1.2),
    tw.Parameter("eta_negative", 0, 1, mean=-0.5, sd=1.5, tied_to="eta"),
    tw.Parameter("rho_negative", lower=0, mean=1, sd=1.2, tied_to="rho"),
    tw.Parameter("lapse", 0, 1, mean=-3, sd=1.5, off=0),
    outputs=["value", "gain_error", "loss_error"],
    adapt=OutcomeUnits(weights=["rho", "rho_negative"]),
    default=lambda trials: (trials.loss > 0).any() or (trials.reward < trials.midpoint).any(),
    vetted=True,
    methods="Sensitivity learns gains and losses apart (Seymour et al. 2012).",
    references=["Seymour, Daw, Roiser, Dayan & Dolan (2012). Journal of Neuroscience 32(17), 5833-5842."],
)
def Sensitivity(
    trials: OneChoiceTrials, eta: float, rho: float, eta_negative: float, rho_negative: float, lapse: float
) -> tuple[Array, ...]:
    p, value, gain_error, loss_error = np.zeros((4, len(trials.choice)))
    for t in range(len(p)):
        if trials.reset[t]:
            gains, losses = np.zeros((2, trials.n_cues, trials.n_options))
        cue = trials.cue[t]
        choice = trials.choice[t]
        logits = gains[cue] + losses[cue]
        p[t] = softmax(logits, trials.offered[t], choice, lapse)
        value[t] = logits[choice]
        gain = rho * trials.gain[t]
        loss = -rho_negative * trials.loss[t]
        if trials.midpoint != 0:
            gain = rho * np.maximum(trials.reward[t] - trials.midpoint, 0)
            loss = rho_negative * np.minimum(trials.reward[t] - trials.midpoint, 0)
        gain_error[t] = gain - gains[cue, choice]
        loss_error[t] = loss - losses[cue, choice]
        if not np.isnan(trials.reward[t]):  # The options that were not chosen move toward 0.
            gains[cue] *= 1 - eta
            losses[cue] *= 1 - eta_negative
            gains[cue, choice] += eta * gain
            losses[cue, choice] += eta_negative * loss
    return p, value, gain_error, loss_error
