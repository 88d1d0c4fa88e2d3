"""The Comparator interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trialwise.core.settings import Component

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Fits:
    """The fits of several models to identical observations."""

    models: pd.DataFrame
    """A row per model, as in `models.csv`. A failed fit has no score."""
    evidence: pd.DataFrame
    """A row per model and subject, as in `evidence.csv`."""
    parameters: Mapping[str, Sequence[str]]
    """The names of each model's free parameters."""
    seed: int = 0
    held_out: pd.DataFrame | None = None
    """Held-out scores (`model, subject, unit, log_likelihood`), if `Comparator.folds` is not 0.

    `fold` is the index of the cross-validation fold. When families are compared, `training_score` is the score of the
    fit to that fold's training data.
    """


class Comparator(Component, ABC):
    """Ranks fitted models or families."""

    mixes_fitters: bool = False
    """Whether fits by different fitters may be ranked. Evidence under fitted and fixed priors is not comparable."""

    @property
    def folds(self) -> int:
        """The number of cross-validation folds, for a task without held-out trials. If 0, `Fits.held_out` is None."""
        return 0

    @abstractmethod
    def compare(self, fits: Fits, families: bool) -> pd.DataFrame:
        """Return the ranking, with a row for each model or family.

        Args:
            fits: The fits to compare.
            families: Whether to compare families in place of models.

        Returns:
            The table, best first.
        """

    def further(self, fits: Fits) -> dict[str, pd.DataFrame]:
        """Return additional tables to output with the ranking.

        Args:
            fits: The fits to compare.

        Returns:
            Tables by name.
        """
        return {}


class RankingColumns(NamedTuple):
    """The names of the column that ranks a `models` table, and of the column with its Monte Carlo error."""

    value: str
    error: str


MARGINAL_COLUMNS = RankingColumns("log_marginal_likelihood", "log_marginal_likelihood_se")
IBIC_COLUMNS = RankingColumns("score", "log_evidence_se")


def get_ranking_columns(models: pd.DataFrame) -> RankingColumns:
    """Return `MARGINAL_COLUMNS` if all rows of `models` with a score have a marginal likelihood, else `IBIC_COLUMNS`.

    A subset of the rows can give a different result, unless it is taken from the output of `sort_models`.
    """
    if MARGINAL_COLUMNS.value not in models:
        return IBIC_COLUMNS
    scores, values = (models[name].to_numpy(dtype=float) for name in ("score", MARGINAL_COLUMNS.value))
    return IBIC_COLUMNS if np.any(np.isnan(values) & ~np.isnan(scores)) else MARGINAL_COLUMNS


def drop_marginal_columns(models: pd.DataFrame) -> pd.DataFrame:
    """Return `models` without the marginal likelihood, so that `score` ranks it."""
    return models.drop(columns=list(MARGINAL_COLUMNS), errors="ignore")


def sort_models(models: pd.DataFrame) -> pd.DataFrame:
    """Return `models` best first, with failed fits last. An incomplete marginal likelihood column is dropped."""
    columns = get_ranking_columns(models)
    if columns == IBIC_COLUMNS:
        models = drop_marginal_columns(models)
    return models.sort_values(columns.value, ascending=False, kind="stable")


def compute_gaps(models: pd.DataFrame) -> pd.Series:
    """Return the distance of each row of `models` from the best row, in log units of the ranking column."""
    values = models[get_ranking_columns(models).value]
    return values.max() - values


def scored_models(models: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `models` that have a score, best first.

    The order is by `log_marginal_likelihood` if all of those rows have it, and otherwise by `score`.

    Args:
        models: A table such as `Results.models`.

    Returns:
        The rows of the fits that did not fail.
    """
    return sort_models(models).dropna(subset="score")


def best_of_each_family(ranked: pd.DataFrame) -> pd.DataFrame:
    """Return the first row of each family in `ranked`.

    Args:
        ranked: A table of models, best first.

    Returns:
        A row for each family.
    """
    best = ranked.drop_duplicates("family")
    return best[["family", *best.columns.drop("family")]].reset_index(drop=True)


def subject_scores(models: pd.DataFrame, evidence: pd.DataFrame) -> pd.DataFrame:
    """Return each subject's log evidence minus an equal proportion of the model's penalty.

    The penalty is the summed evidence minus the column that orders `scored_models`.

    Args:
        models: A table such as `Results.models`.
        evidence: A table such as `Results.evidence`.

    Returns:
        A table with a row per scored model and a column per subject.
    """
    scored = scored_models(models).set_index("model").sort_index()
    table = evidence.pivot(index="model", columns="subject", values="log_evidence").loc[scored.index]
    table = table.loc[:, table.ne(0).any()]  # A subject with no trials would favour the least penalised model.
    penalty = scored["log_evidence"] - scored[get_ranking_columns(scored).value]
    return table.sub(penalty / table.shape[1], axis=0)
