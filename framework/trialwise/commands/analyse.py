"""`analyse`: tables and figures from a result directory."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from trialwise.commands.argument_validation import validate_command
from trialwise.commands.read import with_subjects_table
from trialwise.core.dataset import Dataset
from trialwise.discovery.registry import Plugins, Registry, to_model_patterns
from trialwise.ingestion.covariate_table import SUBJECTS_TABLE_SETTINGS
from trialwise.ingestion.sheet import Source
from trialwise.parallel.executor import JobExecutor
from trialwise.util.errors import InputError
from trialwise.util.logger import log
from trialwise.workflows.analysis_execution import Tables, plan_analyses, run_analyses
from trialwise.workflows.results import Results, load, log_old_format
from trialwise.workflows.subject_fits import select_scored_models


@validate_command
def analyse(
    study: str | os.PathLike[str] | Results | Dataset,
    *,
    only: Sequence[str] = (),
    models: Sequence[Any] = (),
    settings: Mapping[str, Any] | None = None,
    subjects_table: Source | None = None,
    group: str | None = None,
    plugins: Plugins = (),
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Tables:
    """Run the task's analyses. For each NAME there is a table per subject, and `NAME-group` with the group means.

    Most also have `NAME-tests`, with tests of group and session.

    For a result directory they are also saved under `analyses/`, with their figures under `figures/`.

    Args:
        study: A result directory, the `Results` of `fit`, or a dataset from `read` for the measured values alone.
        only: The analyses to run. By default, all that apply.
        models: The fitted models to analyse. By default, the best of each family.
        settings: Settings of the analyses, and of the task's simulation.
        subjects_table: A row per subject, to compare groups that the fit did not know of.
        group: The column of `subjects_table` that defines the groups, as for `read`.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: By default, the seed of the fit.
        jobs: The number of cores to use. By default, all.
        scheduler: The address of a Dask scheduler, to run on a cluster.

    Returns:
        Tables by name. `.skipped` and `.failed` say why any analysis has none.
    """
    registry = Registry(plugins, models)
    settings = settings or {}
    results = None
    if isinstance(study, Dataset):
        dataset = study
    else:
        results = load(study)
        dataset = results.dataset(registry)
    dataset = with_subjects_table(dataset, subjects_table, group, settings=settings)
    if subjects_table is not None:
        settings = {key: value for key, value in settings.items() if key not in SUBJECTS_TABLE_SETTINGS}
    model_names = []
    if results and (models or len(results.models)):
        model_names = select_scored_models(results, to_model_patterns(models))
        log_old_format(results.path, results.manifest.fitted_in_format)
    analyses = plan_analyses(registry, dataset, only, settings)
    if not analyses:
        log.warning("No analysis supports the task %s. A plugin can add one.", dataset.task.name)
    executor = JobExecutor(jobs, scheduler)
    tables = run_analyses(registry, results, dataset, analyses, model_names, settings, seed, executor)
    if only and not (tables or tables.failed):
        raise InputError(f"None of the analyses in --only ({', '.join(only)}) applies to this study.")
    return tables
