"""Simulation of a subject's key presses and reaction times."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from trialwise.core.model import Model
from trialwise.tasks.serial_rt.key_model import PREVIOUS_KEY, build_key_features
from trialwise.tasks.serial_rt.regressors import HISTORY_WEIGHT
from trialwise.tasks.serial_rt.response_models import FLOOR_MS
from trialwise.tasks.serial_rt.trials import SerialSubject
from trialwise.util.arrays import Array, Columns, lagged, take


def simulate_responses(
    model: Model, subject: SerialSubject, vectors: Array, seed: int, error: Array | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return simulated responses and their probabilities.

    Where `error` is set, the response is drawn from the probabilities that `model` gives the incorrect keys. If
    `error` is None, every response is drawn from those of all keys.
    """
    stimulus = subject.trials.stimulus
    n_stimuli = subject.trials.n_stimuli
    shifts = range(0 if error is None else 1, n_stimuli)
    is_drawn = np.ones(len(stimulus), dtype=bool) if error is None else error

    def predict_probabilities(response: Array) -> Array:
        modified_subject = replace(subject, trials=subject.trials._replace(response=response))
        return np.maximum(model.predict(modified_subject, vectors, seed)["p_response"], 1e-300)

    def draw_keys(base: Array, rows: Array) -> tuple[Array, Array]:
        options = [np.where(rows, (stimulus + shift) % n_stimuli, base) for shift in shifts]
        weights = np.stack([predict_probabilities(option) for option in options])
        chosen = (weights.cumsum(axis=0) < uniforms * weights.sum(axis=0)).sum(axis=0)[None]
        return np.take_along_axis(np.stack(options), chosen, 0)[0], np.take_along_axis(weights, chosen, 0)[0]

    uniforms = rng.random(len(stimulus))
    response, draw_probabilities = draw_keys(stimulus, is_drawn)
    if model.ignores_responses:
        return response, draw_probabilities
    final = predict_probabilities(response)
    if np.allclose(final[is_drawn], draw_probabilities[is_drawn], rtol=1e-9, atol=0):
        return response, final
    for trial in np.flatnonzero(is_drawn):  # The model learns from its responses, so they are drawn sequentially.
        response = draw_keys(response, np.arange(len(stimulus)) == trial)[0]
    return response, predict_probabilities(response)


def simulate_keys(
    subject: SerialSubject, probabilities: Array, coefficients: Columns, rng: np.random.Generator
) -> Array:
    """Draw each key from the key model, given `probabilities` by stimulus and trial, and each unit's `coefficients`."""
    trials = subject.trials
    by_trial = _expand_to_trials(coefficients, subject.units)
    features = build_key_features(trials.stimulus, trials.stimulus, trials.n_stimuli)
    del features[PREVIOUS_KEY]
    utilities = rng.gumbel(size=probabilities.shape) + by_trial["b_key"] * np.log(np.maximum(probabilities, 1e-300))
    utilities += sum(by_trial[name] * values for name, values in features.items())
    keys = np.arange(trials.n_stimuli)[:, None]
    response = trials.stimulus
    while True:  # Each pass makes at least one more trial final.
        previous = response
        response = np.argmax(utilities + by_trial[PREVIOUS_KEY] * (keys == lagged(previous, fill=-1)), axis=0)
        if np.array_equal(response, previous):
            return response


def _expand_to_trials(coefficients: Columns, units: Sequence[slice]) -> defaultdict[str, Array]:
    """Repeat each unit's `coefficients` over its trials. A missing name gives zeros. Further units reuse the last."""
    indices = np.repeat(np.arange(len(units)), [unit.stop - unit.start for unit in units])
    by_trial = {name: np.array(values, dtype=float).take(indices, mode="clip") for name, values in coefficients.items()}
    return defaultdict(lambda: np.zeros(len(indices)), by_trial)


def simulate_rt(
    subject: SerialSubject, terms: dict[str, Array], coefficients: Columns, rng: np.random.Generator
) -> Array:
    """Draw reaction times from the response model, given the regressors in `terms` and each unit's `coefficients`."""
    response_model = subject.response_model
    by_trial = _expand_to_trials(coefficients, subject.units)
    history = [name for name in ("previous_rt", "mean_rt") if f"b_{name}" in coefficients and name in terms]
    b = {name: np.nan_to_num(by_trial[f"b_{name}"]) for name in terms}
    mean = reduce(np.add, (b[name] * values for name, values in terms.items() if name not in history))
    names = [*response_model.noise, *(parameter.name for parameter in response_model.parameters)]
    values = {name: by_trial[name][:, None] for name in names}
    if not history:
        return response_model.draw_rt(np.maximum(mean, FLOOR_MS)[:, None], values, rng)[:, 0]
    rt = np.empty(len(mean))
    previous = terms["previous_rt"][0]
    running_mean = terms["mean_rt"][0]
    for t in range(len(rt)):  # Each RT depends on the simulated RTs before it.
        predicted = max(mean[t] + b["previous_rt"][t] * previous + b["mean_rt"][t] * running_mean, FLOOR_MS)
        rt[t] = response_model.draw_rt(np.array([[predicted]]), take(values, slice(t, t + 1)), rng)[0, 0]
        if rt[t] > 0:
            previous = math.log(rt[t])
            running_mean += HISTORY_WEIGHT * (previous - running_mean)
    return rt
