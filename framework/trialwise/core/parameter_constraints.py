"""The settings `fixed`, `ranges` and `parameter_priors`, which apply to the parameters of every model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated

from pydantic import AfterValidator, Field

from trialwise.core.parameters import Parameter
from trialwise.core.settings import Names, Settings
from trialwise.core.variants import Variant
from trialwise.util.errors import InputError

_LEVEL_DIGITS = "0123456789"


def _parse_entries(setting: Sequence[str]) -> dict[str, list[float]]:
    """Map each name in entries such as `tau=10:500` to its numbers."""
    pairs = (entry.partition("=")[::2] for entry in setting)
    return {name.strip(): [float(number) for number in numbers.split(":")] for name, numbers in pairs}


def _make_validator(example: str) -> AfterValidator:
    def validate_setting(setting: tuple[str, ...]) -> tuple[str, ...]:
        try:
            entries = _parse_entries(setting)
        except ValueError:
            raise ValueError(f"write each entry like {example}") from None
        if len(entries) < len(setting):
            raise ValueError("name each parameter once")
        for numbers in entries.values():
            if len(numbers) != 1 + example.count(":") or any(map(math.isnan, numbers)):
                raise ValueError(f"write each entry like {example}")
        return setting

    return AfterValidator(validate_setting)


class ParameterConstraints(Settings):
    fixed: Annotated[Names, _make_validator("eta=0.3")] = Field(
        default=(), description="Parameters that are not fitted, as in eta=0.3,lapse=0.05."
    )
    ranges: Annotated[Names, _make_validator("beta=0:20")] = Field(
        default=(), description="Other ranges for parameters, as in beta=0:20,eta=0.1:1."
    )
    parameter_priors: Annotated[Names, _make_validator("eta=0:1.5")] = Field(
        default=(), description="Other default priors, as MEAN:SD on the real line: eta=0:1.5,beta=1:1."
    )

    def describe(self) -> str:
        """Return a sentence for a methods section, or an empty string if nothing is constrained."""
        labels = {
            "fixed": "fixed values",
            "ranges": "ranges",
            "parameter_priors": "default priors (mean:SD on the real line)",
        }
        parts = [f"the {labels[key]} {', '.join(entries)}" for key, entries in self if entries]
        return f"Parameters were given {' and '.join(parts)}." if parts else ""


def list_accepted_names(parameters: Iterable[Parameter], has_levels: bool) -> list[str]:
    """Return the names that select `parameters`, most specific first. With `has_levels`, `tau` selects `tau2`."""
    names = [parameter.name for parameter in parameters]
    return [*names, *(name.rstrip(_LEVEL_DIGITS) for name in names if has_levels)]


@cache
def constrain_variant(variant: Variant, constraints: ParameterConstraints, has_levels: bool = False) -> Variant:
    """Return `variant` with `constraints` applied to its free parameters. A tied parameter follows its source."""
    declared = []
    free = []
    for parameter in variant.declared:
        if parameter in variant.free:
            names = list_accepted_names([parameter], has_levels)
            parameter, is_free = _constrain_parameter(parameter, names, constraints, variant.family)
            if is_free:
                free.append(parameter)
        declared.append(parameter)
    return Variant(variant.family, tuple(declared), tuple(free))


def _constrain_parameter(
    parameter: Parameter, names: list[str], constraints: ParameterConstraints, family: str
) -> tuple[Parameter, bool]:
    """Return `parameter` under the entries of `constraints` for `names`, and whether it is still free."""
    lowest, highest = parameter.limits or (parameter.lower, math.inf if parameter.upper_from else parameter.upper)

    def require(is_valid: bool, key: str, requirement: str) -> None:
        if not is_valid:
            entries = ",".join(getattr(constraints, key))
            raise InputError(f"Setting {key}={entries}: {parameter.name} of {family} needs {requirement}.")

    fixed = _parse_entries(constraints.fixed)
    ranges = _parse_entries(constraints.ranges)
    for name in names:
        if name in fixed:
            [value] = fixed[name]
            require(
                math.isfinite(value) and lowest <= value <= highest, "fixed", f"a value from {lowest:g} to {highest:g}"
            )
            return replace(parameter, off=value, tied_to=None, upper_from=None), False
        if name in ranges:
            lower, upper = ranges[name]
            require(lowest <= lower < upper <= highest, "ranges", f"increasing bounds from {lowest:g} to {highest:g}")
            # The range sets the transform, so the declared mean and SD no longer apply.
            parameter = replace(
                parameter,
                lower=lower,
                upper=upper,
                mean=0.0,
                sd=Parameter.sd,
                limits=(lowest, highest),
                upper_from=None,
            )
            break
    priors = _parse_entries(constraints.parameter_priors)
    if matches := [priors[name] for name in names if name in priors]:
        mean, sd = matches[0]
        require(math.isfinite(mean) and 0 < sd < math.inf, "parameter_priors", "a finite mean and a positive SD")
        parameter = replace(parameter, mean=mean, sd=sd)
    return parameter, True


def require_known_names(constraints: ParameterConstraints, accepted_names: Sequence[str]) -> None:
    """Raise `InputError` if an entry of `constraints` names none of `accepted_names`."""
    for key, entries in constraints:
        for entry, name in zip(entries, _parse_entries(entries), strict=True):
            if name not in accepted_names:
                raise InputError(
                    f"Setting {key}={entry}: no selected model has a free parameter {name!r}. "
                    f"They have {', '.join(dict.fromkeys(accepted_names)) or 'none'}."
                )
