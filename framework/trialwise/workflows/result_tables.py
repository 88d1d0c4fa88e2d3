"""Assembling the results of fit jobs into the tables of a study."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.comparator import MARGINAL_COLUMNS, sort_models
from trialwise.core.problems import Problem, failure, format_problems
from trialwise.core.subject import Subject
from trialwise.parallel.executor import JobFailure
from trialwise.storage.manifest import STANDARD_TABLES, ModelRecord
from trialwise.util.arrays import Columns, count_rows

_TEXT_COLUMNS = ("model", "subject", "session", "parameter", "level", "other")


@dataclass
class FitJobResult:
    """The result of fitting one model to `subjects`. `fit` is a dict of the fields of `Fit`, or a `JobFailure`."""

    subjects: Sequence[Subject]
    fit: Any
    baseline: bool = False

    @property
    def failure(self) -> str | None:
        return self.fit.cause if isinstance(self.fit, JobFailure) else None

    @property
    def has_baseline_penalty(self) -> bool:
        """Whether the task solved for no more coefficients than it does for its baseline."""
        return self.baseline or (not self.failure and self.fit.get("has_task_coefficients", False))

    @cached_property
    def problems(self) -> list[Problem]:
        if self.failure:
            return [failure(self.failure).about(subject.id) for subject in self.subjects]
        problems = [
            problem.about(subject.id)
            for subject in self.subjects
            if subject.n_observations
            for problem in subject.data_problems
        ]
        if units := self.fit["tables"].get("units"):
            for subject in self.subjects:
                is_subject = np.asarray(units["subject"]) == subject.id
                subject_units = {name: np.asarray(values)[is_subject] for name, values in units.items()}
                problems += [problem.about(subject.id) for problem in subject.unit_problems(subject_units)]
        texts = zip(self.subjects, self.fit["tables"]["evidence"].get("problems", ()), strict=False)
        problems += [Problem(text, subject=subject.id) for subject, text in texts if text]
        problems += [Problem(item) if isinstance(item, str) else Problem(**item) for item in self.fit["problems"]]
        return list(dict.fromkeys(problems))

    @cached_property
    def tables(self) -> dict[str, Columns]:
        """The fit's tables, with defaults for missing evidence columns, and each row's problems as text."""
        ids = [subject.id for subject in self.subjects]
        tables = {} if self.failure else dict(self.fit["tables"])
        phrases = _join_phrases((problem.subject, problem) for problem in self.problems)
        tables["evidence"] = {
            "subject": ids,
            "log_evidence": np.full(len(ids), np.nan),
            "log_evidence_se": np.full(len(ids), np.nan),
            "converged": np.full(len(ids), not self.failure),
            "problems": None,  # This sets only the column's position.
            **tables.get("evidence", {}),
        } | {"problems": [phrases[id] for id in ids]}
        if tables.get("group"):
            phrases = _join_phrases((problem.parameter, problem) for problem in self.problems if not problem.subject)
            for name in {"group", "parameters"} & tables.keys():
                tables[name] = tables[name] | {
                    "problems": [phrases[parameter] for parameter in tables[name]["parameter"]]
                }
        return tables | {"problems": _build_problem_columns(self.problems)}


def _build_problem_columns(problems: Sequence[Problem]) -> Columns:
    """Return the columns of the `problems` table, except for `model`."""
    names = STANDARD_TABLES["problems"][1:] if problems else ()
    return {name: [getattr(problem, name) for problem in problems] for name in names}


def _join_phrases(keyed_problems: Iterable[tuple[str, Problem]]) -> defaultdict[str, str]:
    """Return the phrases of the problems that share a key, joined with semicolons. A missing key gives ""."""
    phrases_by_key = defaultdict(list)
    for key, problem in keyed_problems:
        phrases_by_key[key].append(problem.phrase)
    return defaultdict(str, {key: "; ".join(phrases) for key, phrases in phrases_by_key.items()})


def compute_bic_penalty(n_hyperparameters: int, subjects: Sequence[Subject], baseline: bool = False) -> float:
    """Return the penalty for the group prior (Dezfouli & Balleine 2019, eq. 24) plus that for the task's parameters."""
    n_observations = sum(subject.n_observations for subject in subjects)
    task_penalty = sum(subject.baseline_penalty if baseline else subject.penalty for subject in subjects)
    return 0.5 * n_hyperparameters * np.log(n_observations) + task_penalty


def _summarise_marginal_likelihood(job_results: Sequence[FitJobResult]) -> dict[str, float]:
    """Return the log marginal likelihood of the successful `job_results` and its error, by column name.

    The task's penalty is subtracted. Both values are NaN if a job has hyperparameters and no marginal likelihood.
    """
    total = 0.0
    variance = 0.0
    for result in job_results:
        fit = result.fit
        evidence = result.tables["evidence"]
        value = fit.get(MARGINAL_COLUMNS.value)
        error = fit.get(MARGINAL_COLUMNS.error)
        if value is None:
            if fit["n_hyperparameters"]:
                return dict.fromkeys(MARGINAL_COLUMNS, np.nan)
            value = np.asarray(evidence["log_evidence"], dtype=float).sum()
        if error is None:
            subject_errors = np.asarray(evidence["log_evidence_se"], dtype=float)
            error = np.hypot(np.linalg.norm(subject_errors), fit.get("further_error", 0))
        total += value
        variance += error**2
    subjects = [subject for result in job_results for subject in result.subjects]
    task_penalty = compute_bic_penalty(0, subjects, job_results[0].has_baseline_penalty)
    return {MARGINAL_COLUMNS.value: total - task_penalty, MARGINAL_COLUMNS.error: np.sqrt(variance)}


def summarise_fit(job_results: Sequence[FitJobResult]) -> dict[str, Any]:
    """Return one model's row of the `models` table. If any subject's fit failed, the score is NaN."""
    evidence = _concatenate_tables([result.tables["evidence"] for result in job_results])
    subjects = [subject for result in job_results for subject in result.subjects]
    fits = [result.fit for result in job_results if not result.failure]
    n_observations = sum(subject.n_observations for subject in subjects)
    n_hyperparameters = sum(fit["n_hyperparameters"] for fit in fits)
    log_evidence = evidence["log_evidence"].astype(float).sum()
    errors = np.append(evidence["log_evidence_se"].astype(float), [fit.get("further_error", 0) for fit in fits])
    has_score = bool(np.isfinite(log_evidence))
    reported_problems = [problem for result in job_results for problem in result.problems if problem.severity != "note"]
    if not has_score:  # Group-level problems are irrelevant if some subjects failed.
        log_evidence = np.nan
        reported_problems = [problem for problem in reported_problems if problem.subject] or reported_problems
    return {
        "log_evidence": log_evidence,
        "log_evidence_se": np.linalg.norm(errors),
        "score": log_evidence - compute_bic_penalty(n_hyperparameters, subjects, job_results[0].has_baseline_penalty),
        **(_summarise_marginal_likelihood(job_results) if has_score else dict.fromkeys(MARGINAL_COLUMNS, np.nan)),
        "converged": bool(has_score and evidence["converged"].all() and all(fit["converged"] for fit in fits)),
        **(fits[0]["details"] if len(fits) == len(job_results) == 1 else {}),
        **({"least_ess": np.fmin.reduce(evidence["ess"].astype(float))} if "ess" in evidence else {}),
        "n_hyperparameters": n_hyperparameters,
        "n_observations": n_observations,
        "problems": format_problems(reported_problems),
    }


def assemble_tables(
    records: Mapping[str, ModelRecord], fits: Mapping[str, Sequence[FitJobResult]]
) -> dict[str, pd.DataFrame]:
    """Return every table by name, with the best model first, whatever the order of `records` and `fits`."""
    rows = [
        {
            "model": name,
            "family": record.family,
            "n_parameters": len(record.parameters),
            **summarise_fit(fits[name]),
        }
        for name, record in sorted(records.items())
    ]
    models = pd.DataFrame(rows or {name: [] for name in (*STANDARD_TABLES["models"], "problems")})
    models = sort_models(models).reset_index(drop=True)
    if models.columns[-1] != "problems":
        models["problems"] = models.pop("problems")
    chunks_by_table: dict[str, list[Columns]] = {name: [] for name in STANDARD_TABLES if name != "models"}
    for model in models["model"]:
        for result in fits[model]:
            for name, table in result.tables.items():
                if table:
                    model_column = np.full(count_rows(table), model, dtype=object)
                    chunks_by_table.setdefault(name, []).append({"model": model_column, **table})
    tables = {"models": models}
    for name, chunks in chunks_by_table.items():
        columns = _concatenate_tables(chunks) if chunks else {column: [] for column in STANDARD_TABLES[name]}
        if "unit" in columns:
            units = np.asarray(columns["unit"], dtype=np.int64)
            columns["unit"] = pd.arrays.IntegerArray(units, mask=units == 0)
        text = {
            column: pd.Series(columns[column], dtype=str)
            for column in columns
            if column in _TEXT_COLUMNS or name == "problems"
        }
        tables[name] = pd.DataFrame(columns | text).infer_objects()
    return tables


def _concatenate_tables(tables: Sequence[Columns]) -> Columns:
    """Concatenate the rows of `tables`, with NaN for None and for a column that a table lacks."""
    lengths = [count_rows(table) for table in tables]
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        chunks = [table.get(name, [None] * length) for table, length in zip(tables, lengths, strict=True)]
        arrays = [np.array(chunk, dtype=object) if isinstance(chunk, list) else chunk for chunk in chunks]
        values = np.concatenate(arrays)
        if values.dtype == object and not (len(values) and isinstance(values[0], str)):
            values[pd.isna(values)] = np.nan
        columns[name] = values
    return columns
