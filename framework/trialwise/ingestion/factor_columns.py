"""Reading the columns that a formula or `--within` names from among the trials."""

from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from trialwise.core.dataset import Dataset
from trialwise.core.task_spec import EPISODE, WITHIN
from trialwise.inference.covariates import LEVEL_SEPARATOR
from trialwise.inference.design import Questions
from trialwise.inference.unit_design import SESSION
from trialwise.ingestion.column_decoding import mark_resets
from trialwise.ingestion.covariate_table import read_covariate
from trialwise.ingestion.sheet import normalise_column_name
from trialwise.ingestion.table import Labels, Table
from trialwise.util.arrays import Array, starts
from trialwise.util.errors import InputError, short_list, unknown

_MAX_LEVELS = 32


def add_design_columns(dataset: Dataset, questions: Questions) -> Dataset:
    """Add the within-subject levels, and as covariates the columns of `questions` that the subjects table lacks."""
    if questions.varying and not questions.within:
        raise InputError("The setting varying needs --within, to name the levels that those parameters vary between.")
    dataset = with_levels(dataset, questions)
    declared = {name.casefold() for name in (*next(iter(dataset.covariates.values()), ()), *questions.factors)}
    declared |= {SESSION} if questions.by_unit else set()
    for name in questions.columns:
        if name.casefold() not in declared:
            dataset = with_trial_column(dataset, name)
    return dataset


def with_trial_column(dataset: Dataset, name: str) -> Dataset:
    """Return `dataset` with the trial column `name` as a covariate."""
    values = _collect_record_values(dataset, name)
    covariates = {id: dataset.covariates.get(id, {}) | {name: values[id]} for id in dataset.spans}
    return mark_as_used(replace(dataset, covariates=covariates), name)


def with_levels(dataset: Dataset, questions: Questions) -> Dataset:
    """Return `dataset` with the tidy columns that divide each subject's trials by the factors of `questions`."""
    factors = questions.factors
    if not factors:
        return dataset
    cell_ids = np.zeros(len(dataset.columns["row"]), dtype=np.int64)
    levels = [""]
    for name in factors:
        source, labels = _read_factor(dataset, name)
        source.require(name, labels.codes >= 0)
        if len(factors) > 1 and (invalid := [label for label in labels.as_typed if LEVEL_SEPARATOR in label]):
            raise InputError(f"The level {invalid[0]!r} of {name} contains {LEVEL_SEPARATOR!r}. Rename it.")
        if (starts(dataset.columns["subject"], labels.codes) == starts(dataset.columns["subject"])).all():
            raise InputError(f"No subject has two levels of {name}. To compare groups, use --formula 'all ~ {name}'.")
        size = len(labels.as_typed)
        cell_ids, pairs = pd.factorize(cell_ids * size + labels.codes, sort=True)
        levels = [LEVEL_SEPARATOR.join(filter(None, (levels[p // size], labels.as_typed[p % size]))) for p in pairs]
        dataset = mark_as_used(dataset, name)
    description = " and ".join(factors)
    if len(levels) > _MAX_LEVELS:
        raise InputError(
            f"--within gives {len(levels)} levels of {description}, and at most {_MAX_LEVELS} are allowed. For a value "
            "that changes gradually, give a model that column with columns=."
        )
    columns = {WITHIN: np.array(levels, dtype=object)[cell_ids]}
    if not questions.separate_levels:
        columns[EPISODE] = _number_episodes(dataset, cell_ids)
    dataset = replace(dataset, columns=dataset.columns | columns)
    subjects = dataset.subjects
    if any(s.n_observations != sum(episode.subject.n_observations for episode in s.episodes) for s in subjects):
        raise InputError(
            f"Restarting learning at a new level of {description} changes which trials are scored. "
            f"Give it as --column session={factors[0]}."
        )
    counts = [sum(level in subject.records for subject in subjects) for level in levels]
    listed = short_list((f"{level} ({count} subjects)" for level, count in zip(levels, counts, strict=True)), 12)
    carries_over = any(len(episode.record_indices) > 1 for subject in subjects for episode in subject.episodes)
    learning = "carries over" if carries_over else "restarts"
    dataset.notes.append(f"Each level of {description} has its own parameters: {listed}.")
    note = f"Learning {learning} where the level changes (reset_each, separate_levels)."
    dataset.notes.append("Each level learns from its own trials only." if questions.separate_levels else note)
    return dataset


def _number_episodes(dataset: Dataset, cell_ids: Array) -> Array:
    """Number each subject's episodes from 0. One starts where the level changes and learning restarts."""
    columns = dataset.columns
    is_first = starts(columns["subject"])
    reset_each: Any = getattr(dataset.task.settings, "reset_each", None) or "session"
    counts = (starts(cell_ids) & mark_resets(columns, reset_each)).cumsum()
    return counts - counts[is_first][np.cumsum(is_first) - 1]


def _read_factor(dataset: Dataset, name: str) -> tuple[Table, Labels]:
    source = cast(Table | None, dataset.source)
    if source is None or name not in source:
        titles = [*next(iter(dataset.covariates.values()), ()), *(source.sheets[0].header if source else ())]
        remedy = "Neither the trials nor a table with a row for each subject (--subjects-table FILE) has it."
        raise unknown("column", name, titles, remedy)
    return source, source.labels(name)


def mark_as_used(dataset: Dataset, name: str) -> Dataset:
    """Return `dataset` without the column `name` among its `unused` ones."""
    unused = tuple(title for title in dataset.unused if normalise_column_name(title) != normalise_column_name(name))
    return replace(dataset, unused=unused, notes=list(dataset.notes))


def _collect_record_values(dataset: Dataset, name: str) -> dict[str, Any]:
    """Return each subject's value of the trial column `name`, or a mapping from level to value."""
    source, labels = _read_factor(dataset, name)
    levels = dataset.columns.get(WITHIN)
    cells = read_covariate(source, name)

    def get_constant(rows: Array) -> Any:
        codes = labels.codes[rows]
        if (codes != codes[0]).any():
            where = (
                "level. To cross it with the others, add another --within"
                if levels is not None
                else "subject. If each level has its own parameters, add --within"
            )
            raise source.error(rows[np.argmax(codes != codes[0])], f"{name} changes within one {where}.")
        return cells[rows[0]]

    values = {}
    for id, span in dataset.spans.items():
        rows = np.arange(span.start, span.stop)
        if levels is None:
            values[id] = get_constant(rows)
        else:
            values[id] = {level: get_constant(rows[levels[span] == level]) for level in dict.fromkeys(levels[span])}
    return values
