"""`report` and `plot`: a self-contained HTML report, and its figures."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from trialwise.commands.argument_validation import validate_command
from trialwise.core.parameters import Parameter
from trialwise.core.task_spec import HeldOutMeasure
from trialwise.discovery.registry import Plugins, Registry
from trialwise.parallel.executor import JobExecutor
from trialwise.reporting.table_formats import TABLE_FORMATS
from trialwise.storage.derived_files import add_files, get_figure_file_name, read_analysis_figures
from trialwise.storage.result_directory import REPORT_FILE
from trialwise.storage.writers import write_bytes
from trialwise.util.errors import InputError, unknown
from trialwise.util.logger import log
from trialwise.workflows.analysis_execution import drop_baseline_rows, plan_analyses, run_analyses
from trialwise.workflows.results import Results, load

_FORMATS = ("svg", "pdf")


@validate_command
def report(
    study: str | os.PathLike[str] | Results,
    out: str | os.PathLike[str] | None = None,
    *,
    figures: str | None = None,
    tables: str | None = None,
    plugins: Plugins = (),
    jobs: int | None = None,
) -> Path:
    """Write one self-contained page, and return its path.

    Args:
        study: A result directory, or the `Results` of `fit`.
        out: Where to write it. By default, `report.html` in the directory.
        figures: `svg` or `pdf`, to save each figure too, under `figures/` beside the page.
        tables: `latex` or `markdown`, to save each table too, under `tables/` beside the page.
        plugins: Python files or project directories that define models, tasks or other components.
        jobs: The number of cores to use. By default, all.

    Returns:
        The page's path.
    """
    if figures not in (None, *_FORMATS):
        raise unknown("format", str(figures), _FORMATS)
    if tables not in (None, *TABLE_FORMATS):
        raise unknown("format", str(tables), TABLE_FORMATS)
    return write_report(Registry(plugins), load(study), out, figures, JobExecutor(jobs), tables)


@validate_command
def plot(study: str | os.PathLike[str] | Results, *, plugins: Plugins = ()) -> dict[str, Figure]:
    """Matplotlib figures by name: those of the fit, and one for each analysis that has been run.

    Args:
        study: A result directory, or the `Results` of `fit`.
        plugins: Python files or project directories that define models, tasks or other components.

    Returns:
        Figures by name.
    """
    from trialwise.reporting.plots import plot_fit_figures

    registry = Registry(plugins)
    results = load(study)
    fit_figures = plot_fit_figures(results, _get_held_out_measure(registry, results))
    return fit_figures | _draw_analysis_figures(registry, results, set())


def write_report(
    registry: Registry,
    results: Results,
    out: str | os.PathLike[str] | None,
    figure_format: str | None,
    executor: JobExecutor,
    table_format: str | None = None,
) -> Path:
    """Write the report to `out`, or else to the result directory, and return its path.

    A `figure_format` or `table_format` also saves each figure under `figures/`, or each table under `tables/`.
    """
    from trialwise.figures import render as draw
    from trialwise.reporting.effect_summary import EffectSummary
    from trialwise.reporting.html_renderer import render_template
    from trialwise.reporting.plots import plot_fit_figures
    from trialwise.reporting.sections import build_report_context

    directory = results.path if out is None else Path(out).parent
    if directory is None:
        raise InputError("These results have no directory. Give the report's path as the argument `out`.")
    if out is not None and Path(out).suffix not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so --out must end in .html, not {out}.")
    svg_figures = read_analysis_figures(results)
    analysed = _with_headline_analyses(registry, results, executor)
    measure = _get_held_out_measure(registry, results)
    reused_names = set() if figure_format == "pdf" else set(svg_figures)
    figures = plot_fit_figures(results, measure) | _draw_analysis_figures(registry, analysed, reused_names)
    svg_figures |= {name: draw(figure, "svg") for name, figure in figures.items()}
    parameters = _load_main_parameters(registry, results)
    effects = EffectSummary(results, results.main_model, parameters) if results.main_model else None
    context = build_report_context(results, svg_figures, analysed, registry.all("analyses"), measure, effects)
    page = render_template("report.html", scale_notes=_describe_subject_bounds(parameters.values()), **context)
    page_name = Path(out or REPORT_FILE).name
    contents = {page_name: page.encode()}
    if table_format:
        contents |= _format_tables(context, table_format)
    if figure_format:
        for name, figure in figures.items():
            image = draw(figure, "pdf") if figure_format == "pdf" else svg_figures[name]
            contents[get_figure_file_name(name, figure_format)] = image
    if out is None:
        add_files(results, contents)
    else:
        for file_name, file_content in contents.items():
            write_bytes(directory / file_name, file_content)
    return directory / page_name


def _load_main_parameters(registry: Registry, results: Results) -> dict[str, Parameter]:
    """Return the main model's parameters by name. There are none if its plugin is not loaded."""
    if results.main_model is None:
        return {}
    try:
        [model] = results.model_objects([results.main_model], registry, results.dataset(registry))
    except InputError:
        return {}
    return {parameter.name: parameter for parameter in model.parameters}


def _describe_subject_bounds(parameters: Iterable[Parameter]) -> list[str]:
    """Return a note for each of `parameters` whose group values are shares of each subject's range."""
    return [
        f"The group's mean, SD and effects of {parameter.name} are on the logit of its share of the range from "
        f"{parameter.lower:g} to each subject's {parameter.upper_from}. They are not in its own units."
        for parameter in parameters
        if parameter.upper_from
    ]


def _format_tables(context: Mapping[str, Any], table_format: str) -> dict[str, bytes]:
    """Return each table in the report's `context` in `table_format`, by file name."""
    suffix, format_table = TABLE_FORMATS[table_format]
    tables = context["tables"] | context["further"]
    tables |= {f"{name}-{kind}": rows for kind in ("tests", "checks") for name, rows in context[kind].items()}
    tables |= {f"posterior-{rank}": rows for rank, (_, rows) in enumerate(context["posteriors"].values(), 1)}
    return {f"tables/{name}{suffix}": format_table(rows).encode() for name, rows in tables.items()}


def _get_held_out_measure(registry: Registry, results: Results) -> HeldOutMeasure | None:
    """Return the task's measure of held-out fit, or None if it has none or its plugin is not loaded."""
    return next((task.held_out_measure for task in registry.all("tasks") if task.name == results.manifest.task), None)


def _with_headline_analyses(registry: Registry, results: Results, executor: JobExecutor) -> Results:
    """Return `results`, or if they have no analyses, an unsaved copy with the main model's headline analyses."""
    if results.manifest.analyses or results.main_model is None:
        return results
    unsaved = results.unsaved()
    try:
        dataset = results.dataset(registry)
        analyses = [
            analysis.configured(analysis.headline)
            for analysis in plan_analyses(registry, dataset, (), {})
            if analysis.headline is not None
        ]
        run_analyses(registry, unsaved, dataset, analyses, [results.main_model], {}, None, executor)
    except InputError as error:
        log.warning("The report leaves out predicted behaviour. %s", error)
    return unsaved


def _draw_analysis_figures(registry: Registry, results: Results, skipped_names: set[str]) -> dict[str, Figure]:
    """Return a figure for each analysis in `results` that has tables and is in `registry`, by analysis name."""
    available: dict[str, Any] = {analysis.name: analysis for analysis in registry.all("analyses")}
    return {
        name: available[name].draw(
            drop_baseline_rows({table: results.analysis(table) for table in record.tables}, results)
        )
        for name, record in results.manifest.analyses.items()
        if record.tables and name in available and name not in skipped_names
    }
