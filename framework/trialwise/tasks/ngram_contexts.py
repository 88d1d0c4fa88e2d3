"""Indices for the n-gram contexts that occur in a symbol stream. Contexts that never occur use no memory."""

from typing import Any

import numpy as np

from trialwise.util.arrays import Array, lagged


def renumber(keys: Array, first: int = 0) -> Array:
    """Consecutive numbers for the distinct keys.

    Args:
        keys: Whole numbers.
        first: The number of the lowest key.

    Returns:
        A number for each key, and -1 for a negative one.
    """
    max_key = keys.max(initial=0)
    if max_key > 8 * len(keys) + 64:
        numbers = np.unique(np.append(np.maximum(keys, -1), -1), return_inverse=True)[1][:-1] - 1
        return np.where(numbers < 0, -1, numbers + first)
    keys = np.maximum(keys, -1)
    is_present = np.zeros(max_key + 2, dtype=bool)  # The extra last entry is for the key -1.
    is_present[keys] = True
    numbers = np.cumsum(is_present) + (first - 1)
    numbers[-1] = -1
    return numbers[keys]


def context_ids(symbols: Array, restart: Array, levels: int, kinds: Array | None = None) -> Array:
    """For each position and each n below `levels`, a number for its n previous symbols; -1 if there are fewer.

    Contexts start empty wherever `restart` is set. Positions of different `kinds` never share a context.

    Args:
        symbols: Numbers from 0.
        restart: True where contexts start empty.
        levels: One more than the longest context.
        kinds: A number for each position.

    Returns:
        An array by position and length of context.
    """
    position = np.arange(len(symbols))
    available = position - np.maximum.accumulate(np.where(restart, position, 0))
    ids = [np.zeros(len(symbols), dtype=np.int64) if kinds is None else kinds]
    for n in range(1, levels):
        ids.append(renumber(np.where(available >= n, ids[-1] * (symbols.max(initial=0) + 1) + lagged(symbols, n), -1)))
    return np.stack(ids, axis=1)


def stimulus_contexts(trials: Any, levels: int) -> Array:
    """`context_ids` of a subject's stimuli. They start empty in each unit, and after a reset all are new.

    Args:
        trials: A subject's `SerialTrials`.
        levels: One more than the longest context.

    Returns:
        An array by trial and length of context.
    """
    return context_ids(trials.stimulus, trials.unit_start | trials.reset, levels, np.cumsum(trials.reset) - 1)
