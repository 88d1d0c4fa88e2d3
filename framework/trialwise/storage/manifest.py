"""`RunManifest`, the typed contents of `run.json` in the current format version.

A field that is added needs a default, or a value in `migrations.py`, so that older directories still open.
"""

import json
import platform
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from trialwise.core.dataset import Dataset
from trialwise.core.fitter import Fitter
from trialwise.core.model import Model
from trialwise.core.outcomes import OutcomeSpec
from trialwise.core.settings import dump_settings

FORMAT_VERSION = 3
STANDARD_TABLES = {
    "models": ["model", "family", "n_parameters", "log_evidence", "log_evidence_se", "score", "converged"],
    "evidence": ["model", "subject", "log_evidence", "log_evidence_se"],
    "parameters": ["model", "subject", "unit", "parameter", "estimate", "lower", "upper"],
    "group": ["model", "parameter", "mean", "sd"],
    "units": ["model", "subject", "unit", "session", "n_train", "n_test"],
    "problems": ["model", "subject", "parameter", "kind", "severity", "detail", "remedy"],
}
"""The required columns of the tables that every fit has, by table name."""
POSTERIOR_TABLES = ("posterior", "posterior_subjects")

_OMIT_IF_NONE = Field(exclude_if=lambda value: value is None)

type MethodsText = dict[str, Any]
"""The `text` and `references` that `Component.account` returns."""


class Record(BaseModel):
    """Base class of the objects in `run.json`."""

    model_config = ConfigDict(defer_build=True)


class ModelRecord(Record):
    """One fitted model."""

    family: str
    parameters: list[str]
    baseline: bool
    columns: list[str] = []
    """The extra data columns that the model reads."""
    source: str | None
    """The digest of the model's code, or None if edits cannot be detected."""
    key: str
    """The cache key of the fit, which changes with the data, code, settings and seed."""
    search: Annotated[Literal["start", "added"] | None, _OMIT_IF_NONE] = None
    """`start` if the fit tried nuisance terms on this model's family, and `added` for a variant that this added."""
    failure: Annotated[str | None, _OMIT_IF_NONE] = None


class ObservationRecord(Record):
    """The number and the digest of one subject's scored observations."""

    count: int
    hash: str


class DataRecord(Record):
    """The dataset that was fitted. The trials themselves are in `data.parquet`."""

    hash: str
    files: list[str]
    notes: list[str]
    outcomes: tuple[list[str], bool] | None = None
    observations: dict[str, ObservationRecord]
    covariates: dict[str, dict[str, Any]]
    group: str | None
    log_chance: float | None = None
    holds_out: bool

    @property
    def outcome_spec(self) -> OutcomeSpec:
        """The outcomes that the models scored."""
        if self.outcomes is None:
            return OutcomeSpec()
        names, together = self.outcomes
        return OutcomeSpec(tuple(names), together)


class MethodsRecord(Record):
    """Each component's part of the report's methods paragraph."""

    task: MethodsText
    models: list[MethodsText]
    fitter: MethodsText | None


class AnalysisRecord(Record):
    """The latest run of one analysis. One of `tables`, `skipped` and `failed` is set."""

    settings: dict[str, Any]
    models: list[str]
    seed: int
    title: str
    caption: str
    tables: Annotated[list[str] | None, _OMIT_IF_NONE] = None
    skipped: Annotated[str | None, _OMIT_IF_NONE] = None
    failed: Annotated[str | None, _OMIT_IF_NONE] = None


class PosteriorRecord(Record):
    """One model's MCMC run."""

    file: str
    seed: int
    settings: dict[str, Any]
    draws: tuple[int, int]
    """The number of chains, and the number of draws in each."""


class RunManifest(Record):
    """How the tables of a result directory were produced, and which files belong to it."""

    format_version: int = FORMAT_VERSION
    fitted_in_format: int = FORMAT_VERSION
    """The format version that `settings` were saved in. `Component.migrate_settings` receives it."""
    complete: bool = False
    versions: dict[str, str]
    task: str
    fitter: str | None
    """None in a directory that `describe` wrote."""
    seed: int
    settings: dict[str, Any]
    default_overrides: dict[str, Any] = {}
    """Settings that turn off what was added since the directory's first fit. They are the defaults of later fits."""
    data: DataRecord
    methods: MethodsRecord
    tables: list[str] = []
    table_titles: dict[str, str] = {}
    columns: dict[str, dict[str, str]] = {}
    """Column types, by table name and column name."""
    models: dict[str, ModelRecord] = {}
    hashes: dict[str, str] = {}
    """Content digests, by file name."""
    analyses: dict[str, AnalysisRecord] = {}
    posterior: dict[str, PosteriorRecord] = {}
    derived: list[str] = []
    """Files that were computed from the tables, and are deleted when the tables change."""

    def get_table_title(self, name: str) -> str:
        return self.table_titles.get(name, name.capitalize())

    def to_json(self) -> str:
        """Return the text of `run.json`."""
        return json.dumps(self.model_dump(), indent=1)


def build_manifest(dataset: Dataset, models: Sequence[Model], fitter: Fitter | None, seed: int) -> RunManifest:
    """Return the manifest of a study that has no results yet. `fitter` is None for `describe`."""
    task = dataset.task
    observations = {
        subject.id: ObservationRecord(count=subject.n_observations, hash=subject.digest())
        for subject in dataset.subjects
    }
    data = DataRecord(
        hash=dataset.digest,
        files=[file.name for file in dataset.files],
        notes=dataset.account,
        outcomes=(list(task.outcomes.names), task.outcomes.together),
        observations=observations,
        covariates=dataset.covariates,
        group=dataset.group,
        log_chance=_compute_log_chance(dataset),
        holds_out=dataset.subjects[0].holds_out,
    )
    methods = MethodsRecord(
        task=task.account(),
        models=drop_duplicate_texts([model.account() for model in models]),
        fitter=fitter.account() if fitter else None,
    )
    return RunManifest(
        versions=_get_package_versions(),
        task=task.name,
        fitter=fitter.name if fitter else None,
        seed=int(seed),
        settings=dump_settings([task, *filter(None, [fitter]), *models]),
        data=data,
        methods=methods,
        table_titles=dict(fitter.table_titles) if fitter else {},
    )


def _compute_log_chance(dataset: Dataset) -> float | None:
    """Return the log likelihood of random responses, or None if the scored outcomes have no chance level."""
    values = [subject.log_chance for subject in dataset.subjects]
    return None if None in values else sum(filter(None, values), 0.0)


def drop_duplicate_texts(methods: Sequence[MethodsText]) -> list[MethodsText]:
    """Return `methods` with one entry for each distinct `text`, in order of first occurrence."""
    return list({entry["text"]: entry for entry in methods}.values())


@cache
def _get_package_versions() -> dict[str, str]:
    packages = ("trialwise", "numpy", "scipy", "numba", "pandas", "nlopt", "numdifftools")
    return {"python": platform.python_version(), **{name: version(name) for name in packages if find_spec(name)}}
