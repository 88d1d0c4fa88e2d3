"""The terms `alternation` and `recency`, which capture effects of the last few stimuli that need no learning."""

from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trialwise.util.arrays import Array, lagged

SEQUENTIAL = ("alternation", "recency")
_MAX_RECENCY = 20
_MAX_SHARED_VARIANCE = 0.8
_LOG_AGES = np.log(np.arange(_MAX_RECENCY, 0, -1))


def compute_sequential_term(name: str, stimulus: Array, keys: Array) -> Array:
    """Return `alternation` or `recency` for the key in `keys` on each trial. Stimuli and keys count from 1."""
    if name == "alternation":
        return (keys == lagged(lagged(stimulus, fill=-1), fill=-1)).view(np.int8)
    padded = np.concatenate([np.full(_MAX_RECENCY, -1), stimulus[:-1]], dtype=np.int8)
    is_match = sliding_window_view(padded, len(stimulus)) == keys.astype(np.int8)  # By descending age and trial.
    latest_rows = (is_match * np.arange(_MAX_RECENCY, dtype=np.int8)[:, None]).max(axis=0)
    return _LOG_AGES.take(latest_rows)


def is_learning_contrast(name: str, stimulus: Array, n_stimuli: int) -> bool:
    """Return whether the term `name` is nearly linear in the surprisal of `stimulus` given the two stimuli before."""
    return len(stimulus) > 2 * _MAX_RECENCY and name in _find_contrasts(stimulus.astype(np.int8).tobytes(), n_stimuli)


@lru_cache(maxsize=4096)  # Reading, fitting and simulating all ask about the same units.
def _find_contrasts(stimulus_bytes: bytes, n_stimuli: int) -> list[str]:
    stimulus = np.frombuffer(stimulus_bytes, np.int8).astype(np.intp)
    pairs = stimulus[:-2] * (n_stimuli + 1) + stimulus[1:-1]
    triplets = pairs * (n_stimuli + 1) + stimulus[2:]
    surprisal = np.log(np.bincount(pairs)[pairs] / np.bincount(triplets)[triplets])[_MAX_RECENCY - 2 :]
    terms = (compute_sequential_term(name, stimulus, stimulus)[_MAX_RECENCY:] for name in SEQUENTIAL)
    centred = np.stack([surprisal, *terms])
    centred -= centred.mean(axis=1, keepdims=True)
    squares = np.vecdot(centred, centred)
    is_contrast = (centred[1:] @ centred[0]) ** 2 > _MAX_SHARED_VARIANCE * squares[0] * squares[1:] + 1e-12
    return list(compress(SEQUENTIAL, is_contrast))
