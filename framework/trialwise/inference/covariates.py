"""The values of within-subject factors and of covariates in each cell, which is one subject at one level."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trialwise.util.errors import InputError, short_list, unknown

LEVEL_SEPARATOR = " & "
"""Joins the levels of crossed factors into the label of their cell."""
_NUMBER = re.compile(r"-?[0-9]*[.,]?[0-9]+")
_MISSING_CODES = (-9999, -999, -99, 999, 9999)


def join_factors(within: str | Sequence[str] | None) -> str:
    """Return the column or columns `within` as a comma-separated list."""
    return within if isinstance(within, str) else ",".join(within or ())


def split_factors(within: str) -> list[str]:
    """Return the distinct column names in the comma-separated list `within`."""
    return list(dict.fromkeys(name.strip() for name in within.split(",") if name.strip()))


def split_level(level: str, factor_count: int) -> list[str]:
    """Return the level of each factor in the cell with the label `level`."""
    return level.split(LEVEL_SEPARATOR, factor_count - 1)


class SubjectCovariates(Protocol):
    """What a design needs to know of a subject. A covariate that changes with the level maps levels to values."""

    @property
    def id(self) -> str: ...
    @property
    def covariates(self) -> Mapping[str, Any]: ...
    @property
    def records(self) -> Mapping[str, Any]: ...
    @property
    def n_observations(self) -> int: ...


def read_factors(
    names: Sequence[str], subjects: Sequence[SubjectCovariates], cells: list[tuple[int, str]]
) -> tuple[list[str], dict[str, Any]]:
    """Return the sorted levels of `subjects`, and each within-subject factor as a categorical over `cells`."""
    parts = {level: split_level(level, len(names)) for _, level in cells if level}
    if not parts:
        return [], {}
    import pandas as pd

    factors = {}
    for index, name in enumerate(names or [""]):
        orders = [list(dict.fromkeys(parts[level][index] for level in subject.records)) for subject in subjects]
        factors[name] = pd.Categorical([parts[level][index] for _, level in cells], _sort_levels(name, orders))
    order = np.lexsort([values.codes for values in reversed(factors.values())])
    return list(dict.fromkeys(cells[index][1] for index in order)), factors


def _sort_levels(within: str, orders: list[list[str]]) -> list[str]:
    """Return the levels in sort order or, for sessions, in the subjects' `orders` of time if those agree."""
    orders = sorted(orders, key=len, reverse=True)
    by_time = list(dict.fromkeys(level for order in orders for level in order))
    by_name = sorted(by_time, key=_parse_number if all(map(_NUMBER.fullmatch, by_time)) else _get_alphabetical_key)
    for levels in (by_name, by_time) if within.casefold() == "session" else ():
        if all(order == [level for level in levels if level in order] for order in orders):
            return levels
    return by_name


def _parse_number(label: str) -> float:
    return float(label.replace(",", "."))


def _get_alphabetical_key(label: str) -> str:
    """Return a sort key under which day2 precedes day10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(18), label.casefold())


def read_covariate(name: str, subjects: Sequence[SubjectCovariates], cells: list[tuple[int, str]]) -> Any:
    """Return the value of the covariate `name` in each of `cells`: a list of numbers, or a categorical for text."""
    import pandas as pd

    columns = {title.casefold(): title for title in subjects[0].covariates}
    if name.casefold() not in columns:
        raise unknown("covariate", name, columns.values())
    raw = [(subjects[i].id, subjects[i].covariates[columns[name.casefold()]], level) for i, level in cells]
    values = [(id, value[level] if isinstance(value, Mapping) else value) for id, value, level in raw]
    _require_plausible(name, values)
    column = [value for _, value in values]
    if len(set(column)) < 2:
        raise InputError(f"The covariate {name!r} is the same for every subject, so it can have no effect.")
    if isinstance(column[0], str):
        return pd.Categorical(column, sorted(set(column), key=_get_alphabetical_key))
    is_integral = all(float(value).is_integer() and abs(value) < 1000 for value in column)
    return list(map(int, column)) if is_integral else column  # As categories they are then named 2, and not 2.0.


def _require_plausible(name: str, values: list[tuple[str, Any]]) -> None:
    if blank := [id for id, value in values if value is None]:
        raise InputError(
            f"The covariate {name!r} is blank for the subjects {short_list(dict.fromkeys(blank))}. "
            f"Fill it in, or leave them out with {' '.join(f'--drop subject={id}' for id in dict.fromkeys(blank))}."
        )
    ordinary = [value for _, value in values if isinstance(value, float) and value not in _MISSING_CODES]
    for id, value in values:
        if (
            value in _MISSING_CODES
            and len(set(ordinary)) > 1
            and abs(value - np.median(ordinary)) > 2 * np.ptp(ordinary)
        ):
            raise InputError(
                f"The covariate {name!r} is {value:g} for subject {id}, which looks like a code for a missing "
                "value. Fill it in, or leave them out. If it is real, change the column's unit."
            )
    words = [(id, value) for id, value in values if isinstance(value, str) and not _NUMBER.fullmatch(value)]
    if 0 < len(words) < len(values) / 2:
        raise InputError(
            f"The covariate {name!r} is mostly numbers, but subject {words[0][0]} has {words[0][1]!r}. Correct it."
        )
