"""Selecting fitted models, and pairing each subject with their estimates for analyses and simulation."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import Case, Estimates
from trialwise.core.comparator import scored_models
from trialwise.core.dataset import Dataset
from trialwise.core.model import Model, UnitModel, extend_with_known
from trialwise.core.subject import Subject
from trialwise.discovery.registry import select_models
from trialwise.parallel.executor import thread_map
from trialwise.tasks.task import Task
from trialwise.util.arrays import Array, Columns
from trialwise.util.errors import InputError, short_list
from trialwise.workflows.results import Results


def select_scored_models(results: Results, patterns: Sequence[str], among: Collection[str] = ()) -> list[str]:
    """Return the names of the scored models that match `patterns`, best first, restricted to `among` if it is given.

    With no pattern, return the best of each family.
    """
    scored = scored_models(results.models).rename(columns={"model": "name"})
    if not len(scored):
        cause = "Every fit in these results failed" if len(results.models) else "These results hold no fit"
        raise InputError(f"{cause}, and this command needs a fitted model.")
    if among:
        scored = scored[scored["name"].isin(among)]
    if not patterns:
        return list(scored.drop_duplicates("family")["name"])
    matches = {row.name for row in select_models(list(scored.itertuples()), patterns)}
    return [name for name in scored["name"] if name in matches]


def select_models_with_parameters(results: Results, patterns: Sequence[str], among: Collection[str] = ()) -> list[str]:
    """Return the names from `select_scored_models` that have parameters; with no pattern, only the main one."""
    names = [
        name for name in select_scored_models(results, patterns, among) if results.manifest.models[name].parameters
    ]
    if not names:
        raise InputError("None of the selected models has a parameter. Select another with --models.")
    if patterns:
        return names
    return [results.main_model] if results.main_model in names else names[:1]


def build_simulation_task(dataset: Dataset, settings: Mapping[str, Any]) -> Task:
    """Return the task of `dataset`, configured to simulate its design with the simulation `settings`."""
    return dataset.task.like(dataset.columns).for_simulation(settings)


def build_cases(
    dataset: Dataset, task: Task, results: Results | None, models: Sequence[Model], seed: int
) -> list[Case]:
    """Return a `Case` for each subject with observations, with their estimates in `results` under `models`."""
    names = [model.name for model in models]
    parameters = _group_by_fit(results.parameters, names) if results else {}
    units = _group_by_fit(results.units, names) if results else {}
    fitted = {model for model, _ in parameters}
    if unestimated := [model.name for model in models if model.parameters and model.name not in fitted]:
        raise InputError(f"The fitter gave no estimates for {short_list(unestimated)}, and this command needs them.")
    cases = []
    for subject in dataset.subjects:
        if not subject.n_observations:
            continue
        estimates = []
        for model in models:
            key = (model.name, subject.id)
            rows = parameters.get(key, {})
            complete = extend_with_known(model, subject, set(rows.get("parameter", ())).__contains__)
            vectors = _build_vectors(complete, rows, subject)
            estimates.append(Estimates.from_complete(model, complete, vectors, units.get(key, {})))
        cases.append(Case(task, subject, dataset.columns_of(subject.id), estimates, seed))
    return cases


def map_subjects(model: Model, function: Callable[[Any], Columns], subjects: Iterable[Any]) -> list[Columns]:
    """Apply `function` to each of `subjects`, on the current job's threads if `model` is thread-safe."""
    return thread_map(function, subjects) if model.thread_safe else list(map(function, subjects))


def _group_by_fit(table: pd.DataFrame, models: Sequence[str]) -> dict[tuple[str, str], Columns]:
    """Return the rows of `table` for `models`, by (model name, subject id)."""
    table = table[table["model"].isin(models)]
    columns = {name: column.to_numpy() for name, column in table.items()}
    groups = table.groupby(["model", "subject"]).indices
    return {key: {name: values[rows] for name, values in columns.items()} for key, rows in groups.items()}


def _build_vectors(model: Model, rows: Columns, subject: Subject) -> Array:
    """Reshape one subject's `rows` of the `parameters` table to a vector for each unit or level."""
    vectors = rows["estimate"].reshape(-1, len(model.parameters)) if model.parameters else np.empty((1, 0))
    if isinstance(model, UnitModel) and not subject.records:
        return np.broadcast_to(vectors, (len(subject.units), vectors.shape[1])).copy()
    return vectors
