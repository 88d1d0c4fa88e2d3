"""`describe`: the analyses that need no model, and a report, with no fit."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.analyses.analysis import Inputs
from trialwise.commands.argument_validation import validate_command
from trialwise.commands.read import read_data
from trialwise.commands.report import write_report
from trialwise.core.dataset import Dataset
from trialwise.core.settings import reject_unknown_settings
from trialwise.discovery.registry import Plugins, Registry
from trialwise.ingestion.loader import ReadSettings
from trialwise.ingestion.row_filter import RowFilter
from trialwise.ingestion.sheet import Source, Sources
from trialwise.parallel.executor import JobExecutor
from trialwise.util.errors import InputError
from trialwise.util.logger import log
from trialwise.workflows.analysis_execution import Tables, compute_analyses, save_analyses
from trialwise.workflows.fitting import save_unfitted_study
from trialwise.workflows.subject_fits import build_cases, build_simulation_task


@validate_command
def describe(
    data: Sources | Dataset,
    out: str | os.PathLike[str] | None = None,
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
    seed: int = 0,
    jobs: int | None = None,
) -> Tables:
    """Run the task's descriptive analyses, which need no model, and return their tables.

    Args:
        data: Files, directories, globs or DataFrames, or a dataset from `read`.
        out: A result directory to write, with the tables under `analyses/` and a report.
        task: The task's name. By default, it is detected from the columns.
        columns: Maps a column's standard name to its name in the file.
        keep: Maps a column to the values that a row must have there to be used.
        exclude: Maps a column to the values of rows that models learn from but are not scored on.
        drop: Maps a column to the values of rows to remove.
        settings: Settings of the task and of the analyses.
        subjects_table: A table with a row for each subject, for covariates and groups.
        group: The column of `subjects_table` that defines the groups.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: Determines the random splits behind any reliability.
        jobs: The number of cores to use. By default, all.

    Returns:
        Tables by name.
    """
    registry = Registry(plugins)
    settings = settings or {}
    row_filter = RowFilter(keep or {}, exclude or {}, drop or {})
    dataset = read_data(registry, data, task, columns, row_filter, settings, subjects_table, group).with_covariates(())
    dataset = replace(dataset, source=None)  # The raw cells are large, and no model will ask for any.
    analyses = [
        analysis.configured(settings)
        for analysis in registry.all("analyses")
        if analysis.descriptive and analysis.suits(dataset.task)
    ]
    reject_unknown_settings(
        settings, [ReadSettings(), *(component.settings for component in (dataset.task, *analyses))]
    )
    if not analyses:
        raise InputError(f"The task {dataset.task.name} has no analysis that needs no model.")
    log.info("%s", dataset)
    # Sending the trials to workers would take longer than the analyses.
    executor = JobExecutor(jobs).with_cost_estimate(0)
    cases = build_cases(dataset, build_simulation_task(dataset, settings), None, [], seed)
    inputs = Inputs(dataset, cases, [], pd.DataFrame({"model": []}), None, executor)
    if out is None:
        return compute_analyses(inputs, analyses, seed)[0]
    with ThreadPoolExecutor(1) as thread:  # Hashing and writing the trials release the GIL.
        saved_study = thread.submit(save_unfitted_study, Path(out), dataset, seed)
        tables, records = compute_analyses(inputs, analyses, seed)
    results = saved_study.result()
    save_analyses(results, analyses, tables, records, executor)
    write_report(registry, results, None, None, executor)
    return tables
