"""Tests of measured learning that a difference in the groups' overall speed does not make significant."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from trialwise import Analysis
from trialwise.extend import MEASURED, group_means, group_tests

_TIME_COLUMNS = ("unit", "session", "epoch")


def build_group_means(analysis: Analysis, table: pd.DataFrame) -> pd.DataFrame:
    """Return the means over subjects of the main `table` of `analysis`, for each group if there are groups."""
    keys = list(analysis.by)
    if "group" in table:
        table = table.sort_values("group", kind="stable")
        keys.append("group")
    return _add_definitions(group_means(table, keys, analysis.values, analysis.probabilities), table, analysis.by)


def build_learning_tests(analysis: Analysis, table: pd.DataFrame, outcomes: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Test the columns `outcomes` in the measured rows of `table`. Return `{"tests": ...}`, or `{}` if none applies.

    A model's rows are not tested, because they depend on estimates whose shrinkage varies with the noise.

    The first outcome is also tested on the scale of the column `relative`. A constant added to a group's reaction
    times changes only the relative value, and a constant factor only the absolute one. A term with `group` therefore
    takes the larger of the two p values (an intersection-union test), or 1 if the two estimates differ in sign.
    """
    # A group with no values, such as random controls, would otherwise prevent every test.
    measured = table[table["source"] == MEASURED].dropna(subset=list(outcomes), how="all")
    keys = [name for name in analysis.by if name not in _TIME_COLUMNS]
    tests = group_tests(measured, keys, outcomes)
    if tests.empty:
        return {}
    index_columns = [*keys, "outcome", "term"]
    relative_tests = group_tests(measured.assign(**{outcomes[0]: measured["relative"]}), keys, outcomes[:1])
    relative_tests = relative_tests.reindex(columns=tests.columns).set_index(index_columns)
    relative_tests = relative_tests.reindex(pd.MultiIndex.from_frame(tests[index_columns]))
    p_relative = relative_tests["p"].to_numpy(dtype=float)
    signs_differ = tests["estimate"] * relative_tests["estimate"].to_numpy(dtype=float) < 0
    p_both = np.where(signs_differ, 1, np.maximum(tests["p"], p_relative))
    uses_both = tests["term"].str.startswith("group") & (tests["outcome"] == outcomes[0])
    tests = tests.assign(p=tests["p"].mask(uses_both, p_both), p_absolute=tests["p"], p_relative=p_relative)
    return {"tests": _add_definitions(tests, table, keys)}


def _add_definitions(summary: pd.DataFrame, table: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Return `summary` with the `definition` of the rows of `table` that each of its rows summarises."""
    keys = [name for name in by if name not in _TIME_COLUMNS]
    definitions = table[[*keys, "definition"]].drop_duplicates().groupby(keys)["definition"].agg("; ".join)
    return summary.join(definitions, on=keys)
