"""`check`: run the conformance checks on what a plugin offers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from trialwise.analyses.analysis import Analysis
from trialwise.commands.argument_validation import validate_command
from trialwise.conformance.analyses import check_analysis
from trialwise.conformance.comparators import check_comparator
from trialwise.conformance.fitters import check_fitter
from trialwise.conformance.models import check_model, select_representative_variants
from trialwise.conformance.response_models import check_response_model
from trialwise.conformance.tasks import check_task
from trialwise.core.comparator import Comparator
from trialwise.core.fitter import Fitter
from trialwise.core.model import Model
from trialwise.core.response_model import ResponseModel
from trialwise.core.settings import Component, reject_unknown_settings
from trialwise.discovery.registry import KINDS, Plugins, Registry
from trialwise.tasks.task import Task
from trialwise.util.errors import InputError, short_list, unknown
from trialwise.util.logger import log
from trialwise.util.paths import as_path

Checkable = str | os.PathLike[str] | Component | Sequence[Component]


@validate_command
def check(plugin: Checkable, *, plugins: Plugins = (), settings: Mapping[str, Any] | None = None) -> pd.DataFrame:
    """Check a plugin's tasks, models, fitters, comparators and analyses on synthetic data.

    Args:
        plugin: A file, a project directory, the name of an installed plugin, or the objects themselves. Of a plugin's
            families, the simplest and the largest variants are checked.
        plugins: Files that define what it depends on, such as its task.
        settings: Settings of the simulation that models are checked on, such as its number of options.

    Returns:
        A row for each component and check: its `kind` and `name`, the `task` and `model` that it was tried with,
        the `check`, whether it `passed`, and the `problem` if not. A check that does not apply has no row.
    """
    if isinstance(plugin, str | os.PathLike):
        registry, components = _load_plugin(plugin, plugins)
    else:
        registry = Registry(plugins)
        components = [plugin] if isinstance(plugin, Component) else list(plugin)
    rows = []
    for component in components:
        for kind, task, model, problems in _run_checks(registry, component, settings or {}):
            rows += [
                (kind, component.name, task, model, name, not problem, problem)
                for name, problem in problems.items()
                if problem is not None
            ]
            if skipped := [name for name, problem in problems.items() if problem is None]:
                log.info("%s: these checks do not apply: %s.", component.name, short_list(skipped))
    return pd.DataFrame(rows, columns=["kind", "name", "task", "model", "check", "passed", "problem"])


def assert_conforms(plugin: Checkable, *, plugins: Plugins = ()) -> None:
    """`check` for a test suite, with the same arguments. Raises `AssertionError` with every problem.

    Args:
        plugin: As for `check`.
        plugins: Python files or project directories that define models, tasks or other components.
    """
    table = check(plugin, plugins=plugins)
    if not len(table) or not table["passed"].all():
        lines = [f"{row.name}, {row.check}: {row.problem}" for row in table.itertuples() if not row.passed]
        raise AssertionError("\n".join(lines) or "there is nothing to check")


def _run_checks(
    registry: Registry, component: Component, settings: Mapping[str, Any]
) -> Iterator[tuple[str, str, str, dict[str, str | None]]]:
    """Yield (kind, task name, model name, problem by check name) for each run of the checks on `component`."""
    if isinstance(component, Model):
        task = registry.get("tasks", component.task)
        reject_unknown_settings(settings, [task.settings, task.simulation])
        yield "model", component.task, component.name, check_model(component, task.for_simulation(settings))
    elif isinstance(component, Task):
        yield "task", component.name, "", check_task(component)
    elif isinstance(component, ResponseModel):
        yield "response model", "", "", check_response_model(component)
    elif isinstance(component, Fitter):
        yield "fitter", "", "", check_fitter(component)
    elif isinstance(component, Comparator):
        yield "comparator", "", "", check_comparator(component)
    elif isinstance(component, Analysis):
        for task in filter(component.suits, registry.all("tasks")):
            models = [model for model in registry.all("models") if model.task == task.name and model.parameters]
            if models:
                model = next((model for model in models if model.example), models[0])
                yield "analysis", task.name, model.name, check_analysis(component, task, model)
            else:
                log.info("%s is not checked on %s, which has no model to simulate from.", component.name, task.name)


def _load_plugin(plugin: str | os.PathLike[str], plugins: Plugins) -> tuple[Registry, list[Component]]:
    """Return a registry with `plugin` and `plugins` loaded, and the components of `plugin` to check."""
    path = as_path(plugin)
    on_disk = path.is_file() or (path / "pyproject.toml").is_file()
    registry = Registry([*plugins, path] if on_disk else plugins)
    plugin_names = {plugin_name for kind in KINDS for _, plugin_name in registry.list_with_plugins(kind)}
    plugin_name = str(path.resolve()) if on_disk else registry.installed.get(str(plugin).replace("-", "_"), str(plugin))
    if plugin_name in registry.failures:
        raise InputError(f"The plugin {plugin_name} failed to load: {registry.failures[plugin_name]}")
    if plugin_name not in plugin_names:
        raise unknown(
            "plugin",
            str(plugin),
            plugin_names,
            f"Name a file, a project directory, or one of: {', '.join(sorted(plugin_names))}.",
        )
    components = {
        kind: [item for item, source in registry.list_with_plugins(kind) if source == plugin_name] for kind in KINDS
    }
    components["models"] = select_representative_variants(components["models"])
    return registry, [item for items in components.values() for item in items]
