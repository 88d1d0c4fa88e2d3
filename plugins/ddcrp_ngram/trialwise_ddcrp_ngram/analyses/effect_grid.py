"""The trigram and smoothing effects that each predictor produces over a grid of alpha and tau."""

from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from trialwise import NotApplicable
from trialwise.extend import MEASURED, Array, Case, Columns, Inputs, group_means, stack
from trialwise_ddcrp_ngram.analyses.effects import (
    UNIT_KEYS,
    build_subset_rows,
    compute_smoothing_effect,
    compute_trigram_effect,
)
from trialwise_ddcrp_ngram.analyses.triplets import Triplets, TripletSettings, iter_reaction_times
from trialwise_ddcrp_ngram.analyses.unit_analysis import UnitAnalysis, align_units
from trialwise_ddcrp_ngram.models.reaction_times import SequencePredictor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GRID = np.array(list(product((0.1, 1, 7, 50), (3, 20, 200, 2000))))  # Alpha and tau, the same at every level.


class EffectGrid(UnitAnalysis):
    """The trigram and smoothing effects in the first and last training sessions, as measured and as predicted.

    Small points are a predictor's settings over a grid of alpha and tau. Large ones are its best-fitting parameters.
    """

    name = "effect-grid"
    by = (*UNIT_KEYS, "setting", "alpha", "tau")
    values = ("trigram_effect", "smoothing_effect")
    settings: TripletSettings = TripletSettings()

    def run(self, inputs: Inputs) -> pd.DataFrame:
        names = [model.name for model in inputs.models if isinstance(model, SequencePredictor)]
        if not names:
            raise NotApplicable("the analysis requires a fit of HCRP, Trigram, UCRP or SCRP")
        parts = []
        grids = inputs.each(_compute_grid_effects)
        for (triplets, sources, rt), grid_effects in zip(iter_reaction_times(inputs), grids, strict=True):
            fitted_effects = _compute_effects(triplets, rt[:, np.isin(sources, [MEASURED, *names])])
            parts.append(_build_rows(triplets, names, np.dstack([fitted_effects, grid_effects])))
        table = pd.DataFrame(stack(parts))
        if table[list(self.values)].isna().any(axis=1).all():
            raise NotApplicable("no unit has both a trigram effect and a smoothing effect")
        return table

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Return the group means only. Grid points are not estimates, so they are not tested."""
        return {"group": group_means(align_units(table, inputs), self.by, self.values)}

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        group = group[group["trials"] == "all"]
        training = table.groupby("session")["training"].mean() > 0.5
        sessions = [session for session in dict.fromkeys(group["session"]) if training[session]]
        plotted_sessions = list(dict.fromkeys([sessions[0], sessions[-1]]))
        sources = list(dict.fromkeys(group["source"]))
        figure, axes = figures.panels(len(plotted_sessions))
        for axis, session in zip(axes, plotted_sessions, strict=True):
            rows = group[group["session"] == session].groupby(["source", "setting", "alpha", "tau"], dropna=False)
            means = rows[["mean", "smoothing_effect_mean"]].mean()
            for (source, setting), points in means.groupby(["source", "setting"]):
                style = figures.style(source, sources) | {"markersize": 3, "alpha": 0.6}
                if setting != "grid":
                    style |= {
                        "markersize": 8,
                        "alpha": 1,
                        "markeredgecolor": "black",
                        "label": figures.plain(source),
                        "zorder": 3,
                    }
                axis.plot(*points.to_numpy().T, linewidth=0, **style)
            axis.set(xlabel="Trigram effect (ms)", ylabel="Smoothing effect (ms per trial)")
            axis.set_title(f"Session {figures.plain(session)}", fontsize=10)
        return figures.legend(figure)


def _compute_effects(triplets: Triplets, rt: Array) -> Array:
    """Return the trigram and smoothing effects of each column of `rt`, by trial subset, effect and column."""
    functions = (compute_trigram_effect, compute_smoothing_effect)
    return np.array(
        [[compute(triplets, subset.rows, rt) for compute in functions] for subset in triplets.iter_subsets()]
    )


def _compute_grid_effects(case: Case) -> Array:
    """Return `_compute_effects` with a column for each predictor and point of `_GRID`."""
    triplets = Triplets(case)
    subject = triplets.subject
    predictors = [fit.model for fit in case.fits if isinstance(fit.model, SequencePredictor)]
    probabilities = np.hstack([predictor.predict_on_grid(subject, *_GRID.T) for predictor in predictors])
    predicted = [
        regression.predict_many(probabilities[unit])
        for unit, regression in zip(subject.units, subject.regressions, strict=True)
    ]
    return _compute_effects(triplets, np.vstack(predicted))


def _build_rows(triplets: Triplets, names: list[str], effects: Array) -> Columns:
    """Return the rows of `effects`, whose columns are the measured times, the predictors `names` and their grids."""
    subject = triplets.subject
    settings = np.repeat([MEASURED, "fitted", "grid"], [1, len(names), len(names) * len(_GRID)])
    alpha, tau = np.vstack([np.full((1 + len(names), 2), np.nan), *[_GRID] * len(names)]).T
    sources = [MEASURED, *names, *(name for name in names for _ in _GRID)]
    return stack(
        build_subset_rows(
            subject.id,
            subset,
            sources,
            setting=settings,
            alpha=alpha,
            tau=tau,
            training=triplets.training[subject.units[subset.unit - 1].start],
            trigram_effect=trigram_effect,
            smoothing_effect=smoothing_effect,
        )
        for subset, (trigram_effect, smoothing_effect) in zip(triplets.iter_subsets(), effects, strict=True)
    )
