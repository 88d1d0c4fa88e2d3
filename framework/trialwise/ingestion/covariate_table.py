"""The subjects table: one row per subject, with columns such as age or group."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise.ingestion.loader import ReadSettings
from trialwise.ingestion.roles import COMMON_ROLES
from trialwise.ingestion.sheet import Source, normalise_column_name
from trialwise.ingestion.sources import read_sheets
from trialwise.ingestion.table import Table, is_number
from trialwise.util.errors import InputError, short_list, unknown

SUBJECTS_TABLE_SETTINGS = ("subjects_table_id", "decimal_mark")
_MAX_GROUPS = 6


def read_subjects_table(
    source: Source, id_title: str, ids: Sequence[str], options: ReadSettings
) -> dict[str, dict[str, Any]]:
    """Return the covariates of each of `ids`: floats for a numeric column, text for any other, and None for a blank."""
    id_titles = [options.subjects_table_id] if options.subjects_table_id else ["subject", id_title]
    table = Table.of(
        read_sheets(source, {"participantid", *map(normalise_column_name, id_titles)}), options.decimal_mark
    )
    sheet = table.sheets[0]
    id_titles += [] if options.subjects_table_id else COMMON_ROLES["subject"].select_titles(sheet.header)
    if (key := next((title for title in id_titles if title in table), None)) is None:
        raise InputError(
            f"{sheet.name} needs a column named {id_titles[0]!r}. It has {short_list(sheet.header, 20)}. "
            "Name its id column with --set subjects_table_id=NAME."
        )
    table = table.take(table.names(key).codes >= 0)
    listed = pd.Index(table.names(key).text())
    for id in listed[listed.duplicated()][:1]:
        table.refuse(listed.duplicated(), f"subject {id} is listed again. Keep one row for each subject.")
    if listed.str.startswith("sub-").all() and not listed.isin(ids).any():  # BIDS events may have 1 for sub-01.
        id_by_label = {id.lstrip("0"): id for id in ids}
        matched = listed.map(lambda name: id_by_label.get(name.removeprefix("sub-").lstrip("0"), name))
        listed = matched if matched.is_unique else listed
    if absent := [id for id in ids if id not in listed]:
        raise InputError(
            f"{sheet.name} has no row for the subjects {short_list(absent)} (it has {short_list(listed)}). "
            f"Add them, or leave them out with --drop subject={absent[0]}."
        )
    table = table.take(listed.get_indexer(ids))
    categorical = (
        [str(name).strip() for name in source.select_dtypes("category")] if isinstance(source, pd.DataFrame) else []
    )
    names = [
        title.strip() for title in sheet.header if normalise_column_name(title) not in ("", normalise_column_name(key))
    ]
    columns = {name: read_covariate(table, name, name in categorical) for name in names}
    return {id: {name: values[row] for name, values in columns.items()} for row, id in enumerate(ids)}


def read_covariate(table: Table, name: str, is_categorical: bool = False) -> Any:
    """Return the column `name` as an object array of floats or of text, with None for a blank."""
    labels = table.labels(name)
    if all(map(is_number, labels.values)) and not is_categorical:
        return np.where(labels.codes < 0, np.array(None), table.numbers(name))
    return np.array([*labels.as_typed, None], dtype=object)[labels.codes]


def select_group_column(covariates: Mapping[str, Mapping[str, Any]], requested: str | None) -> str | None:
    """Return the `requested` column. By default, return `group`, or else the only column that has a few labels."""
    columns = {name: [row[name] for row in covariates.values()] for name in next(iter(covariates.values()), {})}
    name = {normalise_column_name(title): title for title in columns}.get(normalise_column_name(requested or "group"))
    if requested is None and name is None:
        categorical = [
            title
            for title, values in columns.items()
            if None not in values
            and 1 < len(set(values)) <= min(_MAX_GROUPS if isinstance(values[0], str) else 2, len(values) / 2)
        ]
        return categorical[0] if len(categorical) == 1 else None
    if requested == "" or (name and requested is None and len(set(columns[name])) < 2):
        return None
    if name is None:
        remedy = "" if columns else "--group needs a table with a row for each subject: --subjects-table FILE."
        raise unknown("column of the subjects table:", str(requested), columns, remedy)
    if blank := [id for id, row in covariates.items() if row[name] is None]:
        raise InputError(
            f"The column {name!r} is blank for the subjects {short_list(blank, 20)}. Fill it in, leave them out with "
            f"{' '.join(f'--drop subject={id}' for id in blank[:20])}, or use no groups with --group ''."
        )
    return name
