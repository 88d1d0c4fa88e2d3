"""Held-out log likelihoods: of a fit's held-out trials, or of folds of subjects after refitting."""

from collections.abc import Collection
from functools import partial

import numpy as np
import pandas as pd

from trialwise.core.comparator import get_ranking_columns
from trialwise.core.fitter import estimate_fit_seconds
from trialwise.core.subject_bounds import wrap_for_fitting
from trialwise.discovery.registry import Registry
from trialwise.parallel.executor import JobExecutor, JobFailure
from trialwise.util.errors import InputError
from trialwise.util.hashing import derive_seed
from trialwise.util.logger import log
from trialwise.workflows.result_tables import compute_bic_penalty
from trialwise.workflows.results import Results, log_old_format

_COLUMNS = ["model", "subject", "unit", "log_likelihood", "fold", "training_score"]


def compute_held_out_scores(
    results: Results,
    names: Collection[str],
    registry: Registry,
    folds: int,
    seed: int,
    executor: JobExecutor,
    with_training_scores: bool,
) -> pd.DataFrame:
    """Return a row per model in `names`, subject and unit. A failed fit gives NaN or no row.

    With `with_training_scores`, each fold of subjects also gets the iBIC score of the fit that it was held out from.
    """
    models_table = results.models.set_index("model")
    if results.manifest.data.holds_out:
        tested = results.units[(results.units["n_test"] > 0) & results.units["model"].isin(list(names))]
        if not len(tested):
            raise InputError("No trial was held out in this fit, as its units are too small. Compare --by marginal.")
        tested = tested.assign(
            fold=1, training_score=tested["model"].map(models_table[get_ranking_columns(models_table).value])
        )
        return tested.rename(columns={"log_likelihood_test": "log_likelihood"})[_COLUMNS]
    dataset = results.dataset(registry)
    subjects = [subject for subject in dataset.subjects if subject.n_observations]
    if len(subjects) < 3:
        raise InputError(
            f"Cross-validation needs at least three subjects, and there are {len(subjects)}. Compare --by marginal."
        )
    subjects.sort(key=lambda subject: derive_seed(seed, "fold", subject.id))
    folds = min(folds, len(subjects))
    splits = [
        ([subject for index, subject in enumerate(subjects) if index % folds != fold], subjects[fold::folds])
        for fold in range(folds)
    ]
    fitter = results.fitter(registry)
    models = results.model_objects(names, registry, dataset)
    log_old_format(results.path, results.manifest.fitted_in_format)
    job_specs = [(model, fold, train, test) for model in models for fold, (train, test) in enumerate(splits, 1)]
    jobs = [
        partial(
            fitter.held_out, wrap_for_fitting(model), train, [*test, *train] if with_training_scores else test, seed
        )
        for model, _, train, test in job_specs
    ]
    estimated_seconds = folds * sum(estimate_fit_seconds(fitter, model, subjects) for model in models)
    outcomes = dict(executor.with_cost_estimate(estimated_seconds).run(jobs, "Refitting folds"))
    rows = []
    for index, (model, fold, train, test) in enumerate(job_specs):
        values = outcomes[index]
        score = np.nan
        if isinstance(values, JobFailure):
            log.error("No held-out score for %s: %s", model.name, values.cause)
            values = np.full(len(test), np.nan)
        elif with_training_scores:
            penalty = compute_bic_penalty(models_table.loc[model.name, "n_hyperparameters"], train)
            score = np.sum(values[len(test) :]) - penalty
        for subject, value in zip(test, values[: len(test)], strict=True):
            rows.append((model.name, subject.id, 1, value, fold, score))
    return pd.DataFrame(rows, columns=_COLUMNS)
