"""The scale on which models receive outcomes, the value from which learning starts, and the range of outlying RTs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trialwise.tasks.one_choice.trials import compute_net_outcomes
from trialwise.util.arrays import Array, Columns, starts
from trialwise.util.errors import InputError


def infer_reward_scales(columns: Columns, segment_ids: Array, settings: Any, notes: list[str]) -> dict[str, Any]:
    """Return the settings that are in the outcomes' units. Unless set, all are proportional to the outcomes."""
    net = compute_net_outcomes(columns)
    known = net[~np.isnan(net)]
    if not len(known):
        raise InputError("No trial has an outcome, so there is nothing to learn from. Check the column of rewards.")
    sizes = np.abs(known[known != 0])
    scale = settings.reward_scale or (float(np.quantile(sizes, 0.75, method="higher")) if len(sizes) else 1.0)
    shown = [values[~np.isnan(values)] for name, values in columns.items() if name.startswith("shown_")]
    pair = resolve_outcome_pair(settings, np.unique(np.concatenate([known, *shown])).tolist())
    default_start = float(np.mean(pair)) if pair else float(known.mean()) if known.min() > 0 else 0.0
    start = default_start if settings.initial_value is None else settings.initial_value
    # From one outcome of an option to the next, as its mean may drift.
    repeats = ~starts(segment_ids, columns["choice"], columns.get("cue", segment_ids))
    changes = np.diff(net, prepend=np.nan)[repeats]
    changes = changes[~np.isnan(changes)]
    scatter = max(np.mean(changes**2 / 2) ** 0.5 if len(changes) > 9 else known.std(), 0.01 * scale)
    notes.append(
        f"Outcomes run from {known.min():g} to {known.max():g}. Models see them divided by reward_scale={scale:g}, and "
        f"values start at initial_value={start:.4g}, in the outcomes' own units."
    )
    if sum(pair):
        notes.append(
            f"There are two outcomes, so the built-in models take {default_start:g} as neutral (outcome_pair)."
        )
    return {
        "reward_scale": scale,
        "initial_value": start,
        "observation_sd": settings.observation_sd or float(scatter),
        "outcome_pair": pair,
    }


def resolve_outcome_pair(settings: Any, outcomes: Sequence[float]) -> tuple[float, ...]:
    """Return the setting `outcome_pair`. If unset, it is `outcomes` if they are two and no scale or start is set."""
    if settings.outcome_pair is not None:
        return settings.outcome_pair
    is_inferred = settings.reward_scale is None and settings.initial_value is None
    return tuple(outcomes) if is_inferred and len(outcomes) == 2 else ()


def infer_outlier_rt_range(columns: Columns, settings: Any) -> tuple[float, ...]:
    """Return the setting `outlier_rt_range`. If unset, it is the range of the study's RTs, or empty without any."""
    if settings.outlier_rt_range is not None:
        return settings.outlier_rt_range
    rt = columns.get("rt", np.empty(0))
    rt = rt[~np.isnan(rt)]
    return (float(rt.min()), float(rt.max())) if len(rt) and np.ptp(rt) else ()
