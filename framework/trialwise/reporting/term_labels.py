"""Translate formulaic's names of terms, such as `C(half)[T.2]`, into words."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pandas as pd

from trialwise.core.group_tables import CONDITION_VALUES

_FACTOR = re.compile(r"(?:`[^`]*`|\(.*?\)|\[.*?\]|[^:])+")
_CONTRAST = re.compile(r"(?:C\(`?([^`,()]+)`?.*\)|`?([^`()]+?)`?)\[T\.(.*)\]")
_TRANSFORM = re.compile(r"(scale|center|I)\(`?(.*?)`?\)")


class TermFactor(NamedTuple):
    """One factor of a term: a level of a column against its reference level, or else a numeric expression."""

    column: str
    level: str | None = None
    reference: str | None = None
    is_scaled: bool = False
    origin: str = "0"
    """Describes where the factor is zero."""

    @property
    def label(self) -> str:
        if self.level is None:
            return f"{self.column} (per SD)" if self.is_scaled else self.column
        return f"{self.column} ({self.level} versus {self.reference or 'the reference level'})"


def get_factor_levels(conditions: pd.DataFrame) -> dict[str, list[str]]:
    """Return the levels of each factor in one model's rows of the table `conditions`."""
    labels = conditions.drop(columns=["parameter", *CONDITION_VALUES], errors="ignore")
    return {str(name): list(column.dropna().unique()) for name, column in labels.items()}


def parse_terms(terms: Iterable[str], levels: Mapping[str, list[str]]) -> dict[str, list[TermFactor]]:
    """Return the factors of each of `terms`. A reference is the only one of a column's `levels` that has no term."""
    parsed = {term: list(map(_parse_factor, _FACTOR.findall(term))) for term in terms}
    contrasts = {(factor.column, factor.level) for factors in parsed.values() for factor in factors}

    def add_reference(factor: TermFactor) -> TermFactor:
        candidates = [level for level in levels.get(factor.column, ()) if (factor.column, level) not in contrasts]
        return factor._replace(reference=candidates[0]) if len(candidates) == 1 else factor

    return {term: list(map(add_reference, factors)) for term, factors in parsed.items()}


def _parse_factor(text: str) -> TermFactor:
    if contrast := _CONTRAST.fullmatch(text):
        return TermFactor(contrast[1] or contrast[2], contrast[3], origin="at its reference level")
    if transform := _TRANSFORM.fullmatch(text):
        return TermFactor(
            transform[2], is_scaled=transform[1] == "scale", origin="0" if transform[1] == "I" else "at its mean"
        )
    return TermFactor(text.strip("`"))


def format_term(factors: Iterable[TermFactor]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(factor.label for factor in factors)
