"""The parameters that `score`, `simulate` and `recover` are given, and the fit that they may have come from."""

import os
from collections.abc import Mapping, Sequence

from trialwise.core.model import Model, VariantModel
from trialwise.discovery.registry import Registry, build_variants, select_models
from trialwise.ingestion.sheet import Source
from trialwise.storage import result_directory
from trialwise.storage.provenance import Provenance
from trialwise.util.errors import InputError, short_list
from trialwise.util.logger import log
from trialwise.util.paths import as_path
from trialwise.workflows.parameter_table import ParameterTable
from trialwise.workflows.results import Results, load
from trialwise.workflows.saved_settings import configure_as_fitted, require_unedited_model

type Params = Source | Mapping[str, float] | Results


class ParameterInput:
    """The `params` argument as a `table`. If it is from a fit, `provenance` is set, and so may be `results`."""

    def __init__(self, registry: Registry, params: Params) -> None:
        self.registry = registry
        self.results = _load_source_results(params)
        source = params if self.results is None else self.results.parameters
        assert not isinstance(source, Results)
        self.provenance = Provenance.from_table(source)
        if self.results:
            registry.add_fitted_models(self.results.passed_models)
            if not len(self.results.parameters):  # No fitted model has a parameter.
                source = self.results.models[["model"]]
        parameter_names = {
            parameter.name
            for model in registry.all("models")
            for parameter in (model.base_variant.declared if isinstance(model, VariantModel) else model.parameters)
        }
        self.table = ParameterTable(source, parameter_names)
        self.files: Sequence[object] = [params]
        """The inputs that the command's output must not overwrite."""
        if self.results and self.results.path:
            self.files = result_directory.list_table_paths(self.results.path)
            self.table.name = str(result_directory.get_table_path(self.results.path, "parameters"))
        if self.table.is_long and not self.provenance:
            log.warning(
                "%s has the columns of a fit's parameters, but is outside its result directory. "
                "Give that fit's settings with --set.",
                self.table.name,
            )

    def resolve_task_name(self, requested: str | None) -> str | None:
        """Return the fit's task name, or else `requested`. Raise `InputError` if the two differ."""
        if self.provenance is None:
            return requested
        if requested not in (None, self.provenance.task):
            raise InputError(f"These parameters were fitted on the task {self.provenance.task}, not {requested}.")
        return self.provenance.task

    def resolve_models(self, pattern: str | None, task: str | None) -> dict[str, Model]:
        """Return the table's models that match `pattern`, by their name in the table, configured as fitted."""
        models = self._find_models(pattern, task)
        if self.provenance:
            models = {name: configure_as_fitted(model, self.provenance) for name, model in models.items()}
            for model in models.values():
                require_unedited_model(model, self.provenance, self.registry)
        return models

    def _find_models(self, pattern: str | None, task: str | None) -> dict[str, Model]:
        listed_names = self.table.model_names
        if not listed_names:
            if pattern is None:
                raise InputError(f"{self.table.name} has no model column. Add one, or name the model with --model.")
            return {"": self.registry.model(pattern, task)}
        if pattern is None:
            return {name: self.registry.model(name, task) for name in listed_names}
        if pattern in listed_names:
            return {pattern: self.registry.model(pattern, task)}
        candidates = [model for model in self.registry.all("models") if task in (None, model.task)]
        unregistered = set(listed_names) - {model.name for model in candidates}
        for name in sorted(unregistered):
            candidates += build_variants(candidates, name)
        matches = select_models(candidates, [pattern])
        selected = {model.name: model for model in matches if model.name in listed_names or not model.parameters}
        if not selected:
            raise InputError(f"{self.table.name} has no row for {pattern}, only for {short_list(listed_names)}.")
        return selected


def _load_source_results(params: Params) -> Results | None:
    """Return the results that `params` is, or whose directory or parameters file it names. Otherwise return None."""
    if isinstance(params, Results):
        return params
    if not isinstance(params, str | os.PathLike):
        return None
    directory = result_directory.find_result_directory(as_path(params))
    if directory is None:
        return None
    results = load(directory)
    if not result_directory.has_intact_tables(directory, results.manifest, ["parameters"]):
        path = result_directory.get_table_path(directory, "parameters")
        log.warning("%s has been edited since the fit. The edited values are used.", path)
        result_directory.accept_edited_table(results.manifest, "parameters")
    return results
