"""The coefficient of each model's surprisal in the regression of reaction times."""

from typing import TYPE_CHECKING

import pandas as pd

from trialwise import NotApplicable
from trialwise.extend import Inputs, with_groups
from trialwise_ddcrp_ngram.analyses.unit_analysis import UnitAnalysis

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SurprisalCoefficient(UnitAnalysis):
    """b_surprisal: the slowing per nat of a model's surprisal. A pooled fit keeps it positive, so it is no test."""

    name = "b-surprisal"
    title = "The coefficient of surprisal"
    by = ("source", "unit", "session")
    values = ("b_surprisal",)

    def run(self, inputs: Inputs) -> pd.DataFrame:
        columns = ["unit", "session", "b_surprisal"]
        parts = [
            pd.DataFrame({"source": fit.model.name, "subject": case.subject.id} | {k: fit.units[k] for k in columns})
            for case in inputs.cases
            for fit in case.fits
            if fit.units and not fit.model.is_baseline
        ]
        if not parts:
            raise NotApplicable("the analysis requires a fitted model other than a baseline")
        return with_groups(pd.concat(parts, ignore_index=True).astype({"unit": int, "b_surprisal": float}), inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Return no tests of a pooled fit: its estimates are positive and shrunk, so `parameter-change` has them."""
        tables = super().further(table, inputs)
        return {"group": tables["group"]} if (inputs.parameters["parameter"] == "b_surprisal").any() else tables

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, [axis] = figures.panels()
        figures.intervals(axis, group, "unit")
        figures.zero_line(axis)
        figures.session_axis(axis, group)
        axis.set_ylabel("b_surprisal (ms per nat)")
        return figures.legend(figure)
