"""The terms of the response model, other than the surprisal."""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from trialwise.tasks.serial_rt.sequential_terms import SEQUENTIAL, compute_sequential_term, is_learning_contrast
from trialwise.tasks.serial_rt.units import block_numbers
from trialwise.util.arrays import Array, Columns, lagged, starts

PAPER = ("distance", "repetition", "error", "post_error")
BASIC = (*PAPER, "key", "practice", "fatigue")
DEFAULT = (*BASIC, *SEQUENTIAL)
PRESETS = {"default": DEFAULT, "basic": BASIC, "paper": PAPER}
BUILT_IN = (*DEFAULT, "key_pair", "history")
MAX_STIMULI_FOR_PAIRS = 12
HISTORY_WEIGHT = 0.05
_UNEQUAL_RATIO = 1.25
_UNEQUAL_P = 1e-4


def expand_terms(setting: Sequence[str]) -> list[str]:
    """Return the terms in `setting`, with the `PRESETS` expanded and duplicates removed."""
    return list(dict.fromkeys(term for name in setting for term in PRESETS.get(name, [name])))


def abbreviate_terms(setting: Sequence[str]) -> tuple[str, ...]:
    """Replace the paper's four terms in `setting` by `paper`, so that both spellings identify the same study."""
    return ("paper",) if tuple(setting) == PAPER else tuple(setting)


def build_regressors(
    names: Sequence[str], columns: Columns, units: Sequence[slice], n_stimuli: int
) -> dict[str, Array]:
    """Return one subject's columns for the terms in `names`.

    A tidy column overrides a built-in term of the same name.
    """
    available = low_level_effects(columns) | columns
    response = columns["response"]
    keys = range(1, n_stimuli + 1)
    regressors: dict[str, Array] = {}
    for name in names:
        if name in available:
            regressors[name] = available[name].astype(np.int8) if name in PAPER else available[name]
        elif name == "key":
            offsets = response.copy()
            for unit in units:
                if has_unequal_frequencies(columns["stimulus"][unit], n_stimuli):
                    offsets[unit] = 0
            regressors |= {f"key_{key}": (offsets == key).view(np.int8) for key in keys[1:]}
        elif name in SEQUENTIAL:
            stimulus = columns["stimulus"]
            regressors[name] = compute_sequential_term(name, stimulus, response)
            for unit in units:
                if is_learning_contrast(name, stimulus[unit], n_stimuli):
                    regressors[name][unit] = 0
        elif name == "practice":
            number = _count_from(starts(columns["session"]))
            regressors |= {"practice": number, "log_practice": np.log(number)}
        elif name == "fatigue":
            regressors[name] = _count_from(starts(block_numbers(columns)))
        elif name == "key_pair":
            previous = lagged(columns["stimulus"], fill=0)
            regressors |= {
                f"key_pair_{a}_{b}": ((previous == a) & (response == b)).view(np.int8) for a in keys for b in keys
            }
        else:
            regressors |= _compute_rt_history(columns["rt"])
    return regressors


def low_level_effects(columns: Columns) -> dict[str, Array]:
    """The paper's four regressors, for one subject. Lags run over the whole record.

    Args:
        columns: One subject's tidy columns.

    Returns:
        An array over the trials for each regressor.
    """
    response = columns["response"]
    previous = lagged(columns["stimulus"], fill=0)
    return {
        "distance": np.abs(response - previous) * (previous > 0),
        "repetition": (response == previous).astype(np.int64),
        "error": columns["error"],
        "post_error": lagged(columns["error"], fill=0),
    }


def has_unequal_frequencies(stimulus: Array, n_stimuli: int) -> bool:
    """Return whether the frequencies in `stimulus` differ clearly. An offset per key would then absorb learning."""
    counts = np.bincount(stimulus, minlength=n_stimuli + 1)[1:]
    expected = len(stimulus) / n_stimuli
    p_value = chdtrc(n_stimuli - 1, np.sum((counts - expected) ** 2) / expected)
    return bool(counts.max() > _UNEQUAL_RATIO * counts.min() and p_value < _UNEQUAL_P)


def _count_from(restart: Array) -> Array:
    position = np.arange(len(restart), dtype=np.int32)
    return position + 1 - np.maximum.accumulate(np.where(restart, position, 0))


def _compute_rt_history(rt: Array) -> dict[str, Array]:
    """Return the previous ln RT and its running mean for each trial, ignoring trials whose `rt` is NaN."""
    from scipy.signal import lfilter

    has_rt = ~np.isnan(rt)
    values = np.log(rt[has_rt]) if has_rt.any() else np.zeros(1)
    means = values[0] + lfilter([HISTORY_WEIGHT], [1, HISTORY_WEIGHT - 1], values - values[0])
    latest = np.maximum(np.cumsum(has_rt) - has_rt - 1, 0)
    return {"previous_rt": values[latest], "mean_rt": means[latest]}
