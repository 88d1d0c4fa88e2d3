"""Residuals of the fitted models' log reaction times."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise import Analysis, NotApplicable
from trialwise.extend import Array, Inputs, lagged, runs, stack, starts
from trialwise_ddcrp_ngram.analyses.triplets import Triplets, iter_reaction_times

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BIN_COUNT = 10
_MAX_LAG = 10
_LABELS = {"time": "Tenth of the session", "key": "Key", "position": "Tenth of the block", "lag": "Lag (trials)"}


class Residuals(Analysis):
    """Measured minus predicted ln RT on scored trials, by time, key and position in the block, and its autocorrelation.

    Residuals are centred within each subject. A trend indicates an effect that the response model omits, which may be
    misattributed to learning. `regressors=default,history` accounts for autocorrelation.
    """

    name = "residuals"
    task = "serial-rt"
    by = ("source", "against", "level")
    values = ("value",)

    def run(self, inputs: Inputs) -> pd.DataFrame:
        if not inputs.models:
            raise NotApplicable("the analysis requires a fitted model")
        parts = []
        for triplets, sources, rt in iter_reaction_times(inputs):
            for against, levels, values in _summarise_residuals(triplets, np.log(rt[:, :1] / rt[:, 1:])):
                keys: dict[str, Any] = {
                    "source": np.repeat(sources[1:], len(levels)),
                    "subject": triplets.subject.id,
                    "against": against,
                }
                keys |= {"level": np.tile(levels, len(sources) - 1), "value": values.T.ravel()}
                parts.append({name: np.broadcast_to(value, values.size) for name, value in keys.items()})
        return pd.DataFrame(stack(parts))

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, axes = figures.panels(4, height=2.2)
        for axis, (against, label) in zip(axes, _LABELS.items(), strict=True):
            figures.intervals(axis, group[group["against"] == against], "level")
            figures.zero_line(axis)
            axis.set(xlabel=label, ylabel="Autocorrelation" if against == "lag" else "Residual (ln RT)")
        return figures.legend(figure)


def _summarise_residuals(triplets: Triplets, residuals: Array) -> list[tuple[str, Array, Array]]:
    """Return (factor, levels, values by level and model) for the mean `residuals` and for their autocorrelation."""
    used = triplets.subject.scored[0] | triplets.subject.held_out
    centred = np.where(used[:, None], residuals - residuals[used].mean(axis=0), 0)
    summaries = []
    sessions = np.cumsum(starts(triplets.columns["session"]))
    for against, level in (
        ("time", _assign_deciles(sessions)),
        ("key", triplets.response + 1),
        ("position", _assign_deciles(triplets.blocks)),
    ):
        levels = np.unique(level[used])
        level_masks = (level == levels[:, None]) & used
        summaries.append((against, levels, level_masks @ centred / level_masks.sum(axis=1, keepdims=True)))
    lags = np.arange(1, _MAX_LAG + 1)
    correlations = []
    for lag in lags.tolist():
        pairs = np.flatnonzero(used & lagged(used, lag, False) & (triplets.blocks == lagged(triplets.blocks, lag)))
        products = np.sum(centred[pairs] * centred[pairs - lag], axis=0) / (len(pairs) or np.nan)
        correlations.append(products / np.mean(centred[used] ** 2, axis=0))
    return [*summaries, ("lag", lags, np.array(correlations))]


def _assign_deciles(segment_ids: Array) -> Array:
    """Return the decile (1 to 10) of each trial's position within its run of equal `segment_ids`."""
    sizes = [span.stop - span.start for span in runs(segment_ids)]
    return np.concatenate([np.arange(size) * _BIN_COUNT // size + 1 for size in sizes])
