"""Align unit numbers across subjects whose sessions differ."""

from collections.abc import Iterable, Sequence

import pandas as pd

from trialwise.util.text import get_natural_sort_key


def session_order(by_subject: Iterable[Sequence[str]]) -> list[str]:
    """Return all session names in chronological order.

    The order is by name if every subject's sessions are sorted by name. Otherwise it is the order of first
    appearance, starting from the subject with the most sessions.

    Args:
        by_subject: Each subject's sessions, in order.

    Returns:
        The sessions' names.
    """
    sequences = sorted((list(dict.fromkeys(sessions)) for sessions in by_subject), key=len, reverse=True)
    all_sessions = list(dict.fromkeys(session for sessions in sequences for session in sessions))
    is_sorted_by_name = all(sessions == sorted(sessions, key=get_natural_sort_key) for sessions in sequences)
    return sorted(all_sessions, key=get_natural_sort_key) if is_sorted_by_name else all_sessions


def aligned(table: pd.DataFrame, units: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with `unit` renumbered, so that a number refers to the same session for every subject.

    `units` lists every `subject`, `unit` and `session`, with each subject's units counted from 1.

    Args:
        table: Rows with `subject` and `unit`.
        units: Every subject's units.

    Returns:
        A renumbered copy.
    """
    units = units[["subject", "unit", "session"]].drop_duplicates().sort_values("unit", kind="stable")
    index_in_session = units.groupby(["subject", "session"]).cumcount() + 1
    sessions = session_order(units.groupby("subject")["session"].unique())
    unit_counts = index_in_session.groupby(units["session"]).max()[sessions]
    unit_numbers = pd.Series(
        (units["session"].map(unit_counts.cumsum() - unit_counts) + index_in_session).to_numpy(dtype=int),
        index=pd.MultiIndex.from_frame(units[["subject", "unit"]]),
    )
    return table.assign(unit=unit_numbers.reindex(pd.MultiIndex.from_frame(table[["subject", "unit"]])).to_numpy())
