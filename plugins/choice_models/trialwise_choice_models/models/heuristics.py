"""Choice rules that learn no values."""

import numpy as np

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.one_choice import OneChoiceTrials, softmax
from trialwise_choice_models.models import nuisance


@tw.loop_model(
    "one-choice",
    tw.Parameter("win_stay", 0, 1, mean=1, sd=1.5),
    tw.Parameter("lose_shift", 0, 1, sd=1.5),
    default=True,
    full_name=True,
    vetted=True,
    methods="WSLS is win-stay, lose-shift.",
)
def WSLS(trials: OneChoiceTrials, win_stay: float, lose_shift: float) -> Array:
    p = np.zeros(len(trials.choice))
    for t in range(len(p)):
        if trials.reset[t]:
            last_choice = np.full(trials.n_cues, -1)
            last_outcome = np.full(trials.n_cues, np.nan)
        cue = trials.cue[t]
        choice = trials.choice[t]
        n_offered = trials.offered[t].sum()
        p[t] = 1 / n_offered
        if not np.isnan(last_outcome[cue]) and trials.offered[t, last_choice[cue]] and n_offered > 1:
            stay = win_stay if last_outcome[cue] > trials.initial_value else 1 - lose_shift
            p[t] = stay if choice == last_choice[cue] else (1 - stay) / (n_offered - 1)
        last_choice[cue] = choice
        last_outcome[cue] = trials.reward[t]
    return p


@tw.loop_model(
    "one-choice",
    nuisance.BIASES[0],
    tw.Parameter("perseveration", sd=1.5, off=0),
    *nuisance.BIASES[1:],
    *nuisance.TRACE,
    name="Bias",
    on_request=[*nuisance.BIAS_NAMES, *nuisance.TRACE_NAMES],
    nuisance_terms=nuisance.list_nuisance_terms,
    default=True,
    baseline=True,
    vetted=True,
    methods="Bias does not learn: it may favour some options, and repeat or avoid its recent choices.",
)
def bias_only(
    trials: OneChoiceTrials,
    perseveration: float,
    bias: float,
    bias2: float,
    bias3: float,
    bias4: float,
    bias5: float,
    bias6: float,
    bias7: float,
    trace_weight: float,
    trace_rate: float,
) -> Array:
    p = np.zeros(len(trials.choice))
    for t in range(len(p)):
        if trials.reset[t]:
            traces = np.zeros((trials.n_cues, trials.n_options))
            last_choice = np.full(trials.n_cues, -1)
        cue = trials.cue[t]
        choice = trials.choice[t]
        logits = traces[cue] * trace_weight
        nuisance.add_biases(logits, (bias, bias2, bias3, bias4, bias5, bias6, bias7))
        if last_choice[cue] >= 0:
            logits[last_choice[cue]] += perseveration
        p[t] = softmax(logits, trials.offered[t], choice)
        last_choice[cue] = choice
        traces[cue] *= 1 - trace_rate
        traces[cue, choice] += trace_rate
    return p


# `bias` is optional so that a fit can try the other terms without it, but both listed variants have it.
Bias = list(filter(None, map(bias_only[0].build_variant, (["bias"], ["bias", "perseveration"]))))
