"""Learners that predict from the previous stimulus alone, and also credit a transition to earlier stimuli."""

import numpy as np

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.serial_rt import SerialTrials

MIN_OCCUPANCY = 1e-6  # With an eligibility trace, an entry of the successor matrix can become negative.


@tw.loop_model(
    "serial-rt",
    tw.Parameter("beta", lower=0, mean=-0.5, sd=1.5),
    vetted=True,
    methods="MaxEntropy is the maximum entropy model of Lynn et al. (2020).",
    references=["Lynn, Kahn, Nyema & Bassett (2020). Nature Communications 11, 2313."],
)
def MaxEntropy(trials: SerialTrials, beta: float) -> Array:
    n_stimuli = trials.n_stimuli
    p_response = np.full(len(trials.stimulus), 1 / n_stimuli)
    decay = np.exp(-beta)
    for t in range(len(p_response)):
        if trials.reset[t]:
            counts = np.ones((n_stimuli, n_stimuli))  # Each starts at the prior count of 1.
        if trials.reset[t] or trials.unit_start[t]:
            trace = np.zeros(n_stimuli)
            continue
        previous = trials.stimulus[t - 1]
        if trials.response[t] >= 0:
            p_response[t] = counts[previous, trials.response[t]] / counts[previous].sum()
        trace *= decay
        trace[previous] += 1
        counts[:, trials.stimulus[t]] += trace / trace.sum()
    return p_response


@tw.loop_model(
    "serial-rt",
    tw.Parameter("eta", 0, 1, mean=-2.5, sd=1.5),
    tw.Parameter("gamma", 0, 1, mean=0, sd=1.5),
    tw.Parameter("lambda", 0, 1, mean=0, sd=1.5, off=0),
    vetted=True,
    methods="Successor learns a successor representation by temporal differences (Kahn et al. 2025).",
    references=["Kahn, Bassett & Daw (2025). PLOS Computational Biology, doi:10.1371/journal.pcbi.1013696."],
)
def Successor(trials: SerialTrials, eta: float, gamma: float, lambda_: float) -> Array:
    n_stimuli = trials.n_stimuli
    p_response = np.full(len(trials.stimulus), 1 / n_stimuli)
    for t in range(len(p_response)):
        if trials.reset[t]:
            occupancy = np.full((n_stimuli, n_stimuli), 1 / n_stimuli**2)
        if trials.reset[t] or trials.unit_start[t]:
            trace = np.zeros(n_stimuli)
            continue
        previous = trials.stimulus[t - 1]
        stimulus = trials.stimulus[t]
        weights = np.maximum(occupancy[previous], MIN_OCCUPANCY)
        if trials.response[t] >= 0:
            p_response[t] = weights[trials.response[t]] / weights.sum()
        trace *= gamma * lambda_
        trace[previous] += 1
        error = gamma * occupancy[stimulus] - occupancy[previous]
        error[stimulus] += 1
        for source in range(n_stimuli):
            occupancy[source] += eta * trace[source] * error
    return p_response
