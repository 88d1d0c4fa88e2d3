"""`list`: what the installed plugins offer."""

from collections.abc import Sequence
from inspect import getdoc
from typing import Any

import pandas as pd

from trialwise.commands.argument_validation import validate_command
from trialwise.commands.power import PowerSettings
from trialwise.core.parameter_constraints import ParameterConstraints
from trialwise.core.settings import Settings
from trialwise.discovery.registry import KINDS, Plugins, Registry, select_models
from trialwise.ingestion.loader import ReadSettings
from trialwise.workflows.nuisance_search import SearchSettings
from trialwise.workflows.posterior_sampling import SampleSettings


@validate_command
def catalogue(*, models: Sequence[str] = (), task: str | None = None, plugins: Plugins = ()) -> dict[str, pd.DataFrame]:
    """Tables of the tasks, models, fitters, comparators, analyses and settings, and of plugins that failed.

    Args:
        models: List only the models that match these patterns.
        task: List only what suits this task.
        plugins: Python files or project directories that define models, tasks or other components.

    Returns:
        Tables by name.
    """
    registry = Registry(plugins)
    if task:
        registry.get("tasks", task)
    tables = {}
    settings: dict[tuple[str, str], tuple[str, ...]] = {}
    for kind in KINDS:
        pairs = [
            (component, plugin)
            for component, plugin in registry.list_with_plugins(kind)
            if not task or getattr(component, "task", None) in (None, task)
        ]
        tables[kind] = _build_model_table(pairs, models) if kind == "models" else _build_component_table(pairs)
        for component, plugin in pairs:
            scope = f"{plugin} models of {component.task}" if kind == "models" else component.name
            settings |= _describe_settings(scope, component.settings)
            if kind == "tasks":
                settings |= _describe_settings(f"simulating {component.name}", component.simulation)
    settings |= _describe_settings("every model", ParameterConstraints())
    settings |= _describe_settings("reading", ReadSettings())
    settings |= _describe_settings("fit", SearchSettings())
    settings |= _describe_settings("sample", SampleSettings())
    settings |= _describe_settings("power", PowerSettings())
    tables["settings"] = pd.DataFrame(list(settings.values()), columns=["setting", "of", "default", "about"])
    tables["failures"] = pd.DataFrame(list(registry.failures.items()), columns=["plugin", "cause"])
    return tables


def _build_model_table(pairs: Sequence[tuple[Any, str]], patterns: Sequence[str]) -> pd.DataFrame:
    """Return a row for each (model, plugin name) in `pairs` whose model matches `patterns`, or for all if none."""
    matches = select_models([model for model, _ in pairs], patterns or ["*"]) if pairs else []
    names = {model.name for model in matches}
    rows = [
        (model.task, model.family, model.name, len(model.parameters), plugin)
        for model, plugin in pairs
        if model.name in names
    ]
    return pd.DataFrame(rows, columns=["task", "family", "model", "n_parameters", "plugin"])


def _build_component_table(pairs: Sequence[tuple[Any, str]]) -> pd.DataFrame:
    """Return a row for each (component, plugin name) in `pairs`, with the first sentence of its docstring."""
    rows = []
    for component, plugin in pairs:
        first_line = (getdoc(component) or "").partition("\n")[0]
        rows.append((component.name, plugin, first_line.partition(". ")[0].rstrip(".")))
    return pd.DataFrame(rows, columns=["name", "plugin", "about"])


def _describe_settings(scope: str, settings: Settings) -> dict[tuple[str, str], tuple[str, ...]]:
    """Return (name, `scope`, default, description) for each field of `settings`, keyed by the first two."""
    return {
        (name, scope): (name, scope, _format_value(getattr(settings, name)), field.description or "")
        for name, field in type(settings).model_fields.items()
    }


def _format_value(value: object) -> str:
    """Return a setting's `value` as it is written after --set."""
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower()
