"""Checks of a decoded study: no trial occurs twice, and no evidence on trial order or on resets is ignored."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from trialwise.ingestion.roles import RUN, factorize_columns, factorize_keys
from trialwise.ingestion.table import Table
from trialwise.ingestion.trial_order import TIME_TITLE, read_times
from trialwise.util.arrays import Array, Columns, runs, starts
from trialwise.util.errors import InputError, short_list

_MIN_FILE_ROWS = 40
_MIN_PASTED_ROWS = 20
_MAX_ACCIDENTAL_COPIES = 3  # More identical records than this are assumed to be deliberate.
_ORDER_TITLE = re.compile(
    rf"(?!.*(left|remain|thisindex))(.*({TIME_TITLE.pattern}|trial|thisn).*|t|iter\w*|order|counter)", re.I
)


def hash_rows(columns: list[Array], row_count: int) -> Array:
    """Return a float for each row that is equal for rows with equal values in the numeric `columns`."""
    numeric = (values for values in columns if values.dtype.kind in "fiub")
    return sum(
        (np.where(np.isnan(values), -0.7, values) * np.pi**-i for i, values in enumerate(numeric)), np.zeros(row_count)
    )


def reject_copied_files(table: Table, subjects: Array, rows: Array, responses: Array, has_ids: bool) -> list[str]:
    """Raise `InputError` if a file repeats the first trials of another. Return notes on duplicates that are allowed.

    `rows` and `responses` are hashes of all tidy columns and of the subject's own behaviour.
    """
    spans_by_prefix = defaultdict(list)
    for span in (span for span in runs(subjects, table.sheet_numbers) if span.stop - span.start >= _MIN_FILE_ROWS):
        spans_by_prefix[rows[span][:_MIN_FILE_ROWS].tobytes()].append(span)
    notes = []
    for spans in (spans for spans in spans_by_prefix.values() if len(spans) > 1):
        length = min(span.stop - span.start for span in spans)
        first, second = (rows[span][:length] for span in spans[:2])
        if (first == second).all() and _compute_surprisal(responses[spans[0]][:length]) > 10:
            ids = [subjects[span.start] for span in spans]
            if not (has_ids and len(set(ids)) == len(ids)) and len(spans) <= _MAX_ACCIDENTAL_COPIES:
                files = (
                    f"{table.sheets[table.sheet_numbers[s.start]].name} (subject {subjects[s.start]})" for s in spans
                )
                raise InputError(f"{' and '.join(files)} hold the same trials, which would count twice. Move the copy.")
            notes.append(f"The subjects {short_list(ids)} have the very same trials, and each of them counts.")
    return notes


def reject_pasted_rows(table: Table, subjects: Array, sessions: Array, rows: Array, responses: Array) -> None:
    """Raise `InputError` if a session's first trials, or a subject's last, recur among that subject's trials."""
    for span in (span for span in runs(subjects) if span.stop - span.start >= 2 * _MIN_PASTED_ROWS):
        for anchor in (*np.flatnonzero(starts(sessions[span])).tolist(), span.stop - span.start - _MIN_PASTED_ROWS):
            if repeat := _find_repeat(rows[span], responses[span], anchor):
                original, copy, length = repeat
                raise table.error(
                    span.start + copy,
                    f"these {length} trials of subject {subjects[span.start]} repeat those from "
                    f"{table.place(span.start + original)}, and would count twice. Remove the copy. If they really are "
                    "identical, give --set check_repeats=false.",
                )


def _find_repeat(rows: Array, responses: Array, anchor: int) -> tuple[int, int, int] | None:
    """Return the start of an improbable repeated segment around `anchor`, the start of its copy, and its length."""
    indices = np.flatnonzero(rows[: len(rows) - _MIN_PASTED_ROWS + 1] == rows[anchor])
    indices = indices[(np.abs(indices - anchor) >= _MIN_PASTED_ROWS) & (anchor + _MIN_PASTED_ROWS <= len(rows))]
    for step in range(1, _MIN_PASTED_ROWS):
        if not len(indices):
            return None
        indices = indices[rows[indices + step] == rows[anchor + step]]
    for index in indices[:8].tolist():
        shift = abs(index - anchor)
        mismatches = np.concatenate([[-1], np.flatnonzero(rows[:-shift] != rows[shift:]), [len(rows) - shift]])
        start = int(mismatches[mismatches < min(index, anchor)][-1] + 1)
        stop = int(min(mismatches[mismatches > min(index, anchor)][0], start + shift))
        if _compute_surprisal(rows[start:stop]) > 22 and _compute_surprisal(responses[start:stop]) > 10:
            return start, start + shift, stop - start
    return None


def _compute_surprisal(values: Array) -> float:
    """Return the surprisal of `values` in bits under a first-order Markov chain that is fitted to them."""
    codes = factorize_keys(values)
    if codes.max() >= max(len(values) / 3, 8):
        return np.inf
    pairs = factorize_keys(codes[:-1], codes[1:])
    return float(-np.log2(np.bincount(pairs)[pairs] / np.bincount(codes[:-1])[codes[:-1]]).sum())


def reject_conflicting_order(table: Table, titles: Sequence[str]) -> None:
    """Raise `InputError` if one of the unused `titles` is a counter or a clock that orders the rows differently."""
    for title in filter(_ORDER_TITLE.fullmatch, titles):
        values = read_times(table, title)
        rows = np.flatnonzero(~np.isnan(values))
        records = factorize_keys(
            table.sheet_numbers, factorize_columns(table, "subject", "session", RUN, "epoch", "block")
        )[rows]
        is_reversed = (np.diff(values[rows]) < 0) & (np.diff(records) == 0)
        order = np.lexsort([values[rows], records])
        gaps = np.diff(values[rows][order])[np.diff(records[order]) == 0]
        # Sorted times of successive trials are evenly spaced. Sorted durations and labels have many tiny gaps.
        if is_reversed.any() and len(gaps) >= 20 and np.quantile(gaps, 0.1) > 0.4 * np.median(gaps):
            raise table.error(
                rows[is_reversed.argmax() + 1],
                f"the unused column {title!r} gives another order of the trials. Sort by it with --column "
                f"'trial={title}', or confirm the present order with --column "
                f"'trial={table.title('trial') if 'trial' in table else ''}'",
            )


def reject_undeclared_resets(table: Table, columns: Columns, choice_name: str, titles: Sequence[str]) -> None:
    """Raise `InputError` if the repetition of choices falls to chance at the boundaries of blocks.

    The blocks are the `block` column, and any of the unused `titles` whose values each form one run of trials.
    """
    from scipy.special import bdtr

    choices = pd.Series(columns[choice_name])
    sessions = starts(columns["subject"], columns["session"]).cumsum()
    contexts = factorize_keys(sessions, *(columns[name] for name in columns if re.fullmatch(r"cue|offered_\d+", name)))
    contexts = np.where(choices >= 0, contexts, np.nan)
    previous = choices.groupby(contexts).shift()
    is_repeat = (choices == previous)[previous.notna()]
    chance = (
        choices.groupby([contexts, choices]).transform("size") / choices.groupby(contexts).transform("size")
    ).mean()
    for title in ["block"] * ("block" in columns) + list(titles):
        codes = columns["block"] if title == "block" else factorize_keys(table.cells(title))
        blocks = pd.Series(starts(sessions, codes).cumsum())
        if title != "block" and blocks.max() > min(factorize_keys(sessions, codes).max() + 1, len(blocks) / 4):
            continue
        is_boundary = (blocks != blocks.groupby(contexts).shift())[previous.notna()]
        across = is_repeat[is_boundary]
        within = is_repeat[~is_boundary].mean()
        is_at_chance = (title == "block" or across.mean() > chance / 2) and across.mean() < (within + chance) / 2
        if is_at_chance and bdtr(across.sum(), len(across), within) < 0.001:
            raise InputError(
                f"Choices are repeated on {within:.0%} of trials within a {table.title(title)!r}, but on "
                f"{across.mean():.0%} across its boundaries, as if each had new stimuli. If so, give "
                f"{'' if title == 'block' else f'--column block={title} '}--set reset_each=block. "
                "If learning carries over, give --set reset_each=session or never."
            )
