"""Ranking by the predictive log likelihood of held-out data."""

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise.core.comparator import Comparator, Fits
from trialwise.core.settings import Settings
from trialwise.util.errors import InputError


class HeldOutSettings(Settings):
    folds: int = Field(default=5, ge=2, description="Folds of subjects, on a task that holds no trials out.")


class HeldOut(Comparator):
    """Predictive log likelihood of held-out trials or subjects."""

    name = "held-out"
    mixes_fitters = True
    settings: HeldOutSettings = HeldOutSettings()

    @property
    def folds(self) -> int:
        return self.settings.folds

    def compare(self, fits: Fits, families: bool) -> pd.DataFrame:
        assert fits.held_out is not None
        models = fits.models.set_index("model")
        if not families:
            gaps = _compute_gaps(fits.held_out, "model")
            table = models[["family"]].join(gaps).join(models["problems"])
            return table.sort_values("gap", kind="stable").reset_index()
        # The best held-out score among a family's variants would grow with their number. So each fold is predicted by
        # the variant that did best without it.
        rows = fits.held_out.assign(family=fits.held_out["model"].map(models["family"]))
        fitted = rows.dropna(subset="training_score").sort_values(["training_score", "model"], ascending=[False, True])
        chosen = fitted.drop_duplicates(["family", "fold"])[["family", "fold", "model"]]
        modal_variant = chosen.groupby("family")["model"].agg(lambda names: names.mode()[0])
        table = pd.DataFrame(index=pd.Index(models["family"].unique(), name="family")).assign(model=modal_variant)
        table = table.join(_compute_gaps(rows.merge(chosen), "family")).assign(
            problems=modal_variant.map(models["problems"])
        )
        return table.sort_values("gap", kind="stable").reset_index()


def _compute_gaps(held_out: pd.DataFrame, by: str) -> pd.DataFrame:
    """Return the total log likelihood and the gap from the best, for each value of column `by` with no missing cell."""
    pairing_column = "subject" if held_out["subject"].nunique() > 1 else "unit"
    cells = held_out.pivot(index=["subject", "unit"], columns=by, values="log_likelihood").dropna(axis=1)
    if cells.empty:
        raise InputError("No model has a held-out score for every subject, so there is nothing to compare.")
    scores = cells.groupby(pairing_column).sum()
    differences = scores.rsub(scores[scores.sum().idxmax()], axis=0)
    columns = {
        "log_likelihood": scores.sum(),
        "gap": differences.sum(),
        "gap_se": differences.std() * np.sqrt(len(scores)),  # Of the sum of the paired differences.
        "paired_over": f"{len(scores)} {pairing_column}s",
    }
    return pd.DataFrame(columns)
