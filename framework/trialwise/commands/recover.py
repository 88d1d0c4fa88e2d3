"""`recover`: parameter recovery and model recovery for a fitted study's design."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from trialwise.analyses.analysis import Case, Estimates
from trialwise.commands.argument_validation import validate_command
from trialwise.core.fitter import estimate_fit_seconds
from trialwise.core.settings import reject_unknown_settings
from trialwise.core.subject import Subject
from trialwise.discovery.registry import Plugins, Registry, to_model_patterns
from trialwise.parallel.executor import JobExecutor
from trialwise.storage.derived_files import write_outputs
from trialwise.storage.job_cache import JobCache, compute_cache_key
from trialwise.storage.locking import lock_study_directory
from trialwise.util.errors import InputError, format_count
from trialwise.util.hashing import compute_digest
from trialwise.util.logger import log
from trialwise.workflows import recovery
from trialwise.workflows.analysis_execution import Tables
from trialwise.workflows.parameter_input import ParameterInput, Params
from trialwise.workflows.results import Results, load, log_old_format
from trialwise.workflows.subject_fits import build_cases, build_simulation_task, select_scored_models


@validate_command
def recover(
    study: str | os.PathLike[str] | Results,
    out: str | os.PathLike[str] | None = None,
    *,
    models: Sequence[Any] = (),
    params: Params | None = None,
    repeats: int | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Plugins = (),
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Tables:
    """Simulate the study from each model, refit all of them, and return `recovery`, `confusion`, `scores`, `estimates`.

    Args:
        study: A result directory, or the `Results` of `fit`. It gives the design, the fitter and the parameters.
        out: A directory to save to. The same call resumes it.
        models: By default, the best of each family.
        params: Parameters to simulate from, as for `score`, in place of the fitted ones.
        repeats: Simulated studies for each model: by default 5, or 1 if the fitter takes each subject alone.
        settings: Settings of the task's simulation.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.
        scheduler: The address of a Dask scheduler, to run on a cluster.

    Returns:
        Those four tables, by name.
    """
    registry = Registry(plugins, models)
    results = load(study)
    settings = settings or {}
    executor = JobExecutor(jobs, scheduler)
    model_names = select_scored_models(results, to_model_patterns(models))
    dataset = results.dataset(registry)
    fitter = results.fitter(registry)
    reject_unknown_settings(settings, [dataset.task.simulation])
    if repeats is not None and repeats < 1:
        raise InputError(f"--repeats must be at least 1, not {repeats}.")
    task = build_simulation_task(dataset, settings)
    candidates = results.model_objects(model_names, registry, dataset)
    cases = build_cases(dataset, task, results, candidates, seed)
    if params is not None:
        cases = _replace_estimates(cases, ParameterInput(registry, params))
    true_models = [fit.model for fit in cases[0].fits]
    repeats = repeats or (5 if fitter.pools(dataset.subjects) else 1)
    digest = compute_digest(
        [results.manifest.models[model.name].key for model in candidates],
        *(fit.complete.vectors for case in cases for fit in case.fits),
        dict(task.simulation),
        seed,
    )
    study_key = compute_cache_key([dataset.task, fitter, *candidates], digest)
    job_specs = {compute_digest(study_key, *spec): spec for spec in product(range(len(true_models)), range(repeats))}
    recovery_jobs = {
        key: partial(recovery.simulate_and_refit, cases, *spec, candidates, fitter) for key, spec in job_specs.items()
    }
    log_old_format(results.path, results.manifest.fitted_in_format)
    log.info(
        "Simulating the study %s, and fitting %s each time.",
        format_count(len(recovery_jobs), "time"),
        format_count(len(candidates), "model"),
    )
    seconds_per_job = sum(estimate_fit_seconds(fitter, model, dataset.subjects) for model in candidates)
    executor = executor.with_cost_estimate(len(recovery_jobs) * seconds_per_job)
    directory = None if out is None else Path(out)
    identity = {"identity": digest, "models": model_names, "seed": seed, "simulation": dict(task.simulation)}
    tables = Tables()
    with lock_study_directory(directory, "recovery", identity):
        studies, failures = JobCache(directory).collect_results(recovery_jobs, executor, "Recovering")
        for key, cause in failures.items():
            model_index, repeat = job_specs[key]
            tables.failed[f"{true_models[model_index].name} (repeat {repeat + 1})"] = cause
            log.error("A study simulated from %s failed: %s", true_models[model_index].name, cause)
        if not studies:
            raise InputError(f"Every simulated study failed: {next(iter(failures.values()))}")
        tables.update(recovery.summarise_recovery(list(studies.values()), model_names))
        for row in tables["scores"][tables["scores"]["score"].isna()].itertuples():
            tables.failed[f"{row.fitted} on {row.simulated} (repeat {row.repeat})"] = row.problems
        if directory:
            _save_tables(directory, tables)
    return tables


def _replace_estimates(cases: Sequence[Case], parameter_input: ParameterInput) -> list[Case]:
    """Return `cases` with only the models that `parameter_input` names, and with its values as their parameters."""
    fitted_names = [fit.model.name for fit in cases[0].fits]
    table = parameter_input.table
    default_name = fitted_names[0] if len(fitted_names) == 1 else None
    models = parameter_input.resolve_models(default_name, cases[0].task.name)
    listed_as = {model.name: name for name, model in models.items()}
    for name in listed_as:
        if name not in fitted_names:
            raise InputError(
                f"{table.name} names {name}, which is not among the models to recover. Add it with --models."
            )

    def replace_vectors(fit: Estimates, subject: Subject) -> Estimates:
        name = listed_as[fit.model.name]
        complete = table.extend_model(fit.model, name, subject)
        return Estimates.from_complete(fit.model, complete, table.get_vectors(complete, name, subject), fit.units)

    replaced_cases = []
    for case in cases:
        fits = [replace_vectors(fit, case.subject) for fit in case.fits if fit.model.name in listed_as]
        replaced_cases.append(replace(case, fits=fits))
    return replaced_cases


def _save_tables(directory: Path, tables: Tables) -> None:
    from trialwise.figures import render
    from trialwise.reporting.plots import plot_confusion_matrix, plot_recovery

    figures = {"confusion": plot_confusion_matrix(tables["confusion"])}
    if len(tables["estimates"]):
        figures["recovery"] = plot_recovery(tables["estimates"])
    write_outputs(directory, tables, {name: render(figure, "svg") for name, figure in figures.items()})
