"""Finding plugins, and looking up what they register."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from trialwise.analyses.analysis import Analysis
from trialwise.core.comparator import Comparator
from trialwise.core.fitter import Fitter
from trialwise.core.model import Model, VariantModel
from trialwise.core.response_model import ResponseModel
from trialwise.core.settings import Component
from trialwise.core.subject import Subject
from trialwise.discovery import builtin, hooks
from trialwise.discovery.loading import list_entry_points, load_file, load_package
from trialwise.loop_models.loop_model import LoopModel
from trialwise.tasks.task import Task
from trialwise.util.errors import InputError, describe_error, short_list, unknown
from trialwise.util.logger import log
from trialwise.util.paths import as_path

type Plugins = Sequence[str | os.PathLike[str]]

KINDS: dict[str, type] = {
    "tasks": Task,
    "models": Model,
    "response_models": ResponseModel,
    "fitters": Fitter,
    "comparators": Comparator,
    "analyses": Analysis,
}
SESSION = "this session"
"""The plugin name of components that were registered or passed as objects."""

type ComponentKey = tuple[str, str | None, str]
"""A component's kind, its task if it is a model, and its name."""

_registered: dict[ComponentKey, Any] = {}


def register(*objects: Component | Iterable[Component]) -> None:
    """Make tasks, models, fitters, comparators or analyses available for the rest of this Python session.

    Registering a name again replaces it, so a notebook cell can be run twice. A name that an installed plugin uses
    raises `InputError`, and nothing is registered.

    Args:
        objects: Components, or lists of components.
    """
    components = _index_components(objects)
    registry = Registry(models=list(components.values()))
    for kind in {kind for kind, _, _ in components}:
        registry.list_with_plugins(kind)  # Raises on a name clash, which would otherwise fail every later call.
    merged = _merge_components(_registered, components)
    _registered.clear()
    _registered.update(merged)


def to_model_patterns(models: Any) -> list[str]:
    """Return `models`, a list of patterns and model objects, with each object replaced by its name."""
    return [model if isinstance(model, str) else _get_key(model)[-1] for model in _list_models(models)]


def to_model_name(model: Any) -> str:
    """Return the name of `model`, which is a name or an object. For a list of variants, return their family."""
    names = to_model_patterns(model)
    return names[0] if len(names) == 1 else model[0].family


def _list_models(models: Any) -> list[Any]:
    return _flatten_lists(models if isinstance(models, list | tuple) else [models])


def _flatten_lists(objects: Iterable[Any]) -> list[Any]:
    return [item for group in objects for item in (group if isinstance(group, list | tuple) else [group])]


@cache
def _get_kind(cls: type) -> str | None:
    return next((kind for kind, base in KINDS.items() if issubclass(cls, base)), None)


def _get_key(component: Any) -> ComponentKey:
    kind = _get_kind(component.__class__)
    if kind is None:
        raise InputError(f"{component!r} is not a task, model, response model, fitter, comparator or analysis.")
    return kind, component.task if kind == "models" else None, component.name


def _index_components(objects: Iterable[Any]) -> dict[ComponentKey, Any]:
    """Return `objects`, which may contain lists, by key. Raise `InputError` if two share a key."""
    components: dict[ComponentKey, Any] = {}
    for component in _flatten_lists(objects):
        if components.setdefault(_get_key(component), component) is not component:
            raise InputError(f"Two different objects are both named {component.name!r}. Rename one.")
    return components


def _merge_components(
    components: Mapping[ComponentKey, Any], overrides: Mapping[ComponentKey, Any]
) -> dict[ComponentKey, Any]:
    """Return `components | overrides`. A redefined loop replaces its whole family, whose variants may be renamed."""
    functions = {(item.task, item.family): item.function for item in overrides.values() if isinstance(item, LoopModel)}

    def is_redefined(component: Any) -> bool:
        if not isinstance(component, LoopModel):
            return False
        return functions.get((component.task, component.family), component.function) is not component.function

    return {key: component for key, component in components.items() if not is_redefined(component)} | dict(overrides)


@contextmanager
def _wrap_load_errors(file: str) -> Iterator[None]:
    """Convert any exception in the block to an `InputError` that names the plugin `file`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"The plugin {file} failed to load: {describe_error(error)}") from error


class Registry:
    """The components that one call can use: installed plugins, plugin `files`, and those given to `register`.

    `models` is the call's argument of that name. The objects in it belong to this registry alone, and take precedence
    over registered ones of the same name.
    """

    def __init__(self, files: Plugins = (), models: Any = ()) -> None:
        self.failures: dict[str, str] = {}
        """The cause of each installed plugin's failure to load, by plugin name."""
        self.installed: dict[str, str] = {}
        """Entry point names, by module name and by normalised entry point name."""
        self.call_models = _index_components(model for model in _list_models(models) if not isinstance(model, str))
        """The objects in `models`, by key."""
        self._manager = pluggy.PluginManager("trialwise")
        self._manager.add_hookspecs(hooks)
        self._hookless_components = {SESSION: list(_merge_components(_registered, self.call_models).values())}
        self._components_by_kind: dict[str, dict[ComponentKey, tuple[Any, str]]] = {}
        self._add_plugin("trialwise", builtin)
        paths = [files] if isinstance(files, str | os.PathLike) else files
        self._files = list(dict.fromkeys(str(as_path(path).resolve()) for path in paths))
        user_plugins: dict[str, tuple[str, ModuleType]] = {}
        for file in self._files:
            if not Path(file).exists():
                raise InputError(f"There is no plugin file or directory {file}. Check the path.")
            with _wrap_load_errors(file):
                modules = load_package(Path(file)) if Path(file).is_dir() else {file: load_file(Path(file))}
            user_plugins |= {name: (file, module) for name, module in modules.items()}
        for entry in list_entry_points():
            self.installed |= dict.fromkeys((entry.name.replace("-", "_"), entry.module), entry.name)
            try:  # Each is loaded separately, so that one failure does not prevent the others from loading.
                if entry.name not in user_plugins:
                    self._add_plugin(entry.name, entry.load())
            except (Exception, SystemExit) as error:
                self._record_failure(entry.name, error)
        for file, module in user_plugins.values():
            with _wrap_load_errors(file):
                self._add_plugin(file, module)

    def add_fitted_models(self, models: Iterable[Model]) -> None:
        """Add the model objects that an earlier `fit` was given. Only `call_models` take precedence over them."""
        available = self._get_components("models")
        for key, model in _index_components(models).items():
            is_available = key in available and available[key][0] is model
            if not is_available and key not in self.call_models:
                available[key] = (model, SESSION)

    def _add_plugin(self, plugin_name: str, module: Any) -> None:
        """Register the hooks of `module`. If it has none, register the components at its top level."""
        self._manager.register(module, plugin_name)
        try:
            self._manager.check_pending()
        except pluggy.PluginValidationError:
            self._manager.unregister(module)
            raise
        if not self._manager.get_hookcallers(module):
            components = [item for item in _flatten_lists(vars(module).values()) if _get_kind(item.__class__)]
            self._hookless_components[plugin_name] = list({id(item): item for item in components}.values())
            if not components:
                raise ValueError("the plugin defines no model, task, fitter, comparator or analysis")

    def _record_failure(self, plugin_name: str, error: BaseException) -> None:
        self.failures[plugin_name] = describe_error(error)
        log.warning("The plugin %s failed to load and is ignored: %s", plugin_name, self.failures[plugin_name])

    def list_with_plugins(self, kind: str) -> list[tuple[Any, str]]:
        """Return (component, plugin name) for every component of `kind`, which is a key of `KINDS`."""
        return list(self._get_components(kind).values())

    def _get_components(self, kind: str) -> dict[ComponentKey, tuple[Any, str]]:
        """Return (component, plugin name) by key. Raise `InputError` if two plugins use the same key."""
        if kind not in self._components_by_kind:
            components: dict[ComponentKey, tuple[Any, str]] = {}
            for component, plugin_name in self._collect_components(kind):
                first_component, first_plugin = components.setdefault(_get_key(component), (component, plugin_name))
                if first_component is not component:
                    raise InputError(
                        f"Both {first_plugin} and {plugin_name} register {component.name!r} among the {kind}. "
                        "Rename one."
                    )
            if kind == "tasks":
                components = {key: (self._add_response_models(task), name) for key, (task, name) in components.items()}
            self._components_by_kind[kind] = components
        return self._components_by_kind[kind]

    def _add_response_models(self, task: Task) -> Task:
        """Return a copy of `task` with the available response models, if it has the setting `response_model`."""
        if "response_model" not in dict(task.settings):
            return task
        task = copy.copy(task)
        task.response_models = {model.name: model for model in self.all("response_models")}
        return task

    def _collect_components(self, kind: str) -> list[tuple[Any, str]]:
        """Call every plugin's hook for `kind`, and return (component, plugin name) pairs, which may have duplicates."""
        pairs = []
        for hook in getattr(self._manager.hook, f"trialwise_{kind}").get_hookimpls():
            try:
                components = _flatten_lists(hook.function())
                if invalid := [item for item in components if not isinstance(item, KINDS[kind])]:
                    raise TypeError(f"trialwise_{kind} returned {invalid[0]!r}, which is not a {KINDS[kind].__name__}")
                # `_get_key` raises if a component lacks its name or task.
                pairs += [(component, hook.plugin_name) for component in components if _get_key(component)]
            except Exception as error:
                if hook.plugin_name in self._files:
                    raise InputError(
                        f"The plugin {hook.plugin_name} failed to load: {describe_error(error)}"
                    ) from error
                self._record_failure(hook.plugin_name, error)
        for plugin_name, components in self._hookless_components.items():
            pairs += [(component, plugin_name) for component in components if isinstance(component, KINDS[kind])]
        return pairs

    def is_user_plugin(self, plugin_name: str) -> bool:
        """Return whether `plugin_name` is a plugin file or `SESSION`, as opposed to an installed package."""
        return plugin_name in (SESSION, *self._files)

    def can_detect_edits(self, model: Model) -> bool:
        """Return whether a changed source digest implies an edit to `model`, and not only a package upgrade."""
        return isinstance(model, LoopModel) or self.is_user_model(model)

    def is_user_model(self, model: Model) -> bool:
        """Return whether `model`, or for an unregistered variant its family, is from no installed package."""
        components = self._get_components("models")
        _, plugin_name = components.get(_get_key(model)) or next(
            pair for pair in components.values() if (pair[0].task, pair[0].family) == (model.task, model.family)
        )
        return self.is_user_plugin(plugin_name)

    def all(self, kind: str) -> list[Any]:
        """Return every component of `kind`, which is a key of `KINDS`."""
        return [component for component, _ in self.list_with_plugins(kind)]

    def get_task_models(self, task: str, variant_names: Iterable[str] = ()) -> dict[str, Model]:
        """Return the models of the task named `task`, and its unregistered variants in `variant_names`, by name."""
        models = {model.name: model for model in self.all("models") if model.task == task}
        registered = list(models.values())
        for name in variant_names:
            if name not in models:
                models |= {variant.name: variant for variant in build_variants(registered, name)}
        return models

    def get(self, kind: str, name: str) -> Any:
        """Return the component of `kind` with `name`. Raise `InputError` if there is none."""
        components = {component.name: component for component in self.all(kind)}
        if name not in components:
            raise unknown(KINDS[kind].__name__.lower(), name, components)
        return components[name]

    def get_default_fitter(self, task: str) -> Fitter:
        for task_pattern in (task, "*"):
            for fitter in self.all("fitters"):
                if task_pattern in fitter.default_for:
                    return fitter
        raise InputError(f"The task {task} has no default fitter. Name one with --fitter.")

    def model(self, name: str, task: str | None = None) -> Model:
        """Return the one model that `name`, a full name or a pattern, matches."""
        models = [model for model in self.all("models") if task in (None, model.task)]
        exact = sorted((model for model in models if model.name == name), key=lambda model: not model.default)
        matches = exact[:1] or select_models(models, [name])
        if len(matches) > 1:
            raise InputError(f"{name!r} matches {len(matches)} models. Name one, such as {matches[-1].name}.")
        return matches[0]

    def models(self, task: str, patterns: Sequence[str], subjects: Sequence[Subject] = ()) -> list[Model]:
        """Return the models of `task` that match `patterns`, and the task's baselines.

        With no pattern, return the user's models and the default models that suit `subjects`.
        """
        task_names = [component.name for component in self.all("tasks")]
        for model, plugin_name in self.list_with_plugins("models"):
            if model.task not in task_names and plugin_name in self._files:  # It would be omitted silently.
                raise unknown(f"task of the model {model.family}:", model.task, task_names)
        pairs = [(model, plugin_name) for model, plugin_name in self.list_with_plugins("models") if model.task == task]
        if not pairs:
            raise InputError(f"No model is registered for the task {task}. Add one with --plugin FILE.py.")
        available = [model for model, _ in pairs]
        if patterns:
            named = [pattern for pattern in patterns if pattern not in {model.family for model in available}]
            requested = select_models(available, named)
            selected = [m for m in select_models(available, patterns) if m in requested or not m.needs_full_name]
        else:
            selected = [model for model, plugin in pairs if self.is_user_plugin(plugin) or _is_default(model, subjects)]
            if all(model.is_baseline for model in selected):
                selected = available
            if user_outcomes := {model.outcomes for model, plugin in pairs if self.is_user_plugin(plugin)}:
                selected = [model for model in selected if model.outcomes in user_outcomes]
        baselines = [model for model in available if model.is_baseline and model.outcomes == selected[0].outcomes]
        selected_names = {model.name for model in selected}
        return [*selected, *(model for model in baselines if model.name not in selected_names)]


def _is_default(model: Model, subjects: Sequence[Subject]) -> bool:
    """Return whether `model` is fitted to `subjects` when the user names no models."""
    with_trials = [subject for subject in subjects if subject.n_trials]
    if not model.default or not with_trials:
        return model.default
    return any(map(model.suits, with_trials)) and not any(map(model.lacks, with_trials))


def select_models(models: Sequence[Any], patterns: Sequence[str]) -> list[Any]:
    """Return the `models` that match any of `patterns`: a family, a glob, or a name with parameters in any order."""
    selected: dict[str, Any] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [
            model
            for model in models
            if model.family == pattern or fnmatchcase(model.name, pattern) or _is_same_variant(model.name, pattern)
        ] or build_variants(models, pattern)
        if not matches:
            families = list(dict.fromkeys(model.family for model in models))
            remedy = f"The families here are {short_list(families, 20)}. "
            remedy += "`trialwise list` shows more; --plugin adds your own."
            raise unknown("model", pattern, [*families, *(model.name for model in models)], remedy)
        selected |= {model.name: model for model in matches}
    return list(selected.values())


def build_variants(models: Sequence[Any], name: str) -> list[Model]:
    """Return the variant `name` of a family in `models` that builds it on request, for each task that has one."""
    family, _, parameters = name.partition(":")
    members = {model.task: model for model in models if model.family == family and isinstance(model, VariantModel)}
    variants = (model.build_variant(parameters.split("+")) for model in members.values())
    return [variant for variant in variants if variant]


def _is_same_variant(name: str, other_name: str) -> bool:
    """Return whether two model names have the same family and the same free parameters, in any order."""
    family, _, parameters = name.partition(":")
    other_family, _, other_parameters = other_name.partition(":")
    return family == other_family and sorted(parameters.split("+")) == sorted(other_parameters.split("+"))
