"""Conversion of input files to a dataset. Every file, row and column is either used or named in its notes."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field

from trialwise.core.dataset import Dataset
from trialwise.core.settings import Names, Settings
from trialwise.ingestion import formats, study_checks, subject_ids
from trialwise.ingestion.roles import assign_role
from trialwise.ingestion.row_filter import RowFilter, drop_non_trials
from trialwise.ingestion.sheet import UNNAMED_INDEX, Sources, normalise_column_name
from trialwise.ingestion.sources import read_sheets
from trialwise.ingestion.table import IGNORED, Table
from trialwise.ingestion.task_decoder import TaskDecoder
from trialwise.ingestion.task_detection import TaskCandidates, detect_task, get_roles, list_header_names
from trialwise.ingestion.trial_order import sort_trials
from trialwise.util.arrays import Columns, starts, take
from trialwise.util.errors import InputError, format_count, short_list

_MAX_CHECKED_ROWS = 50_000  # The statistical checks of unused columns need no more.


class ReadSettings(Settings):
    delimiter: str | None = Field(
        default=None,
        pattern=r'^([^\r\n"]|tab|space|\\t)$',
        description="What separates the columns of a text file. Inferred unless set.",
    )
    decimal_mark: Literal[".", ","] | None = Field(
        default=None, description="A point or a comma. The other is then a thousands separator. Inferred unless set."
    )
    sheets: Names = Field(
        default=(), description="The sheets of a workbook, or variables of a .mat file, to read. By default all."
    )
    path: str = Field(
        default="", description="Takes columns from each file's path, as in {group}/{subject}_{session}.csv."
    )
    session_order: Names = Field(
        default=(), description="The sessions in the order of time, where their names do not say."
    )
    check_repeats: bool = Field(default=True, description="Stop if a stretch of a subject's trials is there twice.")
    subjects_table_id: str = Field(default="", description="The id column of the subjects table. Inferred unless set.")


def read_trials(
    candidates: TaskCandidates,
    data: Sources,
    columns: Mapping[str, str],
    row_filter: RowFilter,
    settings: Mapping[str, Any],
) -> tuple[Dataset, str]:
    """Return the dataset, and the source title of its subject column."""
    options = ReadSettings.pick(settings)
    notes: list[str] = []
    header_names = [*columns.values(), *(name for task in candidates.tasks for name in list_header_names(task))]
    sheets = read_sheets(data, set(map(normalise_column_name, header_names)), notes, options.delimiter, options.sheets)
    table = Table.of(sheets, options.decimal_mark)
    table = subject_ids.add_template_columns(table, options.path) if options.path else table
    table = subject_ids.merge_usual_titles(table, {"subject", "session", "block", "trial"} - set(columns), notes)
    task, table, layout, titles = detect_task(candidates, formats.apply_conventions(table, columns, notes), columns)
    task = task.configured(settings)
    roles = get_roles(task)

    def assign_roles(table: Table, names: Iterable[str]) -> Table:
        for name in (name for name in names if name in titles and table.title(name) != IGNORED):
            is_required = name in task.required and name in task.missing(table.renamed({name: IGNORED}))
            table = assign_role(table, name, roles[name], titles.pop(name), is_required, notes)
        return table

    # Roles are assigned in stages, because each test needs the result of the earlier stages.
    table = formats.unwrap_lists(table, [*task.observed, "rt", "rt1", "rt2"], notes)
    table = assign_roles(table, ["subject"])
    has_ids = all(table.position(sheet, "subject") is not None for sheet in table.sheets)
    table = subject_ids.add_subject_column(table, columns.get("subject") == "", notes)
    table = assign_roles(table, ["session", *(name for name in task.counters if name != "trial")])
    table = subject_ids.add_path_counters(table, {"session", *task.counters} - set(columns), notes)
    table = task.one_row_each(table, row_filter.columns, notes)
    # A column that is ignored as a role can still select rows.
    unmasked = {name: name for name in map(str.casefold, row_filter.columns) if table.title(name) == IGNORED}
    retained, is_excluded = row_filter.select_rows(table.renamed(unmasked), task, notes)
    excluded_rows = table.rows[is_excluded & retained]
    table = assign_roles(drop_non_trials(table.take(retained), task, row_filter.columns, notes), ["trial"])
    table, order, order_notes = sort_trials(table, task.counters, options.session_order)
    table = assign_roles(table, list(titles))
    notes += order_notes + _mark_unscored_rows(table, order, excluded_rows)
    tidy = task.tidy(table, order)

    rows = study_checks.hash_rows(list(tidy.columns.values()), len(table))
    behaviour = [tidy.columns[name] for name in (*task.observed, "rt") if name in tidy.columns]
    responses = study_checks.hash_rows(behaviour, len(table)) if behaviour else rows
    notes += study_checks.reject_copied_files(table, order["subject"], rows, responses, has_ids)
    if options.check_repeats:
        study_checks.reject_pasted_rows(table, order["subject"], order["session"], rows, responses)
    header = dict.fromkeys(title for sheet in sheets for title in sheet.header if title != UNNAMED_INDEX)
    unused = tuple(title for title in header if normalise_column_name(title) not in {"", *table.read_keys})
    _check_unused_columns(table, task, order | tidy.columns, unused, {*columns, *settings})

    ids = order["subject"][starts(order["subject"])]
    files = tuple(dict.fromkeys(sheet.path for sheet in sheets if sheet.path))
    source = f" in {format_count(len(sheets), 'sheet' if len(files) < len(sheets) else 'file')}" if sheets[1:] else ""
    summary = [
        f"Task {task.name}{layout}: {len(table)} rows of "
        f"{format_count(len(ids), 'subject')} ({short_list(ids)}){source}."
    ]
    if guesses := [
        name for name in roles if name not in columns and name in table and not table.has_source_name(name, name)
    ]:
        summary.append(f"Columns taken: {', '.join(f'{table.title(name)} is {name}' for name in guesses)}.")
    dataset = Dataset(
        task.configured(tidy.settings),
        order | tidy.columns,
        summary + notes + tidy.notes,
        files=files,
        unused=unused,
        source=table,
    )
    return dataset, table.title("subject")


def _mark_unscored_rows(table: Table, order: Columns, excluded_rows: Any) -> list[str]:
    """Add the `excluded` and `forced` columns to `order` if any row needs them, and return notes."""
    if len(excluded_rows):
        order["excluded"] = np.isin(table.rows, excluded_rows).astype(np.int8)
    forced = table.flags("forced")
    if forced is None and "forced" in table:
        raise InputError(f"The column {table.title('forced')!r} must be 1 on forced trials and otherwise 0. Recode it.")
    if forced is None or not forced.any():
        return []
    order["forced"] = forced.astype(np.int8)
    order["excluded"] = order.get("excluded", 0) | order["forced"]
    return [f"{format_count(forced.sum(), 'forced trial')}: models learn from them, but are not scored on them."]


def _check_unused_columns(
    table: Table, task: TaskDecoder, columns: Columns, unused: tuple[str, ...], stated: set[str]
) -> None:
    """Raise `InputError` if an `unused` column changes the meaning of the trials. `stated` names what the user set."""
    titles = [title for title in table.shared_titles if title in map(str.strip, unused) and table.title(title) == title]
    table = table.untracked.take(np.arange(len(table))[:_MAX_CHECKED_ROWS])
    columns = take(columns, slice(_MAX_CHECKED_ROWS))
    if "trial" not in stated:
        study_checks.reject_conflicting_order(table, titles)
    has_choices = task.chance is not None and task.required[0] in columns
    if has_choices and hasattr(task.settings, "reset_each") and "reset_each" not in stated:
        study_checks.reject_undeclared_resets(table, columns, task.required[0], titles)
    task.check_unused_columns(table, columns, titles)
