"""The contribution of each context length to HCRP's predictions."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from trialwise import NotApplicable
from trialwise.extend import Case, Columns, Estimates, Inputs, stack, with_groups
from trialwise_ddcrp_ngram.analyses.effects import UNIT_KEYS, build_subset_rows, compute_row_mean
from trialwise_ddcrp_ngram.analyses.key_predictions import predict_each_key
from trialwise_ddcrp_ngram.analyses.triplets import Triplets
from trialwise_ddcrp_ngram.analyses.unit_analysis import UnitAnalysis

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require_hcrp(inputs: Inputs) -> None:
    if not any(model.name == "HCRP" for model in inputs.models):
        raise NotApplicable("the analysis requires a fit of HCRP")


def get_hcrp_fit(case: Case) -> Estimates:
    return next(fit for fit in case.fits if fit.model.name == "HCRP")


class ContextDepth(UnitAnalysis):
    """Each level's proportion of HCRP's probability for the response, and its KL divergence from the deepest level.

    Level n conditions on the n previous stimuli. The remainder of the probability comes from the uniform base
    distribution. These values are not tested, because they depend on estimates whose shrinkage varies with the noise.
    """

    name = "context-depth"
    by = (*UNIT_KEYS, "level")
    values = ("share", "kl")
    probabilities = ("share",)

    def run(self, inputs: Inputs) -> pd.DataFrame:
        require_hcrp(inputs)
        parts = map(_summarise_levels, inputs.cases, inputs.each(predict_each_key, "HCRP"), strict=True)
        return with_groups(pd.DataFrame(stack(parts)), inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        return {"group": super().further(table, inputs)["group"]}

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        rows = group[group["trials"] == "all"].assign(level=lambda t: "level " + t["level"].astype(str))
        figure, (contribution_axis, divergence_axis) = figures.panels(2)
        figures.intervals(contribution_axis, rows, "unit", series="level")
        figures.intervals(divergence_axis, rows, "unit", series="level", prefix="kl_")
        for axis, label in (
            (contribution_axis, "Share of P(response)"),
            (divergence_axis, "KL from the deepest level (nats)"),
        ):
            figures.session_axis(axis, rows)
            axis.set_ylabel(label)
        return figures.legend(figure)


def _summarise_levels(case: Case, predictions: Columns) -> Columns:
    """Return the means of `predict_each_key`'s `share` and `kl` on correct trials, by trial subset and level."""
    triplets = Triplets(case)
    level_count = predictions["kl"].shape[1]
    usable = triplets.correct & ~np.isnan(predictions["kl"]).any(axis=1)  # A unit's first trials lack deep levels.
    return stack(
        build_subset_rows(
            case.subject.id,
            subset,
            ["HCRP"] * level_count,
            level=np.arange(level_count),
            share=compute_row_mean(predictions["share"], subset.rows[usable[subset.rows]]),
            kl=compute_row_mean(predictions["kl"], subset.rows[usable[subset.rows]]),
        )
        for subset in triplets.iter_subsets()
    )
