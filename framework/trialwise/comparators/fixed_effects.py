"""Rankings that assume one model for all subjects: by the marginal likelihood, or by its iBIC approximation."""

from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.core.comparator import (
    MARGINAL_COLUMNS,
    Comparator,
    Fits,
    best_of_each_family,
    compute_gaps,
    drop_marginal_columns,
    get_ranking_columns,
    scored_models,
    sort_models,
)
from trialwise.util.references import DEZFOULI


class Marginal(Comparator):
    """Ranks by the log marginal likelihood: the evidence with the group prior's values integrated out."""

    name = "marginal"

    references = (DEZFOULI,)

    def methods(self) -> str:
        return (
            "Models were ranked by their log marginal likelihood, with the subjects' parameters and any group-level "
            "hyperparameters integrated out (Dezfouli & Balleine 2019, eq. 23), less a BIC penalty for any response "
            "coefficients."
        )

    def compare(self, fits: Fits, families: bool) -> pd.DataFrame:
        ranked = sort_models(fits.models).reset_index(drop=True)
        errors = ranked[get_ranking_columns(ranked).error]
        table = ranked[["model", "family", "n_parameters", "log_evidence", "log_evidence_se", "score"]].assign(
            ibic=-2 * ranked["score"],
            **ranked.filter([MARGINAL_COLUMNS.value]),
            gap=compute_gaps(ranked),
            gap_se=np.hypot(errors, errors[0]).where(ranked.index > 0, 0.0),
            best_of_family=~ranked["family"].duplicated() & ranked["score"].notna(),
            converged=ranked["converged"],
            problems=ranked["problems"],
        )
        return best_of_each_family(table.drop(columns="best_of_family")) if families else table

    def further(self, fits: Fits) -> dict[str, pd.DataFrame]:
        return {"families": self.compare(fits, families=True), "parameters": _compute_parameter_support(fits)}


class IBIC(Marginal):
    """Ranks by evidence less a penalty for the group prior. Higher is better, and iBIC = -2 * score."""

    name = "ibic"

    def methods(self) -> str:
        return (
            "Models were ranked by their summed log evidence less half the number of group-level hyperparameters times "
            "the log of the number of observations (the integrated BIC; Dezfouli & Balleine 2019), and less a BIC "
            "penalty for any response coefficients."
        )

    def compare(self, fits: Fits, families: bool) -> pd.DataFrame:
        return super().compare(replace(fits, models=drop_marginal_columns(fits.models)), families)

    def further(self, fits: Fits) -> dict[str, pd.DataFrame]:
        return super().further(replace(fits, models=drop_marginal_columns(fits.models)))


def select_default_comparator(models: pd.DataFrame) -> Comparator:
    """Return the comparator whose order is that of `scored_models(models)`."""
    return Marginal() if get_ranking_columns(models) == MARGINAL_COLUMNS else IBIC()


def _compute_parameter_support(fits: Fits) -> pd.DataFrame:
    """Return the log Bayes factor for freeing each optional parameter, over variant pairs that differ only in it."""
    rows = []
    scored = scored_models(fits.models)
    value_column = get_ranking_columns(scored).value
    family_keys = scored["family"] + scored.get("setting_note", "")  # Pair only equal settings.
    for family, members in scored.groupby(family_keys, sort=False):
        names = [fits.parameters[model] for model in members["model"]]
        scores = dict(zip(map(frozenset, names), members[value_column], strict=True))
        for name in dict.fromkeys(name for free in sorted(names, key=len, reverse=True) for name in free):
            score_pairs = [
                (score, scores[free - {name}])
                for free, score in scores.items()
                if name in free and free - {name} in scores
            ]
            if score_pairs:
                freed, fixed = np.array(score_pairs).T
                log_factor = np.logaddexp.reduce(freed) - np.logaddexp.reduce(fixed)
                probability = np.exp(-np.logaddexp(0, -log_factor))
                rows.append((family, name, log_factor, probability, freed.max() - fixed.max(), len(score_pairs)))
    return pd.DataFrame(
        rows, columns=["family", "parameter", "log_bayes_factor", "probability", "best_gain", "n_pairs"]
    )
