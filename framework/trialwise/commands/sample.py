"""`sample`: the joint posterior of a fitted model's group and subject parameters."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from trialwise.commands.argument_validation import validate_command
from trialwise.core.fitter import build_design
from trialwise.core.settings import reject_unknown_settings
from trialwise.discovery.registry import Plugins, Registry, to_model_patterns
from trialwise.parallel.executor import JobExecutor, JobFailure
from trialwise.reporting.ranking_summary import describe_convergence
from trialwise.storage.derived_files import add_posterior, open_draw_cache
from trialwise.storage.job_cache import compute_cache_key
from trialwise.storage.manifest import PosteriorRecord
from trialwise.util.errors import InputError
from trialwise.util.hashing import derive_seed
from trialwise.util.logger import log
from trialwise.workflows import posterior_sampling
from trialwise.workflows.analysis_execution import Tables
from trialwise.workflows.results import Results, load, log_old_format
from trialwise.workflows.subject_fits import select_models_with_parameters


@validate_command
def sample(
    study: str | os.PathLike[str] | Results,
    *,
    models: Sequence[Any] = (),
    settings: Mapping[str, Any] | None = None,
    plugins: Plugins = (),
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Draw the full posterior by MCMC, under the fit's formula and levels. It is saved in the result directory.

    Args:
        study: A result directory, or the `Results` of `fit`.
        models: The fitted models to sample. By default, the best one.
        settings: `ess`, `max_draws` and `sd_scale`.
        plugins: Python files that define the models.
        seed: By default, the seed of the fit.
        jobs: The number of cores to use. By default, all.
        scheduler: The address of a Dask scheduler, to sample each model on a worker.

    Returns:
        A row for each group mean, SD, effect and correlation. `converged` is false where one did not meet the
        stopping rule. `Results.to_arviz` gives the draws.
    """
    registry = Registry(plugins, models)
    results = load(study)
    executor = JobExecutor(jobs, scheduler)
    model_names = select_models_with_parameters(results, to_model_patterns(models))
    tables = sample_models(registry, results, model_names, parse_sample_settings(settings or {}), seed, executor)
    if tables.failed:
        model_name, cause = next(iter(tables.failed.items()))
        raise InputError(f"{model_name} could not be sampled: {cause}")
    return tables["posterior"]


def parse_sample_settings(settings: Mapping[str, Any]) -> posterior_sampling.SampleSettings:
    reject_unknown_settings(settings, [posterior_sampling.SampleSettings()])
    return posterior_sampling.SampleSettings.pick(settings)


def sample_models(
    registry: Registry,
    results: Results,
    model_names: Sequence[str],
    settings: posterior_sampling.SampleSettings,
    seed: int | None,
    executor: JobExecutor,
) -> Tables:
    """Sample each named model whose draws are not cached, and add each posterior to `results` as it finishes."""
    dataset = results.dataset(registry)
    seed = results.manifest.seed if seed is None else seed
    fitter = results.fitter(registry)
    if results.parameters["unit"].nunique() > 1 and not fitter.pools(dataset.subjects):
        raise InputError("This fit has parameters for each unit and no group prior, which `sample` needs.")
    models = results.model_objects(model_names, registry, dataset)
    observed_rows = [row for row, subject in enumerate(dataset.subjects) if subject.n_observations]
    log_old_format(results.path, results.manifest.fitted_in_format)
    jobs = {}
    names = {}
    designs = {}
    subjects = [dataset.subjects[row] for row in observed_rows]
    mixed_models = set(results.random_responders["model"]) if "random_responders" in results.tables else set()
    for model in models:
        key = compute_cache_key([model], results.manifest.models[model.name].key, settings, seed)
        names[key] = model.name
        model = fitter.extend_model(model, dataset.subjects)
        designs[key] = build_design(fitter.questions, model, dataset.subjects).take(observed_rows)
        jobs[key] = partial(
            posterior_sampling.sample_posterior,
            model,
            subjects,
            designs[key],
            model.name in mixed_models,
            settings,
            derive_seed(seed, model.name),
        )
    tables = Tables()
    with open_draw_cache(results) as cache:
        for key, draws in cache.resume_jobs(jobs, executor, "Sampling"):
            if isinstance(draws, JobFailure):
                tables.failed[names[key]] = draws.cause
                continue
            group_table = posterior_sampling.build_group_table(draws, designs[key], dataset.subjects, settings.ess)
            model_tables = {
                "posterior": group_table,
                "posterior_subjects": posterior_sampling.build_subject_table(draws),
            }
            record = PosteriorRecord(
                file=cache.get_file_name(key), seed=seed, settings=dict(settings), draws=draws.group.shape[:2]
            )
            add_posterior(results, names[key], record, draws, model_tables)
            level = logging.INFO if group_table["converged"].all() else logging.WARNING
            log.log(level, "%s", describe_convergence(results, names[key]))
    if len(tables.failed) < len(jobs):
        tables["posterior"] = results.posterior[results.posterior["model"].isin(model_names)].reset_index(drop=True)
    return tables
