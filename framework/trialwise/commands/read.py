"""`read`: from a user's files to a validated dataset."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trialwise.commands.argument_validation import validate_command
from trialwise.core.dataset import Dataset
from trialwise.core.settings import reject_unknown_settings
from trialwise.discovery.registry import Plugins, Registry
from trialwise.ingestion.covariate_table import read_subjects_table, select_group_column
from trialwise.ingestion.factor_columns import mark_as_used, with_trial_column
from trialwise.ingestion.loader import ReadSettings, read_trials
from trialwise.ingestion.row_filter import RowFilter
from trialwise.ingestion.sheet import Source, Sources
from trialwise.ingestion.task_detection import TaskCandidates
from trialwise.util.errors import InputError


@validate_command
def read(
    data: Sources,
    *,
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
    keep: Mapping[str, Any] | None = None,
    exclude: Mapping[str, Any] | None = None,
    drop: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    subjects_table: Source | None = None,
    group: str | None = None,
    plugins: Plugins = (),
) -> Dataset:
    """Read and validate trials. Print the result to see how the data were interpreted; `.table` holds the tidy rows.

    Args:
        data: Files, directories, globs or DataFrames.
        task: The task's name. By default, it is detected from the columns.
        columns: Maps a column's standard name to its name in the file.
        keep: Maps a column to the value (or list of values) that a row must have there to be used. Other trials in the
            middle of a session are excluded, and all other rows are dropped.
        exclude: The same for rows that models learn from and are not scored on.
        drop: The same for rows to remove altogether, as if they had never happened.
        settings: Settings of the task, and of how files are read.
        subjects_table: A table with one row per subject, for covariates and groups.
        group: The column of `subjects_table` that divides the subjects into groups.
            By default `group`, or else its only categorical column.
        plugins: Python files that define further tasks.

    Returns:
        The dataset, which `fit`, `score`, `describe` and `analyse` take in place of files.
    """
    row_filter = RowFilter(keep or {}, exclude or {}, drop or {})
    dataset = read_data(Registry(plugins), data, task, columns, row_filter, settings, subjects_table, group)
    reject_unknown_settings(settings or {}, [dataset.task.settings, ReadSettings()])
    return dataset


def read_data(
    registry: Registry,
    data: Sources | Dataset,
    task: str | None,
    columns: Mapping[str, str] | None,
    row_filter: RowFilter,
    settings: Mapping[str, Any] | None,
    subjects_table: Source | None = None,
    group: str | None = None,
) -> Dataset:
    """Return the dataset as `read` does, but ignore `settings` that belong to neither the task nor the reader."""
    columns = {name.strip().casefold(): source_name for name, source_name in (columns or {}).items()}
    settings = settings or {}
    if isinstance(data, Dataset):
        changed = data.task.configured(settings).settings != data.task.settings
        if columns or row_filter.columns or changed or task not in (None, data.task.name):
            raise InputError("These data are already read. Give columns, filters and task settings to `read`.")
        return with_subjects_table(data, subjects_table, group, settings=settings)
    candidates = TaskCandidates(
        tasks=[registry.get("tasks", task)] if task else registry.all("tasks"),
        built_in_tasks=[task for task, plugin in registry.list_with_plugins("tasks") if plugin == "trialwise"],
        model_columns={name for model in registry.all("models") for name in model.columns} if columns else (),
        list_choiceless_outcomes=lambda: {
            (model.task, model.outcomes.names)
            for model in registry.all("models")
            if model.outcomes.names and set(model.outcomes.names) <= {*model.columns, "rt"}
        },
    )
    dataset, id_column = read_trials(candidates, data, columns, row_filter, settings)
    return with_subjects_table(dataset, subjects_table, group, id_column, settings)


def with_subjects_table(
    dataset: Dataset,
    source: Source | None,
    group: str | None,
    id_column: str = "subject",
    settings: Mapping[str, Any] | None = None,
) -> Dataset:
    """Return `dataset` with the covariates of the subjects table `source` and the `group` column, if given."""
    if source is None and group is None:
        return dataset
    options = ReadSettings.pick(settings or {})
    covariates = (
        dataset.covariates if source is None else read_subjects_table(source, id_column, list(dataset.spans), options)
    )
    if group and source is None and dataset.source is not None and group in dataset.source:
        covariates = with_trial_column(dataset, group).covariates
    dataset = replace(dataset, covariates=covariates, group=select_group_column(covariates, group))
    if not dataset.group:
        return dataset
    sizes = ", ".join(f"{name} ({size})" for name, size in sorted(Counter(dataset.groups.values()).items()))
    return replace(
        mark_as_used(dataset, dataset.group), notes=[*dataset.notes, f"Groups, by {dataset.group}: {sizes}."]
    )
