"""Recovery: simulating a study from known parameters, refitting it, and comparing the estimates with the truth."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import Case
from trialwise.core.comparator import MARGINAL_COLUMNS, compute_gaps, subject_scores
from trialwise.core.dataset import Dataset
from trialwise.core.fitter import Fitter
from trialwise.core.model import Model
from trialwise.parallel.executor import JobExecutor
from trialwise.simulation.subject_simulation import report_invalid_runs
from trialwise.storage.job_cache import JobCache
from trialwise.util.arrays import stack
from trialwise.util.hashing import derive_seed
from trialwise.workflows.fit_scheduler import FitScheduler
from trialwise.workflows.result_tables import assemble_tables


@report_invalid_runs()
def simulate_and_refit(
    cases: Sequence[Case], fit_index: int, repeat: int, models: Sequence[Model], fitter: Fitter
) -> str:
    """Simulate each case from `case.fits[fit_index]` and fit `models`. Return rows of scores and estimates as JSON."""
    true_model = cases[0].fits[fit_index].model
    columns = stack(case.simulate(case.fits[fit_index], repeat) for case in cases)
    covariates = {case.subject.id: dict(case.subject.covariates) for case in cases}
    dataset = Dataset(cases[0].task, columns, covariates=covariates)
    seed = derive_seed(cases[0].seed, "refit", repeat)
    scheduler = FitScheduler(dataset, fitter, seed, JobExecutor(1, progress=False), JobCache(None))
    records = {model.name: scheduler.build_record(model) for model in models}
    tables = assemble_tables(*scheduler.fit_models(records, {model.name: model for model in models}))
    ranking = tables["models"].set_index("model")
    by_subject = subject_scores(tables["models"], tables["evidence"])
    win_proportions = by_subject.eq(by_subject.max()).mean(axis=1).reindex(ranking.index, fill_value=0.0)
    scores = ranking.assign(gap=compute_gaps(ranking), subjects_won=win_proportions)
    scores = scores.filter(["score", MARGINAL_COLUMNS.value, "gap", "subjects_won", "converged", "problems"])
    scores = scores.rename_axis("fitted").reset_index()

    estimates = tables["parameters"].query("model == @true_model.name").drop(columns="model")
    vectors = {case.subject.id: case.fits[fit_index].complete.vectors for case in cases}
    true_parameters = cases[0].fits[fit_index].complete.model.parameters
    parameter_indices = {parameter.name: index for index, parameter in enumerate(true_parameters)}
    estimates = estimates[estimates["parameter"].isin(parameter_indices)]
    rows = estimates.groupby(["subject", "parameter"]).cumcount()  # The index of the unit or level.
    keys = zip(estimates["subject"], rows, estimates["parameter"], strict=True)
    estimates.insert(3, "true", [vectors[subject][row, parameter_indices[name]] for subject, row, name in keys])
    label = {"simulated": true_model.name, "repeat": repeat + 1}
    result_tables = {"scores": scores, "estimates": estimates}
    return json.dumps(
        {name: [label | row for row in table.to_dict("records")] for name, table in result_tables.items()}
    )


def summarise_recovery(studies: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return the four tables of `recover`, from the results of `simulate_and_refit` for the models in `names`."""
    scores = pd.DataFrame([row for study in studies for row in study["scores"]])
    estimates = pd.DataFrame([row for study in studies for row in study["estimates"]])
    pairs = scores.assign(won=scores["gap"] == 0, failed=scores["score"].isna()).groupby(["simulated", "fitted"])
    confusion = pairs.agg(
        studies_won=("won", "mean"),
        subjects_won=("subjects_won", "mean"),
        mean_gap=("gap", "mean"),
        n_studies=("won", "size"),
        n_failed=("failed", "sum"),
    )
    simulated = list(dict.fromkeys(scores["simulated"]))
    confusion = confusion.reindex(pd.MultiIndex.from_product([simulated, names], names=["simulated", "fitted"]))
    groups = estimates.groupby(["simulated", "parameter"], sort=False) if len(estimates) else ()
    rows = [
        {"model": model, "parameter": parameter, **_measure_agreement(group.dropna(subset="estimate"))}
        for (model, parameter), group in groups
    ]
    return {
        "recovery": pd.DataFrame(rows),
        "confusion": confusion.reset_index(),
        "scores": scores,
        "estimates": estimates,
    }


def _measure_agreement(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the correlation, bias and interval coverage of one parameter's estimates in `rows`."""
    true = rows["true"]
    estimate = rows["estimate"]
    has_variance = len(rows) > 2 and true.nunique() > 1 and estimate.nunique() > 1
    return {
        "correlation": true.corr(estimate) if has_variance else np.nan,
        "bias": (estimate - true).mean(),
        "coverage": true.between(rows["lower"], rows["upper"]).mean(),
        "sd_true": true.std(ddof=0),
        "n": len(rows),
        "note": "the true values hardly vary" if true.std() < 0.1 * (rows["upper"] - rows["lower"]).mean() else "",
    }
