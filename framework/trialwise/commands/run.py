"""`run`: the fits, analyses, comparisons and reports of a study file."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from trialwise.analyses.analysis import Analysis
from trialwise.commands.argument_validation import validate_command
from trialwise.commands.compare import compute_comparison, require_comparable
from trialwise.commands.correlate import correlate_fits
from trialwise.commands.read import read_data
from trialwise.commands.report import write_report
from trialwise.commands.sample import parse_sample_settings, sample_models
from trialwise.core.comparator import Comparator
from trialwise.core.settings import reject_unknown_settings
from trialwise.discovery.registry import Plugins, Registry, select_models
from trialwise.ingestion.row_filter import RowFilter
from trialwise.parallel.executor import JobExecutor
from trialwise.reporting.html_renderer import render_overview
from trialwise.storage import result_directory
from trialwise.storage.job_cache import JobCache, compute_cache_key
from trialwise.storage.locking import lock_study_directory, require_empty_directory
from trialwise.storage.result_directory import REPORT_FILE
from trialwise.storage.writers import get_column_types, read_csv, write_bytes, write_csv
from trialwise.util.errors import InputError
from trialwise.util.logger import log
from trialwise.util.paths import as_path
from trialwise.workflows.analysis_execution import plan_analyses, run_analyses
from trialwise.workflows.fitting import FitPlan, merge_design_settings, plan_fit, require_compatible_directory, run_fit
from trialwise.workflows.results import Results
from trialwise.workflows.saved_settings import read_default_overrides
from trialwise.workflows.study_config import CompareSection, CorrelateSection, FitSection, read_study_file
from trialwise.workflows.subject_fits import select_models_with_parameters, select_scored_models


@dataclass
class Outcome:
    """The output of a study file. `failed` names the models, posteriors, analyses and comparisons that failed."""

    report: Path
    fits: dict[str, Results] = field(default_factory=dict)
    comparisons: dict[str, pd.DataFrame] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    correlations: dict[str, pd.DataFrame] = field(default_factory=dict)


class _SectionPlan(NamedTuple):
    fit: FitPlan
    analyses: list[Analysis]


@validate_command
def run(
    study: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    plugins: Plugins = (),
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Outcome:
    """Execute a TOML study file. All of it is checked before any work, and the same call resumes it.

    Args:
        study: The file. Paths in it are relative to it.
        out: Overrides the file's `out`, as `seed` does its seed.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.
        scheduler: The address of a Dask scheduler, to run on a cluster.

    Returns:
        `.fits`, `.comparisons` and `.correlations` by name, what `.failed`, and the path of the `.report`.
    """
    if not isinstance(study, str | os.PathLike):
        raise InputError(f"Give the path of a study file, not a {type(study).__name__}.")
    path = as_path(study)
    config = read_study_file(path)
    registry = Registry([*(path.parent / as_path(name) for name in config.plugins), *plugins])
    executor = JobExecutor(jobs, scheduler)
    root = path.parent / as_path(config.out) if out is None else Path(out)
    seed = config.seed if seed is None else seed
    require_empty_directory(root, "study")
    plans = {}
    for section in config.fit:
        with _add_error_context(study, section.name):
            plan = plans[section.name] = _plan_section(registry, section, path.parent, root / section.name)
            require_compatible_directory(plan.fit, root / section.name, seed)
    for comparison in config.compare:
        with _add_error_context(study, comparison.name):
            _check_comparison(registry, comparison, [plans[name].fit for name in comparison.fits], seed)
    for correlation in config.correlate:
        with _add_error_context(study, correlation.name):
            select_models([model for name in correlation.fits for model in plans[name].fit.models], correlation.models)
    outcome = Outcome(root / REPORT_FILE)
    with lock_study_directory(root, "study", None):
        for section in config.fit:
            plan = plans[section.name]
            log.info("\n%s\n%s", section.name, plan.fit.dataset)
            results = run_fit(registry, plan.fit, root / section.name, seed, executor)
            outcome.fits[section.name] = results
            outcome.failed += list(results.failed["model"])
            outcome.failed += _sample_section(registry, section, plan.fit, results, executor)
            outcome.failed += _analyse_and_report(registry, section, plan, results, executor)
        for comparison in config.compare:
            fits = [outcome.fits[name] for name in comparison.fits]
            try:
                table = _run_comparison(registry, comparison, fits, root / "comparisons", seed, executor)
            except InputError as error:
                log.error("The comparison %s failed: %s", comparison.name, error)
                outcome.failed.append(comparison.name)
            else:
                outcome.comparisons[comparison.name] = table
        for correlation in config.correlate:
            _run_correlation(registry, correlation, outcome, root / correlation.name, seed, executor)
        write_bytes(outcome.report, render_overview(outcome.fits, outcome.comparisons, outcome.correlations).encode())
    return outcome


@contextmanager
def _add_error_context(study_path: object, section_name: str) -> Iterator[None]:
    """Prefix the message of an `InputError` in the block with the study file and the section."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{study_path}, in {section_name!r}: {error}") from None


def _plan_section(
    registry: Registry, section: FitSection, base_directory: Path, output_directory: Path
) -> _SectionPlan:
    """Read the data of `section`, whose paths are relative to `base_directory`, and validate all of its keys."""
    sources = [base_directory / as_path(source) for source in section.data]
    subjects_table = base_directory / as_path(section.subjects_table) if section.subjects_table else None
    row_filter = RowFilter(section.keep, section.exclude, section.drop)
    default_overrides = read_default_overrides(output_directory, registry)
    read_settings = default_overrides | section.settings
    dataset = read_data(
        registry, sources, section.task, section.columns, row_filter, read_settings, subjects_table, section.group
    )
    analyses = plan_analyses(registry, dataset, _get_names(section.analyses), section.analysis_settings)
    dataset.task.for_simulation(section.analysis_settings)
    settings = merge_design_settings(section.settings, section.formula, section.within)
    fit_plan = plan_fit(registry, dataset, section.models, section.fitter, settings, default_overrides)
    parse_sample_settings(section.sample_settings)
    select_models(fit_plan.models, _get_names(section.sample))
    return _SectionPlan(fit_plan, analyses if section.analyses else [])


def _get_names(value: bool | list[str]) -> list[str]:
    """Return the names in a key that is either a list of names or a boolean."""
    return value if isinstance(value, list) else []


def _check_comparison(registry: Registry, section: CompareSection, plans: Sequence[FitPlan], seed: int) -> None:
    """Raise `InputError` if `section` is invalid, or if the fits of `plans` will not be comparable."""
    comparator = registry.get("comparators", section.by).configured(section.settings)
    reject_unknown_settings(section.settings, [comparator.settings])
    select_models([model for plan in plans for model in plan.models], section.models)
    manifests = [plan.build_manifest(seed) for plan in plans]
    for name, manifest in zip(section.fits[1:], manifests[1:], strict=True):
        require_comparable(manifests[0], manifest, f"{section.fits[0]} and {name}", comparator)


def _compute_step_key(components: Sequence[Analysis | Comparator], fits: Sequence[Results], *inputs: object) -> str:
    fit_records = [results.manifest.model_dump_json(include={"models"}) for results in fits]
    return compute_cache_key(components, fit_records, *inputs)


def _sample_section(
    registry: Registry, section: FitSection, plan: FitPlan, results: Results, executor: JobExecutor
) -> list[str]:
    """Sample the models that `section` names. Return a label for each posterior that failed or did not converge."""
    if not section.sample:
        return []
    try:
        planned_names = {model.name for model in plan.models}
        model_names = select_models_with_parameters(results, _get_names(section.sample), among=planned_names)
        settings = parse_sample_settings(section.sample_settings)
        tables = sample_models(registry, results, model_names, settings, None, executor)
    except InputError as error:
        log.error("%s could not be sampled: %s", section.name, error)
        return [f"the posterior in {section.name}"]
    for name, cause in tables.failed.items():
        log.error("%s could not be sampled: %s", name, cause)
    unconverged = tables["posterior"].query("not converged")["model"].unique() if tables else ()
    return [f"the posterior of {name}" for name in (*tables.failed, *unconverged)]


def _analyse_and_report(
    registry: Registry, section: FitSection, plan: _SectionPlan, results: Results, executor: JobExecutor
) -> list[str]:
    """Run the analyses of `section` and write the report, unless both are current. Return the failed analyses."""

    def compute_key() -> str:
        # The key covers the saved analyses and posteriors, which other commands may have replaced.
        saved = json.dumps(results.manifest.model_dump(include={"analyses", "posterior"}), sort_keys=True)
        inputs = (section.analyses, section.analysis_settings, plan.fit.dataset.group, saved)
        return _compute_step_key(plan.analyses, [results], *inputs)

    cache = JobCache(results.path)
    if cache.get_step(compute_key()):
        return []
    failed = []
    if plan.analyses and len(results.failed) < len(results.models):
        # The directory may also hold models from an earlier version of the study file, whose plugin is unavailable.
        model_names = select_scored_models(results, (), among={model.name for model in plan.fit.models})
        dataset = results.dataset(registry)
        settings = section.analysis_settings
        tables = run_analyses(registry, results, dataset, plan.analyses, model_names, settings, None, executor)
        failed = list(tables.failed)
    write_report(registry, results, None, None, executor)
    if not failed:
        cache.store_step(compute_key(), results.manifest.derived)
    return failed


def _run_comparison(
    registry: Registry,
    section: CompareSection,
    fits: Sequence[Results],
    directory: Path,
    seed: int,
    executor: JobExecutor,
) -> pd.DataFrame:
    """Return the ranking that `section` specifies. Compute it and write it to `directory`, unless it is current."""
    path = result_directory.get_table_path(directory, section.name)
    cache = JobCache(directory)
    key = _compute_step_key([registry.get("comparators", section.by)], fits, section, seed)
    column_types = cache.get_step(key)
    if column_types is None:
        tables = compute_comparison(
            registry,
            fits,
            section.by,
            section.families,
            section.models,
            "ranking",
            None,
            section.settings,
            seed,
            executor,
        )
        write_csv(path, tables["ranking"])
        column_types = get_column_types(tables["ranking"])
        cache.store_step(key, [path.name], column_types)
    return read_csv(path, column_types)


def _run_correlation(
    registry: Registry, section: CorrelateSection, outcome: Outcome, directory: Path, seed: int, executor: JobExecutor
) -> None:
    """Add the table of `section` to `outcome`, or its name to `outcome.failed`. A current table is not recomputed."""
    fits = [outcome.fits[name] for name in section.fits]
    path = result_directory.get_table_path(directory, "correlations")
    cache = JobCache(directory)
    key = _compute_step_key([], fits, section, seed)
    column_types = cache.get_step(key)
    if column_types is None:
        try:
            column_types = get_column_types(correlate_fits(registry, fits, section.models, directory, seed, executor))
        except InputError as error:
            log.error("The correlation %s failed: %s", section.name, error)
            outcome.failed.append(section.name)
            return
        cache.store_step(key, [path.name, REPORT_FILE], column_types)
    outcome.correlations[section.name] = read_csv(path, column_types)
    outcome.failed += [section.name] * ("problems" in column_types)
