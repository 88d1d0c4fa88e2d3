"""Priors that follow the coding of a study's two outcomes, so that the evidence does not depend on it.

The declared priors are for the outcomes -1 and 1. A loop subtracts `trials.midpoint` wherever the sign of an outcome
matters, and its parameters keep the units of `trials.reward`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import trialwise as tw
from trialwise.extend import TaskInfo
from trialwise.tasks.one_choice import OneChoiceTrials

STARTING_VALUE = tw.Parameter("q0", sd=1, off=0)
"""`OutcomeUnits` sets its prior mean, and its value when it is not free, to `initial_value`."""


@dataclass(frozen=True)
class OutcomeUnits:
    """A loop's `adapt` function, given the names of the parameters whose units involve those of an outcome."""

    weights: Collection[str] = ()
    """Those that multiply an outcome, such as an inverse temperature."""
    differences: Collection[str] = ()
    """Those that are a difference or an SD of outcomes."""
    values: Collection[str] = ()
    """Those that are the value of an outcome."""

    def __call__(self, parameter: tw.Parameter, task: TaskInfo, trials: OneChoiceTrials) -> tw.Parameter:
        if parameter == STARTING_VALUE:
            return replace(parameter, mean=trials.initial_value, sd=trials.half_range, off=trials.initial_value)
        if parameter.name in self.weights:
            return _scale_prior(parameter, 1 / trials.half_range)
        if parameter.name in self.differences:
            return _scale_prior(parameter, trials.half_range)
        if parameter.name in self.values:
            scaled = _scale_prior(parameter, trials.half_range)
            return replace(scaled, mean=scaled.mean + trials.midpoint)
        return parameter


def _scale_prior(parameter: tw.Parameter, factor: float) -> tw.Parameter:
    """Return `parameter`, which is positive or unbounded, with the prior of `factor` times its value."""
    if parameter.lower == 0:
        return replace(parameter, mean=parameter.mean + math.log(factor))
    return replace(parameter, mean=parameter.mean * factor, sd=parameter.sd * factor)
