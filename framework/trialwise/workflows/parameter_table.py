"""A table of given parameter values, with a column for each or in the long form of `parameters.csv`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from trialwise.core.model import Model, UnitModel, extend_with_known
from trialwise.core.subject import Subject
from trialwise.ingestion.sheet import Source, normalise_column_name
from trialwise.ingestion.sources import read_sheets
from trialwise.ingestion.table import Table, as_label
from trialwise.storage.provenance import Provenance
from trialwise.storage.writers import unescape_text
from trialwise.util.arrays import Array
from trialwise.util.errors import InputError, short_list
from trialwise.util.text import normalise_id

_KEYS = ("model", "subject", "unit", "level", "parameter", "estimate")


class ParameterTable:
    """Parameter values by model, subject, unit and level. A blank key matches all; the most specific row applies."""

    def __init__(self, source: Source | Mapping[str, float], parameter_names: set[str]) -> None:
        table_source = pd.DataFrame([source]) if isinstance(source, Mapping) else source
        table = Table.of(read_sheets(table_source, {*_KEYS, *map(normalise_column_name, parameter_names)}))
        self.table = table
        self.name = table.sheets[0].name
        self.is_long = "parameter" in table and "estimate" in table
        self._is_escaped = Provenance.from_table(source) is None
        models = self._read_text_column("model")
        subjects = self._read_text_column("subject")
        self.parameters = self._read_text_column("parameter")
        self.levels = self._read_text_column("level")
        self.units = np.nan_to_num(table.numbers("unit"), nan=0) if "unit" in table else np.zeros(len(table))
        below_one = (self.units < 1) & (self._read_text_column("unit") != "")
        table.refuse(below_one | (self.units % 1 != 0), "units are whole numbers that count from 1.")
        self.rows: dict[tuple[str, str], list[int]] = {}
        for row, key in enumerate(zip(models, subjects, strict=True)):
            self.rows.setdefault(key, []).append(row)
        self._subject_ids = set(subjects)
        self._rows_by_normalised_id = {normalise_id(subject): row for row, subject in enumerate(subjects)}
        self._columns: dict[str, Array] = {}

    def _read_text_column(self, name: str) -> Array:
        """Return the column `name` as strings, which are empty where a cell or the whole column is missing."""
        if name not in self.table:
            return np.full(len(self.table), "", dtype=object)
        labels = self.table.names(name)
        values = map(unescape_text, labels.values) if self._is_escaped else labels.values
        return np.array([*values, ""], dtype=object)[labels.codes]

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys(model for model, _ in self.rows if model))

    def list_subject_ids(self, model_name: str) -> list[str]:
        return list(dict.fromkeys(subject for name, subject in self.rows if name in (model_name, "") and subject))

    def extend_model(self, model: Model, listed_as: str, subject: Subject) -> Model:
        """Return `model` with the task's parameters, and with its coefficients too if this table has them."""
        rows = [row for (name, _), key_rows in self.rows.items() if name in ("", listed_as) for row in key_rows]
        listed_names = set(self.parameters[rows])
        return extend_with_known(model, subject, lambda name: name in (listed_names if self.is_long else self.table))

    def get_vectors(self, model: Model, listed_as: str, subject: Subject) -> Array:
        """Return a parameter vector for each level of `subject`, or else for each unit if `model` has units.

        `listed_as` is the model's name in the table's `model` column.
        """
        if not model.parameters:
            return np.empty((1, 0))
        if subject.records:
            vectors = [self._get_level_vectors(model, listed_as, subject.id, 1, level) for level in subject.records]
            return np.concatenate(vectors)
        if self.levels.any():
            raise InputError(
                f"{self.name} has parameters for each level. Use it with the fit's own design, or --within."
            )
        return self._get_level_vectors(model, listed_as, subject.id, len(subject.units), "")

    def _get_level_vectors(self, model: Model, listed_as: str, subject: str, n_units: int, level: str) -> Array:
        names = [parameter.name for parameter in model.parameters]
        similar_row = self._rows_by_normalised_id.get(normalise_id(subject))
        if subject not in self._subject_ids and similar_row is not None:
            raise self.table.error(similar_row, f"this subject is {subject!r} in the data. Use that spelling.")
        values = np.full((n_units + 1, len(names)), np.nan)  # Row 0 is for all units, and is discarded.
        for key in dict.fromkeys([("", ""), (listed_as, ""), ("", subject), (listed_as, subject)]):
            seen = set()
            rows = [row for row in self.rows.get(key, ()) if as_label(self.levels[row]) in ("", as_label(level))]
            for row in sorted(rows, key=lambda row: (self.units[row], self.levels[row])):
                unit = int(self.units[row])
                name = self.parameters[row] if self.is_long else ""
                if (unit, name, self.levels[row]) in seen:
                    raise self.table.error(row, "an earlier row is for the same model, subject and unit. Keep one.")
                if unit > n_units:
                    raise self.table.error(
                        row,
                        f"subject {subject} has no unit {unit}, only {n_units}. "
                        "Check the settings that divide the trials into units.",
                    )
                if name and name not in names:
                    raise self.table.error(
                        row, f"{model.name} has no parameter {name}. Give the result directory, or the fit's settings."
                    )
                seen.add((unit, name, self.levels[row]))
                for column in [names.index(name)] if name else range(len(names)):
                    values[unit or slice(None), column] = self._read_value(model, column, row)
        if np.isnan(values[1:]).any():
            unit, column = np.argwhere(np.isnan(values[1:]))[0]
            location = f"level {level}" if level else f"unit {unit + 1}"
            raise InputError(
                f"{self.name} has no {names[column]} for {model.name}, subject {subject}, {location}. "
                "If it is from a fit, repeat that fit's --keep and --drop. Otherwise add a row."
            )
        if isinstance(model, UnitModel):
            return values[1:]
        if (values[1:] != values[1]).any():
            raise InputError(
                f"{model.name} takes one vector for all of a subject's units, but {self.name} gives several."
            )
        return values[1:2]

    def _read_value(self, model: Model, column: int, row: int) -> float:
        parameter = model.parameters[column]
        name = "estimate" if self.is_long else parameter.name
        if name not in self._columns:
            if name not in self.table:
                needed = short_list((p.name for p in model.parameters), 20)
                raise InputError(f"{self.name} has no column {name!r}. {model.name} needs {needed}.")
            self._columns[name] = self.table.numbers(name)
        value = self._columns[name][row]
        lower, upper = parameter.limits or (parameter.lower, np.inf if parameter.upper_from else parameter.upper)
        if not lower <= value <= upper:
            value_text = "blank" if np.isnan(value) else f"{value:g}"
            raise self.table.error(row, f"{parameter.name} is {value_text}, but must be from {lower:g} to {upper:g}.")
        return float(value)
