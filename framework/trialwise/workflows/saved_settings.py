"""Configuring components with the settings that a fit saved, and detecting departures from that fit."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trialwise.core.dataset import Dataset
from trialwise.core.model import Model
from trialwise.core.settings import Component, dump_settings
from trialwise.discovery.registry import Registry
from trialwise.storage import result_directory
from trialwise.storage.manifest import FORMAT_VERSION, RunManifest
from trialwise.storage.provenance import Provenance
from trialwise.util.errors import InputError, short_list
from trialwise.util.logger import log


def configure_as_fitted[AnyComponent: Component](component: AnyComponent, provenance: Provenance) -> AnyComponent:
    """Return a copy of `component` with the fit's settings, migrated so that later additions are turned off."""
    return component.configured(component.migrate_settings(provenance.settings, provenance.fitted_in_format))


def migrate_manifest_settings(manifest: RunManifest, components: Iterable[Component]) -> dict[str, Any]:
    """Return `manifest.settings`, migrated by each of `components` from `fitted_in_format` to the current version."""
    settings = manifest.settings
    for component in {type(component): component for component in components}.values():
        settings = dict(component.migrate_settings(settings, manifest.fitted_in_format))
    return settings


def read_default_overrides(directory: Path | None, registry: Registry) -> dict[str, Any]:
    """Return the settings that turn off what was added since the first fit in `directory`, if there is one."""
    manifest = result_directory.read_manifest(directory) if directory else None
    if manifest is None or manifest.fitter is None:
        return {}
    if manifest.fitted_in_format == FORMAT_VERSION:
        return manifest.default_overrides
    components = [
        *(task for task in registry.all("tasks") if task.name == manifest.task),
        *(fitter for fitter in registry.all("fitters") if fitter.name == manifest.fitter),
        *registry.get_task_models(manifest.task).values(),
    ]
    saved = manifest.settings
    migrated = migrate_manifest_settings(manifest, components)
    changed = {key: value for key, value in migrated.items() if key not in saved or saved[key] != value}
    changed |= {key: saved[key] for key in saved.keys() & {"reset_each"}}  # Its default was saved as `never`.
    return manifest.default_overrides | changed | {"nuisance_terms": False}


def resolve_settings(component: Component, provenance: Provenance, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fit's settings of `component`, updated with `overrides`. Warn of each value that this changes."""
    fitted = configure_as_fitted(component, provenance)
    saved = dump_settings([fitted])
    resolved = dump_settings([fitted.configured(overrides)])
    for key, value in resolved.items():
        if value != saved[key]:
            log.warning("These parameters were fitted with %s=%s, and are used with %s.", key, saved[key], value)
    return resolved


def require_unedited_model(model: Model, provenance: Provenance, registry: Registry) -> None:
    """Raise `InputError` if the code or parameters of `model`, configured as fitted, have changed since the fit."""
    record = provenance.models.get(model.name)
    if record is None:
        return
    # A vetted package's code changes between releases, and its `migrate_settings` keeps the older behaviour.
    is_upgraded = provenance.fitted_in_format < FORMAT_VERSION and model.vetted and not registry.is_user_model(model)
    is_comparable = record.source is not None and registry.can_detect_edits(model) and not is_upgraded
    code_differs = is_comparable and model.source_digest() != record.source
    if code_differs or [parameter.name for parameter in model.parameters] != record.parameters:
        raise InputError(f"The model {model.name} has changed since it was fitted. Run the fit again first.")


def warn_if_data_differ(dataset: Dataset, provenance: Provenance) -> None:
    """Warn of subjects whose trials in `dataset` differ from those in the fit, as when its --keep is omitted."""
    fitted = provenance.data.observations
    changed_ids = [
        subject.id
        for subject in dataset.subjects
        if subject.id in fitted and subject.digest() != fitted[subject.id].hash
    ]
    if changed_ids:
        log.warning(
            "The trials of the subjects %s are not those that these parameters were fitted to. "
            "If they should be, give the fit's --keep, --exclude and --column again.",
            short_list(changed_ids),
        )
