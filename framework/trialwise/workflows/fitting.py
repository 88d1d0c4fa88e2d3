"""Planning a fit, and executing the plan in a new or existing result directory."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trialwise.conformance.prefit_validation import require_exclusions_honoured, validate_models_before_fit
from trialwise.core import subject_bounds
from trialwise.core.dataset import Dataset
from trialwise.core.episodes import require_level_support
from trialwise.core.fitter import Fitter
from trialwise.core.model import Model, VariantModel, require_known_parameters
from trialwise.core.settings import reject_unknown_settings
from trialwise.discovery.registry import Registry, select_models
from trialwise.inference.covariates import join_factors
from trialwise.ingestion.factor_columns import add_design_columns
from trialwise.ingestion.loader import ReadSettings
from trialwise.parallel.executor import JobExecutor
from trialwise.storage import result_directory
from trialwise.storage.job_cache import JobCache
from trialwise.storage.locking import lock_directory, require_empty_directory
from trialwise.storage.manifest import ModelRecord, RunManifest, build_manifest, drop_duplicate_texts
from trialwise.util.errors import InputError, short_list, unknown
from trialwise.util.logger import log
from trialwise.workflows.fit_scheduler import FitScheduler
from trialwise.workflows.nuisance_search import SearchSettings
from trialwise.workflows.result_tables import assemble_tables
from trialwise.workflows.results import Results, load, log_old_format
from trialwise.workflows.saved_settings import migrate_manifest_settings


class FitPlan(NamedTuple):
    """The validated and configured inputs of a fit."""

    dataset: Dataset
    models: list[Model]
    fitter: Fitter
    default_overrides: dict[str, Any]
    searched_families: frozenset[str]
    """The families on whose leaders nuisance terms are tried."""

    def build_manifest(self, seed: int) -> RunManifest:
        manifest = build_manifest(self.dataset, self.models, self.fitter, seed)
        manifest.default_overrides = self.default_overrides
        return manifest


def merge_design_settings(
    settings: Mapping[str, Any], formula: str | Sequence[str], within: str | Sequence[str] | None
) -> dict[str, Any]:
    """Return `settings` with the arguments `formula` and `within`, which are settings of the fitter."""
    design_settings = {
        key: value for key, value in {"formula": formula, "within": join_factors(within)}.items() if value
    }
    if duplicates := design_settings.keys() & settings.keys():
        raise InputError(f"The {min(duplicates)} is given twice: as an argument, and as a setting. Remove one.")
    return {**settings, **design_settings}


def require_design_support(registry: Registry, fitter: Fitter, keys: Collection[str]) -> None:
    """Raise `InputError`, naming the alternatives in `registry`, if `keys` has a design setting that `fitter` lacks."""
    for key in ("formula", "within"):
        if key in keys and key not in dict(fitter.settings):
            alternatives = [other.name for other in registry.all("fitters") if key in dict(other.settings)]
            remedy = "Put session in --formula, or fit" if fitter.questions.by_unit else "Fit"
            raise InputError(f"{fitter.name} takes no --{key}. {remedy} with --fitter {short_list(alternatives)}.")


def plan_fit(
    registry: Registry,
    dataset: Dataset,
    model_patterns: Sequence[str],
    fitter_name: str | None,
    settings: Mapping[str, Any],
    default_overrides: dict[str, Any],
) -> FitPlan:
    """Select and configure the models and the fitter, and run every check that needs no fit.

    `default_overrides`, from `read_default_overrides`, apply to the keys that the user's `settings` lack.
    """
    effective_settings = {**default_overrides, **settings}
    models = registry.models(dataset.task.name, model_patterns, dataset.subjects)
    searched_families: frozenset[str] = frozenset()
    if SearchSettings.pick(effective_settings).nuisance_terms:
        searched_families = _list_searched_families(models, model_patterns, dataset)
    else:
        named = {model.name for model in select_models(models, model_patterns)}
        models = [model for model in models if model.name in named or not model.needs_nuisance_terms]
    dataset = dataset.for_models(models)
    models = [dataset.ready(model, effective_settings) for model in models]
    fitter = registry.get("fitters", fitter_name) if fitter_name else registry.get_default_fitter(dataset.task.name)
    fitter = fitter.configured(effective_settings)
    require_design_support(registry, fitter, settings)
    reject_unknown_settings(
        settings,
        [
            ReadSettings(),
            SearchSettings(),
            *(group for part in (dataset.task, fitter, *models) for group in part.list_settings()),
        ],
    )
    extended_models = [fitter.extend_model(model, dataset.subjects) for model in models]
    require_known_parameters(models)
    parameter_names = dict.fromkeys(parameter.name for model in extended_models for parameter in model.parameters)
    for name in fitter.questions.parameters:
        if name not in parameter_names:
            raise unknown("parameter", name, parameter_names)
    formula_columns = set(map(str.casefold, fitter.questions.columns))
    if omitted := [name for name in fitter.questions.factors if name.casefold() not in formula_columns]:
        log.warning("No formula has %s, so the group's means are assumed equal across its levels.", omitted[0])
    has_subjects_table = bool(dataset.covariates)
    dataset = add_design_columns(dataset, fitter.questions)
    dataset.require_observations()
    for model in extended_models:
        fitter.check(model, dataset.subjects)
        varying = fitter.questions.varying
        require_level_support(
            model, dataset.subjects, np.array([p.name in (varying or [p.name]) for p in model.parameters])
        )
        subject_bounds.require_nonempty_bounds(model, dataset.subjects)
    validate_models_before_fit(models, dataset)
    require_exclusions_honoured(models, dataset)
    covariate_names = _list_used_covariates(fitter, models)
    if has_subjects_table and not covariate_names and not dataset.group:
        options = "--formula or --group" if "formula" in dict(fitter.settings) else "--group"
        log.warning("The subjects table is not used by this fit. Name its columns with %s.", options)
    return FitPlan(
        dataset.with_covariates(covariate_names),
        models,
        fitter.prepared(dataset.subjects),
        default_overrides,
        searched_families,
    )


def _list_searched_families(models: Sequence[Model], patterns: Sequence[str], dataset: Dataset) -> frozenset[str]:
    """Return the families with nuisance terms that are baselines or are selected whole: by name, or by default."""
    return frozenset(
        model.family
        for model in models
        if (model.is_baseline or not patterns or model.family in patterns)
        and isinstance(model, VariantModel)
        and model.list_nuisance_terms(dataset.subjects[0])
    )


def _list_used_covariates(fitter: Fitter, models: Sequence[Model]) -> set[str]:
    """Return the case-folded names of the subjects table's columns that `fitter` or `models` read."""
    names = list(fitter.questions.columns)
    for component in (fitter, *models):
        if component.covariates_setting:
            names += getattr(component.settings, component.covariates_setting)
    return {name.casefold() for name in names}


def require_compatible_directory(plan: FitPlan, directory: Path, seed: int) -> None:
    """Raise the `InputError` that `run_fit` would raise if `directory` holds other files or a different study."""
    require_empty_directory(directory)
    if previous := _read_previous_manifest(plan, directory):
        result_directory.require_same_study(directory, previous, plan.build_manifest(seed))


def _read_previous_manifest(plan: FitPlan, directory: Path) -> RunManifest | None:
    """Return the manifest of `directory`, if any, with its settings migrated by the components of `plan`."""
    manifest = result_directory.read_manifest(directory)
    if manifest and manifest.fitter and manifest.task == plan.dataset.task.name:
        manifest.settings = migrate_manifest_settings(manifest, [plan.dataset.task, plan.fitter, *plan.models])
    return manifest


def run_fit(registry: Registry, plan: FitPlan, directory: Path | None, seed: int, executor: JobExecutor) -> Results:
    """Execute `plan`, in memory if `directory` is None. A study in `directory` is resumed, and keeps its models."""
    if directory is None:
        results = _fit_and_save(registry, plan, None, None, seed, executor)
    else:
        require_empty_directory(directory)
        with lock_directory(directory):
            previous = _read_previous_manifest(plan, directory)
            results = _fit_and_save(registry, plan, directory, previous, seed, executor)
    results.passed_models = [model for model in registry.call_models.values() if isinstance(model, Model)]
    return results


def _fit_and_save(
    registry: Registry,
    plan: FitPlan,
    directory: Path | None,
    previous: RunManifest | None,
    seed: int,
    executor: JobExecutor,
) -> Results:
    """Fit the models of `plan` and those of the `previous` manifest. The caller holds the lock of `directory`."""
    if previous:
        extra_columns = (name for record in previous.models.values() for name in record.columns)
        plan = plan._replace(dataset=plan.dataset.with_columns(extra_columns))
    scheduler = FitScheduler(plan.dataset, plan.fitter, seed, executor, JobCache(directory))
    manifest = plan.build_manifest(seed)
    models = {model.name: model for model in plan.models}
    records = {model.name: scheduler.build_record(model) for model in plan.models}
    if directory and previous:
        result_directory.require_same_study(directory, previous, manifest)
        manifest.derived = previous.derived
    if directory and previous and previous.fitter:
        manifest.settings = previous.settings | manifest.settings
        _add_previous_models(registry, scheduler, previous, manifest.settings, models, records)
    searched_families = set(plan.searched_families)
    if previous:
        searched_families |= {record.family for record in previous.models.values() if record.search == "start"}
    for name, model in models.items():
        if model.family in searched_families:
            records[name] = records[name].model_copy(update={"search": "start"})
    if directory and previous and previous.fitter:
        requested = {name: r for name, r in previous.models.items() if r.search != "added" or name in records}
        if previous.complete and requested == records and result_directory.is_fit_intact(directory, previous):
            log.info("All of these fits are already in %s.", directory)
            return load(directory)
        log_old_format(directory, previous.fitted_in_format)
        if previous.models:
            manifest.methods.models = drop_duplicate_texts([*previous.methods.models, *manifest.methods.models])
    elif directory:  # The directory is new, or holds only the output of `describe`.
        result_directory.write_manifest(directory, manifest)

    records, fits = scheduler.fit_models(records, models)
    tables = assemble_tables(records, fits)
    for name, job_results in fits.items():
        if causes := [result.failure for result in job_results if result.failure]:
            records[name] = records[name].model_copy(update={"failure": causes[0]})
    manifest.models = dict(sorted(records.items()))
    manifest.tables = list(tables)
    manifest.complete = True
    if directory:
        result_directory.write_results(directory, manifest, tables, plan.dataset.columns, previous)
        if manifest.posterior:  # The retained posterior tables are only on disk.
            return _log_failures(load(directory))
    return _log_failures(Results(manifest, tables.__getitem__, plan.dataset.columns.copy, directory))


def _add_previous_models(
    registry: Registry,
    scheduler: FitScheduler,
    previous: RunManifest,
    settings: Mapping[str, Any],
    models: dict[str, Model],
    records: dict[str, ModelRecord],
) -> None:
    """Add the models of the `previous` manifest to `models` and `records`.

    A model that `registry` has gets a new record, so it is refitted if its code changed. A model whose whole family is
    unavailable keeps its record and its cached fit. A variant that its family no longer has is dropped. One that the
    search for nuisance terms added is left to that search, which finds its cached fit.
    """
    dataset = scheduler.dataset
    available = registry.get_task_models(dataset.task.name, previous.models)
    families = {model.family for model in available.values()}
    added_models = []
    for name, record in previous.models.items():
        if name in models or (record.search == "added" and name in available):
            continue
        if name in available:
            models[name] = dataset.ready(available[name], settings)
            records[name] = scheduler.build_record(models[name])
            added_models.append(models[name])
        elif record.family not in families:
            records[name] = record
        else:
            log.info("%s is no longer a variant of %s, and is removed from the tables.", name, record.family)
    validate_models_before_fit(added_models, dataset)


def _log_failures(results: Results) -> Results:
    """Log the cause of each model's missing score, and return `results`."""
    if results.models["score"].hasnans:
        for problems, model_names in results.failed.groupby("problems")["model"]:
            log.error("No score for %s: %s", short_list(model_names), problems)
    return results


def save_unfitted_study(directory: Path, dataset: Dataset, seed: int) -> Results:
    """Write a result directory that has `dataset` and no models, to which `describe` adds its analyses."""
    require_empty_directory(directory)
    with lock_directory(directory):
        previous = result_directory.read_manifest(directory)
        if previous and previous.fitter:
            raise InputError(f"{directory} holds a fit. Run `trialwise analyse` on it, or name another directory.")
        tables = assemble_tables({}, {})
        manifest = build_manifest(dataset, [], None, seed)
        if previous:
            result_directory.require_same_study(directory, previous, manifest)
        manifest.tables = list(tables)
        manifest.complete = True
        result_directory.write_results(directory, manifest, tables, dataset.columns, previous)
    return Results(manifest, tables.__getitem__, dataset.columns.copy, directory)
