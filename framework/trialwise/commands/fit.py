"""`fit`: fit models to data, rank them, and save a result directory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trialwise.commands.argument_validation import validate_command
from trialwise.commands.read import read_data
from trialwise.core.dataset import Dataset
from trialwise.discovery.registry import Plugins, Registry, to_model_patterns
from trialwise.ingestion.row_filter import RowFilter
from trialwise.ingestion.sheet import Source, Sources
from trialwise.parallel.executor import JobExecutor
from trialwise.util.logger import log
from trialwise.workflows.fitting import merge_design_settings, plan_fit, run_fit
from trialwise.workflows.results import Results
from trialwise.workflows.saved_settings import read_default_overrides


@validate_command
def fit(
    data: Sources | Dataset,
    out: str | os.PathLike[str] | None = None,
    *,
    models: Sequence[Any] = (),
    fitter: str | None = None,
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
    keep: Mapping[str, Any] | None = None,
    exclude: Mapping[str, Any] | None = None,
    drop: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    subjects_table: Source | None = None,
    group: str | None = None,
    formula: str | Sequence[str] = (),
    within: str | Sequence[str] | None = None,
    plugins: Plugins = (),
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Results:
    """Fit models and rank them. A fit that fails is flagged in the tables and listed in `.failed`.

    Args:
        data: Files, directories, globs or DataFrames, or a dataset from `read`.
        out: A directory to save to as the work completes. The same call resumes it, or adds models to it.
        models: Families, full names, globs or model objects. By default, the task's usual models.
        fitter: The fitter's name. By default, the task's usual one.
        task: The task's name. By default, it is detected from the columns.
        columns: Maps a column's standard name to its name in the file.
        keep: Maps a column to the values that a row must have there to be used.
        exclude: Maps a column to the values of rows that models learn from but are not scored on.
        drop: Maps a column to the values of rows to remove.
        settings: Settings of the task, the models and the fitter.
        subjects_table: A table with a row for each subject, for covariates and groups.
        group: The column of `subjects_table` that defines the groups.
        formula: What the group's means depend on, as in `"w + beta1 ~ group * condition"`; or several such.
        within: A column, such as a session or a drug, whose levels have parameters of their own within a subject; or
            several, which are crossed. The level may change on any trial.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: With the data and settings, it determines every number.
        jobs: The number of cores to use. By default, all.
        scheduler: The address of a Dask scheduler, to run on a cluster.

    Returns:
        The tables of the fit: `.models`, best first, `.parameters`, `.group` and the others.
    """
    settings = merge_design_settings(settings or {}, formula, within)
    registry = Registry(plugins, models)
    executor = JobExecutor(jobs, scheduler)
    directory = None if out is None else Path(out)
    default_overrides = read_default_overrides(directory, registry)
    row_filter = RowFilter(keep or {}, exclude or {}, drop or {})
    read_settings = settings if isinstance(data, Dataset) else default_overrides | settings
    dataset = read_data(registry, data, task, columns, row_filter, read_settings, subjects_table, group)
    plan = plan_fit(registry, dataset, to_model_patterns(models), fitter, settings, default_overrides)
    log.info("%s", plan.dataset)
    return run_fit(registry, plan, directory, seed, executor)
