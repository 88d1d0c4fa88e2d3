"""Analyses with separate means for each group, and tests of group, session and their interaction."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import Analysis, Inputs, group_means
from trialwise.analyses.unit_alignment import session_order
from trialwise.inference.mixed_design import mixed_design_tests

_TIME_COLUMNS = ("unit", "session", "epoch")


def with_groups(table: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
    """Return `table` with each subject's `group`, if the dataset has groups.

    Args:
        table: Rows with `subject`.
        inputs: The dataset, and each subject with their estimates.

    Returns:
        The table, or a copy with one more column.
    """
    groups = inputs.dataset.groups
    return table.assign(group=table["subject"].map(groups)) if groups else table


class ByGroup(Analysis):
    """An analysis with means and tests by group. `run` must pass its table through `with_groups`."""

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        cell_columns = list(self.by)
        if "group" in table:
            table = table.sort_values("group", kind="stable")
            cell_columns.append("group")
        tables = {"group": group_means(table, cell_columns, self.values, self.probabilities)}
        tests = group_tests(table, [name for name in self.by if name not in _TIME_COLUMNS], self.values)
        return tables | {"tests": tests} if len(tests) else tables


def group_tests(table: pd.DataFrame, by: Sequence[str], values: Sequence[str]) -> pd.DataFrame:
    """Test group, session and epoch effects, after averaging each subject's rows within a session or epoch.

    Args:
        table: Rows with `subject`, and any `group` and `session`.
        by: The columns to group by; each combination of values is tested separately.
        values: The columns to test.

    Returns:
        The `outcome, term, estimate, f, df1, df2, p, n` of each test.
    """
    table = table.assign(**{name: "" for name in ("group", "session") if name not in table})
    sessions = session_order(table.groupby("subject", sort=False)["session"].unique())
    subjects, ids = pd.factorize(table["subject"])
    groups, _ = pd.factorize(table["group"].groupby(subjects).first(), sort=True)
    times = {"session": pd.Index(sessions).get_indexer(table["session"])}
    if "epoch" in table:  # Epochs are numbered consecutively across sessions.
        times["epoch"] = table.groupby([times["session"], "epoch"]).ngroup().to_numpy()
    rows = []
    for key, row_indices in table.groupby(list(by), sort=False, dropna=False).indices.items():
        labels = dict(zip(by, key if len(by) > 1 else [key], strict=True))
        for name in values:
            column = table[name].to_numpy(dtype=float)
            tests: dict[str, dict[str, float]] = {}
            valid_rows = row_indices[~np.isnan(column[row_indices])]
            if not len(valid_rows):
                continue
            for time, time_indices in times.items():
                cells = _compute_cell_means(
                    subjects[valid_rows], time_indices[valid_rows], column[valid_rows], len(ids)
                )
                # A time at which a group has fewer than two subjects cannot be compared.
                usable = np.all([(~np.isnan(cells[groups == group])).sum(axis=0) > 1 for group in set(groups)], axis=0)
                if usable.any():
                    counts = {"n": int((~np.isnan(cells[:, usable])).any(axis=1).sum()), "n_times": int(usable.sum())}
                    test_results = mixed_design_tests(cells[:, usable], groups, time)
                    tests = {term: test._asdict() | counts for term, test in test_results.items()} | tests
            rows += [
                {**labels, "outcome": name, "term": term, **tests[term]}
                for term in sorted(tests, key=_get_term_sort_key)
            ]
    return pd.DataFrame(rows)


def _compute_cell_means(subjects: np.ndarray, times: np.ndarray, values: np.ndarray, n_subjects: int) -> np.ndarray:
    """Return the mean of `values` for each (subject, time) index pair, with NaN for an empty cell."""
    totals, counts = np.zeros((2, n_subjects, times.max() + 1))
    np.add.at(totals, (subjects, times), values)
    np.add.at(counts, (subjects, times), 1)
    return totals / np.where(counts > 0, counts, np.nan)


def _get_term_sort_key(term: str) -> tuple[bool, ...]:
    return "epoch" in term, "trend" in term, ":" in term, "session" in term, term != "mean"
