"""`correlate`: whether individual differences are shared between tasks."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.commands.argument_validation import validate_command
from trialwise.discovery.registry import Plugins, Registry, select_models, to_model_patterns
from trialwise.parallel.executor import JobExecutor
from trialwise.storage.derived_files import write_outputs
from trialwise.storage.locking import lock_study_directory
from trialwise.storage.result_directory import REPORT_FILE
from trialwise.storage.writers import write_bytes
from trialwise.util.errors import InputError
from trialwise.util.logger import log
from trialwise.workflows.correlation import CorrelatedFit, count_shared_subjects, estimate_shared_differences
from trialwise.workflows.results import Results, load
from trialwise.workflows.subject_fits import select_models_with_parameters


@validate_command
def correlate(
    *folders: str | os.PathLike[str] | Results,
    out: str | os.PathLike[str] | None = None,
    models: Sequence[Any] = (),
    plugins: Plugins = (),
    seed: int = 0,
    jobs: int | None = None,
) -> pd.DataFrame:
    """Estimate the correlations between the parameters of fits of the same subjects, on any tasks.

    They come from the likelihoods under one joint Gaussian, so noise in the estimates does not attenuate them. Each
    fit keeps its formula and its random responders, and subjects who did only one task are kept.

    Args:
        folders: Two or more result directories, or `Results` of `fit`. Subjects are matched by id.
        out: A directory for `correlations.csv` and a report.
        models: Families, full names or globs. Each fit gives its best model that matches, or else its best model.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.

    Returns:
        The `fit, parameter, other_fit, other, correlation, lower, upper, p` of each pair, on the unconstrained scale.
    """
    if len(folders) == 1 and isinstance(folders[0], list | tuple):
        folders = tuple(folders[0])
    directory = None if out is None else Path(out)
    studies = list(map(load, folders))
    return correlate_fits(
        Registry(plugins, models), studies, to_model_patterns(models), directory, seed, JobExecutor(jobs)
    )


def correlate_fits(
    registry: Registry,
    studies: Sequence[Results],
    patterns: Sequence[str],
    directory: Path | None,
    seed: int,
    executor: JobExecutor,
) -> pd.DataFrame:
    """Return the table of `correlate`, and write it with its report to `directory`, if there is one."""
    if len(studies) < 2:
        raise InputError("Give at least two result directories to correlate.")
    if len({results.manifest.data.hash for results in studies}) < len(studies):
        raise InputError(
            "Two of these fits are of the same trials, which a joint fit would count twice. For correlations within "
            "one task, fit with --set covariance=full."
        )
    select_models([row for results in studies for row in _list_model_rows(results)], patterns)
    fits = [
        CorrelatedFit.build(label, results, _select_model(results, patterns), registry)
        for label, results in zip(_label_fits(studies), studies, strict=True)
    ]
    notes = [f"{fit.label}: {fit.study.model.name}, with {len(fit.ids)} subjects." for fit in fits]
    notes += [
        f"{first.label} and {second.label} share {count_shared_subjects(first, second)} subjects."
        for first, second in combinations(fits, 2)
    ]
    log.info("%s", "\n".join(notes))
    with lock_study_directory(directory, "correlate", None):
        [table] = executor.map([partial(estimate_shared_differences, fits, seed)], "Correlating")
        if directory:
            _save_results(directory, table, notes, seed)
    if "problems" in table:
        log.warning("Do not rely on these correlations: %s.", table["problems"].iloc[0])
    return table


def _list_model_rows(results: Results) -> list[Any]:
    return list(results.models.rename(columns={"model": "name"}).itertuples())


def _select_model(results: Results, patterns: Sequence[str]) -> str:
    """Return the name of the best model of `results` among those that match any of `patterns`, or else among all."""
    matching_patterns = []
    for pattern in patterns:
        with suppress(InputError):  # It is a pattern for another fit.
            select_models(_list_model_rows(results), [pattern])
            matching_patterns.append(pattern)
    return select_models_with_parameters(results, matching_patterns)[0]


def _label_fits(studies: Sequence[Results]) -> list[str]:
    """Label each of `studies` by its directory's name or else its task, with its position if those are not distinct."""
    labels = [results.path.resolve().name if results.path else results.manifest.task for results in studies]
    return [label if labels.count(label) == 1 else f"{label} {index}" for index, label in enumerate(labels, 1)]


def _save_results(directory: Path, table: pd.DataFrame, notes: Sequence[str], seed: int) -> None:
    from trialwise.figures import render
    from trialwise.reporting.html_renderer import render_template
    from trialwise.reporting.plots import plot_correlations
    from trialwise.reporting.significance_summary import describe_correlations

    svg = render(plot_correlations(table), "svg")
    write_outputs(directory, {"correlations": table}, {"correlations": svg})
    context = {"answer": describe_correlations(table), "table": table, "notes": notes, "svg": svg, "seed": seed}
    write_bytes(directory / REPORT_FILE, render_template("correlations.html", **context).encode())
