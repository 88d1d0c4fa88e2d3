"""Reading result directories of earlier format versions, without changing their files.

Each old version has one function in `_MIGRATIONS`, which returns the contents of `run.json` in the next version. The
column names and phrases here are those that old releases wrote, so they never change.
"""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_integer_dtype

from trialwise.core.problems import Problem, failure
from trialwise.storage.manifest import FORMAT_VERSION, STANDARD_TABLES, RunManifest
from trialwise.storage.writers import unescape_text

type TableReader = Callable[[str], pd.DataFrame]

_TEXT_COLUMN = re.compile(
    "model|family|subject|session|parameter|other|covariate|source|measure|simulated|fitted|problems"
)
_COUNT_COLUMN = re.compile("unit|n|n_.*|iterations|level|samples|repeat")
_NOTE_KINDS = ("collapsed variance", "barely constrained", "no effect", "the Hessian is not positive definite")


def migrate_manifest(content: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return `content`, the parsed `run.json` of `directory`, in the current format version."""
    for format_version in range(content["format_version"], FORMAT_VERSION):
        content = _MIGRATIONS[format_version](content, directory) | {"format_version": format_version + 1}
    return content


def _migrate_version_1(content: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Add column types and the `problems` table. Version 1's code digests cannot be reproduced, so `source` is None."""
    analyses = content.get("analyses", {}).values()
    analysis_tables = [f"analyses/{name}" for record in analyses for name in record.get("tables", ())]
    columns = {name: _infer_column_types(directory / f"{name}.csv") for name in [*content["tables"], *analysis_tables]}
    holds_out = "log_likelihood_test" in columns.get("units", ())
    return content | {
        "fitted_in_format": 1,
        "data": content["data"] | {"holds_out": holds_out, "group": None},
        "tables": list(dict.fromkeys([*content["tables"], "problems"])),
        "columns": columns,
        "models": {name: record | {"source": None, "baseline": False} for name, record in content["models"].items()},
    }


def _migrate_version_2(content: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Replace the settings that version 3 removed."""
    return content | {"settings": replace_removed_settings(content["settings"], content["fitted_in_format"])}


_MIGRATIONS = {1: _migrate_version_1, 2: _migrate_version_2}


def replace_removed_settings(settings: Mapping[str, Any], fitted_in_format: int) -> dict[str, Any]:
    """Return `settings` with `reset_each_session` expressed as `reset_each`."""
    migrated = dict(settings)
    # Since version 2, the built-in task saves both. `reset_each_session` alone is a plugin's setting.
    is_built_in = fitted_in_format == 1 or (fitted_in_format == 2 and "reset_each" in settings)
    if is_built_in and migrated.pop("reset_each_session", False) and migrated.get("reset_each", "never") == "never":
        migrated["reset_each"] = "session"
    return migrated


def _infer_column_types(path: Path) -> dict[str, str]:
    """Return "text" or "unknown" for each column of the version 1 table at `path`, according to its name."""
    if not path.is_file():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        names = [unescape_text(name) for name in next(csv.reader(file), [])]
    return {name: "text" if _TEXT_COLUMN.fullmatch(name) else "unknown" for name in names}


def cast_version_1_columns(table: pd.DataFrame, column_types: dict[str, str]) -> pd.DataFrame:
    """Cast the "unknown" columns of `table` in place. Version 1 wrote integral floats with no decimal point."""
    for name in table:
        if column_types.get(name) != "unknown":
            continue
        column = table[name]
        is_count = _COUNT_COLUMN.fullmatch(name) and column.notna().all()
        if name == "unit":
            table[name] = column.astype("Int64")
        elif column.isna().all() or (is_integer_dtype(column) and not is_count):
            table[name] = column.astype(float)
    return table


def is_version_1_table_consistent(
    name: str, table: pd.DataFrame, manifest: RunManifest, read_table: TableReader
) -> bool:
    """Check `evidence` and `models` against `manifest` and each other, because version 1 saved no file digests."""
    if name == "evidence":
        row_counts = table["model"].value_counts() if {"model", "log_evidence"} <= set(table) else pd.Series()
        return row_counts.to_dict() == dict.fromkeys(manifest.models, len(manifest.data.observations))
    if name != "models":
        return True
    if not {"model", "log_evidence", "score"} <= set(table) or sorted(table["model"]) != sorted(manifest.models):
        return False
    totals = table["model"].map(read_table("evidence").groupby("model")["log_evidence"].sum())
    evidence_differs = (table["log_evidence"] - totals).abs().gt(1e-3)
    score_exceeds_evidence = table["score"].gt(totals + 1e-3)
    return not (evidence_differs | score_exceeds_evidence).any()


def build_version_1_problems(read_table: TableReader) -> pd.DataFrame:
    """Return the `problems` table, parsed from the `problems` columns of a version 1 directory."""
    rows = [{"model": model, **vars(problem)} for model, problem in _iter_problems(read_table)]
    table = pd.DataFrame(rows, columns=STANDARD_TABLES["problems"], dtype=str)
    ranks = {model: rank for rank, model in enumerate(read_table("models")["model"])}
    return table.sort_values("model", key=lambda models: models.map(ranks), kind="stable", ignore_index=True)


def _iter_problems(read_table: TableReader) -> Iterator[tuple[str, Problem]]:
    """Yield (model name, problem) for the subjects' problems, and then for the models' remaining ones."""
    subject_phrases = set()
    for model, subject, text in read_table("evidence")[["model", "subject", "problems"]].itertuples(index=False):
        if text.startswith("failed: "):
            yield model, failure(text.removeprefix("failed: ")).about(subject)
        for phrase in filter(None, text.split("; ")):
            subject_phrases.add(phrase)
            if not text.startswith("failed: "):
                yield model, _build_problem(phrase).about(subject)
    for model, text in read_table("models")[["model", "problems"]].itertuples(index=False):
        for phrase in filter(None, text.split("; ")):
            if phrase in subject_phrases or phrase.partition(" (subjects ")[0] in subject_phrases:
                continue
            parameter, _, kind = phrase.rpartition(": ")
            if kind in _NOTE_KINDS:
                yield model, _build_problem(kind).about(parameter=parameter)
            else:
                yield model, _build_problem(phrase)


def _build_problem(kind: str) -> Problem:
    return Problem(kind, "note" if kind in _NOTE_KINDS else "warning")
