"""Parameter estimates by unit."""

from typing import TYPE_CHECKING

import pandas as pd

from trialwise import NotApplicable
from trialwise.extend import Inputs, with_groups
from trialwise_ddcrp_ngram.analyses.unit_analysis import UnitAnalysis, list_units

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ParameterTrajectory(UnitAnalysis):
    """Each parameter's estimate by unit; the figure shows the best model.

    Bars are 95% intervals of the group mean or, for a single subject, of the estimate. Shrinkage toward the prior
    differs between sessions, so these estimates are not evidence of a change.
    """

    name = "parameter-course"
    by = ("source", "parameter", "unit", "session")
    values = ("estimate",)

    def run(self, inputs: Inputs) -> pd.DataFrame:
        units = list_units(inputs)
        if not inputs.models or inputs.parameters["unit"].isna().all():
            raise NotApplicable("the analysis requires a model that was fitted unit by unit, as random-search does")
        if len(units) == len(inputs.cases):
            raise NotApplicable("each subject has a single unit; --set split_sessions=1 gives one for each epoch")
        table = inputs.parameters.merge(units)
        columns = ["model", "subject", "unit", "session", "parameter", "estimate", "lower", "upper"]
        return with_groups(table[columns].rename(columns={"model": "source"}), inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Return the group means only: shrinkage differs between sessions, so `parameter-change` has the tests."""
        return {"group": super().further(table, inputs)["group"]}

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        plotted = group if table["subject"].nunique() > 1 else table.rename(columns={"estimate": "mean"})
        parts = list(plotted[plotted["source"] == plotted["source"].iloc[0]].groupby("parameter", sort=False))
        figure, axes = figures.panels(len(parts), columns=4 if len(parts) > 4 else 2, height=1.9, sharex=True)
        for axis, (name, rows) in zip(axes, parts, strict=True):
            figures.intervals(axis, rows, "unit")
            axis.set_ylabel(figures.plain(name) + (" (trials)" if name.startswith("tau") else ""))
        for axis in axes[-4:]:
            figures.session_axis(axis, plotted)
        return figures.legend(figure)
