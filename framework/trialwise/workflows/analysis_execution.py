"""Selecting analyses, running them on a dataset and its fits, and saving their tables and figures."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from trialwise.analyses.analysis import Analysis, Inputs, NotApplicable
from trialwise.core.dataset import Dataset
from trialwise.core.settings import dump_settings, reject_unknown_settings
from trialwise.discovery.registry import Registry
from trialwise.parallel.executor import JobExecutor, JobFailure
from trialwise.storage.derived_files import add_analyses
from trialwise.storage.manifest import AnalysisRecord
from trialwise.util.errors import describe_error, unknown
from trialwise.util.logger import log
from trialwise.workflows.results import Results
from trialwise.workflows.subject_draws import add_posterior_draws
from trialwise.workflows.subject_fits import build_cases, build_simulation_task

_TRIALS_DRAWN_PER_SECOND = 50_000


class Tables(dict[str, pd.DataFrame]):
    """Tables by name. `skipped` has the reason for each inapplicable analysis, and `failed` the cause of each error."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.failed: dict[str, str] = {}


def plan_analyses(
    registry: Registry, dataset: Dataset, names: Sequence[str], settings: Mapping[str, Any]
) -> list[Analysis]:
    """Return the analyses in `names`, or if that is empty all that suit the task, configured with `settings`."""
    available = {analysis.name: analysis for analysis in registry.all("analyses") if analysis.suits(dataset.task)}
    for name in names:
        if name not in available:
            raise unknown(f"analysis of {dataset.task.name}:", name, available)
    analyses = [available[name].configured(settings) for name in dict.fromkeys(names or available)]
    reject_unknown_settings(settings, [dataset.task.simulation, *(analysis.settings for analysis in analyses)])
    return analyses


def run_analyses(
    registry: Registry,
    results: Results | None,
    dataset: Dataset,
    analyses: Sequence[Analysis],
    model_names: Sequence[str],
    settings: Mapping[str, Any],
    seed: int | None,
    executor: JobExecutor,
) -> Tables:
    """Run `analyses` on `dataset` and the named models, and add their output to `results` unless that is None.

    `settings` configure the task's simulation. `seed` defaults to the seed of the fit.
    """
    task = build_simulation_task(dataset, settings)
    models = results.model_objects(model_names, registry, dataset) if results else []
    if seed is None:
        seed = results.manifest.seed if results else 0
    parameters = results.parameters if results else pd.DataFrame({"model": []})
    parameters = parameters[parameters["model"].isin([model.name for model in models])]
    fitter = results.fitter(registry) if results and models else None
    cases = build_cases(dataset, task, results, models, seed)
    if results and fitter and any("simulations" in dump_settings([analysis]) for analysis in analyses):
        log.info("Simulating from the fits with %s.", task.calibrated(cases[0].fits[0].units).describe_simulation())
        cases = add_posterior_draws(cases, dataset, results, fitter.questions, seed)
    tables, records = compute_analyses(Inputs(dataset, cases, models, parameters, fitter, executor), analyses, seed)
    if results:
        estimated_seconds = len(dataset.columns["row"]) * len(models) / _TRIALS_DRAWN_PER_SECOND
        save_analyses(results, analyses, tables, records, executor.with_cost_estimate(estimated_seconds))
    return tables


def compute_analyses(
    inputs: Inputs, analyses: Sequence[Analysis], seed: int
) -> tuple[Tables, dict[str, AnalysisRecord]]:
    """Return the tables of `analyses`, and the record of each by name. One that fails does not stop the others."""
    tables = Tables()
    records = {}
    for analysis in analyses:
        name = analysis.name
        record = records[name] = _build_record(analysis, [model.name for model in inputs.models], seed)
        try:
            analysis_tables = _compute_tables(analysis, inputs)
        except NotApplicable as reason:
            tables.skipped[name] = record.skipped = str(reason)
            log.info("%s does not apply: %s.", name, reason)
        except Exception as error:
            tables.failed[name] = record.failed = describe_error(error)
            log.error("%s failed: %s", name, record.failed)
        else:
            tables.update(analysis_tables)
            record.tables = list(analysis_tables)
            record.caption += _describe_definitions(analysis_tables[name])
    return tables, records


def save_analyses(
    results: Results,
    analyses: Sequence[Analysis],
    tables: Tables,
    records: Mapping[str, AnalysisRecord],
    executor: JobExecutor,
) -> None:
    """Add the output of `compute_analyses` to `results`, with the figures if `results` has a directory."""
    figure_jobs = {}
    for analysis in analyses if results.path else ():
        if analysis_tables := {name: tables[name] for name in records[analysis.name].tables or ()}:
            figure_jobs[analysis.name] = partial(_render_figure, analysis, drop_baseline_rows(analysis_tables, results))
    figure_names = list(figure_jobs)
    svg_figures = {}
    for index, outcome in executor.run(list(figure_jobs.values()), "Drawing"):
        name = figure_names[index]
        if isinstance(outcome, JobFailure):
            tables.failed[name] = records[name].failed = outcome.cause
            records[name].tables = None
            log.error("The figure of %s failed: %s", name, outcome.cause)
        else:
            svg_figures[name] = outcome
    add_analyses(results, records, tables, svg_figures)


def _build_record(analysis: Analysis, model_names: list[str], seed: int) -> AnalysisRecord:
    return AnalysisRecord(
        settings=dump_settings([analysis]),
        models=model_names,
        seed=seed,
        title=analysis.title or analysis.name.replace("-", " ").capitalize(),
        caption=" ".join((inspect.getdoc(analysis) or "").split()),
    )


def _describe_definitions(table: pd.DataFrame) -> str:
    """Return a caption sentence with the distinct values of the `definition` column of `table`, if it has one."""
    if "definition" not in table:
        return ""
    return f" Definitions used: {'; '.join(map(str, table['definition'].dropna().unique()))}."


def _compute_tables(analysis: Analysis, inputs: Inputs) -> dict[str, pd.DataFrame]:
    """Return the main table of `analysis` under its name, and each further table under `NAME-SUFFIX`."""
    main_table = analysis.run(inputs)
    further_tables = analysis.further(main_table, inputs)
    return {analysis.name: main_table} | {f"{analysis.name}-{suffix}": rows for suffix, rows in further_tables.items()}


def drop_baseline_rows(tables: Mapping[str, pd.DataFrame], results: Results) -> dict[str, pd.DataFrame]:
    """Return `tables` for a figure: without a baseline's rows, unless it is the main model or the only one in them."""
    records = results.manifest.models
    main_model = results.main_model
    baselines = [name for name, record in records.items() if record.baseline and name != main_model]
    return {
        name: table[~table["source"].isin(baselines)] if main_model in set(table.get("source", ())) else table
        for name, table in tables.items()
    }


def _render_figure(analysis: Analysis, tables: Mapping[str, pd.DataFrame]) -> bytes:
    from trialwise.figures import render

    return render(analysis.draw(tables), "svg")
