"""Tabulate the models of a study file by study, and pool their evidence over studies with different subjects."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations

import pandas as pd

from trialwise.core.comparator import MARGINAL_COLUMNS, compute_gaps, get_ranking_columns, scored_models
from trialwise.storage.manifest import DataRecord
from trialwise.workflows.results import Results


def build_study_tables(fits: Mapping[str, Results]) -> list[tuple[str, str, pd.DataFrame]]:
    """Return the task's name, a note and a table of gaps, for each set of `fits` that score the same outcomes."""
    comparable: dict[tuple[str, str], dict[str, Results]] = defaultdict(dict)
    for name, results in fits.items():
        if len(scored_models(results.models)):
            comparable[results.manifest.task, str(results.manifest.data.outcome_spec)][name] = results
    return [(task, *_build_table(members)) for (task, _), members in comparable.items() if len(members) > 1]


def _build_table(fits: Mapping[str, Results]) -> tuple[str, pd.DataFrame]:
    rankings = {name: scored_models(results.models).set_index("model") for name, results in fits.items()}
    gaps = pd.DataFrame({name: compute_gaps(ranking) for name, ranking in rankings.items()})
    totals = gaps.sum(axis=1, skipna=False)
    records = {name: results.manifest.data for name, results in fits.items()}
    overlapping = [(a, b) for a, b in combinations(records, 2) if _has_common_subjects(records[a], records[b])]
    order = totals.to_frame("total").assign(mean=gaps.mean(axis=1)).sort_values(["total", "mean"]).index
    if overlapping:
        note = f"The evidence is not pooled, because {' and '.join(overlapping[0])} have subjects in common."
    elif any(get_ranking_columns(ranking) != MARGINAL_COLUMNS for ranking in rankings.values()):
        note = "The evidence is not pooled, because a study has no log marginal likelihood."
    elif totals.isna().all():
        note = "The evidence is not pooled, because no model has a score in every study."
    else:
        note = (
            "The pooled gap is from the summed log marginal likelihoods of the models that every study has. It assumes "
            "that the studies have different subjects who follow one model, with separate group values in each study."
        )
        gaps.insert(0, "pooled gap", totals - totals.min(), allow_duplicates=True)
    return note, gaps.loc[order].rename_axis("model").reset_index(allow_duplicates=True)


def _has_common_subjects(first: DataRecord, second: DataRecord) -> bool:
    """Return whether a subject has the same observations in both, or the same id in a file of the same name."""
    hashes = [{record.hash for record in data.observations.values() if record.count} for data in (first, second)]
    shares_file = not set(first.files).isdisjoint(second.files)
    return bool(hashes[0] & hashes[1]) or (shares_file and bool(first.observations.keys() & second.observations.keys()))
