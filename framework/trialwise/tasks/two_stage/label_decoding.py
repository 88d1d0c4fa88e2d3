"""Decoding of actions, states and rewards, from one row per trial or per stage."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise.ingestion import column_decoding
from trialwise.ingestion.roles import Role, factorize_columns, factorize_keys
from trialwise.ingestion.table import IGNORED, MISS_CODES, Labels, Table, as_label, is_number
from trialwise.util.arrays import Array, runs, starts
from trialwise.util.errors import InputError, short_list

_FOUR_OPTIONS = ["1", "2", "3", "4"]
_TIME = "(rt|reactiontime|responsetime|latency)"
_STAGES = {
    "1": "(stage|step|level|choice|action|s)?(1|first)(stage|step)?",
    "2": "(stage|step|level|choice|action|s)?(2|second)(stage|step)?",
}
COLUMN_ROLES = {
    "action1": Role(("choice1",)),
    "state": Role(("finalstate", "state2")),
    "action2": Role(("choice2",)),
    "reward": Role((), column_decoding.check_not_total),
    "transition": Role(("transitiontype", "iscommon")),
    "timeout": column_decoding.build_timeout_role("action2", "rt2", ["action1", "state"]),
    **{
        f"timeout{n}": column_decoding.build_timeout_role(f"action{n}", f"rt{n}", ["action1", "state"], stage)
        for n, stage in _STAGES.items()
    },
    **{
        f"rt{n}": Role(
            (rf"({_TIME}\.?{stage}|{stage}\.?{_TIME})(ms|s)?",), guess_test=column_decoding.RT_ROLE.guess_test
        )
        for n, stage in _STAGES.items()
    },
}
_STAGE_NAMES = ("stage", "trial_stage", "step", "level")
_RESPONSE_NAMES = ("response", "choice", "action", "key_press", "key", "resp")


def decode_choices(
    table: Table, subjects: Array, segment_ids: Array, missed: Sequence[str], notes: list[str]
) -> tuple[Array, Labels, Array]:
    """Return the first actions, the states before they are oriented as S1 and S2, and the second actions.

    A miss is -1. Learning resets in each of the `segment_ids`, so each may have its own labels.
    """
    missed = list(map(as_label, missed))
    first, second = (table.labels(name).without(*missed) for name in ("action1", "action2"))
    timeout1 = column_decoding.find_timeouts(table, "timeout1", "rt1", first, notes)
    timeout2 = column_decoding.find_timeouts(table, "timeout2", "rt2", second, notes)
    # A flag for the whole trial applies to the first stage too, unless the second alone is marked as missed.
    flags = column_decoding.find_timeouts(table, "timeout", IGNORED, second, notes)
    timeout1 |= flags & ~timeout2 & (second.without(*MISS_CODES).codes >= 0)
    second = second.only(~(timeout1 | timeout2 | flags))

    def decode_pair(name: str, labels: Labels, contexts: Array, outcomes: Array) -> Labels:
        return _reduce_to_pair(table, subjects, contexts, name, labels, outcomes, notes)

    first = decode_pair("action1", first.only(~timeout1), segment_ids, second.codes)
    options = second.without(*MISS_CODES)
    codes = options.recode(_FOUR_OPTIONS).codes
    has_four_options = set(options.values) <= set(_FOUR_OPTIONS) and (codes >= 2).any()
    if "state" in table:
        state = decode_pair("state", table.labels("state").without(*missed).only(~timeout1), segment_ids, second.codes)
    elif has_four_options and np.isin(codes, (0, 1)).any():
        state = Labels(np.where(codes < 0, -1, codes // 2), ["1-2", "3-4"])
    else:
        raise InputError(
            f"{table.sheets[0].name} has no column 'state', so {table.title('action2')!r} must be coded 1-4 (1 and 2 "
            f"in one state, 3 and 4 in the other), but it holds {short_list(options.values)}. Correct it, or name the "
            "state's column with --column state=NAME."
        )
    if has_four_options and len(np.unique((codes // 2 == state.codes)[(codes >= 0) & (state.codes >= 0)])) < 2:
        second = Labels(np.where(codes < 0, -1, codes % 2), ["1 or 3", "2 or 4"])
    else:
        second = second.only(state.codes >= 0) if len(options.values) > 2 else second
        second = decode_pair(
            "action2", second, 2 * segment_ids + np.maximum(state.codes, 0), table.labels("reward").codes
        )
    actions = {"action1": _complete_pair(first, second), "action2": _complete_pair(second, first)}
    for name, labels in actions.items():
        notes.append(f"{name}: {', '.join(f'{v} is {side}' for v, side in zip(labels.as_typed, 'LR', strict=False))}.")
    return actions["action1"].codes, state, actions["action2"].codes


def _merge_pairs(labels: Labels, contexts: Array) -> Labels | None:
    """If `labels` form pairs that never share one of the `contexts`, recode them as the lower and higher of a pair."""
    components = column_decoding.find_label_components(labels, contexts) if 4 <= len(labels.values) <= 200 else [0]
    if (np.bincount(components) != 2).any():
        return None
    is_higher = np.array([component in components[:index] for index, component in enumerate(components)])
    names = [" or ".join(np.array(labels.as_typed)[is_higher == side]) for side in (False, True)]
    return Labels(np.append(is_higher, -1)[labels.codes], names)


def _reduce_to_pair(
    table: Table, subjects: Array, contexts: Array, name: str, labels: Labels, outcomes: Array, notes: list[str]
) -> Labels:
    """Return at most two labels, by removing the codes of misses and merging the pairs of different `contexts`."""
    if merged := _merge_pairs(labels, contexts):
        return merged
    options = column_decoding.remove_miss_codes(table, name, labels, outcomes, True, notes)
    for code in filter(is_number, labels.without(*options.values).values):
        for span in runs(subjects):
            counts = Labels(labels.codes[span], labels.values).counts
            if np.count_nonzero(counts) == 2 and counts[labels.values.index(code)] > max(0.2 * counts.sum(), 5):
                raise table.error(
                    span.start,
                    f"{code!r} in the column {table.title(name)!r} seems to mark a miss, but for subject "
                    f"{subjects[span.start]} it is one of only two labels, as if they were coded differently. "
                    f"Recode them, or confirm the miss with --set missed={code}.",
                )
    if len((options := _merge_pairs(options, contexts) or options).values) > 2:
        raise table.error(
            options.first(rarest := options.values[int(options.counts.argmin())]),
            f"the column {table.title(name)!r} has a third label, {rarest!r} (it holds {short_list(options.values)}), "
            "but the task has two. Correct it, or name the label that marks a miss with --set missed=LABEL. "
            "If each session or block has its own stimuli, give --set reset_each=session or block.",
        )
    return options


def _complete_pair(labels: Labels, other_stage: Labels) -> Labels:
    """If `labels` has only one key, return it as a member of the pair that it belongs to."""
    pairs = (pair for pair in (other_stage.values, ["l", "r"], ["left", "right"]) if len(pair) == 2)
    return labels.recode(next((pair for pair in pairs if labels.values in ([pair[0]], [pair[1]])), labels.values))


def decode_rewards(
    table: Table, subjects: Array, complete: Array, settings: Any, notes: list[str]
) -> tuple[Array, tuple[float, ...]]:
    """Return rewards from 0 to 1, or -1 where unknown; and for graded rewards, the range that was mapped to 0 to 1.

    Only the `complete` trials are read, because logs often fill in a reward on the others.
    """
    labels = table.labels("reward").only(complete)
    for code in (*(code for code in MISS_CODES if not is_number(code)), *map(as_label, settings.missed)):
        labels = labels.without(code) if code in labels.values and labels.values[2:] and code != "0" else labels
    values = labels.values
    title = table.title("reward")
    is_numeric = all(map(is_number, values))
    # With three values, or with two that make up nearly all rows, the others could be errors or codes.
    if settings.reward_range or (
        is_numeric and values[3:] and np.sort(labels.counts)[-2:].sum() < 0.9 * labels.counts.sum()
    ):
        amounts = column_decoding.read_amounts(table, "reward", complete, settings.missed)
        low, high = settings.reward_range or (float(np.nanmin(amounts)), float(np.nanmax(amounts)))
        table.refuse((amounts < low) | (amounts > high), f"the reward lies outside reward_range={low:g},{high:g}.")
        notes.append(f"reward: graded, with {low:g} to {high:g} mapped to 0 to 1 (reward_range).")
        return np.nan_to_num((amounts - low) / (high - low), nan=-1), (low, high)
    if len(values) > 2:
        raise table.error(
            labels.first(rarest := values[int(labels.counts.argmin())]),
            f"the column {title!r} has a third value, {rarest!r} (it holds {short_list(values)}). Correct it, or name "
            "the value that marks a missing reward with --set missed=VALUE. If rewards are graded, give their range, "
            "as in --set reward_range=-1,1.",
        )
    column_decoding.reject_blank_rewards(table, subjects, complete, labels)
    positive = [value for value in values if is_numeric and float(value) > 0]
    rewarded = positive if settings.rewarded is None else [as_label(settings.rewarded)]
    if len(set(rewarded) & set(values)) != 1 and (len(values) == 2 or not (is_numeric or rewarded)):
        raise InputError(
            f"{table.sheets[0].name}: the column {title!r} holds {short_list(values)}. "
            "Name the one that is the reward with --set rewarded=VALUE."
        )
    notes.append(f"reward: {short_list(rewarded) or 'no value'} is a reward.")
    return np.array([*(int(value in rewarded) for value in values), -1])[labels.codes], ()


def read_stage_numbers(table: Table) -> Array | None:
    """Return 1 or 2 for each row, or 0 for another screen; or None if `table` does not have one row per stage."""
    name = next(filter(table.__contains__, _STAGE_NAMES), None)
    if name is None or "action1" in table or not any(map(table.__contains__, _RESPONSE_NAMES)):
        return None
    labels = table.labels(name)
    numbers = [
        re.sub("stage|step|level|choice|[ _-]", "", v).replace("first", "1").replace("second", "2")
        for v in labels.values
    ]
    stages = Labels(labels.codes, numbers).recode(["1", "2"] if "2" in numbers else ["0", "1"]).codes + 1
    has_stages = {1, 2} <= set(np.unique(stages)) and ("state" in table or starts(stages[stages > 0]).mean() > 0.5)
    return stages if has_stages else None


def join_stages(table: Table, stages: Array, notes: list[str]) -> Table:
    """Return the first-stage rows, with the events of the rows up to the next first stage as further columns."""
    is_second = stages == 2
    records = factorize_keys(table.sheet_numbers, factorize_columns(table, "subject", "session", "block"))
    keys = factorize_keys(records, factorize_columns(table, "trial"))
    is_numbered = "trial" in table and np.isin(keys[is_second], keys[stages == 1]).mean() > 0.9
    keys = keys if is_numbered else records
    order = (
        np.lexsort([stages, keys]) if is_numbered and starts(stages[stages > 0]).mean() < 0.5 else np.arange(len(table))
    )
    latest = np.maximum.accumulate(np.where(stages[order] == 1, np.arange(len(order)), -1))
    first_rows = np.where(latest < 0, -1, order[latest])[np.argsort(order)]  # The first-stage row of each row's trial.
    is_orphan = (
        (first_rows < 0) | (keys != keys[first_rows]) | pd.Index(np.where(is_second, first_rows, -1)).duplicated()
    )
    table.refuse(is_second & is_orphan, "this second stage follows no first stage. Add that row, or remove this one.")
    is_later = (first_rows >= 0) & (stages != 1) & (table.sheet_numbers == table.sheet_numbers[first_rows])
    response = next(filter(table.__contains__, _RESPONSE_NAMES))

    def gather_cells(name: str, mask: Array) -> Array:
        cells = np.full(len(table), None)
        rows = np.flatnonzero(mask & (table.labels(name).codes >= 0))[::-1]  # The earliest row is written last.
        cells[first_rows[rows]] = table.cells(name)[rows]
        return cells

    columns = {"action1": table.cells(response), "action2": gather_cells(response, is_second)}
    columns |= {name: gather_cells(name, is_second) for name in ["state"] if name in table}
    for name in filter(table.__contains__, ("reward", "transition")):
        columns[name] = (
            gather_cells(name, is_later) if (table.labels(name).codes[is_later] >= 0).any() else table.cells(name)
        )
    for name in filter(table.__contains__, ("rt", "timeout")):
        columns |= {f"{name}1": table.cells(name), f"{name}2": gather_cells(name, is_second)}
    for name, cells in columns.items():
        table = table.with_column(table.title(name), cells)
    screens = f" {np.sum(stages == 0)} rows of other screens are left out." if (stages == 0).any() else ""
    notes.append(
        f"Each trial's two stages are joined, and {table.title(response)} is its action1 and action2.{screens}"
    )
    return table.renamed({"timeout": IGNORED}).take(stages == 1)
