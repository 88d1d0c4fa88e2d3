"""Figures of a fit itself: its ranking, its parameters, its held-out trials and its recovery."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from trialwise import figures
from trialwise.analyses.analysis import group_means
from trialwise.analyses.unit_alignment import aligned
from trialwise.core.comparator import IBIC_COLUMNS, compute_gaps, get_ranking_columns, scored_models
from trialwise.core.task_spec import HeldOutMeasure
from trialwise.reporting.effect_plots import plot_effects
from trialwise.reporting.effect_summary import EffectSummary
from trialwise.storage.posterior_draws import ModelDraws
from trialwise.workflows.results import Results

_MAX_LABELLED_SUBJECTS = 12


def plot_fit_figures(results: Results, measure: HeldOutMeasure | None) -> dict[str, Figure]:
    """Return the figures that apply to `results`, by name. `measure` selects the held-out statistic to plot."""
    scored = scored_models(results.models)
    plots = {}
    if len(scored) > 1:
        plots["ranking"] = plot_ranking(scored)
    if model := results.main_model:
        plots |= plot_effects(EffectSummary(results, model))
        if len(estimates := results.rows("parameters", model)):
            plots["parameters"] = plot_parameters(estimates)
    learners = [
        name for name in scored.drop_duplicates("family")["model"] if not results.manifest.models[name].baseline
    ]
    units = results.units[results.units["model"].isin(learners)]
    if measure and len(units) and units[measure.column].notna().any():
        plots["held-out"] = plot_held_out_gain(units, measure)
    if results.manifest.posterior:
        plots["posterior"] = plot_posterior(results.draws())
    return plots


def plot_ranking(scored: pd.DataFrame) -> Figure:
    """Plot each model's gap from the best model in `scored`, with one row per family."""
    gaps = compute_gaps(scored).groupby(scored["family"], sort=False)
    quantity = "iBIC score (log units)" if get_ranking_columns(scored) == IBIC_COLUMNS else "Log marginal likelihood"
    figure, [axis] = figures.panels(height=0.5 + 0.36 * len(gaps))
    for row, (_, values) in enumerate(gaps):
        jitter = 0.28 * np.sin(2.4 * np.arange(len(values)))  # Deterministic, and 0 for the best variant.
        axis.plot(
            values[1:],
            row + jitter[1:],
            ".",
            color=figures.COLOURS[4],
            markersize=4,
            label="other variants" if len(values) > 1 else "",
        )
        axis.plot(values.iloc[0], row, "D", color=figures.COLOURS[0], markersize=6, label="best of the family")
    axis.set_yticks(range(len(gaps)), [figures.plain(family, 30) for family, _ in gaps])
    axis.set_xscale("symlog", linthresh=1, linscale=0.5)
    axis.xaxis.set_major_formatter("{x:g}")
    axis.set(
        xlabel=f"{quantity} behind the best model",
        ylim=(len(gaps) - 0.5, -0.5),
        xlim=(-0.2, 1.5 * max(gaps.max().max(), 7)),
    )
    return figures.legend(figure) if gaps.size().max() > 1 else figure


def plot_parameters(estimates: pd.DataFrame) -> Figure:
    """Plot `estimates` with their intervals, one panel per parameter. Many subjects are sorted, and not labelled."""
    if "level" in estimates:
        estimates = estimates.assign(parameter=estimates["parameter"] + ", " + estimates["level"])
    by_parameter = list(estimates.groupby("parameter", sort=False))
    figure, axes = figures.panels(len(by_parameter), columns=3 if len(by_parameter) != 4 else 2, height=2)
    by_unit = estimates["unit"].nunique() > 1
    for axis, (name, rows) in zip(axes, by_parameter, strict=True):
        label_subjects = len(rows) <= _MAX_LABELLED_SUBJECTS and not by_unit
        keep_order = label_subjects or rows["subject"].nunique() == 1
        if not keep_order:
            rows = rows.sort_values("estimate")
        positions = np.arange(1, len(rows) + 1)
        style = {"color": figures.COLOURS[0], "rasterized": len(rows) > 250}
        axis.vlines(
            positions, rows["lower"], rows["upper"], linewidth=1 if len(rows) < 60 else 0.6, alpha=0.45, **style
        )
        axis.plot(positions, rows["estimate"], "o", markersize=3.5 if len(rows) < 60 else 1.5, **style)
        if label_subjects:
            x_label = "Subject"
        elif keep_order:
            x_label = "Sessions and epochs"
        else:
            x_label = "Units, sorted" if by_unit else "Subjects, sorted"
        axis.set(xlabel=x_label, ylabel=figures.plain(name, 20))
        figures.set_interval_scale(axis, rows)
        if label_subjects:
            labels = [figures.plain(truncate_start(subject, 14)) for subject in rows["subject"]]
            axis.set_xticks(positions, labels, rotation=90 if sum(map(len, labels)) > 14 else 0, fontsize=8)
    return figure


def truncate_start(text: str, length: int) -> str:
    """Return `text` cut to `length` characters, with an ellipsis in place of its start."""
    return text if len(text) <= length else "…" + text[1 - length :]


def plot_held_out_gain(units: pd.DataFrame, measure: HeldOutMeasure) -> Figure:
    """Plot each model's mean gain over the baseline in the held-out statistic `measure`, from the `units` table."""
    units = aligned(units, units)
    gains = units.assign(effect=units[measure.column] - units[measure.baseline]).rename(columns={"model": "source"})
    figure, [axis] = figures.panels()
    has_several_units = units["unit"].nunique() > 1
    table = group_means(
        gains.assign(unit=gains["unit"].astype(int), name=gains["source"]),
        ["source", "unit", "session", "name"],
        ["effect"],
    )
    figures.intervals(axis, table, "unit" if has_several_units else "name")
    figures.zero_line(axis)
    axis.set_ylabel(measure.label)
    if has_several_units:
        figures.session_axis(axis, table)
    return figures.legend(figure) if has_several_units else figure


def plot_confusion_matrix(confusion: pd.DataFrame) -> Figure:
    """Plot the proportion of studies that each fitted model won, for each simulated model in `confusion`."""
    rows, columns = (list(dict.fromkeys(confusion[name])) for name in ("simulated", "fitted"))
    proportions = confusion["studies_won"].to_numpy(dtype=float).reshape(len(rows), len(columns))
    figure, [axis] = figures.panels(height=2.5 + 0.4 * len(rows))
    figure.colorbar(
        axis.imshow(proportions, cmap="Blues", vmin=0, vmax=1, aspect="auto"), label="Proportion of studies won"
    )
    for (row, column), proportion in np.ndenumerate(proportions):
        axis.text(
            column, row, f"{proportion:.2f}", ha="center", va="center", color="white" if proportion > 0.6 else "black"
        )
    axis.set_yticks(range(len(rows)), [figures.plain(name, 28) for name in rows])
    axis.set_xticks(range(len(columns)), [figures.plain(name, 28) for name in columns], rotation=90)
    axis.set(xlabel="Fitted", ylabel="Simulated from")
    return figure


def plot_recovery(estimates: pd.DataFrame) -> Figure:
    """Plot the recovered against the true values in `estimates`, with one panel per model and parameter."""
    by_parameter = estimates.groupby(["simulated", "parameter"], sort=False)
    figure, axes = figures.panels(len(by_parameter), columns=3, height=2.3)
    for axis, ((model, parameter), rows) in zip(axes, by_parameter, strict=True):
        axis.plot(rows["true"], rows["estimate"], ".", color=figures.COLOURS[0], alpha=0.5, rasterized=len(rows) > 500)
        axis.axline((rows["true"].mean(),) * 2, slope=1, color="#bbbbbb", linewidth=0.8, zorder=0)
        axis.set(xlabel=figures.plain(f"True {parameter}", 24), ylabel="Recovered")
        axis.set_title(figures.plain(model, 28), fontsize=9)
    return figure


def plot_power_curve(table: pd.DataFrame) -> Figure:
    """Plot power against sample size from `table`, with one panel per effect."""
    effects = table.groupby(["parameter", "term", "size"], sort=False)
    figure, axes = figures.panels(len(effects))
    for axis, ((parameter, term, size), rows) in zip(axes, effects, strict=True):
        figures.intervals(
            axis, rows.assign(mean=rows["power"], source=rows["trials"].map("{} trials".format)), "subjects"
        )
        axis.axhline(0.8, color="#bbbbbb", linewidth=0.8, zorder=0)
        axis.set(
            xlabel="Subjects",
            ylabel="Power",
            ylim=(0, 1.02),
            title=figures.plain(f"{parameter}: {term} = {size:g}", 40),
        )
    return figures.legend(figure)


def plot_correlations(table: pd.DataFrame) -> Figure:
    """Plot each correlation in `table` with its interval, with one panel for each pair of fits."""
    pairs = list(table.groupby(["fit", "other_fit"], sort=False))
    figure, axes = figures.panels(len(pairs), columns=1, height=0.6 + 0.21 * max(len(rows) for _, rows in pairs))
    colour = figures.COLOURS[0]
    for axis, ((fit, other_fit), rows) in zip(axes, pairs, strict=True):
        positions = np.arange(len(rows))
        axis.axvline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
        axis.hlines(positions, rows["lower"], rows["upper"], color=colour, linewidth=1)
        fills = np.where(rows["p"] < 0.05, colour, "white")
        axis.scatter(rows["correlation"], positions, 24, fills, edgecolors=colour, zorder=3)
        axis.set_yticks(positions, list(map(figures.plain, rows["parameter"] + " and " + rows["other"])))
        label = figures.plain(f"Correlation between {fit} and {other_fit}")
        axis.set(xlabel=label, xlim=(-1.02, 1.02), ylim=(len(rows) - 0.4, -0.6))
    return figure


def plot_posterior(draws: ModelDraws) -> Figure:
    """Plot each chain's trace and the pooled histogram, for each group-level quantity in `draws`."""
    figure, axes = figures.panels(len(draws.names), columns=3, height=1.15)
    step = draws.group.shape[1] // 250 + 1
    for axis, name, chains in zip(axes, draws.names, np.moveaxis(draws.group, 2, 0), strict=True):
        counts, edges = np.histogram(chains, 30)
        draw_indices = np.arange(0, chains.shape[1], step)
        for chain, colour in zip(chains, figures.COLOURS, strict=False):
            axis.plot(draw_indices, chain[draw_indices], color=colour, linewidth=0.4, alpha=0.7)
        histogram_base = 1.04 * chains.shape[1]
        bar_ends = histogram_base * (1 + 0.3 * counts / counts.max())
        axis.stairs(
            bar_ends, edges, orientation="horizontal", baseline=histogram_base, fill=True, color=figures.COLOURS[6]
        )
        axis.set_xticks([])
        axis.locator_params(axis="y", nbins=3)
        axis.set_title(figures.plain(name, 34), fontsize=9)
    return figure
