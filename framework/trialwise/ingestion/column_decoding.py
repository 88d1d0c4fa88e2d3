"""The decoding that all tasks share: misses, timeouts, amounts and reaction times, and the tests of those roles."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from trialwise.ingestion.roles import Misfit, Role, factorize_columns, factorize_keys
from trialwise.ingestion.table import MISS_CODES, Labels, Table, as_label, is_number
from trialwise.util.arrays import Array, Columns, runs, starts
from trialwise.util.errors import InputError, short_list

type ResetEach = Literal["never", "session", "block"]
type RTUnit = Literal["us", "ms", "s"]
_MILLISECONDS = {"us": 0.001, "ms": 1, "s": 1000}
_AMBIGUOUS_CODES = MISS_CODES[MISS_CODES.index("none") :]  # These are also common labels of real options.
_AMOUNT_CODES = [float(code) for code in MISS_CODES if is_number(code) and code not in _AMBIGUOUS_CODES]


def mark_resets(columns: Columns, each: ResetEach) -> Array:
    """Return a mask of the rows of one subject's `columns` on which learning resets."""
    keys = {"never": (), "session": ("session",), "block": ("session", "block")}[each]
    return starts(np.zeros(len(columns["session"])), *(columns[key] for key in keys if key in columns))


def require_reset_column(table: Table, each: ResetEach) -> None:
    if each not in table and each != "never":
        raise InputError(
            f"Setting reset_each={each}: there is no {each} column. Name it with --column {each}=NAME, or choose "
            "another value of reset_each."
        )


def remove_miss_codes(
    table: Table, name: str, labels: Labels, outcomes: Array, is_binary: bool, notes: list[str]
) -> Labels:
    """Return `labels` without those `MISS_CODES` that mark misses. Raise `InputError` on one that is ambiguous.

    `outcomes` codes the event that follows each choice. If `is_binary`, the task has exactly two options.
    """
    for code in (code for code in MISS_CODES if code in labels.values):
        rows = labels.codes == labels.values.index(code)
        other_counts = labels.without(code).counts
        outcome_count = len(np.unique(outcomes[rows & (outcomes >= 0)]))
        is_in_series = is_number(code) and not {str(int(code) - 1), str(int(code) + 1)}.isdisjoint(labels.values)
        if code not in _AMBIGUOUS_CODES and not is_in_series:
            is_miss = True
        elif len(other_counts) < 2:
            is_miss = not outcome_count and not is_number(code)
        elif is_binary:
            is_dead_end = outcome_count < 2 and rows.sum() > 9 and other_counts.min() > 0.03 * len(rows)
            is_only_code = set(labels.without(code).values).isdisjoint(MISS_CODES)
            is_rarest = rows.sum() <= other_counts.min() and (is_only_code or rows.mean() < 0.15)
            is_miss = is_dead_end or is_rarest or not outcome_count or not is_number(code)
        else:
            is_miss = not outcome_count or (outcome_count == 1 and not is_number(code) and rows.mean() < 0.25)
            if not is_miss and not (
                is_in_series and outcome_count > 1 and code[0] != "-" and rows.sum() > 0.3 * other_counts.min()
            ):
                raise table.error(
                    labels.first(code),
                    f"{code!r} in the column {table.title(name)!r} could be an option, or mark a miss. Give "
                    f"--set 'missed={code}' or --set 'options={','.join(labels.values)}'.",
                )
        if is_miss:
            notes.append(f"{name}: {code} marks a miss ({rows.sum()} rows).")
            labels = labels.without(code)
    return labels


def find_timeouts(table: Table, flag_name: str, rt_name: str, choices: Labels, notes: list[str]) -> Array:
    """Return a mask of the rows that the column `flag_name`, or a time of 0 or less in `rt_name`, marks as timeouts.

    An option that almost never has a time, such as no-go, is exempt. So is 0 as the fastest of many anticipations.
    """
    flags = table.flags(flag_name)
    if flags is None and flag_name in table:
        raise InputError(f"The column {table.title(flag_name)!r} must be 1 on timeouts and otherwise 0. Recode it.")
    flags = np.zeros(len(table), dtype=bool) if flags is None else flags
    notes += [f"{table.title(flag_name)} marks {flags.sum()} rows as misses."] if flags.any() else []
    if rt_name not in table:
        return flags
    times = _remove_choice_sign(table.numbers(rt_name, strict=False))
    anticipation_count = np.sum((times > 0) & (times < 0.1 * _compute_median(times[times > 0])))
    lacks_time = (times < 0) | ((times == 0) & (np.sum(times == 0) > anticipation_count))
    codes = choices.codes + 1
    lacks_time &= (codes > 0) & (np.bincount(codes, lacks_time) < 0.9 * np.bincount(codes))[codes]
    if lacks_time.any():
        notes.append(f"{table.title(rt_name)} is 0 or less in {lacks_time.sum()} rows, which are misses.")
    return flags | lacks_time


def _compute_median(values: Array) -> float:
    return float(np.median(values)) if len(values) else np.nan


def _remove_choice_sign(times: Array) -> Array:
    """Return absolute `times` if the negative ones are distributed like the positive ones, as in HDDM's layout."""
    negative = times[times < 0]
    is_signed = len(np.unique(negative)) > 10 and -np.median(negative) > 0.5 * _compute_median(times[times > 0])
    return np.abs(times) if is_signed else times


def read_amounts(table: Table, name: str, used: Array, missed: Sequence[str]) -> Array:
    """Return the column `name` as numbers, with NaN outside the mask `used` and for the codes in `missed`."""
    codes = [label for label in map(as_label, missed) if label not in ("0", "1", "-1")]  # Those are real amounts too.
    used = used & (table.labels(name).recode(codes).codes < 0) if codes else used
    values = np.full(len(table), np.nan)
    values[used] = table.take(used).numbers(name)
    is_code = np.isin(values, _AMOUNT_CODES)
    ordinary = values[~is_code & ~np.isnan(values)]
    if is_code.any() and len(ordinary) and np.ptp(ordinary) > 0:  # Beside one other value, a code is the reward.
        low, high = np.quantile(ordinary, [0.001, 0.999])
        is_outlier = is_code & (np.abs(values - np.clip(values, low, high)) > 3 * max(high - low, abs(high), abs(low)))
        code = f"{values[is_outlier.argmax()]:g}"
        table.refuse(
            is_outlier,
            f"{code} in the column {table.title(name)!r} is far from all its other values, like a missing-value code. "
            f"Confirm that with --set missed={code}. If it is real, change the column's unit.",
        )
    return values


def reject_blank_rewards(table: Table, subjects: Array, complete: Array, rewards: Labels) -> None:
    """Raise `InputError` if a blank appears to mean no reward, in the whole study or for one subject."""
    is_blank = complete & (rewards.codes < 0)
    for span, min_count in (
        ((slice(0, len(table)), 0), *((span, 10) for span in runs(subjects))) if is_blank.any() else ()
    ):
        if (
            is_blank[span].sum() > max(0.05 * complete[span].sum(), min_count)
            and len(set(rewards.codes[span]) - {-1}) < 2
        ):
            raise table.error(
                span.start + int(is_blank[span].argmax()),
                f"the column {table.title('reward')!r} is blank on {is_blank[span].sum()} trials"
                f"{' of this subject' if min_count else ''}, and otherwise has at most one value. "
                "A blank means that the outcome is unknown; write 0 where there was no reward.",
            )


def validate_correct_column(table: Table, order: Columns, is_correct: Array, is_known: Array, notes: list[str]) -> None:
    """Compare the column `correct` with `is_correct`. A few rows may differ, such as slow responses."""
    if (flags := table.flags("correct")) is None:
        return
    differs = is_known & (table.labels("correct").codes >= 0) & (flags != is_correct)
    for span in runs(order["subject"], order["session"]) if differs.any() else ():
        if differs[span].sum() > max(0.05 * is_known[span].sum(), 2):
            raise table.error(
                span.start + int(differs[span].argmax()),
                f"{table.title('correct')!r} contradicts the response here, and in {differs[span].sum()} rows of this "
                f"session of subject {order['subject'][span.start]}. Check their coding, or ignore it with "
                "--column correct=",
            )
    exceptions = f", except in {differs.sum()} rows" if differs.any() else ""
    notes.append(f"{table.title('correct')} agrees with the responses{exceptions}.")


def has_reaction_times(table: Table) -> bool:
    return "rt" in table or ("onset" in table and "response_time" in table)


def read_reaction_times(
    table: Table, order: Columns, answered: Array, unit: str | None, missed: Sequence[str], notes: list[str]
) -> Array:
    """Return milliseconds, with NaN outside the mask `answered` and for a time that is not positive."""
    if "rt" in table:
        recorded = read_amounts(table, "rt", answered, missed)
        times = _remove_choice_sign(recorded)
        notes += [] if times is recorded else [f"The sign of {table.title('rt')} codes the choice, and is ignored."]
    else:
        stop, start = (read_amounts(table, name, answered, missed) for name in ("response_time", "onset"))
        times = np.round(stop - start, 9)
        notes.append(f"Reaction times are {table.title('response_time')} less {table.title('onset')}.")
        if np.mean(times < 0) > 0.2:
            raise InputError(
                f"{table.title('response_time')!r} is mostly before {table.title('onset')!r}, so they are not on one "
                f"clock. If it is the reaction time itself, give --column rt={table.title('response_time')}."
            )
    times[~(times > 0)] = np.nan
    median = _compute_median(times[times > 0])
    if unit is None and not np.isnan(median):
        sessions = starts(order["subject"], order["session"]).cumsum()
        medians = pd.Series(times).groupby(sessions).median()[lambda _: np.bincount(sessions, times > 0)[1:] >= 10]
        if 20 <= median < 100 or median > 20_000 or medians.max() > 100 * medians.min():
            extremes = (
                order["subject"][np.argmax(sessions == s)] for s in medians.sort_values().index[[0, -1][: len(medians)]]
            )
            raise InputError(
                f"The unit of {table.title('rt')!r} is unclear: its median is {median:g}, and ranges from "
                f"{medians.min():g} to {medians.max():g} between sessions (subjects {short_list(extremes)}). Use one "
                "unit for the whole study, and give it with --set rt_unit=s, ms or us."
            )
    source = "as set" if unit else "going by their size"
    unit = unit or ("s" if median < 20 else "ms")
    notes.append(f"Reaction times are in {'seconds' if unit == 's' else unit}, {source}.")
    if unit != "ms":
        times = np.round(times * _MILLISECONDS[unit], 9)
        times[times == 0] = np.nan
    return times


def find_label_components(labels: Labels, context_ids: Array) -> Array:
    """Return each label's connected-component index. Two labels are adjacent if they share a `context_ids` value."""
    from scipy.sparse import csgraph, csr_array

    rows = labels.codes >= 0
    shape = context_ids.max() + 1, len(labels.values)
    incidence = csr_array((np.ones(rows.sum()), (context_ids[rows], labels.codes[rows])), shape)
    return csgraph.connected_components(incidence.T @ incidence, directed=False)[1]


def check_not_total(table: Table, name: str) -> Misfit | None:
    """Fail a running total: it has many values, yet changes little between trials, even when the choice changes."""
    values = pd.Series(table.numbers(name, strict=False))
    if values.nunique() <= 5:
        return None
    groups = values.groupby(factorize_columns(table, "subject", "session", "block"))
    is_switch = starts(factorize_columns(table, "choice", "action2"))
    steps = groups.diff()[is_switch | (is_switch.sum() < 20)].dropna() ** 2
    # The largest steps are trimmed, because a total may restart at boundaries that no column marks.
    is_smooth = 0 < steps[steps <= steps.quantile(0.95)].mean() < 0.2 * (values - groups.transform("mean")).var()
    return Misfit("it looks like a running total") if is_smooth else None


def _check_duration(table: Table, name: str) -> Misfit | None:
    times = table.numbers(name, strict=False)
    records = factorize_columns(table, "subject", "session")[times > 0]
    rise_counts = np.bincount(records[1:], np.diff(times[times > 0]) > 0)
    if (rise_counts > np.maximum(0.9 * np.bincount(records[1:]), 18)).any():
        return Misfit("it only rises, like a clock (for clock times, name the columns onset and response_time)")
    return None


def _check_rt_guess(table: Table, name: str) -> Misfit | None:
    times = table.numbers(name, strict=False)
    return (
        Misfit("it holds few distinct times") if len(np.unique(times[times > 0])) < min(len(table) / 10, 20) else None
    )


def _check_timeout(
    table: Table, name: str, choice_name: str, rt_name: str, context_names: Sequence[str]
) -> Misfit | None:
    """Require flagged trials to lack a choice, an outcome or a time, or at least not to be defined by their events."""
    if (flags := table.flags(name)) is None:
        return Misfit("it holds values other than true and false")
    choices = table.labels(choice_name) if choice_name in table else Labels(np.zeros(len(table), dtype=int), ["any"])
    outcomes = table.labels("reward").codes if "reward" in table else choices.codes
    flagged = flags & (choices.codes >= 0) & (outcomes >= 0)
    has_one_outcome = "reward" in table and len(np.unique(outcomes[flagged])) == 1
    options = choices.only(~flags).values
    has_miss_codes = len(options) > 1 and set(choices.only(flagged).values) <= set(MISS_CODES) - set(options)
    if not flagged.any() or (has_miss_codes and (has_one_outcome or choice_name != "choice")):
        return None
    if rt_name in table:
        times = table.numbers(rt_name, strict=False)
        is_timely = (times > 0) & (times <= np.fmax.reduce(times[~flags], initial=0))
        controls = is_timely[~flags & np.isin(choices.codes, choices.codes[flagged])]
        if is_timely[flagged].mean() < 0.1 and 2 * controls.sum() > len(controls):
            return None
    events = factorize_keys(choices.codes, outcomes, factorize_columns(table, *context_names))
    if (np.bincount(events, flags) / np.bincount(events))[events[flagged]].mean() > 0.6:
        has_default_outcome = has_one_outcome and len(set(outcomes[~flags]) - {-1}) > 1
        return Misfit("the choice and the outcome determine it", is_ambiguous=has_default_outcome)
    if table.has_source_name(name, name) or has_one_outcome:
        return None
    return Misfit("the trials that it flags have responses and outcomes")


def build_timeout_role(choice_name: str, rt_name: str, context_names: Sequence[str], suffix: str = "") -> Role:
    """Return the role of a column that flags timeouts of the column `choice_name`, whose times are in `rt_name`.

    `context_names` are the columns of the trial's other events, such as its stimulus.
    """
    pattern = rf"(timeout|timedout|istimeout|tooslow|missed|miss|noresponse){suffix}"
    return Role(
        (pattern,), partial(_check_timeout, choice_name=choice_name, rt_name=rt_name, context_names=context_names)
    )


RT_ROLE = Role(("reactiontime", "responsetime", r".*\.rt"), _check_duration, _check_rt_guess)
