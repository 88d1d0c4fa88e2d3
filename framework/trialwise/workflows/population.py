"""The population that `power` samples subjects from: a Gaussian on the unconstrained scale, with its uncertainty."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from trialwise.core.model import Model
from trialwise.core.parameters import Parameter
from trialwise.inference.design import Design
from trialwise.inference.unit_design import UnitDesign
from trialwise.ingestion.sheet import Source
from trialwise.ingestion.sources import read_sheets
from trialwise.ingestion.table import Table
from trialwise.util.arrays import Array
from trialwise.util.errors import InputError, short_list
from trialwise.workflows.results import Results

type Key = tuple[str, str]
type Interval = tuple[float, float]

_Z95 = ndtri(0.975)
_MAX_CORRELATION = 1 - 1e-9


@dataclass(frozen=True)
class Population:
    """Group-level values. Each `*_intervals` field has the 95% intervals of those values that are uncertain."""

    means: dict[Key, float] = field(default_factory=dict)
    """By parameter and level, as is `sds`. An empty level applies to all levels."""
    sds: dict[Key, float] = field(default_factory=dict)
    effects: dict[Key, float] = field(default_factory=dict)
    """By parameter and term, per unit of the term."""
    correlations: dict[Key, float] = field(default_factory=dict)
    """By the `Design.label` of two entries."""
    unit_sds: dict[Key, float] = field(default_factory=dict)
    """Of the deviations of a subject's units, by parameter and an empty level."""
    mean_intervals: dict[Key, Interval] = field(default_factory=dict)
    sd_intervals: dict[Key, Interval] = field(default_factory=dict)
    correlation_intervals: dict[Key, Interval] = field(default_factory=dict)

    @classmethod
    def from_results(cls, results: Results, model: str) -> Self:
        """Return the population that `results` estimates for `model`."""

        def get_rows(table: str) -> list[dict[str, Any]]:
            return results.rows(table, model).to_dict("records") if table in results.tables else []

        group = {(row["parameter"], row.get("level", "")): row for row in get_rows("group")}
        effects = {(row["parameter"], row["covariate"]): row for row in get_rows("effects")}
        pairs = {(row["parameter"], row["other"]): row for row in get_rows("correlations")}
        for row in get_rows("reliability"):
            pairs["{parameter}[{level}]".format(**row), "{parameter}[{other}]".format(**row)] = row
        return cls(
            means=_select_values(group, "mean"),
            # In format version 2, `sd` is the maximum-likelihood value, and `sd_regularised` the posterior mode.
            sds=_select_values(group, "sd") | _select_values(group, "sd_regularised"),
            unit_sds=_select_values(group, "unit_sd"),
            effects=_select_values(effects, "estimate"),
            correlations=_select_values(pairs, "correlation"),
            mean_intervals=_select_intervals(group, "lower", "upper"),
            sd_intervals=_select_intervals(group, "sd_lower", "sd_upper"),
            correlation_intervals=_select_intervals(pairs, "lower", "upper"),
        )

    def with_overrides(self, source: Source, model: Model) -> Self:
        """Return a copy with exact means and SDs from `source`, a table with the columns `parameter, mean, sd`."""
        table = Table.of(read_sheets(source, {"parameter", "mean", "sd", "unit_sd"}))
        model_names = [parameter.name for parameter in model.parameters]
        names = table.names("parameter").text()
        means = table.numbers("mean")
        sds = table.numbers("sd")
        table.refuse(~np.isin(names, model_names), f"the parameters of {model.name} are {short_list(model_names, 20)}.")
        table.refuse(np.isnan(means) | ~(sds >= 0), "give a mean, and an SD of 0 or more, on the real line.")
        table.refuse((names == names[:, None]).sum(axis=1) > 1, "this parameter has several rows. Keep one.")
        unit_sds = table.numbers("unit_sd") if "unit_sd" in table else np.empty(0)
        table.refuse(~(unit_sds >= 0), "give a unit_sd of 0 or more.")
        keys = [(name, "") for name in names]

        def drop_overridden[Value](values: Mapping[Key, Value]) -> dict[Key, Value]:
            return {key: value for key, value in values.items() if key[0] not in names}

        return replace(
            self,
            means=drop_overridden(self.means) | dict(zip(keys, means.tolist(), strict=True)),
            sds=drop_overridden(self.sds) | dict(zip(keys, sds.tolist(), strict=True)),
            unit_sds=self.unit_sds | dict(zip(keys, unit_sds.tolist(), strict=False)),
            mean_intervals=drop_overridden(self.mean_intervals),
            sd_intervals=drop_overridden(self.sd_intervals),
        )

    def has_parameters(self, parameters: Iterable[Parameter]) -> bool:
        """Return whether there is a mean and an SD for exactly these `parameters`."""
        names = {parameter.name for parameter in parameters}
        return all({name for name, _ in values} == names for values in (self.means, self.sds))

    def require_all_parameters(self, model: Model) -> None:
        """Raise `InputError` if a parameter of `model` has no mean."""
        names = {name for name, _ in self.means}
        if missing := [parameter.name for parameter in model.parameters if parameter.name not in names]:
            raise InputError(
                f"There is no group mean for {short_list(missing)}. Give the result directory of a hierarchical fit, "
                "or with --params a table with the columns parameter, mean and sd."
            )

    def sample_group_values(self, rng: np.random.Generator) -> Self:
        """Return a copy in which each value with an interval is drawn from its approximate posterior.

        That is Gaussian on each side of the estimate, in the mean, the square root of the SD, or Fisher's z. The
        levels of a parameter are estimated from the same subjects, so they share their standard normal deviates.
        """
        deviates = {name: rng.standard_normal(2) for name in dict.fromkeys(name for name, _ in self.means)}
        means = dict(self.means)
        for key, interval in self.mean_intervals.items():
            means[key] = _compute_quantile(means[key], interval, deviates[key[0]][0], np.asarray)
        sds = dict(self.sds)
        for key, interval in self.sd_intervals.items():
            sds[key] = max(_compute_quantile(sds[key], interval, deviates[key[0]][1], np.sqrt), 0) ** 2
        correlations = dict(self.correlations)
        for key, interval in self.correlation_intervals.items():
            fisher_z = _compute_quantile(correlations[key], interval, rng.standard_normal(), _to_fisher_z)
            correlations[key] = np.tanh(fisher_z)
        return replace(self, means=means, sds=sds, correlations=_make_positive_definite(correlations))

    def list_uncertain_values(self) -> list[float]:
        """Return the means, SDs and correlations that have an interval."""
        return [
            *(self.means[key] for key in self.mean_intervals),
            *(self.sds[key] for key in self.sd_intervals),
            *(self.correlations[key] for key in self.correlation_intervals),
        ]

    def sample_subjects(self, design: Design, reliability: float | None, rng: np.random.Generator) -> Any:
        """Return an unconstrained vector for each subject of `design`, or for a `UnitDesign` a row for each unit.

        A `reliability` replaces the fitted ones.
        """
        coefficients, sds, matrix = self.compute_prior(design, reliability)
        deviations = rng.multivariate_normal(np.zeros(len(sds)), matrix, len(design.matrix), check_valid="raise")
        if not isinstance(design, UnitDesign):
            return design.matrix @ coefficients + deviations * sds
        means = design.unit_matrix @ coefficients + (deviations * sds)[design.unit_subjects]
        units = rng.normal(means, [self.unit_sds.get((parameter.name, ""), 0) for parameter in design.parameters])
        return np.split(units, design.first_units[1:])

    def compute_prior(self, design: Design, reliability: float | None) -> tuple[Array, Array, Array]:
        """Return the coefficients of `design`, the SDs of its entries, and their correlation matrix."""
        names = [parameter.name for parameter in design.parameters]
        effects = [
            self.effects.get((names[owner], term), 0) if term else _average_levels(self.means, names[owner])
            for owner, term in zip(design.owners, design.terms, strict=True)
        ]
        sds = [self.sds.get(key, _average_levels(self.sds, key[0])) for key in zip(names, design.levels, strict=True)]
        matrix = np.eye(len(names))
        for i, j in combinations(range(len(names)), 2):
            fitted = self.correlations.get((design.label(i), design.label(j)), 0)
            matrix[i, j] = matrix[j, i] = reliability if names[i] == names[j] and reliability is not None else fitted
        return design.term_loadings @ effects, np.array(sds), matrix


def _select_values(rows: Mapping[Key, Mapping[str, Any]], column: str) -> dict[Key, float]:
    """Return the finite values of `column`. A parameter that does not affect the likelihood has no estimates."""
    return {key: row[column] for key, row in rows.items() if np.isfinite(row.get(column, np.nan))}


def _select_intervals(
    rows: Mapping[Key, Mapping[str, Any]], lower_column: str, upper_column: str
) -> dict[Key, Interval]:
    lower = _select_values(rows, lower_column)
    upper = _select_values(rows, upper_column)
    return {key: (lower[key], upper[key]) for key in lower if key in upper}


def _compute_quantile(estimate: float, interval: Interval, deviate: float, transform: Callable[[Any], Array]) -> float:
    """Return, on the scale of `transform`, the quantile at a standard normal `deviate` of a two-piece Gaussian.

    Its median is `estimate`, and its central 95% interval is `interval`.
    """
    centre = transform(estimate)
    bound = transform(interval[int(deviate > 0)])
    return float(centre + deviate * abs(bound - centre) / _Z95)


def _to_fisher_z(correlation: float) -> Array:
    return np.arctanh(np.clip(correlation, -_MAX_CORRELATION, _MAX_CORRELATION))


def _make_positive_definite(correlations: Mapping[Key, float]) -> dict[Key, float]:
    """Return `correlations` after clipping their matrix's eigenvalues at zero and rescaling to a unit diagonal."""
    labels = dict.fromkeys(label for pair in correlations for label in pair)
    indices = {label: index for index, label in enumerate(labels)}
    matrix = np.eye(len(indices))
    for (first, second), value in correlations.items():
        matrix[indices[first], indices[second]] = matrix[indices[second], indices[first]] = value
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    factor = eigenvectors * np.sqrt(np.maximum(eigenvalues, 1e-9))
    factor /= np.linalg.norm(factor, axis=1, keepdims=True)
    return {(first, second): float(factor[indices[first]] @ factor[indices[second]]) for first, second in correlations}


def _average_levels(values: Mapping[Key, float], parameter: str) -> float:
    return float(np.mean([value for (name, _), value in values.items() if name == parameter]))
