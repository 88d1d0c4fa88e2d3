"""Choices and their reaction times, from a diffusion whose drift is the difference between two learned values."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

import trialwise as tw
from trialwise.extend import Array, TaskInfo
from trialwise.tasks.one_choice import OneChoiceTrials
from trialwise_choice_models.models.coding import STARTING_VALUE, OutcomeUnits

_LOG_GRID_STEP = 0.01
_SCALED_TIME_GRID = np.exp(np.arange(-12, 2, _LOG_GRID_STEP))


def compute_sine(angle: float) -> float:
    """Return the sine of an `angle` from -pi / 2 to pi / 2 by its Taylor series, which batches better than `np.sin`."""
    square = angle * angle
    series = 1.0
    for order in range(18, 0, -2):
        series = 1 - series * square * (1 / (order * (order + 1)))
    return angle * series


def log_first_passage(u: float, distance: float) -> float:
    """Return the log density of reaching one bound at time `u`, with no drift, unit noise and bounds 1 apart.

    These are the small-time and large-time series of Navarro & Fuss (2009), with the leading exponential factored out.
    The start is at `distance` from that bound.
    """
    if u < 0.5:
        # The sum over k from -3 to 2 of (distance + 2 k) exp(-2 k (k + distance) / u).
        near = np.exp(-2 * distance / u)
        far = np.exp(-2 * (1 - distance) / u)
        x = near * far
        series = distance + (distance - 2) * far + (distance + 2) * x * near + (distance - 4) * (x * far) ** 2
        series += (distance + 4) * (x**2 * near) ** 2 + (distance - 6) * (x**2 * far) ** 3
        return np.log(series / np.sqrt(2 * np.pi * u**3)) - distance**2 / (2 * u)
    # The sum over k from 1 to 3 of k sin(k pi distance) exp(-(k² - 1) pi² u / 2).
    x = np.exp(-(np.pi**2) * u / 2)
    cosine = compute_sine(np.pi * (0.5 - distance))
    sine = compute_sine(np.pi * min(distance, 1 - distance))
    series = sine * (1 + 4 * cosine * x**3 + 3 * (4 * cosine**2 - 1) * x**8)
    return np.log(np.pi * series) - np.pi**2 * u / 2


def compute_log_absorption(scaled_drift: Any, distance: Any) -> Any:
    """Return the log probability of ending at the bound at `distance`, given the drift toward it times the boundary."""
    size = abs(scaled_drift) + 1e-12
    ratio = np.expm1(-2 * size * (1 - distance)) / np.expm1(-2 * size)
    return (scaled_drift - size) * distance + np.log(ratio)


@lru_cache(maxsize=16)
def _compute_log_masses(distance: float) -> Array:
    """Return the log probability, up to a constant, of each cell of `_SCALED_TIME_GRID` with no drift."""
    log_densities = [log_first_passage(u, distance) for u in _SCALED_TIME_GRID.tolist()]
    return np.log(_SCALED_TIME_GRID) + log_densities


def _get_distances(trials: OneChoiceTrials, start_bias: Array) -> Array:
    """Return each trial's distance from the start to the chosen bound, as a proportion of the boundary."""
    return np.where(trials.choice == trials.offered.argmax(axis=1), 1 - start_bias, start_bias)


def draw_rt(
    rng: np.random.Generator, trials: OneChoiceTrials, drift_rate: Array, boundary: Array, ndt: Array, start_bias: Array
) -> Array:
    """Draw each trial's reaction time given its choice, by inverting the first-passage distribution on a grid."""
    distances = _get_distances(trials, start_bias)
    scaled_drifts = drift_rate * boundary
    uniforms = rng.random(len(ndt))
    scaled_times = np.empty(len(ndt))
    for t in range(len(ndt)):
        weights = _compute_log_masses(distances[t]) - scaled_drifts[t] ** 2 / 2 * _SCALED_TIME_GRID
        cumulative_mass = np.cumsum(np.exp(weights - weights.max()))
        scaled_times[t] = np.interp(uniforms[t] * cumulative_mass[-1], cumulative_mass, _SCALED_TIME_GRID)
    rt = ndt + boundary**2 * scaled_times * np.exp(_LOG_GRID_STEP / 2)
    if not trials.outlier_probability:
        return rt
    p_outlier = trials.outlier_probability / 2
    p_diffusion = (1 - trials.outlier_probability) * np.exp(compute_log_absorption(scaled_drifts, distances))
    is_outlier = rng.random(len(rt)) * (p_outlier + p_diffusion) < p_outlier
    return np.where(is_outlier, rng.uniform(trials.outlier_min_rt, trials.outlier_max_rt, len(rt)), rt)


def find_missing_requirement(trials: OneChoiceTrials) -> str | None:
    if (trials.offered.sum(axis=1) != 2).any():
        return "two options on offer in every trial"
    return "reaction times" if np.isnan(trials.rt).all() else None


def adapt_parameter(parameter: tw.Parameter, task: TaskInfo, trials: OneChoiceTrials) -> tw.Parameter:
    if parameter.name == "ndt" and task.settings.ndt_scale == "share":
        return replace(parameter, lower=0.1, upper=0.5, mean=0.5, sd=1.5, upper_from="fastest_rt")
    return OutcomeUnits(weights=["drift"])(parameter, task, trials)


@tw.loop_model(
    "one-choice",
    tw.Parameter("eta", 0, 1, mean=-1.5, sd=1.5),
    tw.Parameter("drift", mean=2, sd=5),
    tw.Parameter("boundary", lower=0, mean=0.5, sd=0.5),
    tw.Parameter("ndt", lower=0, mean=-1.2, sd=0.6),
    tw.Parameter("start_bias", 0, 1, sd=0.5, off=0.5),
    STARTING_VALUE,
    scores=["choice", "rt"],
    together=True,
    outputs=["drift_rate", "prediction_error"],
    log=True,
    draw=draw_rt,
    needs=find_missing_requirement,
    on_request=["start_bias", "q0"],
    nuisance_terms=lambda trials: [("start_bias",), ("q0",)],
    adapt=adapt_parameter,
    vetted=True,
    methods="RLDDM (Pedersen et al. 2017) scored choices and reaction times together, on the trials that have both.",
    references=[
        "Navarro & Fuss (2009). Journal of Mathematical Psychology 53(4), 222-230.",
        "Pedersen, Frank & Biele (2017). Psychonomic Bulletin & Review 24(4), 1234-1251.",
    ],
)
def RLDDM(
    trials: OneChoiceTrials, eta: float, drift: float, boundary: float, ndt: float, start_bias: float, q0: float
) -> tuple[Array, ...]:
    log_p, log_density, rate, error = np.zeros((4, len(trials.choice)))
    p_outlier = trials.outlier_probability
    outlier_density = p_outlier / 2 / (trials.outlier_max_rt - trials.outlier_min_rt)
    for t in range(len(log_p)):
        if trials.reset[t]:
            values = np.full((trials.n_cues, trials.n_options), q0)
        q = values[trials.cue[t]]
        choice = trials.choice[t]
        decision_time = trials.rt[t] - ndt
        unchosen = np.flatnonzero(trials.offered[t]).sum() - choice
        rate[t] = drift * (q[choice] - q[unchosen])
        error[t] = trials.reward[t] - q[choice]
        distance = 1 - start_bias if choice < unchosen else start_bias
        log_choice = compute_log_absorption(rate[t] * boundary, distance)
        log_joint = -np.inf
        if decision_time > 0:
            log_joint = (
                log_first_passage(decision_time / boundary**2, distance)
                - 2 * np.log(boundary)
                + rate[t] * (boundary * distance - rate[t] * decision_time / 2)
            )
        if p_outlier > 0:
            log_choice = np.log((1 - p_outlier) * np.exp(log_choice) + p_outlier / 2)
            log_joint = log_joint + np.log(1 - p_outlier)
            if trials.outlier_min_rt <= trials.rt[t] <= trials.outlier_max_rt:
                log_joint = np.log(np.exp(log_joint) + outlier_density)
        # The joint density is split into the choice's probability, and the density of its time.
        log_p[t] = log_choice
        log_density[t] = log_joint - log_choice
        if not np.isnan(trials.reward[t]):
            for option, outcome in enumerate(trials.shown[t]):
                if not np.isnan(outcome):
                    q[option] += eta * (outcome - q[option])
    return log_p, log_density, rate, error
