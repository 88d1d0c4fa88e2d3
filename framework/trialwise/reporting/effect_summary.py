"""Describe the effects of a fit's formulas in words, with their sizes on each parameter's own scale."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.parameters import Parameter
from trialwise.reporting.significance_summary import apply_holm_correction, describe_significance
from trialwise.reporting.term_labels import TermFactor, format_term, get_factor_levels, parse_terms
from trialwise.util.errors import short_list
from trialwise.workflows.results import Results


@dataclass(frozen=True)
class EffectSummary:
    """The effects on the parameters of `model`.

    `parameters` are the model's, by name. Without them, a covariate's effect has no size on its parameter's own scale.
    """

    results: Results
    model: str
    parameters: Mapping[str, Parameter] = field(default_factory=dict)

    def _get_rows(self, table: str) -> pd.DataFrame:
        return self.results.rows(table, self.model) if table in self.results.tables else pd.DataFrame()

    @cached_property
    def effects(self) -> pd.DataFrame:
        return self._get_rows("effects")

    @cached_property
    def conditions(self) -> pd.DataFrame:
        return self._get_rows("conditions")

    @cached_property
    def levels(self) -> dict[str, list[str]]:
        return get_factor_levels(self.conditions)

    @cached_property
    def terms(self) -> dict[str, list[TermFactor]]:
        return parse_terms(self.effects.get("covariate", ()), self.levels)

    @cached_property
    def covariates(self) -> pd.DataFrame:
        """The numeric covariates that are not factors, by subject id, with case-folded names."""
        table = pd.DataFrame.from_dict(self.results.manifest.data.covariates, orient="index")
        table = table.select_dtypes("number").rename(columns=str.casefold)
        return table.drop(columns=list(map(str.casefold, self.levels)), errors="ignore")

    def list_factors(self, parameter: str) -> list[list[TermFactor]]:
        """Return the factors of each term that has an effect on `parameter`."""
        return [self.terms[term] for term in self.effects["covariate"][self.effects["parameter"] == parameter]]

    def format_label(self, row: Any) -> str:
        """Return the term of a `row` of `effects` in words, with the levels at which an interaction fixes it."""
        fixed = ", ".join(f"{column} {level}" for column, level in self._get_fixed_levels(row).items())
        return format_term(self.terms[row.covariate]) + (f", with {fixed}" if fixed else "")

    def _get_fixed_levels(self, row: Any) -> dict[str, str]:
        """Return the reference level of each factor that interacts with the term of `row`."""
        factors = set(self.terms[row.covariate])
        interacting = [other for term in self.list_factors(row.parameter) if factors < set(term) for other in term]
        return {other.column: other.reference or other.origin for other in interacting if other not in factors}

    def describe_size(self, row: Any) -> str:
        """Return the medians that the term of a `row` of `effects` contrasts, or "" if they are undefined."""
        factors = self.terms[row.covariate]
        fixed = self._get_fixed_levels(row)
        if all(factor.reference for factor in factors) and fixed.keys() <= self.levels.keys():
            return self._describe_condition_medians(row.parameter, factors, fixed)
        if len(factors) == 1 and not fixed:
            return self._describe_covariate_medians(row, factors[0])
        return ""

    def _describe_condition_medians(self, parameter: str, factors: list[TermFactor], fixed: dict[str, str]) -> str:
        rows = self.conditions[self.conditions["parameter"] == parameter]
        selected = {column: [level] for column, level in fixed.items()}
        selected |= {factor.column: [factor.reference or "", factor.level] for factor in factors if factor.level}
        rows = rows[rows[list(selected)].isin(selected).all(axis=1)]
        columns = [factor.column for factor in factors]
        medians = rows.groupby(columns, sort=False)["natural_median"].mean().reset_index()
        cells = [
            f"{median:.3g} for {', '.join(map(' '.join, zip(columns, levels, strict=True)))}"
            for *levels, median in medians.itertuples(index=False)
        ]
        averaged = [name for name in self.levels if rows[name].nunique() > 1 and name not in columns]
        suffix = f", averaged over {short_list(averaged)}" if averaged else ""
        return ("; " if len(cells) > 2 else " and ").join(cells) + suffix

    def _describe_covariate_medians(self, row: Any, factor: TermFactor) -> str:
        """Return the medians at one SD either side of the covariate's mean, if its only term is that of `row`."""
        term_count = sum(factor.column in other.column for term in self.list_factors(row.parameter) for other in term)
        parameter = self.parameters.get(row.parameter)
        if (
            parameter is None
            or parameter.upper_from
            or term_count > 1
            or factor.column.casefold() not in self.covariates
        ):
            return ""
        values = self.covariates[factor.column.casefold()]
        steps = np.array([-1, 1]) * values.std()
        mean = self._get_rows("group").groupby("parameter")["mean"].mean()[row.parameter]
        medians = parameter.natural(mean + row.estimate * steps / (values.std() if factor.is_scaled else 1))
        return " and ".join(
            f"{median:.3g} at {factor.column} {value:.3g}"
            for median, value in zip(medians, values.mean() + steps, strict=True)
        )

    def build_table(self) -> pd.DataFrame:
        """Return the table `effects` with its terms in words, and Holm-corrected p values."""
        labels = list(map(self.format_label, self.effects.itertuples()))
        table = self.effects.assign(covariate=labels, **{"Holm p": apply_holm_correction(self.effects["p"])})
        return table.rename(columns={"covariate": "term"})

    def describe(self) -> list[str]:
        """Return a headline and its supporting sentences, or nothing if no effect was tested."""
        if self.effects.empty or self.effects["p"].isna().all():
            return []
        table = self.build_table().assign(covariate=self.effects["covariate"]).dropna(subset="p")
        table = table.sort_values("p", kind="stable")
        first = next(table.itertuples())
        size = self.describe_size(first)
        medians = f"its median is {size}" if size else ""
        statistics = (
            f"On the unconstrained scale of {self.model}, that effect is {first.estimate:+.2g} (95% interval "
            f"{first.lower:.2g} to {first.upper:.2g}, {_format_p(first.p)})."
        )
        if table["Holm p"].iloc[0] < 0.05:
            sentences = [_join_clauses(f"{first.parameter} depends on {first.term}", medians), statistics]
        else:
            columns = dict.fromkeys(factor.column for factors in self.terms.values() for factor in factors)
            sentences = [
                f"No effect of {' or '.join(columns)} on the parameters is established.",
                _join_clauses(f"The smallest p is for {first.term} on {first.parameter}", medians),
                statistics,
            ]
        if len(table) > 1:
            names = [
                f"{row.term} on {row.parameter} ({self.describe_size(row) or format(row.estimate, '+.2g')})"
                for row in table.itertuples()
            ]
            sentences.append(
                describe_significance(pd.Series(names, table.index), table["p"], "effect", "on the parameters")
            )
        return sentences


def _join_clauses(*clauses: str) -> str:
    return ": ".join(filter(None, clauses)) + "."


def _format_p(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
