"""Parameters, and the transforms between their natural and unconstrained scales."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trialwise.util.arrays import Array

type Prior = Callable[[Array], Array]
"""A prior, given as the map from standard normal vectors (one per row) to natural parameter vectors."""

_MAX_EXPONENT = 300.0  # The transforms saturate well below this value; `exp` overflows at about 710.
_MAX_SINGLE_EXPONENT = 40.0


@dataclass(frozen=True)
class Parameter:
    """A named parameter with a range, and a default Gaussian prior (`mean`, `sd`) on the unconstrained scale.

    The range sets the transform: none, log, or scaled logit. `tied_to` or `off` makes the parameter
    optional: in variants where it is not free, it copies the named parameter or takes that value.
    `limits` are the values that the model can be evaluated at, if wider than the range it is fitted in.
    The prior of the group's SD is half-normal with the scale `sd_scale` times `sd`.

    `upper_from` names a scalar field of a subject's trials, such as `fastest_rt`, that replaces `upper` in a
    fit. The group's prior is then on the logit of the proportion of each subject's range.
    """

    name: str
    lower: float = -math.inf
    upper: float = math.inf
    mean: float = 0.0
    sd: float = 2.0
    tied_to: str | None = None
    off: float | None = None
    limits: tuple[float, float] | None = None
    sd_scale: float = 1.0
    upper_from: str | None = None

    def __post_init__(self) -> None:
        if not (self.lower < self.upper and self.sd > 0 and self.sd_scale > 0):
            raise ValueError(f"parameter {self.name!r} requires lower < upper, sd > 0 and sd_scale > 0")
        if self.upper_from and not math.isfinite(self.upper - self.lower):
            raise ValueError(f"parameter {self.name!r} sets upper_from, so lower and upper must be finite")
        if self.tied_to is not None and self.off is not None:
            raise ValueError(f"parameter {self.name!r} sets both tied_to and off; at most one is allowed")

    @property
    def optional(self) -> bool:
        return self.tied_to is not None or self.off is not None

    def natural(self, x: Array) -> Array:
        """Transform `x` from the unconstrained scale to the parameter's range.

        Args:
            x: Values on the unconstrained scale.

        Returns:
            Values on the natural scale.
        """
        max_exponent = _MAX_SINGLE_EXPONENT if np.result_type(x) == np.float32 else _MAX_EXPONENT
        if self.upper == math.inf:
            return x if self.lower == -math.inf else self.lower + np.exp(np.minimum(x, max_exponent))
        gap = np.exp(np.minimum(-x, max_exponent))
        if self.lower == -math.inf:
            return self.upper - gap
        return self.lower + (self.upper - self.lower) / (1 + gap)

    def real(self, value: Array) -> Array:
        """Transform `value` from the parameter's range to the unconstrained scale.

        Args:
            value: Values on the natural scale.

        Returns:
            Values on the unconstrained scale.
        """
        if self.lower == -math.inf and self.upper == math.inf:
            return value
        tiny = math.exp(-_MAX_EXPONENT)
        above = np.log(np.maximum(value - self.lower, tiny)) if self.lower > -math.inf else 0.0
        below = np.log(np.maximum(self.upper - value, tiny)) if self.upper < math.inf else 0.0
        return np.asarray(above - below)


def to_natural(parameters: Sequence[Parameter], points: Array) -> Array:
    """Transform `points` from the unconstrained to the natural scale. The last axis runs over `parameters`.

    Each parameter's values are contiguous in memory, which is the layout that the kernels read.

    Args:
        parameters: The parameters, in the order of a vector's entries.
        points: The points.

    Returns:
        An array of the same shape, in single precision if `points` is.
    """
    natural = np.empty((len(parameters), *points.shape[:-1]), np.float32 if points.dtype == np.float32 else float)
    for index, parameter in enumerate(parameters):
        natural[index] = parameter.natural(points[..., index])
    return natural.transpose(*range(1, points.ndim), 0)


def default_prior(parameters: Sequence[Parameter]) -> Prior:
    """Return the independent Gaussian prior that the `mean` and `sd` of `parameters` declare.

    Args:
        parameters: The parameters, in the order of a vector's entries.

    Returns:
        A map from standard normal vectors to natural ones.
    """
    mean, sd = np.array([(parameter.mean, parameter.sd) for parameter in parameters]).reshape(-1, 2).T
    return lambda z: to_natural(parameters, mean + sd * z)
