"""`score`: evaluate given parameters, trial by trial."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd

from trialwise.commands.argument_validation import validate_command
from trialwise.commands.read import read_data
from trialwise.conformance.prefit_validation import require_exclusions_honoured
from trialwise.core.dataset import Dataset
from trialwise.core.formula_settings import LevelSettings
from trialwise.core.model import Model
from trialwise.core.predictions import predict_trials
from trialwise.core.settings import dump_settings, reject_unknown_settings
from trialwise.discovery.registry import Plugins, Registry, to_model_name
from trialwise.inference.covariates import join_factors
from trialwise.inference.design import Questions
from trialwise.ingestion.factor_columns import with_levels
from trialwise.ingestion.loader import ReadSettings
from trialwise.ingestion.row_filter import RowFilter
from trialwise.ingestion.sheet import Sources
from trialwise.parallel.executor import JobExecutor
from trialwise.storage.manifest import FORMAT_VERSION
from trialwise.storage.writers import write_result
from trialwise.util.arrays import Array, Columns, stack, take
from trialwise.util.errors import InputError, short_list
from trialwise.util.logger import log
from trialwise.workflows.parameter_input import ParameterInput, Params
from trialwise.workflows.saved_settings import resolve_settings, warn_if_data_differ
from trialwise.workflows.subject_fits import map_subjects

_BATCH_SUBJECTS = 16
_ROW_INDEX = "(row index)"


@validate_command
def score(
    data: Sources | Dataset,
    params: Params,
    out: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
    keep: Mapping[str, Any] | None = None,
    exclude: Mapping[str, Any] | None = None,
    drop: Mapping[str, Any] | None = None,
    within: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Plugins = (),
    seed: int | None = None,
    jobs: int | None = None,
) -> pd.DataFrame:
    """For each model, a row per input row in input order: its log likelihood, probabilities and values.

    Args:
        data: Files, directories, globs or DataFrames, or a dataset from `read`.
        params: A column per parameter, and optionally `model`, `subject` and `unit`; or a fit: its directory, the
            `parameters.csv` in that, its `Results`, or their `.parameters`. The fit's settings and seed then apply.
        out: A CSV file to write the table to.
        model: The model, if `params` names none; otherwise, which of those that it names.
        task: The task's name. By default, it is detected from the columns.
        columns: Maps a column's standard name to its name in the file.
        keep: Maps a column to the values that a row must have there to be used.
        exclude: Maps a column to the values of rows that models learn from but are not scored on.
        drop: Maps a column to the values of rows to remove.
        within: The column or columns whose levels select the rows of `params` with that `level`. By default, the fit's.
        settings: Settings of the task and the models, in place of the fit's.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.

    Returns:
        A row for each model and input row.
    """
    registry = Registry(plugins, model or ())
    settings = settings or {}
    parameter_input = ParameterInput(registry, params)
    provenance = parameter_input.provenance
    task = parameter_input.resolve_task_name(task)
    task_settings = {}
    level_settings = settings
    if provenance:
        saved_levels = provenance.settings.get("separate_levels", provenance.fitted_in_format < FORMAT_VERSION)
        level_settings = {"separate_levels": saved_levels, **settings}
        task_settings = resolve_settings(registry.get("tasks", provenance.task), provenance, settings)
        within = within or provenance.settings.get("within")
        if isinstance(data, Dataset):
            _require_read_as_fitted(data, task_settings)
            task_settings = {}
    row_filter = RowFilter(keep or {}, exclude or {}, drop or {})
    dataset = read_data(registry, data, task, columns, row_filter, {**settings, **task_settings})
    separate_levels = LevelSettings.pick(level_settings).separate_levels
    dataset = with_levels(dataset, Questions(within=join_factors(within), separate_levels=separate_levels))
    models = parameter_input.resolve_models(model and to_model_name(model), dataset.task.name)
    if provenance:
        warn_if_data_differ(dataset, provenance)
        for variant in {type(variant.settings): variant for variant in models.values()}.values():
            resolve_settings(variant, provenance, settings)
    dataset = dataset.with_columns(name for variant in models.values() for name in variant.columns)
    dataset = replace(dataset, source=None)  # The raw cells are large.
    models = {listed_as: dataset.ready(variant, settings) for listed_as, variant in models.items()}
    reject_unknown_settings(
        settings,
        [
            ReadSettings(),
            LevelSettings(),
            dataset.task.settings,
            *(group for variant in models.values() for group in variant.list_settings()),
        ],
    )
    dataset.require_observations()
    if seed is None:
        seed = provenance.seed if provenance else 0
    require_exclusions_honoured(list(models.values()), dataset)
    model_vectors = []
    for listed_as, variant in models.items():
        variant = parameter_input.table.extend_model(variant, listed_as, dataset.subjects[0])
        get_vectors = partial(parameter_input.table.get_vectors, variant, listed_as)
        vectors = {subject.id: get_vectors(subject) for subject in dataset.subjects}
        model_vectors.append((variant, {s.id: vectors[s.id] for s in dataset.subjects if s.n_trials}))
    log.info("%s", dataset)
    dataset = replace(dataset)  # This frees the cached `subjects`, which are as large as the result.

    def score_models() -> pd.DataFrame:
        return _stack_scores(dataset, [_score_model(dataset, *pair, seed) for pair in model_vectors])

    [result] = JobExecutor(jobs).map([score_models], "Scoring")
    write_result(out, result, "model,subject,log_likelihood,", [*dataset.files, *parameter_input.files])
    return result


def _require_read_as_fitted(dataset: Dataset, fitted_settings: Mapping[str, Any]) -> None:
    """Raise `InputError` if `dataset` was read with task settings other than `fitted_settings`."""
    read_settings = dump_settings([dataset.task])
    if changed := [
        f"{key}={value}" for key, value in fitted_settings.items() if read_settings.get(key, value) != value
    ]:
        raise InputError(f"These parameters were fitted with {short_list(changed)}. Give `read` the same settings.")


def _score_model(dataset: Dataset, model: Model, vectors: Mapping[str, Array], seed: int) -> Columns:
    """Return the predictions of `model` for each input row, in input order.

    `vectors` has an entry for the id of each subject who has trials.
    """
    row_count = len(dataset.columns["row"])

    def predict_subject(subject_id: str) -> Columns:
        subject = dataset.build_subject(subject_id)  # It is freed on return, with the regressions that it caches.
        return predict_trials(dataset.task, model, subject, vectors[subject_id], seed) | {_ROW_INDEX: subject.rows}

    # Memory that a thread has freed is reused only by that thread, so each batch is copied out before the next starts.
    batches = batched(vectors, _BATCH_SUBJECTS, strict=False)
    parts = [stack(map_subjects(model, predict_subject, batch)) for batch in batches]
    predictions = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    predicted_rows = predictions.pop(_ROW_INDEX)
    if len(predicted_rows) < row_count:
        for name, values in predictions.items():
            fill_value = 0.0 if name == "log_likelihood" else np.nan
            predictions[name] = np.full(row_count, fill_value, dtype=np.result_type(values, float))
            predictions[name][predicted_rows] = values
    key_names = ("subject", "session", *dataset.task.counters)
    columns = predictions | {name: values for name, values in dataset.columns.items() if name in key_names}
    input_order = np.argsort(dataset.columns["row"], kind="stable")
    if (np.diff(input_order) != 1).any():
        columns = take(columns, input_order)
    return {"model": np.array([model.name], dtype=object).repeat(row_count)} | columns


def _stack_scores(dataset: Dataset, model_scores: Sequence[Columns]) -> pd.DataFrame:
    """Concatenate the rows of `model_scores`, with NaN in the columns that a model lacks."""
    leading_names = ["model", "subject", "log_likelihood", *dataset.task.probabilities]
    names = dict.fromkeys([*leading_names, *(name for scores in model_scores for name in scores)])
    missing_column = np.full(len(dataset.columns["row"]), np.nan)
    aligned = [{name: scores.get(name, missing_column) for name in names} for scores in model_scores]
    return pd.DataFrame(stack(aligned) if len(aligned) > 1 else aligned[0], copy=False)
