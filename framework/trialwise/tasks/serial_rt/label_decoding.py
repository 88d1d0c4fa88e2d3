"""Decoding of stimuli, key presses and trial types."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from trialwise.ingestion.column_decoding import RT_ROLE, build_timeout_role, find_timeouts, validate_correct_column
from trialwise.ingestion.roles import Role, factorize_columns, factorize_keys
from trialwise.ingestion.table import IGNORED, MISS_CODES, Labels, Table, as_label, is_number
from trialwise.tasks.serial_rt.trials import MAX_STIMULI, PATTERN, RANDOM, UNKNOWN, WARM_UP
from trialwise.util.arrays import Array, Columns, lagged, runs, starts
from trialwise.util.errors import InputError, short_list

COLUMN_ROLES = {
    "response": Role((r".*\.keys",)),
    "rt": RT_ROLE,
    "timeout": build_timeout_role("response", "rt", ["stimulus"]),
}
_TRIAL_TYPES = {
    **dict.fromkeys(("warm-up", "warmup", "warm_up", "warm up", "w", "prac", "practice"), WARM_UP),
    **dict.fromkeys(("random", "rand", "r", "irregular"), RANDOM),
    **dict.fromkeys(("pattern", "pat", "p", "regular", "sequence"), PATTERN),
}
_PUNCTUATION_KEYS = (".", "-")  # Each is a key in some studies, and a missing value in others.
type KeyMap = tuple[str, ...]  # The key of each stimulus.
_COUNTERS = ("press", "press_number", "press_num", "press_no", "attempt", "attempt_number", "response_number")
_FLAGS = ("is_first_response", "first_response", "is_first_press", "first_press", "first_attempt")


def decode_stimuli(table: Table, subjects: Array, stated: Sequence[str], needs_order: bool, notes: list[str]) -> Labels:
    """Return the stimuli, coded from left to right."""
    stimuli = table.labels("stimulus")
    title = table.title("stimulus")
    table.refuse(stimuli.codes < 0, f"the column {title!r} is blank. Fill it in, or leave such rows out with --keep.")
    order = list(dict.fromkeys(map(as_label, stated))) or stimuli.values
    if len(stimuli.values) > MAX_STIMULI or len(order) < 2:
        raise InputError(
            f"The column {title!r} has {len(stimuli.values)} different values. At least 2 are needed, and the limit is "
            f"{MAX_STIMULI} stimuli. Name another with --column stimulus=NAME, or list them with --set stimuli=1,2,3,4."
        )
    for label in stimuli.without(*order).values:
        raise table.error(
            stimuli.first(label), f"the stimulus {label!r} is not in the setting stimuli={','.join(stated)}."
        )
    if not stated:
        _validate_inferred_stimuli(table, subjects, stimuli, needs_order)
    notes.append(f"{len(order)} stimuli, from left to right: {short_list(order, 12)}.")
    return stimuli.recode(order)


def _validate_inferred_stimuli(table: Table, subjects: Array, stimuli: Labels, needs_order: bool) -> None:
    """Reject a stray label, which would change the number of stimuli and so every probability."""
    remedy = "list the stimuli from left to right with --set stimuli=A,B,C"
    rarest = stimuli.values[int(stimuli.counts.argmin())]
    if stimuli.counts.min() < 0.03 * np.median(stimuli.counts) or len(set(map(is_number, stimuli.values))) > 1:
        problem = (
            f"the stimulus {rarest!r} does not fit in with the others ({short_list(stimuli.without(rarest).values)})."
        )
        raise table.error(stimuli.first(rarest), f"{problem} Correct it, or if it is real, {remedy}.")
    for span in (span for span in runs(subjects) if span.stop - span.start > 20 * len(stimuli.values)):
        for code in np.flatnonzero(Labels(stimuli.codes[span], stimuli.values).counts == 0):
            problem = (
                f"subject {subjects[span.start]} never sees the stimulus {stimuli.values[code]!r}, which others do."
            )
            raise table.error(span.start, f"{problem} Code all subjects alike, or if that is so, {remedy}.")
    if needs_order and not is_number(rarest):
        raise InputError(
            f"The stimuli ({short_list(stimuli.values)}) are not numbers, so the distance between them is unknown. "
            f"Either {remedy}, or do without it: --set regressors=repetition,error,post_error,key,practice,fatigue."
        )


def decode_responses(
    table: Table, order: Columns, stimuli: Labels, missed: Sequence[str], notes: list[str]
) -> tuple[Array, Array]:
    """Return the stimulus that each response key denotes (-1 if unknown), and a mask of the errors."""
    if "response" not in table:
        correct = table.numbers("correct")
        table.refuse(
            ~np.isin(correct, (0, 1)) & ~np.isnan(correct), f"the column {table.title('correct')!r} must be 1 or 0."
        )
        notes.append("There is no response column, so errors are learned from and not scored.")
        return np.where(correct == 1, stimuli.codes, -1), correct != 1
    keys = table.labels("response", _PUNCTUATION_KEYS).without(*map(as_label, missed))
    keys = keys.only(~find_timeouts(table, "timeout", IGNORED, keys, notes))
    levels = [starts(order["subject"])]
    for names in (["session"], ["epoch", "block"]):
        levels.append(levels[-1] | starts(levels[0] * 0, *(order[name] for name in names if name in order)))
    segments = _infer_key_maps(stimuli, keys, levels, slice(0, len(table)), None)
    key_maps = Counter(key_map for _, key_map in segments if key_map)
    default = max(key_maps, key=key_maps.__getitem__, default=None) or _infer_key_map(stimuli, keys, slice(None), 1)
    has_stimulus_labels = not keys.without(*MISS_CODES, *_PUNCTUATION_KEYS, *stimuli.values).values
    if not (default or has_stimulus_labels or np.mean(keys.recode(stimuli.values).codes == stimuli.codes) > 0.5):
        raise InputError(
            f"The responses ({short_list(keys.values)}) cannot be matched to the stimuli "
            f"({short_list(stimuli.values)}): not every stimulus has its own key that is pressed most of the time. "
            "Code responses with the stimuli's labels. If the task is not serial-rt, give --task."
        )
    codes = np.empty(len(table), dtype=np.int64)
    users = defaultdict(list)
    for span, key_map in segments:
        key_map = key_map or default or tuple(stimuli.values)
        pressed = Labels(keys.codes[span], keys.values)
        is_whole_subject = levels[0][span.start] and levels[0][span.stop % len(table)]
        subject = order["subject"][span.start] + (
            "" if is_whole_subject else f" (session {order['session'][span.start]})"
        )
        for stray in pressed.only(pressed.codes >= 0).without(*key_map, *MISS_CODES, *_PUNCTUATION_KEYS).values:
            raise table.error(
                span.start + pressed.first(stray),
                f"the response {stray!r} of subject {subject} denotes no stimulus (keys: {short_list(key_map)}). "
                f"Code the keys with the stimuli's labels, or treat it as no response with --set missed={stray}.",
            )
        codes[span] = pressed.recode(key_map).codes
        users[key_map].append(subject)
    for key_map, ids in users.items() if list(users) != [tuple(stimuli.values)] else ():
        pairs = ", ".join(f"{key} is stimulus {value}" for key, value in zip(key_map, stimuli.values, strict=True))
        notes.append(f"Keys{f' of subjects {short_list(dict.fromkeys(ids), 20)}' if len(users) > 1 else ''}: {pairs}.")
    notes.append(f"{np.mean(codes == stimuli.codes):.1%} of responses are correct.")
    validate_correct_column(table, order, codes == stimuli.codes, codes >= 0, notes)
    return codes, codes != stimuli.codes


def _infer_key_maps(
    stimuli: Labels, keys: Labels, levels: list[Array], span: slice, outer: KeyMap | None
) -> list[tuple[slice, KeyMap | None]]:
    """Split `span` into segments with one key map each. `levels` marks the starts of subjects, sessions and blocks."""
    segments = []
    for start, stop in pairwise([*(span.start + np.flatnonzero(levels[0][span])).tolist(), span.stop]):
        part = slice(start, stop)
        key_map = _infer_key_map(stimuli, keys, part, 10) or outer
        is_correct = Labels(keys.codes[part], keys.values).recode(key_map or ()).codes == stimuli.codes[part]
        blocks = np.cumsum(levels[-1][part])
        is_settled = len(levels) == 1 or (np.bincount(blocks, is_correct) >= 0.7 * np.bincount(blocks)).all()
        inner = [(part, key_map)] if is_settled else _infer_key_maps(stimuli, keys, levels[1:], part, key_map)
        segments += inner if len({inner_map for _, inner_map in inner}) > 1 else [(part, inner[0][1])]
    return segments


def _infer_key_map(stimuli: Labels, keys: Labels, span: slice, min_count: int) -> KeyMap | None:
    """Return each stimulus's key, if each has a distinct one with most of its presses, at least `min_count`."""
    shape = len(stimuli.values), len(keys.values) + 1
    counts = np.bincount(stimuli.codes[span] * shape[1] + keys.codes[span] + 1, minlength=shape[0] * shape[1])
    counts = counts.reshape(shape)[:, 1:]
    if (counts.max(axis=1, initial=0) < np.maximum(min_count, counts.sum(axis=1) // 2 + 1)).any():
        return None
    key_map = tuple(keys.values[code] for code in counts.argmax(axis=1))
    return key_map if len(set(key_map)) == len(key_map) else None


def decode_trial_types(table: Table, excluded: Array | None) -> Array:
    """Return the tidy trial types. An `excluded` trial may have any label."""
    if "trial_type" not in table:
        return np.full(len(table), UNKNOWN, dtype=object)
    labels = table.labels("trial_type")
    for value in (labels if excluded is None else labels.only(excluded == 0)).without(*_TRIAL_TYPES).values:
        raise table.error(
            labels.first(value),
            f"the trial type {value!r} is none of warm-up (prac), random (r, irregular) and pattern (p, regular, "
            "sequence). Recode it, or ignore the column with --column trial_type= (nothing after the equals sign).",
        )
    return np.array([_TRIAL_TYPES.get(value, UNKNOWN) for value in (*labels.values, "")], dtype=object)[labels.codes]


def select_first_presses(
    table: Table, filter_columns: Sequence[str], corrections: str | None, notes: list[str]
) -> Table:
    """Drop the later presses of each trial, unless one of `filter_columns` numbers the presses."""
    names = [name for name in (*_COUNTERS, *_FLAGS) if name in table]
    is_filtered = any(table.has_source_name(name, column) for name in names for column in filter_columns)
    if is_filtered or corrections == "keep" or not (names or corrections):
        return table
    records = factorize_keys(table.sheet_numbers, factorize_columns(table, "subject", "session"))
    stimuli = table.labels("stimulus").codes
    is_repeat = ~starts(records, stimuli)
    masks = {}  # The first reason that applies to any row is used.
    for name in names[:1]:
        labels = table.labels(name)
        first = "1" if name in _FLAGS or not labels.values else labels.values[0]
        is_later = labels.without(first).codes >= 0
        is_valid = all(map(is_number, labels.values)) and np.sum(is_repeat & is_later) > 0.9 * is_later.sum()
        masks[f"{name} is not {first}"] = is_later & is_valid
    if corrections == "drop":
        trials = factorize_columns(table, "block", "trial") if "trial" in table else np.arange(len(table))
        masks["they repeat a trial number"] = is_repeat & ~starts(trials)
        masks["they follow an error and have its stimulus"] = is_repeat & lagged(
            _find_errors(table, records), fill=False
        )
    for reason, mask in masks.items():
        if mask.any():
            notes.append(f"{mask.sum()} rows are further key presses and are left out, as {reason}.")
            return table.take(~mask)
    return table


def _find_errors(table: Table, records: Array) -> Array:
    """Return a mask of the responses that are not their stimulus's most frequent key within `records`."""
    if "response" not in table:
        return table.numbers("correct") == 0
    keys = table.labels("response").codes
    cells = factorize_keys(records, table.labels("stimulus").codes)
    counts = np.zeros((cells.max() + 1, keys.max() + 2))
    np.add.at(counts, (cells, keys), 1)
    return (keys >= 0) & (keys != counts.argmax(axis=1)[cells])


def reject_corrections(subjects: Array, stimuli: Array, is_error: Array) -> None:
    """Raise `InputError` if rows appear to correct errors. They would be scored, and learned from as repetitions."""
    is_repeat = ~starts(stimuli)
    follows_error = lagged(is_error, fill=False) & ~starts(subjects)
    if follows_error.sum() >= 10 and is_repeat[follows_error].mean() > 0.9 and is_repeat[~follows_error].mean() < 0.6:
        raise InputError(
            "Nearly every error is followed by a row with the same stimulus, as if the table had a row for each key "
            "press. Leave those out with --set corrections=drop. If they are trials, give --set corrections=keep."
        )
