"""The tables and the manifest of a fit, in memory or read on demand from a result directory."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from html import escape
from pathlib import Path
from typing import Any, Self

import pandas as pd

from trialwise.core.comparator import MARGINAL_COLUMNS, compute_gaps, scored_models
from trialwise.discovery.registry import to_model_name
from trialwise.storage.manifest import STANDARD_TABLES, RunManifest
from trialwise.storage.posterior_draws import ModelDraws
from trialwise.storage.provenance import Provenance
from trialwise.util.arrays import Columns
from trialwise.util.errors import InputError, format_count, unknown


class StoredResults:
    """The part of `trialwise.Results` that needs no plugin. `get_table` is called once for each table that is used."""

    def __init__(
        self,
        run: RunManifest | dict[str, Any],
        get_table: Callable[[str], pd.DataFrame],
        get_data: Callable[[], Columns],
        path: Path | None,
    ) -> None:
        self.manifest = RunManifest.model_validate(run)
        """The typed contents of `run.json`."""
        self.path = path
        """The result directory, or None if the results are only in memory."""
        self.analyses: dict[str, pd.DataFrame] = {}
        """The tables that `analyse` has added since the results were loaded."""
        self.held: dict[str, Any] = {}
        """The tables and draws that `sample` has added since the results were loaded."""
        self._get_table = get_table
        self._get_data = get_data

    @property
    def run(self) -> dict[str, Any]:
        """A copy of the contents of `run.json`, as a dict."""
        return json.loads(self.manifest.to_json())

    @property
    def tables(self) -> list[str]:
        """The names of the fit's tables."""
        return list(self.manifest.tables)

    @property
    def n_subjects(self) -> int:
        return len(self.manifest.data.observations)

    def __getattr__(self, name: str) -> pd.DataFrame:
        if "manifest" not in vars(self) or name not in self.manifest.tables:  # Unpickling starts with no attributes.
            raise AttributeError(f"these results have no table {name!r}")
        table = vars(self)[name] = self._get_table(name)
        if name == "parameters":
            self.provenance.attach_to(table)
        return table

    def __getstate__(self) -> dict[str, Any]:
        """Include the tables and trials, so that a pickled copy does not need the result directory."""
        tables = {name: self[name] for name in self.tables}
        return vars(self) | tables | {"_get_data": self._get_data().copy}

    def __getitem__(self, name: str) -> pd.DataFrame:
        return getattr(self, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.tables]

    @cached_property
    def data(self) -> pd.DataFrame:
        """The tidy trials."""
        return pd.DataFrame(self._get_data())

    @property
    def provenance(self) -> Provenance:
        """The task, settings, seed and models of the fit, which `.parameters` carries to `score` and `simulate`."""
        return Provenance.from_manifest(self.manifest)

    def further_tables(self, model: str) -> dict[str, pd.DataFrame]:
        """Return one model's rows of the tables that are specific to the fitter.

        Args:
            model: The model's full name.

        Returns:
            Tables by heading.
        """
        return {self.manifest.get_table_title(name): rows for name, rows in self.select_further_tables(model).items()}

    def select_further_tables(self, model: str) -> dict[str, pd.DataFrame]:
        """Return the tables of `further_tables` by name.

        Args:
            model: The model's full name.
        """
        tables = {name: self.rows(name, model) for name in self.tables if name not in STANDARD_TABLES}
        return {name: rows for name, rows in tables.items() if len(rows)}

    def rows(self, table: str, model: Any) -> pd.DataFrame:
        """One model's rows of a table.

        Args:
            table: The table's name.
            model: The model, or its full name.

        Returns:
            Those rows, without the column `model`.
        """
        if (name := to_model_name(model)) not in self.manifest.models:
            raise unknown("model of this fit:", name, self.manifest.models)
        return self[table][self[table]["model"] == name].drop(columns="model")

    def unsaved(self) -> Self:
        """Return a copy with no `path`, so that analyses and posteriors that are added to it are not written."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy.path = None
        copy.manifest = self.manifest.model_copy(deep=True)
        copy.analyses = dict(self.analyses)
        copy.held = dict(self.held)
        return copy

    def analysis(self, name: str) -> pd.DataFrame:
        """Return a table that `analyse` produced.

        Args:
            name: The table's file name without `.csv`, as in `stage1-stay-group`.

        Returns:
            The table.
        """
        table_names = [table for record in self.manifest.analyses.values() for table in record.tables or ()]
        if name not in table_names:
            raise unknown("analysis table", name, table_names, "" if table_names else "Run `trialwise analyse` first.")
        return self.analyses[name] if name in self.analyses else self._get_table(f"analyses/{name}")

    @property
    def posterior(self) -> pd.DataFrame:
        """The group's posterior under each model that `sample` has drawn."""
        return self.sampled("posterior")

    @property
    def posterior_subjects(self) -> pd.DataFrame:
        """Each subject's posterior medians and intervals, from `sample`."""
        return self.sampled("posterior_subjects")

    def sampled(self, table: str) -> pd.DataFrame:
        """Return a table that `sample` produced.

        Args:
            table: `posterior` or `posterior_subjects`.

        Returns:
            The table.
        """
        if not self.manifest.posterior:
            raise InputError("These results hold no posterior. Run `trialwise sample` first.")
        return self.held[table] if table in self.held else self._get_table(table)

    def draws(self, model: str | None = None) -> ModelDraws:
        """Return a sampled model's draws as arrays. The default is the best sampled model.

        Args:
            model: The model's full name.

        Returns:
            `group` by chain, draw and quantity, with its `names`, and `subjects`.
        """
        model = model or self.posterior["model"].iloc[0]
        records = self.manifest.posterior
        if model not in records:
            raise unknown("sampled model", model, records, "" if records else "Run `trialwise sample` first.")
        file_name = records[model].file
        if file_name in self.held:
            return self.held[file_name]
        if self.path:
            with suppress(FileNotFoundError, ValueError):
                return ModelDraws.load(self.path / file_name)
        raise InputError(f"The draws of {model} are missing or damaged. Run `trialwise sample` again.")

    @property
    def main_model(self) -> str | None:
        """The model whose estimates are shown by default, or None if no model has a score.

        It is the best one, unless that is a baseline with nuisance terms which the best learner was not given.
        """
        records = self.manifest.models
        names = list(scored_models(self.models)["model"])
        learners = [name for name in names if not records[name].baseline]
        if learners and records[names[0]].search and not records[learners[0]].search:
            return learners[0]
        return next(iter(names), None)

    def format_model_name(self, model: str) -> str:
        """Return "the best model" if `model` is ranked first, and otherwise its name.

        Args:
            model: The model's full name.
        """
        return "the best model" if model == self.models["model"].iloc[0] else model

    @property
    def failed(self) -> pd.DataFrame:
        """The models that have no score, and why."""
        return self.models.loc[self.models["score"].isna(), ["model", "problems"]]

    def ranking(self, rows: int = 10) -> pd.DataFrame:
        """Return the first rows of `.models`, with its main columns.

        Args:
            rows: How many models to show.

        Returns:
            Those rows, with each one's `gap` from the best in `log_marginal_likelihood`, or without that in `score`.
        """
        models = self.models
        columns = ["model", "n_parameters", "log_evidence", "log_evidence_se", "score", MARGINAL_COLUMNS.value]
        return models.filter(columns).assign(gap=compute_gaps(models), converged=models["converged"])[:rows]

    def _format_heading(self) -> str:
        subjects = format_count(self.n_subjects, "subject")
        models = format_count(len(self.models), "model")
        if self.manifest.fitter is None:
            return f"{subjects} of {self.manifest.task}, with no fit"
        return f"{models} of {self.manifest.task}, fitted to {subjects} by {self.manifest.fitter}"

    def __repr__(self) -> str:
        return (
            f"{self._format_heading()}\n{format_table(self.ranking())}" if len(self.models) else self._format_heading()
        )

    def _repr_html_(self) -> str:
        table = self.ranking().to_html(
            index=False, float_format="{:.2f}".format, classes="tex2jax_ignore mathjax_ignore"
        )
        return f"<p>{escape(self._format_heading())}</p>{table}"


def format_table(table: pd.DataFrame) -> str:
    """Return `table` as plain text for a terminal, with text columns left-aligned."""
    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    widths = {name: max([len(name), *(len(str(cell)) for cell in table[name])]) for name in text_columns}
    padded = table.assign(**{name: [str(cell).ljust(width) for cell in table[name]] for name, width in widths.items()})
    header = [name.ljust(widths.get(name, 0)) for name in table.columns]
    formatters = {name: partial(format_number, column=name) for name in table.select_dtypes("floating")}
    lines = padded.to_string(index=False, header=header, formatters=formatters, na_rep="-").splitlines()
    return "\n".join(line.rstrip() for line in lines)


def format_number(value: Any, column: str) -> str:
    """Round `value` for display. The name of its `column` determines whether it is shown as a probability."""
    if 0 < abs(value) < 0.001:
        return (
            "<0.001"
            if column == "p" or column.endswith((" p", "probability", "exceedance", "risk"))
            else f"{value:.1e}"
        )
    return f"{value:.2f}" if abs(value) > 1 else f"{value:.3f}"
