"""Assignment of columns to roles. A column needs one of the role's names, and values that pass the role's test."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialwise.ingestion.sheet import normalise_column_name
from trialwise.ingestion.table import Table
from trialwise.util.arrays import Array, starts
from trialwise.util.errors import InputError, short_list
from trialwise.util.text import as_text

RUN = "(run)"  # The column that holds the run number from a file's path.
PRACTICE = r"(practi[cs]e|prac|tutorial|demo)"
SESSION_IN_PATH = re.compile(
    r"(?<![a-z])(ses-[a-z0-9+]+|(ses|sess|session|day|visit)[ _-]?[0-9]+|(pre|post)(test)?)(?![a-z])", re.I
)
_NUMBER_SUFFIX = r"\.?(nr|no|num|number|n|count|counter|#)"
_ID_SUFFIX = r"\.?(p?id|nr|no|num|number|code|name)?"
_CERTAIN_SUBJECT = rf"(subj?|sbj|subject|participant|ppt?|vp|prolific|(mturk)?worker|sona){_ID_SUFFIX}|pid"


class Misfit(NamedTuple):
    """A failed test. If it `is_ambiguous`, the values neither confirm nor exclude the role, so the user must decide."""

    reason: str
    is_ambiguous: bool = False


class Role(NamedTuple):
    """The usual `names` of a column, as patterns of normalised titles in order of priority, and tests of its values.

    `test` applies to any column that the user did not name. `guess_test` applies too unless it has the canonical name.
    """

    names: Sequence[str] = ()
    test: Callable[[Table, str], Misfit | None] | None = None
    guess_test: Callable[[Table, str], Misfit | None] | None = None

    def select_titles(self, titles: Collection[str]) -> list[str]:
        matches = (title for name in self.names for title in titles if re.fullmatch(name, normalise_column_name(title)))
        return list(dict.fromkeys(matches))

    def find_misfit(self, table: Table, name: str) -> Misfit | None:
        tests = [self.test, None if table.has_source_name(name, name) else self.guess_test]
        return next(filter(None, (test(table.untracked, name) for test in tests if test)), None)


def assign_role(
    table: Table, name: str, role: Role, titles: Sequence[str], is_required: bool, notes: list[str]
) -> Table:
    """Return `table` with `name` as an alias of the one of `titles` that fits `role`, or with no alias if none fits."""
    tables = {title: table.renamed({name: title}) for title in titles}
    misfits = {title: role.find_misfit(tables[title], name) for title in titles}
    fitting = [title for title in titles if misfits[title] is None]
    if fitting[1:] and name not in ("block", "trial"):  # Counters that fit all give the same order.
        columns = [tables[title].untracked.labels(name).text() for title in fitting]
        columns = list(map(factorize_keys, columns)) if name in ("subject", "session") else columns
        if any((column != columns[0]).any() for column in columns):
            raise InputError(
                f"{table.sheets[0].name}: {short_list(fitting)} could each be the {name}. Select one, as in "
                f"--column '{name}={fitting[0]}'."
            )
    if fitting:
        return tables[fitting[0]]
    for title, misfit in misfits.items():
        if misfit and (misfit.is_ambiguous or is_required or tables[title].has_source_name(name, name)):
            alternative = (
                f"name another with --column {name}=NAME" if is_required else f"ignore it with --column {name}="
            )
            raise InputError(
                f"{table.sheets[0].name}: the column {title!r} may not be the {name}, as {misfit.reason}. Confirm it "
                f"with --column '{name}={title}', or {alternative}"
            )
    notes += [f"{title} is not used as the {name}, as {misfit.reason}." for title, misfit in misfits.items() if misfit]
    return table.renamed({name: name})


def factorize_keys(*keys: Array) -> Array:
    """Return a code from 0 for each combination of `keys`, in order of first occurrence."""
    is_start = starts(*map(np.asarray, keys))  # Most keys have long runs, so only each run's first row is hashed.
    codes = np.zeros(is_start.sum(), dtype=np.int64)
    for key in keys:
        key_codes, distinct = pd.factorize(np.asarray(key)[is_start], use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + key_codes)[0]
    return np.repeat(codes, np.diff(np.flatnonzero(is_start), append=len(is_start)))


def factorize_columns(table: Table, *names: str) -> Array:
    """Return a code from 0 for each combination of values of those columns in `names` that `table` has."""
    keys = [(table.names if name == "subject" else table.labels)(name).codes for name in names if name in table]
    return factorize_keys(*keys or [np.zeros(len(table))])


def count_distinct(groups: Array, values: Array) -> Array:
    """Return the number of distinct `values` for each code in `groups`."""
    return np.bincount(groups[~pd.Index(factorize_keys(groups, values)).duplicated()])


def check_flags(table: Table, name: str) -> Misfit | None:
    return Misfit("it holds values other than true and false") if table.flags(name) is None else None


def _check_runs(table: Table, name: str, outer: Sequence[str], min_size: int, max_run: float) -> Misfit | None:
    """Require each value to be a run of `min_size` trials, in row or trial order. A run of `max_run` rows may recur."""
    table = table.take(table.labels(name).codes >= 0)
    records = factorize_columns(table, *outer)
    groups = factorize_keys(records, factorize_columns(table, name))
    if groups.max(initial=0) == records.max(initial=0):
        return None
    size = len(table) / (groups.max() + 1)
    if size < min_size:
        return Misfit(f"each of its values covers only {size:.2g} rows on average")
    if len(table) / starts(groups[np.argsort(records, kind="stable")]).sum() >= min(size / 1.5, max_run):
        return None
    if "trial" in table:
        groups = factorize_keys(groups, factorize_columns(table, "session", "epoch", "block"))
        ranks = pd.Series(table.numbers("trial", strict=False)).groupby(records).rank(method="dense").groupby(groups)
        if ranks.nunique().sum() > max(0.6 * (ranks.max() - ranks.min() + 1).sum(), 0.45 * len(table)):
            return None
    return Misfit("its values alternate between trials in no consistent order", is_ambiguous=name == "subject")


def _check_subject_guess(table: Table, name: str) -> Misfit | None:
    codes, ids = pd.factorize(table.cells(name))
    ids_per_sheet = count_distinct(table.sheet_numbers, codes)
    id_count = len(set(map(as_text, ids)) - {""})
    if id_count < min(len(table.sheets), 2):
        return Misfit("it does not distinguish the files")
    if id_count > max(len(table) / 2, 1):
        return Misfit("most of its values occur once")
    if re.fullmatch(_CERTAIN_SUBJECT, normalise_column_name(table.title(name))):
        return None
    has_sessions = "session" in table or all(SESSION_IN_PATH.search(sheet.name) for sheet in table.sheets)
    if ids_per_sheet.min() > 1 and ids_per_sheet.sum() > id_count and not has_sessions:
        return Misfit(f"several files each hold {short_list(ids)}", is_ambiguous=True)
    return _check_runs(table, name, (), min_size=2, max_run=5)


def _check_session_guess(table: Table, name: str) -> Misfit | None:
    table = table.take(table.labels(name).codes >= 0)
    varies = count_distinct(factorize_columns(table, "subject"), table.labels(name).codes).max(initial=0) > 1
    return _check_runs(table, name, ["subject"], 5, np.inf) if varies else Misfit("it is constant for each subject")


def _check_trial_guess(table: Table, name: str) -> Misfit | None:
    """Require numbers that count each session's or block's rows one by one."""
    trials = table.numbers(name, strict=False)
    records = factorize_keys(table.sheet_numbers, factorize_columns(table, "subject", "session", RUN, "epoch", "block"))
    row_steps, sorted_steps = (
        np.diff(trials[order])[np.diff(records[order]) == 0]
        for order in (np.argsort(records, kind="stable"), np.lexsort([trials, records]))
    )
    if np.sum(sorted_steps == 1) < max(0.8 * np.sum(sorted_steps > 0), 1) or np.isnan(trials).mean() > 0.05:
        return Misfit("it does not count the trials one by one")
    if np.all(sorted_steps > 0):
        return None
    is_shuffled = len(np.unique(trials)) >= 10 and np.mean((row_steps == 0) | (row_steps == 1)) < 0.8
    return Misfit("it has blank or repeated numbers", is_ambiguous=bool(is_shuffled))


_check_block = partial(_check_runs, outer=("subject", "session"), min_size=2, max_run=5)

# The roles that all tasks share. Each built-in task declares its others in `column_roles`.
COMMON_ROLES = {
    "subject": Role((_CERTAIN_SUBJECT, rf"(person|rat|animal|mouse){_ID_SUFFIX}|s?id"), None, _check_subject_guess),
    "session": Role(
        (rf"(ses|sess|session|day|visit|timepoint)({_NUMBER_SUFFIX}|\.?(id|index|idx))?",),
        partial(_check_runs, outer=("subject",), min_size=5, max_run=20),
        _check_session_guess,
    ),
    "epoch": Role((), _check_block),
    "block": Role((rf"(block|blk)({_NUMBER_SUFFIX}|\.?(id|index|idx))?", r"blocks?(loop)?\.thisn"), _check_block),
    "trial": Role(
        (
            rf"trial{_NUMBER_SUFFIX}|[ni]trial",
            r"trials\.thisn",
            rf"(?!.*{PRACTICE}|block).*\.thisn",
            r"trial\.?(index|idx)",
        ),
        guess_test=_check_trial_guess,
    ),
    "forced": Role(("isforced", "forcedchoice", "forcedtrial"), check_flags),
}
