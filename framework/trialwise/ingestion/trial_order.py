"""The chronological order of sessions and trials."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.ingestion.formats import ACQUISITION_TIME
from trialwise.ingestion.roles import RUN, factorize_keys
from trialwise.ingestion.subject_ids import read_subject_ids
from trialwise.ingestion.table import Labels, Table, as_label, is_number
from trialwise.util.arrays import Array, Columns, lagged, starts, take
from trialwise.util.errors import InputError, short_list
from trialwise.util.text import get_natural_sort_key

TIME_TITLE = re.compile("onset|time|elapsed|stamp|clock|start|date", re.I)
# Words that imply an order. Only those of one series are comparable.
_WORD_SERIES = (
    {"baseline": 0, "before": 0, "pre": 0, "pretest": 0, "mid": 1, "during": 1}
    | {"after": 2, "post": 2, "posttest": 2, "followup": 3, "retention": 3},
    {"test": 0, "retest": 1},
    {"first": 0, "second": 1, "third": 2, "fourth": 3},
)
_REMEDY = "Number them in the order in which they were run, or list them with --set session_order=A,B."


def sort_trials(
    table: Table, counters: Sequence[str], session_order: Sequence[str] = ()
) -> tuple[Table, Columns, list[str]]:
    """Sort by subject, session, run and `trial`. Where `trial` restarts, the outer `counters` sort first.

    Returns the sorted table; its `subject`, `session`, counter and input `row` columns; and notes.
    """
    notes: list[str] = []
    by_name = sorted(range(len(table.sheets)), key=lambda index: get_natural_sort_key(table.sheets[index].path or ""))
    rows = np.argsort(np.argsort(by_name)[table.sheet_numbers], kind="stable")  # A shell lists day10 before day2.
    table = table.take(rows)
    subjects = read_subject_ids(table, notes)
    sessions = table.labels("session") if "session" in table else Labels(np.zeros(len(table), dtype=np.int64), ["1"])
    table.require("session", sessions.codes >= 0)
    counts = {name: _read_counter(table, name) for name in counters if name in table}
    _reject_stray_ids(table, subjects.codes, sessions.codes, counts.get("trial"))
    times, is_certain = order_sessions(table, subjects.codes, sessions, counts.get("trial"), session_order, notes)
    keys = [subjects.codes, times, table.numbers(RUN) if RUN in table else np.zeros(len(table))]
    order = _find_order(table, keys, counts)
    table = table.take(order)
    ids = {"subject": subjects, "session": sessions}
    columns = {name: replace(labels, codes=labels.codes[order]).text() for name, labels in ids.items()}
    columns |= take({**counts, "row": rows}, order)
    subject_codes, times, runs = (key[order] for key in keys)
    is_new_file = starts(table.sheet_numbers) & ~starts(subject_codes, runs)
    if is_certain or "trial" in counts:  # With a trial column, only the order of the sessions can be uncertain.
        is_new_file &= (starts(times) | ("trial" not in counts)) & ~(starts(times) & is_certain)
    for name in counts:
        is_new_file &= columns[name] <= lagged(columns[name])
    notes += [_describe_file_order(table, row) for row in np.flatnonzero(is_new_file).tolist()][:1]
    for name in counts:
        restarts = (
            name != "trial"
            and (starts(runs) & ~starts(subject_codes, times) & (columns[name] <= lagged(columns[name]))).any()
        )
        if restarts or TIME_TITLE.search(table.title(name)):  # Renumber from 1 in each session.
            is_new = pd.Series(starts(subject_codes, times, runs, columns[name]))
            columns[name] = is_new.groupby(starts(subject_codes, times).cumsum()).cumsum().to_numpy(dtype=float)
    return table, columns, notes


def read_times(table: Table, name: str) -> Array:
    """Return the column `name` as numbers, or as seconds if it holds ISO dates or clock times. Other text is NaN."""
    values = table.numbers(name, strict=False)
    if not np.isnan(values).all():
        return values
    texts = pd.Series(table.names(name).text()).str.replace(r"^(?=\d\d:\d\d)", "1970-01-01T", regex=True)
    return (
        (pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True) - pd.Timestamp(0, tz="UTC"))
        .dt.total_seconds()
        .to_numpy()
    )


def _read_counter(table: Table, name: str) -> Array:
    """Return the counter `name`. Blocks that have names are numbered in order of appearance."""
    values = read_times(table, name)
    if name != "trial" and np.isnan(values).mean() > 0.5 and (codes := table.labels(name).codes).min() >= 0:
        return np.cumsum(starts(codes), dtype=float)
    if np.isnan(values).any():
        row = int(np.isnan(values).argmax())
        text = table.names(name).text()[row]
        column = f"the column {table.title(name)!r}"
        problem = f"{text!r} in {column} is not a number." if text else f"{column} is blank."
        raise table.error(row, f"{problem} Correct it, remove the row, or ignore it with --column {name}=")
    return values


def _find_order(table: Table, keys: list[Array], counts: Columns) -> Array:
    if "trial" not in counts:
        return np.lexsort(keys[::-1])
    # A trial number that is unique in the session decides alone, because blocks may restart within it.
    for all_keys in ([*keys, counts["trial"]], [*keys, *counts.values()]):
        ranks = _rank_rows(all_keys)
        order = np.argsort(ranks, kind="stable")
        if not len(duplicates := np.flatnonzero(~starts(ranks[order]))):
            return order
    raise table.error(
        row := order[duplicates[0]],
        f"subject {table.names('subject').text()[row]} has a duplicate trial number ({counts['trial'][row]:g}; it is "
        f"also at {table.place(order[duplicates[0] - 1])}). If one is a copy, remove it. If the count restarts, name "
        "the column that separates the runs with --column session=NAME, block=NAME or subject=NAME. "
        "If some rows are not trials, select the trials with --keep COLUMN=VALUE.",
    )


def _rank_rows(keys: list[Array]) -> Array:
    """Return integers that order the rows as `keys` do. On sorted rows, one sort of these is faster than `lexsort`."""
    groups = factorize_keys(*keys[:-1])
    first_rows = np.flatnonzero(starts(np.maximum.accumulate(groups)))
    group_ranks = np.argsort(np.lexsort([key[first_rows] for key in keys[-2::-1]]))
    inner_ranks, inner_values = pd.factorize(keys[-1], sort=True)
    return group_ranks[groups] * len(inner_values) + inner_ranks


def _reject_stray_ids(table: Table, subjects: Array, sessions: Array, trials: Array | None) -> None:
    """Raise `InputError` if a typing error put one or two rows in another subject or session."""
    records = factorize_keys(subjects * (sessions.max() + 1) + sessions)
    first_rows = np.flatnonzero(starts(records))
    lengths = np.diff(first_rows, append=len(records))
    sizes = np.bincount(records)
    run_records = records[first_rows]
    is_enclosed = (lagged(run_records) == lagged(run_records[::-1], fill=-2)[::-1]) & (lengths <= 2)
    is_isolated = (sizes[run_records] <= 2) & (np.bincount(table.sheet_numbers)[table.sheet_numbers[first_rows]] > 2)
    if (
        trials is not None
    ):  # A record that starts at the first trial, and that the next row does not continue, was aborted.
        is_continued = np.append(trials, np.nan)[first_rows + lengths] == trials[first_rows] + lengths
        is_isolated &= (trials[first_rows] > trials.min()) | is_continued
    strays = first_rows[is_isolated | (is_enclosed & (2 * lengths[lengths >= 10].sum() >= len(table)))]
    if len(strays) and 2 * sizes[sizes >= 20].sum() >= len(table):
        name = "subject" if np.sum(subjects == subjects[strays[0]]) <= 2 or "session" not in table else "session"
        label = table.names(name).text()[strays[0]]
        raise table.error(
            strays[0],
            f"the {name} {label!r} has only a row or two here, as if it were mistyped. Correct it, or remove the row "
            f"(--drop {name}={label} removes all of that {name}).",
        )


def _describe_file_order(table: Table, row: int) -> str:
    """Return a note on the files that are joined at `row`. Raise `InputError` unless their names give the order.

    The names must first differ in their only differing number, or in an ISO date.
    """
    earlier, later = (table.sheets[table.sheet_numbers[index]] for index in (row - 1, row))
    parts = [re.split("([0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]+)", sheet.name) for sheet in (earlier, later)]
    differing = [index for index, (first, second) in enumerate(zip(*parts, strict=False)) if first != second]
    numbers = [index for index in differing if index % 2]
    is_ordered = numbers and numbers[0] == differing[0] and (len(numbers) == 1 or "-" in parts[0][numbers[0]])
    if earlier.path and later.path and earlier.path != later.path and not is_ordered:
        raise InputError(
            f"Subject {table.names('subject').text()[row]} has trials in {earlier.name} and in {later.name}, and "
            "nothing says which came first. Number the files or their sessions chronologically. If one is a copy, "
            "remove it."
        )
    return f"Files are joined in the order of their names: {earlier.name}, then {later.name}, and so on."


def order_sessions(
    table: Table, subjects: Array, sessions: Labels, trials: Array | None, stated: Sequence[str], notes: list[str]
) -> tuple[Array, bool]:
    """Return a sort key for each row's session, and whether that key is independent of the order of the rows.

    The first of these that is decisive applies: `stated`, BIDS times, the names, running `trials`, the row order.
    """
    if stated:
        ranks = sessions.recode(list(dict.fromkeys(map(as_label, stated)))).codes
        table.refuse(ranks < 0, f"this session is not in the setting session_order={','.join(stated)}.")
        return ranks, True
    if ACQUISITION_TIME in table:
        notes.append("Each subject's sessions are taken in the order of their acq_time.")
        return table.labels(ACQUISITION_TIME).codes * len(sessions.values) + sessions.codes, True
    if all(map(is_number, sessions.values)):
        return sessions.codes, True
    records = factorize_keys(subjects, sessions.codes)
    first_rows = np.unique(records, return_index=True)[1]
    owners = subjects[first_rows]
    name_ranks = [np.argsort(sorted(range(len(keys)), key=keys.__getitem__)) for keys in _parse_times(sessions.values)]
    name_orders = {tuple(np.lexsort([ranks[sessions.codes[first_rows]], owners])) for ranks in name_ranks}
    if len(name_orders) == 1:
        notes.append(
            f"Sessions are taken in the order {short_list(np.array(sessions.values)[name_ranks[0].argsort()], 12)}."
        )
        return name_ranks[0][sessions.codes], True
    if trials is not None:
        lowest, highest = pd.Series(trials).groupby(records).agg(["min", "max"]).to_numpy().T
        order = np.lexsort([lowest, owners])
        if (starts(owners[order])[1:] | (lowest[order][1:] > highest[order][:-1])).all():
            notes.append("Each subject's sessions are taken in the order of their trial numbers.")
            return lowest[records], True
    latest = pd.Series(records).groupby(subjects).cummax().to_numpy()
    table.refuse(
        records < latest, f"the sessions ({short_list(sessions.values)}) come in no consistent order. {_REMEDY}"
    )
    if name_orders and tuple(np.lexsort([first_rows, owners])) not in name_orders:
        raise InputError(
            f"The sessions ({short_list(sessions.values)}) could have the day or the month first. {_REMEDY}"
        )
    sequences = pd.Series(sessions.text()[first_rows]).groupby(owners).agg(", ".join).unique()
    notes.append(f"Sessions are taken in the order of each subject's rows: {short_list(f'({s})' for s in sequences)}.")
    return records, False


def _parse_times(names: Sequence[str]) -> list[list[list[int]]]:
    """Return each possible interpretation of `names` as times, with one sort key per name."""
    numbers = [[int(number) for number in re.findall("[0-9]{1,9}", name)] for name in names]
    if all(re.match("[0-9]{4}([-./][0-9]{1,2}){2}", name) for name in names):
        return [numbers]
    if all(re.match("([0-9]{1,2}[-./]){2}[0-9]{2}", name) for name in names):
        months = [month for month in (0, 1) if all(date[month] <= 12 for date in numbers)]
        return [[[date[2], date[month], date[1 - month], *date[3:]] for date in numbers] for month in months]
    # Names may differ in one number and in one word of a series, as in `day2_pre` and `day1_post`.
    tokens = [
        re.findall(r"[0-9]{1,9}|[^\W0-9_]+", re.sub("(follow|pre|post|re)[ _-](up|test)", r"\1\2", name))
        for name in names
    ]
    if all(len(parts) in (1, 2) and any(parts[0] in series for series in _WORD_SERIES) for parts in tokens):
        tokens = [[*parts, "0"][:2] for parts in tokens]
    varying = [column for column in zip(*tokens, strict=False) if len(set(column)) > 1]
    counters = {column: list(map(int, column)) for column in varying if all(map(str.isdecimal, column))}
    words = {
        column: [*map(series.get, column)] for column in varying for series in _WORD_SERIES if {*column} <= {*series}
    }
    if len(set(map(len, tokens))) > 1 or max(len(counters), len(words)) > 1 or len(counters | words) < len(varying):
        return []
    keys = [list(key) for key in zip(*((counters | words)[column] for column in varying), strict=True)] or [[0]]
    return [keys] if len(set(map(tuple, keys))) == len(names) else []
