"""Reading and writing the files of a result directory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet

from trialwise.storage import migrations
from trialwise.storage.manifest import FORMAT_VERSION, POSTERIOR_TABLES, RunManifest
from trialwise.storage.writers import (
    compute_file_digest,
    get_column_types,
    read_csv,
    replace_atomically,
    write_bytes,
    write_csv,
)
from trialwise.util.arrays import Columns
from trialwise.util.errors import InputError, short_list
from trialwise.util.logger import log

MANIFEST_FILE = "run.json"
REPORT_FILE = "report.html"
_TRIALS_FILE = "data.parquet"


def get_table_path(directory: Path, table_name: str) -> Path:
    return directory / f"{table_name}.csv"


def list_table_paths(directory: Path) -> list[Path]:
    return list(directory.glob("*.csv"))


def find_result_directory(path: Path) -> Path | None:
    """Return the result directory that `path` is, or whose `parameters.csv` it is. Otherwise return None."""
    directory = path.resolve().parent if path.name == "parameters.csv" else path
    return directory if (directory / MANIFEST_FILE).is_file() else None


def read_manifest(directory: Path) -> RunManifest | None:
    """Return the manifest of `directory`, migrated to the current format version, or None if it has none."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] <= FORMAT_VERSION:
            return RunManifest.model_validate(migrations.migrate_manifest(content, directory))
    except ValueError, KeyError, TypeError, AttributeError:
        raise InputError(f"{path} is damaged, or was not written by trialwise.") from None
    raise InputError(
        f"{directory} has format version {content['format_version']}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade trialwise to open it."
    )


def read_complete_manifest(directory: Path) -> RunManifest:
    """Return the manifest of `directory`. Raise `InputError` unless its fit has finished and its files exist."""
    manifest = read_manifest(directory)
    if manifest is None:
        raise InputError(
            f"{directory} is not a result directory: it has no {MANIFEST_FILE}. Create one with `trialwise fit --out`."
        )
    if not manifest.complete:
        raise InputError(f"The fit in {directory} has not finished. Run the same command again to resume it.")
    for name in _list_fit_files(manifest):
        if not (directory / name).is_file():
            raise InputError(f"{directory / name} is missing. Run the same fit again to restore it.")
    return manifest


def write_manifest(directory: Path, manifest: RunManifest) -> None:
    write_bytes(directory / MANIFEST_FILE, manifest.to_json().encode())


def _list_fit_files(manifest: RunManifest) -> list[str]:
    return [*(f"{table}.csv" for table in manifest.tables if table in manifest.columns), _TRIALS_FILE]


def _is_file_intact(directory: Path, manifest: RunManifest, file_name: str) -> bool:
    """Return whether the file exists and has the digest that `manifest` records for it, if any."""
    path = directory / file_name
    if not path.is_file():
        return False
    return file_name not in manifest.hashes or compute_file_digest(path) == manifest.hashes[file_name]


def is_fit_intact(directory: Path, manifest: RunManifest) -> bool:
    """Return whether the fit's tables and trials are unchanged since they were written."""
    return all(_is_file_intact(directory, manifest, name) for name in _list_fit_files(manifest))


def has_intact_tables(directory: Path, manifest: RunManifest, table_names: Iterable[str]) -> bool:
    """Return whether all the named tables are unchanged since they were written."""
    return all(_is_file_intact(directory, manifest, f"{name}.csv") for name in table_names)


def accept_edited_table(manifest: RunManifest, table_name: str) -> None:
    """Remove a table's digest from `manifest`, in memory, so that `read_table` accepts the edited file."""
    del manifest.hashes[f"{table_name}.csv"]


def _build_modified_error(path: Path) -> InputError:
    return InputError(
        f"{path} has been edited, truncated or deleted since it was written. To restore it, run the command that "
        "wrote it again. To edit a table, copy it out of the result directory."
    )


def read_table(directory: Path, manifest: RunManifest, name: str) -> pd.DataFrame:
    """Return the table `name`, with its saved column types. Raise `InputError` if its file was modified."""
    read_other_table = partial(read_table, directory, manifest)
    if name == "problems" and name not in manifest.columns:
        return migrations.build_version_1_problems(read_other_table)
    path = get_table_path(directory, name)
    if not has_intact_tables(directory, manifest, [name]):
        raise _build_modified_error(path)
    column_types = manifest.columns[name]
    table = migrations.cast_version_1_columns(read_csv(path, column_types), column_types)
    has_digest = f"{name}.csv" in manifest.hashes
    if not has_digest and not migrations.is_version_1_table_consistent(name, table, manifest, read_other_table):
        raise _build_modified_error(path)
    return table


def write_table(directory: Path, manifest: RunManifest, name: str, table: pd.DataFrame) -> str:
    """Write `table`, record its digest and column types in `manifest`, and return its file name."""
    file_name = f"{name}.csv"
    write_csv(directory / file_name, table)
    manifest.columns[name] = get_column_types(table)
    manifest.hashes[file_name] = compute_file_digest(directory / file_name)
    return file_name


def read_trials(directory: Path, manifest: RunManifest) -> Columns:
    """Return the tidy trials that were fitted. Raise `InputError` if their file was modified."""
    path = directory / _TRIALS_FILE
    if not _is_file_intact(directory, manifest, _TRIALS_FILE):
        raise _build_modified_error(path)
    return {name: column.to_numpy(copy=True) for name, column in pd.read_parquet(path).items()}


def write_results(
    directory: Path,
    manifest: RunManifest,
    tables: Mapping[str, pd.DataFrame],
    trials: Columns,
    previous: RunManifest | None,
) -> None:
    """Write a fit's `tables` and `trials`, and then `manifest`. The caller holds the lock.

    The derived files of the `previous` manifest are deleted, except for the posteriors of models whose fit is
    unchanged. Meanwhile the manifest on disk has `complete=False`, so that no reader sees a mixture of two fits.
    """
    posterior_tables = {}
    if previous:
        posterior_tables = _copy_unchanged_posteriors(directory, previous, manifest, tables["models"])
        manifest.derived = previous.derived
    write_manifest(directory, manifest.model_copy(update={"complete": False}))
    retained_files = [f"{name}.csv" for name in posterior_tables]
    for file_name in manifest.derived:
        if file_name not in retained_files:
            delete_file(directory, file_name)
    manifest.derived = retained_files
    with replace_atomically(directory / _TRIALS_FILE) as temporary_path:
        pyarrow.parquet.write_table(pyarrow.table(trials), temporary_path)
    manifest.hashes[_TRIALS_FILE] = compute_file_digest(directory / _TRIALS_FILE)
    for name, table in {**tables, **posterior_tables}.items():
        write_table(directory, manifest, name, table)
    write_manifest(directory, manifest)


def _copy_unchanged_posteriors(
    directory: Path, previous: RunManifest, manifest: RunManifest, ranking: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """Copy to `manifest` the posteriors of the models whose cache key is unchanged, and return their tables."""
    if previous.posterior and has_intact_tables(directory, previous, POSTERIOR_TABLES):
        manifest.posterior = {
            name: record
            for name, record in previous.posterior.items()
            if name in manifest.models and manifest.models[name].key == previous.models[name].key
        }
    if dropped := [name for name in previous.posterior if name not in manifest.posterior]:
        log.warning(
            "The posterior of %s is removed, because the fit or the posterior tables changed. Run `trialwise sample`.",
            short_list(dropped),
        )
    tables = {}
    for name in POSTERIOR_TABLES if manifest.posterior else ():
        table = read_table(directory, previous, name)
        tables[name] = sort_by_rank(table[table["model"].isin(list(manifest.posterior))], ranking)
        manifest.columns[name] = previous.columns[name]
        manifest.hashes[f"{name}.csv"] = compute_file_digest(get_table_path(directory, name))
    return tables


def sort_by_rank(table: pd.DataFrame, ranking: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table` in the order of the `model` column of `ranking`."""
    ranks = {model: rank for rank, model in enumerate(ranking["model"])}
    return table.sort_values("model", key=lambda models: models.map(ranks), kind="stable", ignore_index=True)


def require_same_study(directory: Path, previous: RunManifest, requested: RunManifest) -> None:
    """Raise `InputError` if `requested` differs from `previous` in data, task, fitter, seed, outcomes or a setting.

    If `previous` has no fit, only the data and the task are compared.
    """

    def get_identity(manifest: RunManifest) -> dict[str, Any]:
        identity: dict[str, Any] = {"task": manifest.task}
        if previous.fitter:
            identity |= {"fitter": manifest.fitter, "seed": manifest.seed, "outcome": manifest.data.outcome_spec}
            identity |= manifest.settings
        return identity

    saved = get_identity(previous)
    differences = [
        f"its {key} is {saved[key]}, not {value}"
        for key, value in get_identity(requested).items()
        if saved.get(key, value) != value
    ]
    if previous.data.hash != requested.data.hash:
        differences.insert(0, "its data are different")
    if differences:
        raise InputError(
            f"{directory} holds a different study: {'; '.join(differences)}. Name another directory with --out."
        )


def read_current_manifest(directory: Path, loaded: RunManifest) -> RunManifest:
    """Return the manifest on disk. Raise `InputError` if its fits are not those of the `loaded` manifest."""
    manifest = read_complete_manifest(directory)
    if manifest.models != loaded.models:
        raise InputError(f"The fits in {directory} have changed since they were loaded. Load the directory again.")
    return manifest


@contextmanager
def update_manifest(directory: Path, loaded: RunManifest) -> Iterator[RunManifest]:
    """Yield `read_current_manifest(directory, loaded)` for modification, then write it. The caller holds the lock."""
    manifest = read_current_manifest(directory, loaded)
    if "problems" not in manifest.columns:  # Version 1 has no such file until its first update.
        write_table(directory, manifest, "problems", read_table(directory, manifest, "problems"))
    yield manifest
    manifest.derived = sorted(name for name in set(manifest.derived) if (directory / name).exists())
    write_manifest(directory, manifest)


def delete_file(directory: Path, file_name: str) -> None:
    """Delete a file that a manifest names, unless its path resolves to outside `directory`."""
    path = directory / file_name
    if path.resolve().is_relative_to(directory.resolve()):
        path.unlink(missing_ok=True)
