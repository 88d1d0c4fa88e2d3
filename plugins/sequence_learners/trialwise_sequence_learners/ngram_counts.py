"""Learners that predict from decaying counts of n-grams.

A context's counts are decayed when the context recurs, by the number of trials since its last occurrence. A trial
therefore updates one row for each order, however many contexts there are.
"""

import numpy as np

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.serial_rt import SerialTrials

PPM_MAX_ORDER = 3


def index_contexts(trials: SerialTrials, order: int) -> Array:
    """Return an index for the `order` stimuli before each trial, or -1 if its unit has fewer.

    Only contexts that occur get an index. After a reset, every context gets a new one.
    """
    contexts = np.full(len(trials.stimulus), -1)
    code_count = trials.n_stimuli**order
    indices = {0: 0}  # numba infers the type from this entry.
    reset_count = 0
    history_length = 0
    code = 0  # The last `order` stimuli, as digits in base `n_stimuli`.
    for t in range(len(contexts)):
        reset_count += trials.reset[t]
        if trials.reset[t] or trials.unit_start[t]:
            history_length = 0
        if history_length >= order:
            key = reset_count * code_count + code
            if key not in indices:
                indices[key] = len(indices)
            contexts[t] = indices[key]
        code = (code * trials.n_stimuli + trials.stimulus[t]) % code_count
        history_length += 1
    return contexts


def predict_leaky(trials: SerialTrials, order: int, prior_count: float, omega: float) -> Array:
    """Return P(response) from counts that decay by exp(-1 / `omega`) a trial, in contexts of `order` stimuli."""
    contexts = index_contexts(trials, order)
    counts = np.zeros((contexts.max() + 1, trials.n_stimuli))
    last_trial = np.zeros(len(counts))
    p_response = np.full(len(contexts), 1 / trials.n_stimuli)
    for t in range(len(contexts)):
        context = contexts[t]
        if context < 0:
            continue
        row = counts[context]
        row *= np.exp((last_trial[context] - t) / omega)
        last_trial[context] = t
        if trials.response[t] >= 0:
            p_response[t] = (row[trials.response[t]] + prior_count) / (row.sum() + trials.n_stimuli * prior_count)
        row[trials.stimulus[t]] += 1
    return p_response


leaky_model = tw.loop_model(
    "serial-rt",
    tw.Parameter("prior_count", lower=0, mean=0, sd=1.5),
    tw.Parameter("omega", lower=0, mean=4.5, sd=1.5),
    vetted=True,
    methods="The Leaky models count stimuli in contexts of a fixed length, with decay (Meyniel et al. 2016).",
    references=["Meyniel, Maheu & Dehaene (2016). PLOS Computational Biology 12(12), e1005260."],
)


@leaky_model
def Leaky0(trials: SerialTrials, prior_count: float, omega: float) -> Array:
    return predict_leaky(trials, 0, prior_count, omega)


@leaky_model
def Leaky1(trials: SerialTrials, prior_count: float, omega: float) -> Array:
    return predict_leaky(trials, 1, prior_count, omega)


@leaky_model
def Leaky2(trials: SerialTrials, prior_count: float, omega: float) -> Array:
    return predict_leaky(trials, 2, prior_count, omega)


@leaky_model
def Leaky3(trials: SerialTrials, prior_count: float, omega: float) -> Array:
    return predict_leaky(trials, 3, prior_count, omega)


@tw.loop_model(
    "serial-rt",
    tw.Parameter("half_life", lower=0, mean=4, sd=1.5),
    tw.Parameter("min_weight", 0, 1, mean=-3, sd=2),
    vetted=True,
    methods="PPMDecay is the decaying PPM of Harrison et al. (2020), of order 3 and with no buffer or noise.",
    references=["Harrison, Bianco, Chait & Pearce (2020). PLOS Computational Biology 16(11), e1008304."],
)
def PPMDecay(trials: SerialTrials, half_life: float, min_weight: float) -> Array:
    p_response = np.full(len(trials.stimulus), 1 / trials.n_stimuli)
    decay_rate = np.log(2) / half_life
    for order in range(PPM_MAX_ORDER + 1):  # Each order interpolates with the prediction of the order below.
        contexts = index_contexts(trials, order)
        counts = np.zeros((contexts.max() + 1, trials.n_stimuli))
        decayed_counts = np.zeros(counts.shape)
        last_trial = np.zeros(len(counts))
        for t in range(len(contexts)):
            context = contexts[t]
            if context < 0:
                continue
            row = counts[context]
            decayed_row = decayed_counts[context]
            decayed_row *= np.exp((last_trial[context] - t) * decay_rate)
            last_trial[context] = t
            response = trials.response[t]
            if response >= 0:
                weight = min_weight * row[response] + (1 - min_weight) * decayed_row[response]
                total_weight = min_weight * row.sum() + (1 - min_weight) * decayed_row.sum()
                p_response[t] = (weight + p_response[t]) / (total_weight + 1)
            row[trials.stimulus[t]] += 1
            decayed_row[trials.stimulus[t]] += 1
    return p_response
