"""Typed settings. Each component declares its fields, and reads them from one flat KEY=VALUE mapping."""

import copy
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from trialwise.util.code_digest import compute_code_digest, is_outside_package
from trialwise.util.errors import InputError, unknown
from trialwise.util.hashing import compute_package_digest


class Settings(BaseModel):
    """Base class for a declaration of settings. Every field needs a default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Validate the entries of `values` that this class declares, and ignore the rest."""
        try:
            return cls(**{key: value for key, value in values.items() if key in cls.model_fields})
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            raise InputError(f"Setting {key}={values[key]}: {problem['msg']}.") from None


def split_names(value: Any) -> Any:
    """Split a scalar `value` at commas into a tuple of strings. Return any other value unchanged."""
    if isinstance(value, str | int | float):
        return tuple(part.strip() for part in str(value).split(",") if part.strip())
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(split_names)]
"""A list that may be typed with commas, as in `KEY=1,9,10`."""


class Component:
    """Base class of everything that a plugin registers. A subclass sets `name`, and may override `settings`."""

    name: str
    settings: Any = Settings()

    references: tuple[str, ...] = ()
    covariates_setting: str | None = None
    """For a fitter or a model: the name of its setting, if any, that lists columns of the subjects table."""

    def methods(self) -> str:
        """Return text for a paper's methods section that describes the component with its current settings."""
        return ""

    def account(self) -> dict[str, Any]:
        """Return the `methods` text and the `references` as a JSON-serialisable dict."""
        return {"text": self.methods(), "references": list(self.references)}

    def configured(self, values: Mapping[str, Any]) -> Self:
        """Return a copy whose settings are updated from `values`. Undeclared keys are ignored."""
        component = copy.copy(self)
        component.settings = type(self.settings).pick({**dict(self.settings), **values})
        return component

    def list_settings(self) -> list[Settings]:
        """Return every group of settings that `configured` reads."""
        return [self.settings]

    def migrate_settings(self, saved: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
        """Return the current equivalent of the settings `saved` in a result directory of `format_version`."""
        return saved

    def source_digest(self) -> str:
        """Return a digest of the component's code, which invalidates cached results after an edit."""
        return (
            compute_code_digest(self)
            if is_outside_package(type(self))
            else compute_package_digest(type(self).__module__)
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


def reject_unknown_settings(values: Mapping[str, Any], declarations: Iterable[Settings]) -> None:
    """Raise `InputError` if a key of `values` is not a field of any of `declarations`."""
    declared_keys = sorted(
        {key for settings_class in {type(settings) for settings in declarations} for key in settings_class.model_fields}
    )
    for key in values:
        if key not in declared_keys:
            raise unknown(
                "setting", key, declared_keys, f"The settings that apply here: {', '.join(declared_keys) or 'none'}."
            )


def dump_settings(components: Iterable[Component]) -> dict[str, Any]:
    """Return every setting of `components`, including defaults, as JSON values."""
    groups = (settings for component in components for settings in component.list_settings())
    return {key: value for settings in groups for key, value in settings.model_dump(mode="json").items()}
