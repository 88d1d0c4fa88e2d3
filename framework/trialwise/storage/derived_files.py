"""Adding analyses, posteriors and reports to the results of a fit, in memory and in their directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from trialwise.storage import result_directory
from trialwise.storage.job_cache import DRAW_ENTRIES, JobCache
from trialwise.storage.locking import lock_directory
from trialwise.storage.manifest import POSTERIOR_TABLES, AnalysisRecord, PosteriorRecord, RunManifest
from trialwise.storage.posterior_draws import ModelDraws
from trialwise.storage.results import StoredResults
from trialwise.storage.writers import write_bytes, write_csv


def get_figure_file_name(figure_name: str, file_format: str) -> str:
    return f"figures/{figure_name}.{file_format}"


def add_analyses(
    results: StoredResults,
    records: Mapping[str, AnalysisRecord],
    tables: Mapping[str, pd.DataFrame],
    svg_figures: Mapping[str, bytes],
) -> None:
    """Add the analyses in `records` to `results`, replacing all output of their previous runs."""
    results.analyses |= tables
    results.manifest.analyses |= records
    directory = results.path
    if directory is None:
        return
    with lock_directory(directory), result_directory.update_manifest(directory, results.manifest) as manifest:
        for name in records.keys() & manifest.analyses.keys():
            for table_name in manifest.analyses[name].tables or ():
                result_directory.delete_file(directory, f"analyses/{table_name}.csv")
        for name in records:
            for file_format in ("svg", "pdf"):
                result_directory.delete_file(directory, get_figure_file_name(name, file_format))
        for name, table in tables.items():
            manifest.derived.append(result_directory.write_table(directory, manifest, f"analyses/{name}", table))
        for name, svg in svg_figures.items():
            file_name = get_figure_file_name(name, "svg")
            write_bytes(directory / file_name, svg)
            manifest.derived.append(file_name)
        manifest.analyses |= records
    _copy_file_records(manifest, results.manifest)


def _copy_file_records(source: RunManifest, target: RunManifest) -> None:
    """Update the in-memory manifest `target` with the digests, column types and derived files of `source`."""
    target.hashes |= source.hashes
    target.columns |= source.columns
    target.derived = source.derived


def read_analysis_figures(results: StoredResults) -> dict[str, bytes]:
    """Return the saved SVG figure of each analysis in `results`, by analysis name."""
    paths = results.path.glob("figures/*.svg") if results.path else ()
    return {path.stem: path.read_bytes() for path in paths if path.stem in results.manifest.analyses}


def add_files(results: StoredResults, contents: Mapping[str, bytes]) -> None:
    """Write `contents`, by file name, to the directory of `results`. The files are deleted when its tables change."""
    directory = results.path
    assert directory is not None
    with lock_directory(directory), result_directory.update_manifest(directory, results.manifest) as manifest:
        for file_name, content in contents.items():
            write_bytes(directory / file_name, content)
            manifest.derived.append(file_name)
    _copy_file_records(manifest, results.manifest)


@contextmanager
def open_draw_cache(results: StoredResults) -> Iterator[JobCache]:
    """Lock the directory of `results`, if any, and yield its cache of draws. Raise `InputError` if it is unwritable."""
    cache = JobCache(results.path, DRAW_ENTRIES)
    if results.path is None:
        yield cache
        return
    with lock_directory(results.path):
        result_directory.read_current_manifest(results.path, results.manifest)
        cache.require_writable()
        yield cache


def add_posterior(
    results: StoredResults,
    model_name: str,
    record: PosteriorRecord,
    draws: ModelDraws,
    tables: Mapping[str, pd.DataFrame],
) -> None:
    """Replace one model's posterior in `results`. Call it within `open_draw_cache`, whose cache holds `draws`."""
    directory = results.path
    if directory is None:
        results.held[record.file] = draws
        saved_tables = {name: results.sampled(name) for name in tables} if results.manifest.posterior else {}
        results.held |= _replace_model_rows(saved_tables, tables, model_name, results.models)
        results.manifest.posterior[model_name] = record
        return
    with result_directory.update_manifest(directory, results.manifest) as manifest:
        replaced_record = manifest.posterior.get(model_name)
        saved_tables = {}
        if manifest.posterior and result_directory.has_intact_tables(directory, manifest, POSTERIOR_TABLES):
            saved_tables = {name: result_directory.read_table(directory, manifest, name) for name in tables}
        else:
            manifest.posterior = {}
        results.held |= _replace_model_rows(saved_tables, tables, model_name, results.models)
        for name in tables:
            manifest.derived.append(result_directory.write_table(directory, manifest, name, results.held[name]))
        manifest.posterior[model_name] = record
    results.manifest.posterior = manifest.posterior
    _copy_file_records(manifest, results.manifest)
    if replaced_record and replaced_record.file != record.file:
        result_directory.delete_file(directory, replaced_record.file)


def _replace_model_rows(
    saved_tables: Mapping[str, pd.DataFrame],
    model_tables: Mapping[str, pd.DataFrame],
    model_name: str,
    ranking: pd.DataFrame,
) -> dict[str, pd.DataFrame]:
    """Return `saved_tables` with the rows of `model_name` taken from `model_tables`, in the order of `ranking`."""
    merged_tables = {}
    for name, rows in model_tables.items():
        parts = [rows.assign(model=model_name)]
        if name in saved_tables:
            other_rows = saved_tables[name][saved_tables[name]["model"] != model_name]
            parts += [other_rows] if len(other_rows) else []
        merged_tables[name] = result_directory.sort_by_rank(pd.concat(parts), ranking)[["model", *rows]]
    return merged_tables


def write_outputs(directory: Path, tables: Mapping[str, pd.DataFrame], svg_figures: Mapping[str, bytes]) -> None:
    """Write the `tables` and `svg_figures` of `recover` or `power` to `directory`, each under its name."""
    for name, table in tables.items():
        write_csv(directory / f"{name}.csv", table)
    for name, svg in svg_figures.items():
        write_bytes(directory / f"{name}.svg", svg)
