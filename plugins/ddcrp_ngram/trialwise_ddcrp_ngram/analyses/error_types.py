"""The types and reaction times of errors at low triplets."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.extend import MEASURED, Array, Inputs, group_means, session_order
from trialwise_ddcrp_ngram.analyses.effects import UNIT_KEYS, EffectAnalysis, compute_row_mean
from trialwise_ddcrp_ngram.analyses.triplets import Triplets

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ErrorTypeAnalysis(EffectAnalysis):
    """Errors at low triplets: their proportions by type, and their reaction times relative to other errors.

    A pattern error completes a high triplet. A recency error repeats the last response to the same two stimuli.
    """

    name = "errors"
    by = (*UNIT_KEYS, "error_type")
    values = ("effect", "share")
    tested = values
    probabilities = ("share",)
    skip_reason = (
        "there are no scored errors at low triplets; the analysis requires a response column with the pressed keys"
    )

    def compute_effects(self, triplets: Triplets, rows: Array, rt: Array) -> list[dict[str, Any]]:
        rows = rows[~triplets.correct[rows] & ~triplets.high[rows]]
        pattern = triplets.is_high_continuation(triplets.response)[rows]
        recency = ~pattern & (triplets.response == triplets.last_response)[rows]
        type_masks = {"pattern": pattern, "recency": recency, "other": ~pattern & ~recency}
        other_rt = compute_row_mean(rt, rows[type_masks["other"]])
        return [
            {
                "error_type": name,
                "n_errors": int(mask.sum()),
                "share": mask.mean() if len(rows) else np.nan,
                "effect": compute_row_mean(rt, rows[mask]) - other_rt,
            }
            for name, mask in type_masks.items()
        ]

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        tables = super().further(table, inputs)
        return tables | (
            {"regression": _fit_parameter_regressions(table, inputs.parameters)} if len(inputs.parameters) else {}
        )

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        table = table[table["trials"] == "all"]
        group = group[(group["trials"] == "all") & (group["source"] == MEASURED)]
        figure, (proportion_axis, rt_axis) = figures.panels(2)
        figures.intervals(proportion_axis, group, "unit", series="error_type", prefix="share_")
        for shade, line, bars in zip(
            np.repeat(["0.1", "0.45", "0.7"], len(proportion_axis.lines) // 3),
            proportion_axis.lines,
            proportion_axis.collections,
            strict=True,
        ):
            line.set_color(str(shade))  # Colours are reserved for models.
            bars.set_color(str(shade))
        proportion_axis.set(ylabel="Share of errors", ylim=(0, 1))
        figures.session_axis(proportion_axis, group)
        proportion_axis.legend(
            frameon=False, fontsize=8, ncols=2 if "group" in table else 3, columnspacing=0.8, handlelength=1
        )
        keys = [key for key in ("source", "error_type", "group") if key in table]
        by_subject = table[table["error_type"] != "other"].groupby([*keys, "subject"], sort=False)["effect"].mean()
        figures.intervals(rt_axis, group_means(by_subject.reset_index(), keys, ["effect"]), "error_type")
        figures.zero_line(rt_axis)
        rt_axis.set_ylabel("RT minus other errors' (ms)")
        return figures.legend(figure, [rt_axis])


def _fit_parameter_regressions(table: pd.DataFrame, parameters: pd.DataFrame) -> pd.DataFrame:
    """Regress each measured error proportion and relative RT on each parameter, with session as a linear term.

    There are no p values, because the estimates are shrunk by amounts that vary with the noise and the session.
    """
    measured = table[(table["source"] == MEASURED) & (table["trials"] == "all")].rename(
        columns={"effect": "relative_rt"}
    )
    sessions = session_order(measured.groupby("subject")["session"].unique())
    measured = measured.assign(order=measured["session"].map(sessions.index))
    joined = measured.merge(parameters.dropna(subset="unit"), on=["subject", "unit"])
    rows = []
    for (model, parameter, error_type), group in joined.groupby(["model", "parameter", "error_type"], sort=False):
        for outcome in ("share",) if error_type == "other" else ("share", "relative_rt"):
            complete = group.dropna(subset=[outcome, "estimate"])
            y, x, order = complete[[outcome, "estimate", "order"]].to_numpy(dtype=float).T
            slopes = _estimate_slopes(
                y, [x, order] if len(set(order)) > 1 else [x], pd.factorize(complete["subject"])[0]
            )
            rows.append((model, parameter, error_type, outcome, *slopes.ravel(), len(complete)))
    statistics = ["slope", "se", "session_slope", "session_se", "n"]
    return pd.DataFrame(rows, columns=["model", "parameter", "error_type", "outcome", *statistics])


def _estimate_slopes(y: Array, predictors: list[Array], subject_indices: Array) -> Array:
    """Regress `y` on one or two `predictors`. Return a (2, 2) array of slope and SE, with NaN where undefined.

    With several subjects the SE is a leave-one-subject-out jackknife, because a subject's units are not independent.
    """
    design = np.column_stack([*predictors, np.ones(len(y))])
    statistics = np.full((2, 2), np.nan)
    n_subjects = subject_indices.max(initial=0) + 1
    degrees_of_freedom = len(y) - design.shape[1] if n_subjects == 1 else n_subjects - 1
    if (
        min(degrees_of_freedom, len(y) - design.shape[1]) < 1
        or np.linalg.matrix_rank(design) < design.shape[1]
        or not np.ptp(y)
    ):
        return statistics
    pseudo_inverse = np.linalg.pinv(design)
    slopes = pseudo_inverse @ y
    residuals = y - design @ (pseudo_inverse @ y)
    if n_subjects == 1:
        variances = residuals @ residuals / degrees_of_freedom * np.sum(pseudo_inverse**2, axis=1)
    else:
        products = design.T @ design
        moments = design.T @ y
        parts = [(design[subject_indices == index], y[subject_indices == index]) for index in range(n_subjects)]
        inverses = np.linalg.pinv([products - x.T @ x for x, _ in parts])
        remaining_moments = np.array([moments - x.T @ subject_y for x, subject_y in parts])
        jackknife_slopes = (inverses @ remaining_moments[..., None])[..., 0]
        variances = degrees_of_freedom / n_subjects * np.sum((jackknife_slopes - slopes) ** 2, axis=0)
    standard_errors = np.sqrt(np.where(variances > 0, variances, np.nan))
    statistics[: len(predictors)] = np.column_stack([slopes, standard_errors])[:-1]  # The last row is the intercept.
    return statistics
