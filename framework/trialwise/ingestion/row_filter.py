"""Selection of rows: the user's filters, and the removal of practice, summaries and other screens."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from trialwise.ingestion import formats
from trialwise.ingestion.roles import PRACTICE, RUN, factorize_columns, factorize_keys
from trialwise.ingestion.sheet import normalise_column_name
from trialwise.ingestion.table import Table, as_label
from trialwise.ingestion.task_decoder import TaskDecoder
from trialwise.util.arrays import Array
from trialwise.util.errors import InputError, format_count, short_list
from trialwise.util.text import as_text

_SUMMARIES = ("mean", "average", "avg", "total", "sum", "median", "sd", "std", "stdev", "sem", "count", "grand total")
_PHASE_TITLE = re.compile(r".*(phase|part|section|stage|condition|task|block|session|type|mode)(name|type|label|id)?")


@dataclass(frozen=True)
class RowFilter:
    """Each field maps a column to a value, or to a list of alternative values."""

    keep: Mapping[str, Any] = field(default_factory=dict)
    exclude: Mapping[str, Any] = field(default_factory=dict)
    drop: Mapping[str, Any] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        return [*self.keep, *self.exclude, *self.drop]

    def select_rows(self, table: Table, task: TaskDecoder, notes: list[str]) -> tuple[Array, Array]:
        """Return masks of the rows of `table` that are retained, and of those that are not scored."""
        retained = np.ones(len(table), dtype=bool)
        excluded = np.zeros(len(table), dtype=bool)

        def drop_rows(mask: Array, reason: str) -> None:
            subjects = table.names("subject").only(retained)
            notes.append(f"{np.sum(mask & retained)} rows are left out, as {reason}.")
            retained[mask] = False
            if removed := subjects.without(*subjects.only(retained).values).values:
                notes[-1] += f" That is every row of the subjects {short_list(removed, 20)}."

        for name, values in self.drop.items():
            drop_rows(_match_rows(table, name, values), f"{name} is {short_list(_as_list(values))}")
        matches = {name: _match_rows(table, name, values) for name, values in self.keep.items()}
        selected = np.all([retained, *matches.values()], axis=0)
        if not selected.any():
            raise InputError("No row meets all the conditions of --keep and --drop together.")
        reasons = {name: f"{name} is not {short_list(_as_list(values))}" for name, values in self.keep.items()}
        for name, mask in matches.items():
            dropped = ~mask & ~_find_interior_trials(table, task, name, selected, ~mask & retained, self.keep)
            if dropped.any() or mask.all():
                drop_rows(dropped, reasons[name])
        for name, mask in matches.items():
            if (unscored := ~mask & retained).any():
                excluded |= unscored
                notes.append(
                    f"{format_count(unscored.sum(), 'trial')} where {reasons[name]} lie among the others, so models "
                    "learn from them but are not scored on them. To remove them altogether, use --drop."
                )
        for name, values in self.exclude.items():
            excluded |= (mask := _match_rows(table, name, values))
            notes.append(
                f"{np.sum(mask & retained)} rows are learned from but not scored, "
                f"as {name} is {short_list(_as_list(values))}."
            )
        return retained, excluded


def _as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | set | range) else [values]


def _match_rows(table: Table, name: str, values: Any) -> Array:
    """Return a mask of the rows where the column `name` has one of `values`."""
    column = table.names(name)
    requested = set(map(as_text, _as_list(values)))
    # An id that exists matches exactly, because 7 and 007 are two subjects.
    exact = requested & set(column.values) if np.array_equal(column.codes, table.names("subject").codes) else set()
    labels = set(map(as_label, requested - exact))
    mask = np.array([value in exact or as_label(value) in labels for value in (*column.values, "")])[column.codes]
    if not mask.any():
        raise InputError(
            f"No row has {name}={short_list(_as_list(values))}. That column holds {short_list(column.values, 12)}."
        )
    return mask


def _find_interior_trials(
    table: Table, task: TaskDecoder, name: str, selected: Array, rejected: Array, keep: Mapping[str, Any]
) -> Array:
    """Return the `rejected` rows that are trials, and whose value of `name` occurs amid `selected` rows of a session.

    A value marks non-trial rows if over 20% of its rows duplicate a trial number, or over 90% repeat a trial.
    """
    records = factorize_columns(table, "subject", "session")
    counters = [table.untracked.numbers(counter, strict=False) for counter in (RUN, *task.counters) if counter in table]
    times = pd.Series(np.arange(len(table)))
    times = times.groupby([records, *counters], dropna=False).ngroup() if "trial" in table else times
    is_duplicate = times.isin(times[selected]).to_numpy()
    first, last = (times.where(selected).groupby(records).transform(end).to_numpy() for end in ("min", "max"))
    opening = table.labels(task.required[0]).codes  # The event with which every trial begins.
    is_filtered_on_opening = any(table.has_source_name(task.required[0], table.title(column)) for column in keep)
    is_trial = (opening >= 0) & (is_filtered_on_opening | np.isin(opening, opening[selected]))
    is_trial &= ~np.isnan([last, *counters]).any(axis=0) & ~is_duplicate
    codes = factorize_columns(table, name)
    row_counts, trial_counts, interior_counts, duplicate_counts, repeat_counts = (
        np.bincount(codes, mask & rejected)
        for mask in (
            rejected,
            is_trial,
            is_trial & (times > first) & (times < last),
            is_duplicate,
            is_trial & task.repeats_a_trial(table),
        )
    )
    is_interior = (interior_counts > 0) & (duplicate_counts <= 0.2 * row_counts) & (repeat_counts <= 0.9 * trial_counts)
    return rejected & is_trial & is_interior[codes]


def drop_non_trials(table: Table, task: TaskDecoder, filter_columns: Collection[str], notes: list[str]) -> Table:
    """Return `table` without its non-trial rows. The task's columns and the `filter_columns` never mark practice."""

    def drop_rows(table: Table, mask: Array, reason: str) -> Table:
        if not mask.any() or mask.all():
            return table
        notes.append(
            f"{format_count(mask.sum(), 'row')} left out, {reason}, from {table.place(int(mask.argmax()))} on."
        )
        return table.take(~mask)

    def find_blank_rows(names: list[str]) -> Array:
        return np.all([table.labels(name).codes < 0 for name in names], axis=0) & np.full(len(table), bool(names))

    for title in table.shared_titles[:1]:
        labels = table.untracked.renamed({title: title}).labels(title)
        rare = [
            v
            for v, count in zip(labels.values, labels.counts, strict=True)
            if v in _SUMMARIES and count <= len(table.sheets)
        ]
        table = drop_rows(table, labels.recode(rare).codes >= 0, "as summaries")
    events = [name for name in task.required if name in table]
    counters = [name for name in task.counters if name in table]
    if counters and task.required[0] in table and (is_blank := find_blank_rows(events[:1])).any():
        is_blank &= table.untracked.labels(counters[-1]).codes < 0
        table = drop_rows(table, is_blank, f"with no {table.title(events[0])} and no number")
    if "trial" not in table and (formats.is_jspsych(table) or formats.is_bids_events(table)):
        specific = [name for name in events if table.title(name) not in formats.JSPSYCH_COLUMNS]
        table = drop_rows(table, find_blank_rows(specific or events[:1]), "as other screens or events")
    exempt = {normalise_column_name(table.title(name)) for name in (*filter_columns, *task.required, *task.optional)}
    for title in table.shared_titles:
        if normalise_column_name(title) not in exempt and table.title(title) == title:
            mask = _find_practice(table.untracked, title, notes)
            if mask is not None and not mask.all():
                value = table.names(title).text()[mask.argmax()]
                table = drop_rows(table, mask, f"as {title} is {value} (--exclude would let models learn from them)")
    return table


def _find_practice(table: Table, title: str, notes: list[str]) -> Array | None:
    """Return the rows that the column `title` marks as practice, if they come first and are no subject's only rows."""
    key = normalise_column_name(title)
    mask = table.flags(title) if re.fullmatch("(is)?practi[cs]e(trial)?", key) else None
    if re.fullmatch(rf".*({PRACTICE}|warmup).*\.thisn", key):  # PsychoPy fills only the running loop's columns.
        mask = table.labels(title).codes >= 0
    elif _PHASE_TITLE.fullmatch(key):
        labels = table.labels(title)
        pattern = re.compile(f"{PRACTICE}[ _-]?(trials?|block|phase|[0-9]*)")
        mask = labels.recode(list(filter(pattern.fullmatch, labels.values))).codes >= 0
    if mask is None or not mask.any():
        return None
    subjects = factorize_columns(table, "subject")
    proportions = np.bincount(subjects, mask) / np.bincount(subjects)
    value = table.names(title).text()[mask.argmax()]
    if np.isin(proportions, (0, 1)).all():
        notes.append(f"The rows where {title} is {value} are used, as they are whole subjects.")
        return None
    records = factorize_keys(table.sheet_numbers, subjects, factorize_columns(table, "session"))
    is_first = not (pd.Series(~mask).groupby(records).cummax() & mask).any()
    if not is_first and "trial" in table:
        trials = pd.Series(table.numbers("trial", strict=False))
        is_first = (trials < trials.mask(mask).groupby(records).transform("min"))[mask].all()
    if not is_first or proportions.max() == 1 or mask.mean() > 0.3:
        raise InputError(
            f"{title} is {value} in {mask.mean():.0%} of the rows, but practice must come first, and be neither a "
            f"whole subject nor over 30% of the rows. If those rows are practice, remove them with "
            f"--drop '{title}={value}'. To use them, name every value of that column with --keep."
        )
    return mask
