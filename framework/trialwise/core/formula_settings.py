"""The settings that every fitter with formulas shares."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trialwise.core.settings import Names, Settings
from trialwise.inference.covariates import split_factors


def _split_formulas(value: Any) -> Any:
    return tuple(part.strip() for part in value.split(";") if part.strip()) if isinstance(value, str) else value


def _quote_column(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


class FormulaSettings(Settings):
    """The settings `formula` and `covariates`."""

    formula: Annotated[tuple[str, ...], BeforeValidator(_split_formulas)] = Field(
        default=(), description="What group means depend on, as in w + k1 ~ group. Separate several with ;."
    )
    covariates: Names = Field(default=(), description="Columns that every group mean depends on: all ~ these.")

    def list_formulas(self, within: str = "") -> tuple[str, ...]:
        """Return `formula`, and one for `covariates` and, without another formula, the crossed factors `within`."""
        crossed = "" if self.formula else " * ".join(map(_quote_column, split_factors(within)))
        terms = list(filter(None, [crossed, *map(_quote_column, self.covariates)]))
        return (*self.formula, f"all ~ {' + '.join(terms)}") if terms else self.formula


class LevelSettings(Settings):
    """How learning passes between within-subject levels."""

    separate_levels: bool = Field(
        default=False, description="Each level of within learns from its own trials only, with nothing carried over."
    )
