"""Figures of a model's parameters by group, condition and covariate."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from trialwise import figures
from trialwise.reporting.effect_summary import EffectSummary


def plot_effects(summary: EffectSummary) -> dict[str, Figure]:
    """Return the figure `effects`, with a panel for each parameter's factors and for each of its covariates."""
    panels: list[tuple[str, list[str]]] = []
    for parameter in dict.fromkeys(summary.effects.get("parameter", ())):
        columns = dict.fromkeys(factor.column for term in summary.list_factors(parameter) for factor in term)
        factors = [name for name in summary.levels if name in columns]
        panels += [(parameter, factors)] if factors else []
        panels += [(parameter, [name]) for name in columns if name.casefold() in summary.covariates]
    if not panels:
        return {}
    figure, axes = figures.panels(len(panels), columns=2 if len(panels) == 4 else 3, height=2.2)
    estimates = summary.results.rows("parameters", summary.model)
    for axis, (parameter, names) in zip(axes, panels, strict=True):
        if names[0] in summary.levels:
            _plot_conditions(axis, summary.conditions[summary.conditions["parameter"] == parameter], summary, names[-1])
        else:
            rows = estimates[estimates["parameter"] == parameter]
            values = rows["subject"].map(summary.covariates[names[0].casefold()])
            axis.plot(values, rows["estimate"], "o", color=figures.COLOURS[6], markersize=2.5, alpha=0.7)
        axis.set(xlabel=figures.plain(names[-1], 30), ylabel=figures.plain(parameter, 20))
    return {"effects": figures.legend(figure)}


def _plot_conditions(axis: Any, rows: pd.DataFrame, summary: EffectSummary, factor: str) -> None:
    """Plot `rows` of `conditions` against the levels of `factor`, with a series for each level of the others."""
    series_factors = [name for name in summary.levels if name != factor]
    series = [", ".join(f"{name} {row[name]}" for name in series_factors) for _, row in rows.iterrows()]
    table = rows[["lower", "upper"]].assign(mean=rows["natural_median"], source=series, level=rows[factor])
    figures.intervals(axis, table, "level")
    figures.set_interval_scale(axis, table)
