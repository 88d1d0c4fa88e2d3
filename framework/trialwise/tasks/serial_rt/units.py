"""Dividing a subject's trials into units, and each unit into training, held-out and unscored trials."""

from collections.abc import Collection

import numpy as np

from trialwise.core.task_spec import is_excluded
from trialwise.tasks.serial_rt.trials import WARM_UP
from trialwise.util.arrays import Array, Columns, runs, skips, starts

BLOCKS_PER_EPOCH = 5
_HELD_OUT_PROPORTION = 0.12
_OUTLIER_Z = 3


def block_numbers(columns: Columns) -> Array:
    """Blocks counted through the whole record. Without a block column, each session is one block.

    Args:
        columns: One subject's tidy columns.

    Returns:
        A number from 1 for each trial.
    """
    return np.cumsum(starts(*(columns[name] for name in ("session", "epoch", "block") if name in columns)))


def epoch_numbers(columns: Columns) -> Array:
    """Epochs as given, or else five blocks at a time within each session.

    Args:
        columns: One subject's tidy columns.

    Returns:
        A number for each trial.
    """
    if "epoch" in columns:
        return np.asarray(columns["epoch"])
    blocks = block_numbers(columns)
    return np.concatenate([(blocks[s] - blocks[s.start]) // BLOCKS_PER_EPOCH for s in runs(columns["session"])])


def find_unit_spans(columns: Columns, split_sessions: Collection[str]) -> list[slice]:
    """Return the slice of each unit: one per session, or one per epoch for the sessions in `split_sessions`."""
    is_split = np.zeros(len(columns["session"]), dtype=bool)
    for session in runs(columns["session"]):
        is_split[session] = columns["session"][session.start] in split_sessions
    return runs(columns["session"], np.where(is_split, epoch_numbers(columns), 0))


def find_exclusions(columns: Columns, units: list[slice], regressors: dict[str, Array]) -> dict[str, Array]:
    """Return a mask of the trials in `columns` for each reason not to score a trial."""
    log_rt = np.log(columns["rt"])
    outlier = np.zeros(len(log_rt), dtype=bool)
    for unit in units:
        if len(known := log_rt[unit][~np.isnan(log_rt[unit])]):
            outlier[unit] = np.abs(log_rt[unit] - known.mean()) > _OUTLIER_Z * known.std()
    float_regressors = (values for values in regressors.values() if values.dtype.kind == "f")
    regressor_sum = sum(float_regressors, np.zeros(len(log_rt)))
    return {
        "excluded": is_excluded(columns),
        "warm-up": columns["trial_type"] == WARM_UP,
        "first of a session": starts(columns["session"]),
        "no response or no positive RT": (columns["response"] < 1) | np.isnan(log_rt),
        "ln RT beyond 3 SD": outlier,
        "a regressor is blank": np.isnan(regressor_sum),
    }


def split_trials(
    columns: Columns, units: list[slice], n_regressors: int, reasons: dict[str, Array]
) -> tuple[Array, Array]:
    """Return masks of the training and the held-out trials. A unit too small to fit the response model has neither."""
    usable = ~np.any(list(reasons.values()), axis=0)
    blocks = block_numbers(columns)
    held_out = np.zeros(len(usable), dtype=bool)
    for unit in units:
        position = blocks[unit] - blocks[unit.start]
        if position[-1] + 1 < 3:
            position = np.arange(len(position))
        position_count = int(position[-1]) + 1
        held_out_count = max(1, round(_HELD_OUT_PROPORTION * position_count))
        first_held_out = (position_count - held_out_count) // 2
        held_out[unit] = (position >= first_held_out) & (position < first_held_out + held_out_count)
        training = columns["rt"][unit][usable[unit] & ~held_out[unit]]
        if len(training) <= n_regressors + 3 or np.ptp(training) == 0:
            usable[unit] = False
    return usable & ~held_out, usable & held_out


def skipped_before(columns: Columns) -> Array:
    """Whether the trial numbers jump, within a block, just before each trial.

    Args:
        columns: One subject's tidy columns.

    Returns:
        A boolean for each trial.
    """
    return skips(columns["trial"], starts(block_numbers(columns)))
