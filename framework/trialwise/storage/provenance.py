"""The part of a manifest that is attached to a table of fitted parameters."""

from typing import Any, Self

from trialwise.storage.manifest import ModelRecord, ObservationRecord, Record, RunManifest
from trialwise.storage.migrations import replace_removed_settings

_ATTRS_KEY = "trialwise"


class _ObservedData(Record):
    observations: dict[str, ObservationRecord]


class Provenance(Record):
    """The fields of `RunManifest` that are needed to configure a task and its models as they were in a fit."""

    task: str
    settings: dict[str, Any]
    seed: int
    fitted_in_format: int
    models: dict[str, ModelRecord]
    data: _ObservedData

    @classmethod
    def from_manifest(cls, manifest: RunManifest) -> Self:
        return cls.model_validate(manifest, from_attributes=True)

    @classmethod
    def from_table(cls, table: Any) -> Self | None:
        """Return the provenance that is attached to `table`, or None. Pickle and Parquet files preserve it."""
        text = getattr(table, "attrs", {}).get(_ATTRS_KEY)
        if not text:
            return None
        provenance = cls.model_validate_json(text)
        provenance.settings = replace_removed_settings(provenance.settings, provenance.fitted_in_format)
        return provenance

    def attach_to(self, table: Any) -> None:
        """Store this record in `table.attrs` as one string, because pandas deep-copies `attrs` in every operation."""
        table.attrs[_ATTRS_KEY] = self.model_dump_json()
