"""The format of a study file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trialwise.util.errors import InputError, unknown

Text = Annotated[str, Field(min_length=1, max_length=4000, pattern=r"^[^\x00]*$")]
OneOrMore = Annotated[
    list[Text],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Name = Annotated[str, Field(max_length=100, pattern=r"^\w[\w.-]*$")]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class FitSection(_Section):
    name: Name
    data: OneOrMore
    models: OneOrMore = []
    fitter: str | None = None
    task: str | None = None
    columns: dict[str, str] = {}
    keep: dict[str, Any] = {}
    exclude: dict[str, Any] = {}
    drop: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    subjects_table: Text | None = None
    group: str | None = None
    formula: OneOrMore = []
    within: OneOrMore = []
    sample: bool | OneOrMore = False
    sample_settings: dict[str, Any] = {}
    analyses: bool | OneOrMore = True
    analysis_settings: dict[str, Any] = {}


class CompareSection(_Section):
    name: Name
    fits: OneOrMore = Field(min_length=1)
    by: str = "marginal"
    families: bool = False
    models: OneOrMore = []
    settings: dict[str, Any] = {}


class CorrelateSection(_Section):
    name: Name
    fits: OneOrMore = Field(min_length=2)
    models: OneOrMore = []


class StudyFile(_Section):
    out: Text = "results"
    seed: int = 0
    plugins: OneOrMore = []
    fit: list[FitSection] = Field(min_length=1)
    compare: list[CompareSection] = []
    correlate: list[CorrelateSection] = []


def read_study_file(path: Path) -> StudyFile:
    """Parse and validate the TOML study file at `path`. Raise `InputError` with every validation error."""
    try:
        study = StudyFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {_format_error(problem)}" for problem in error.errors())) from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a TOML file in UTF-8: {error}") from None
    names = [section.name for section in study.fit]
    directory_names = [*names, *(section.name for section in study.correlate), "comparisons", "report.html"]
    for section_names in (directory_names, [section.name for section in study.compare]):
        folded = [name.casefold() for name in section_names]
        if duplicates := [name for name in section_names if folded.count(name.casefold()) > 1]:
            raise InputError(f"{path}: the name {duplicates[0]!r} is taken. Give each section a unique name.")
    referenced = [
        name for sections in (study.compare, study.correlate) for section in sections for name in section.fits
    ]
    if undefined := [name for name in referenced if name not in names]:
        raise InputError(f"{path}: {unknown('fit', undefined[0], names)}")
    return study


def _format_error(problem: Any) -> str:
    """Return a message for one pydantic error, with the section and key that it concerns."""
    *location, key = problem["loc"]
    prefix = (
        f"in [[{location[0]}]] number {location[1] + 1}: " if len(location) > 1 and isinstance(location[1], int) else ""
    )
    if problem["type"] == "extra_forbidden":
        sections = {"fit": FitSection, "compare": CompareSection, "correlate": CorrelateSection}
        section: Any = sections[location[0]] if location else StudyFile
        return f"{prefix}{unknown('key', key, section.model_fields)}"
    return f"{prefix}{location[2] if len(location) > 2 else key}: {problem['msg']}."
