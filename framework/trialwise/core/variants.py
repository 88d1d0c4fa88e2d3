"""Factorial families: every way of freeing a model's optional parameters."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product

import numpy as np

from trialwise.core.parameters import Parameter
from trialwise.util.arrays import Array


@dataclass(frozen=True)
class Variant:
    """One member of a family: all of the family's parameters, and those that are free here."""

    family: str
    declared: tuple[Parameter, ...]
    free: tuple[Parameter, ...]

    @property
    def name(self) -> str:
        """The family and its free parameters, as in `Family:a+b`; just the family if it has no options."""
        if not any(parameter.optional for parameter in self.declared):
            return self.family
        return f"{self.family}:{'+'.join(parameter.name for parameter in self.free)}"

    def with_free(self, names: Collection[str]) -> Variant | None:
        """Return the family's variant that frees exactly `names`, or None if it has no such variant."""
        free = tuple(parameter for parameter in self.declared if parameter.name in names)
        is_complete = all(parameter.optional or parameter.name in names for parameter in self.declared)
        return Variant(self.family, self.declared, free) if is_complete and len(free) == len(names) else None

    def expand(self, vectors: Array) -> Array:
        """Expand `vectors` of shape (n, free parameters) to a C-ordered array of shape (declared parameters, n).

        The result is `float32` if `vectors` is, and otherwise `float64`.
        """
        sources, fixed, values = self._sources
        if self.free:
            full = np.ascontiguousarray(vectors.T[sources], dtype=np.float32 if vectors.dtype == np.float32 else float)
        else:
            full = np.empty((len(sources), len(vectors)))
        full[fixed] = values
        return full

    def expand_mask(self, mask: Array) -> Array:
        """Return a mask of the declared parameters that take their values from the free ones in `mask`."""
        without_mask, with_mask = self.expand(np.array([np.zeros(len(mask)), mask])).T
        return without_mask != with_mask

    @cached_property
    def _sources(self) -> tuple[Array, Array, Array]:
        """Each declared parameter's index in `free`, the indices of the fixed parameters, and their values."""
        by_name = {parameter.name: parameter for parameter in self.declared}
        sources = []
        fixed = {}
        for row, parameter in enumerate(self.declared):
            while parameter not in self.free and parameter.tied_to is not None:
                parameter = by_name[parameter.tied_to]
            sources.append(self.free.index(parameter) if parameter in self.free else 0)
            if parameter not in self.free:
                fixed[row] = parameter.off
        return np.array(sources, dtype=int), np.array(list(fixed), dtype=int), np.array(list(fixed.values()))[:, None]


@cache
def repeat_variant(variant: Variant, count: int) -> Variant:
    """Return a variant with `count` copies of the parameters of `variant`, of which all but the first are renamed."""

    def repeat_parameters(parameters: Sequence[Parameter]) -> tuple[Parameter, ...]:
        copies = (
            replace(p, name=f"{p.name}[{index}]", tied_to=p.tied_to and f"{p.tied_to}[{index}]")
            for index in range(1, count)
            for p in parameters
        )
        return (*parameters, *copies)

    return Variant(variant.family, repeat_parameters(variant.declared), repeat_parameters(variant.free))


def variants(family: str, parameters: Sequence[Parameter], never: Sequence[str] = ()) -> list[Variant]:
    """Return all variants of a family, simplest first. Parameters named in `never` stay tied or off.

    Args:
        family: The family's name.
        parameters: All of its parameters, optional or not.
        never: The optional ones that no variant frees.

    Returns:
        The variants.
    """
    names = [parameter.name for parameter in parameters]
    if len(set(names)) < len(names) or (all(parameter.optional for parameter in parameters) and not never):
        raise ValueError(f"{family} requires unique parameter names, and at least one parameter without tied_to or off")
    for position, parameter in enumerate(parameters):
        if parameter.tied_to is not None and parameter.tied_to not in names[:position]:
            raise ValueError(f"{parameter.name!r} is tied to {parameter.tied_to!r}, which must be declared before it")
    choices = [[()] if p.name in never else [(), (p,)] if p.optional else [(p,)] for p in parameters]
    members = [Variant(family, tuple(parameters), sum(chosen, ())) for chosen in product(*choices)]
    return sorted(members, key=lambda variant: len(variant.free))
