"""Masking of assignments and stores under a condition that depends on a parameter."""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import numpy as np

from trialwise.loop_models.tracing.traced_values import (
    TracedValue,
    TracingError,
    apply_elementwise,
    negate_condition,
    select_where,
)
from trialwise.loop_models.tracing.trial_axis import TrialArray, TrialAxisValue

UNSET = TrialAxisValue()
"""The value of a variable that is unbound. It supports no operation."""


class GuardedDefaultDict(defaultdict[Any, Any]):
    """A `defaultdict` that ends the trace if a read adds a key while any of `conditions` is open."""

    def __init__(self, conditions: list[TracedValue], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.conditions = conditions

    def __missing__(self, key: Any) -> Any:
        if self.conditions:
            raise TracingError("a parameter decides whether a defaultdict gains a key")
        return super().__missing__(key)


class Branch:
    """An `if` whose condition depends on a parameter. Both arms start from the same variable values."""

    def __init__(self, tracer: Any, condition: TracedValue) -> None:
        self.tracer = tracer
        self.condition = condition

    def start_if(self, variables: dict[str, Any], names: tuple[str, ...], exits: bool) -> None:
        if exits:
            raise TracingError("a parameter decides whether to leave a loop or a function from within a loop")
        self.names = names
        self.saved = [variables.get(name, UNSET) for name in names]
        self.tracer.add_condition(self.condition)

    def start_else(self, variables: dict[str, Any]) -> list[Any]:
        self.tracer.conditions.pop()
        self.tracer.add_condition(negate_condition(self.condition))
        before = self.saved
        self.saved = [variables.get(name, UNSET) for name in self.names]
        return before

    def merge_arms(self, variables: dict[str, Any]) -> list[Any]:
        self.tracer.conditions.pop()
        pairs = zip(self.saved, (variables.get(name, UNSET) for name in self.names), strict=True)
        merged = []
        for if_true, if_false in pairs:
            if if_true is UNSET:
                merged.append(if_false)
            elif if_false is UNSET:
                merged.append(if_true)
            else:
                merged.append(select_where(self.condition, if_true, if_false))
        return merged


class MaskedStoreProxy:
    """A proxy for a container or object whose stores take effect only where `condition` holds."""

    target: Any
    condition: TracedValue

    def __init__(self, target: Any, condition: TracedValue) -> None:
        vars(self).update(target=target, condition=condition)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(self.target) not in (np.ndarray, TrialArray, list, dict, GuardedDefaultDict):
            raise TracingError(f"a {type(self.target).__name__} is changed under a condition on a parameter")
        old = self.target[key]
        if type(old) is np.ndarray and type(self.target) in (np.ndarray, TrialArray):
            value = np.broadcast_to(np.asarray(value, dtype=object), old.shape)
            self.target[key] = apply_elementwise(select_where, self.condition, value, old)
        elif type(key) is slice:
            self.target[key] = [select_where(self.condition, *pair) for pair in zip(value, old, strict=True)]
        else:
            self.target[key] = select_where(self.condition, value, old)

    def __setattr__(self, name: str, value: Any) -> None:
        target_type = type(self.target)
        has_plain_attributes = target_type is SimpleNamespace or target_type.__setattr__ is object.__setattr__
        if not has_plain_attributes or isinstance(getattr(target_type, name, None), property):
            raise TracingError(f"the setter of {name} is called under a condition on a parameter")
        setattr(self.target, name, select_where(self.condition, value, getattr(self.target, name)))
