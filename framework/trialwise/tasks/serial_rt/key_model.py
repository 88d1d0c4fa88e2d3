"""The probability of the key that was pressed, given the stimulus and the learner's prediction p of every stimulus.

    P(key = w) = softmax over w of  features(w) @ coefficients + b_key ln p(w)

The coefficients are fitted once for each subject, without the learner. Within each unit, ln p enters as its residual on
the features, which is the first-order change in those coefficients that refitting them for a candidate would make.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, softmax

from trialwise.tasks.serial_rt.sequential_terms import SEQUENTIAL, compute_sequential_term
from trialwise.util.arrays import Array, lagged

MAX_KEYS = 12
PREVIOUS_KEY = "key_previous"
_PRIOR_PRECISION = 1 / 5**2  # It keeps the coefficients finite for a subject who makes no errors.
_MIN_PROBABILITY = 1e-30
_MAX_NEWTON_STEPS = 100
_MAX_STEP = 2.0


class KeyResult(NamedTuple):
    coefficients: dict[str, float]
    log_probability: Array


def build_key_features(stimulus: Array, response: Array, n_stimuli: int) -> dict[str, Array]:
    """Return each feature by key and trial. `stimulus` and `response` count from 0."""
    keys = np.arange(n_stimuli)[:, None].repeat(len(stimulus), axis=1)
    return {
        "key_correct": keys == stimulus,
        "key_adjacent": np.abs(keys - stimulus) == 1,
        PREVIOUS_KEY: keys == lagged(response, fill=-1),
        **{
            f"key_{name}": np.array([compute_sequential_term(name, stimulus + 1, row + 1) for row in keys])
            for name in SEQUENTIAL
        },
        **{f"key_offset_{key + 1}": keys == key for key in range(1, n_stimuli)},
    }


def _compute_weighted_features(features: Array, logits: Array) -> tuple[Array, Array]:
    """Return the centred `features` (key, trial, feature) times each key's probability, and the information."""
    probabilities = softmax(logits, axis=0)[..., None]
    weighted = probabilities * (features - np.sum(probabilities * features, axis=0))
    information = np.tensordot(weighted, features, axes=((0, 1), (0, 1)))
    return weighted, information + _PRIOR_PRECISION * np.eye(features.shape[2])


def _fit_coefficients(features: Array, response: Array) -> Array:
    """Return the posterior mode of the coefficients of `features` (key, trial, feature), by Newton's method."""
    coefficients = np.zeros(features.shape[2])
    observed = features[response, np.arange(len(response))].sum(axis=0)
    for _ in range(_MAX_NEWTON_STEPS):
        logits = features @ coefficients
        gradient = observed - np.tensordot(softmax(logits, axis=0), features) - _PRIOR_PRECISION * coefficients
        step = np.linalg.solve(_compute_weighted_features(features, logits)[1], gradient)
        coefficients += step / max(np.abs(step).max() / _MAX_STEP, 1)
        if step @ gradient < 1e-12:
            return coefficients
    raise ArithmeticError(f"the coefficients of the keys did not converge in {_MAX_NEWTON_STEPS} steps")


class KeyRegression:
    """The model of one unit's keys. Its methods take a learner's probabilities by key, candidate and trial."""

    def __init__(self, names: Sequence[str], features: Array, coefficients: Array, response: Array, train: Array):
        self.names = names
        self.features = features
        self.coefficients = coefficients
        self.response = response
        self.train = train
        self.logits = features @ coefficients
        weighted, information = _compute_weighted_features(features[:, train], self.logits[:, train])
        self.projection = np.zeros(features.shape)
        self.projection[:, train] = weighted @ np.linalg.inv(information)

    def _compute_logits(self, probabilities: Array, b_key: Array) -> tuple[Array, Array]:
        """Return logits by key, candidate and trial, and the change of the coefficients by candidate."""
        dtype = probabilities.dtype
        logits = np.log(np.maximum(probabilities, _MIN_PROBABILITY))
        logits *= b_key[:, None]
        changes = -np.sum(logits @ self.projection.astype(dtype, copy=False), axis=0)
        logits += changes @ self.features.mT.astype(dtype, copy=False)
        logits += self.logits[:, None].astype(dtype, copy=False)
        return logits, changes

    def compute_log_likelihood(self, probabilities: Array, b_key: Array) -> Array:
        """Return the log likelihood of the training trials' keys for each candidate."""
        logits = self._compute_logits(np.where(self.train, probabilities, 1), b_key)[0]
        logits -= logits.max(axis=0)
        pressed = np.take_along_axis(logits, self.response[None, None], axis=0)[0]
        pressed -= np.log(np.exp(logits, out=logits).sum(axis=0))
        return pressed.sum(axis=1, dtype=float, where=self.train)

    def solve(self, probabilities: Array, b_key: float) -> KeyResult:
        """Return the coefficients and each trial's log probability, given `probabilities` by key and trial."""
        logits, changes = self._compute_logits(np.nan_to_num(probabilities[:, None], nan=1), np.array([b_key]))
        log_probability = log_softmax(logits[:, 0], axis=0)[self.response, np.arange(len(self.response))]
        return KeyResult(dict(zip(self.names, (self.coefficients + changes[0]).tolist(), strict=True)), log_probability)


def build_key_regressions(
    stimulus: Array, response: Array, n_stimuli: int, train: Array, units: Sequence[slice]
) -> list[KeyRegression]:
    """Fit one subject's coefficients to the trials in the mask `train`, and return the model of each of `units`."""
    by_name = build_key_features(stimulus, response, n_stimuli)
    features = np.stack(list(by_name.values()), axis=2, dtype=float)
    coefficients = _fit_coefficients(features[:, train], response[train])
    return [
        KeyRegression(list(by_name), features[:, unit], coefficients, np.maximum(response[unit], 0), train[unit])
        for unit in units
    ]
