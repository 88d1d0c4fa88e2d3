"""Symbolic values for tracing a single trial: the trial count, the trial index, and arrays over the trials.

They support only operations whose result on one trial depends on no other trial. Any other operation raises.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from trialwise.loop_models.tracing.traced_values import TracedValue, TracingError


class TrialAxisValue:
    """A value that stands for all trials or any trial. This base class supports no operation."""

    __array_ufunc__ = None

    def reject_operation(self, *_: Any, **__: Any) -> NoReturn:
        raise TracingError("the loop uses the trial number, the trial count or another trial's entry")

    __bool__ = __index__ = __float__ = __hash__ = __len__ = __array__ = __str__ = __format__ = reject_operation
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = reject_operation


class TrialCount(TrialAxisValue):
    def __rmul__(self, items: Any) -> TrialArray:
        """Return the value of `[number] * n_trials`."""
        if type(items) is not list or len(items) != 1 or not _is_scalar(items[0]):
            self.reject_operation()
        return TrialArray.from_item(items[0], is_list=True)


TRIAL_COUNT = TrialCount()


class TrialIndex(TrialAxisValue):
    """The index of the current trial, of which only equality to 0 is known."""

    def __init__(self, is_first: bool) -> None:
        self.is_first = is_first

    def _is_equal(self, other: Any, supported_value: int) -> bool:
        """Return whether the index is 0, if `other` is the `supported_value` of the calling comparison."""
        if type(other) is not int or other != supported_value:
            self.reject_operation()
        return self.is_first

    def __eq__(self, other: Any) -> bool:  # type: ignore[override]
        return self._is_equal(other, 0)

    def __ne__(self, other: Any) -> bool:  # type: ignore[override]
        return not self._is_equal(other, 0)

    def __gt__(self, other: Any) -> bool:  # type: ignore[override]
        return not self._is_equal(other, 0)

    def __ge__(self, other: Any) -> bool:  # type: ignore[override]
        return not self._is_equal(other, 1)

    def __bool__(self) -> bool:  # type: ignore[override]
        return not self.is_first


class TrialSequence(TrialAxisValue):
    """An iterable with an item per trial. `build_item` maps the `TrialIndex` to that item."""

    def __init__(self, build_item: Callable[[TrialIndex], Any]) -> None:
        self.build_item = build_item


class TrialArray(TrialAxisValue):
    """An array or list whose dimension `axis` runs over the trials. `values` is the current trial's slice."""

    def __init__(self, values: np.ndarray, axis: int = 0, is_list: bool = False) -> None:
        self.values = values
        self.axis = axis
        self.is_list = is_list

    @classmethod
    def from_item(cls, item: Any, is_list: bool = False) -> TrialArray:
        if not _is_scalar(item):
            raise TracingError(f"a list over the trials holds a {type(item).__name__}")
        values = np.empty((), item.dtype if isinstance(item, np.integer | np.bool_) and not is_list else object)
        values[()] = item
        return cls(values, 0, is_list)

    @property
    def shape(self) -> tuple[Any, ...]:
        return (*self.values.shape[: self.axis], TRIAL_COUNT, *self.values.shape[self.axis :])

    @property
    def size(self) -> TrialCount:
        return self.reject_operation() if self.values.ndim else TRIAL_COUNT

    def tolist(self) -> TrialArray:
        item = self.values[()]
        if type(item) is TracedValue:
            return TrialArray.from_item(TracedValue(item.records, item.index, False, item.is_condition), is_list=True)
        return TrialArray.from_item(item.item() if isinstance(item, np.generic) else item, is_list=True)

    def build_item(self, index: TrialIndex) -> Any:
        return self.reject_operation() if self.axis else self[index]

    def _remove_trial_index(self, key: Any) -> tuple[Any, ...]:
        parts = key if type(key) is tuple else (key,)
        if len(parts) <= self.axis or type(parts[self.axis]) is not TrialIndex:
            self.reject_operation()
        other_parts = parts[: self.axis] + parts[self.axis + 1 :]
        if not all(isinstance(part, int | np.integer | slice) for part in other_parts):
            self.reject_operation()
        return other_parts

    def __getitem__(self, key: Any) -> Any:
        if self.axis and isinstance(key, int | np.integer):
            return TrialArray(self.values[key, ...], self.axis - 1)
        index = self._remove_trial_index(key)
        return self.values[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self.is_list and self.values.dtype == object and _is_scalar(value):
            value = value * np.float64(1)
        self.values[self._remove_trial_index(key)] = value

    def __iter__(self) -> Iterator[TrialArray]:
        return (self[row] for row in range(len(self.values))) if self.axis else self.reject_operation()

    def __neg__(self) -> TrialArray:
        return map_trial_arrays(operator.neg, self)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, TracedValue | int | float | np.number | np.bool_)


def map_trial_arrays(function: Callable[..., Any], *operands: Any) -> TrialArray:
    """Apply the elementwise `function` to scalars and to `TrialArray` operands of one shape."""
    arrays = [operand for operand in operands if type(operand) is TrialArray]
    layouts = {(array.axis, array.values.shape, array.is_list) for array in arrays}
    if len(layouts) > 1 or arrays[0].is_list or len(arrays) + sum(map(_is_scalar, operands)) < len(operands):
        arrays[0].reject_operation()
    result = function(*(operand.values[()] if type(operand) is TrialArray else operand for operand in operands))
    return TrialArray(result, arrays[0].axis) if type(result) is np.ndarray else TrialArray.from_item(result)


def _define_operator(name: str, has_reflection: bool) -> None:
    function = getattr(operator, name)
    setattr(TrialArray, f"__{name}__", lambda self, other: map_trial_arrays(function, self, other))
    if has_reflection:
        setattr(TrialArray, f"__r{name}__", lambda self, other: map_trial_arrays(function, other, self))


for _name in ("add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"):
    _define_operator(_name, has_reflection=len(_name) > 2)


def allocate_trial_array(
    constructor: Any, override: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> TrialArray | None:
    """Return the result of the NumPy `constructor` if it has a trial axis, using its `override`. Otherwise None."""
    first, *others = arguments
    if type(first) is TrialArray:
        if others or options or not (first.is_list or constructor is np.array):
            first.reject_operation()
        return TrialArray(first.values.copy(), first.axis)
    shape = first if type(first) in (tuple, list) else (first,)
    axes = [axis for axis, length in enumerate(shape) if length is TRIAL_COUNT]
    if len(axes) != 1 or constructor not in (np.zeros, np.ones, np.full):
        return None
    if constructor is np.full and not _is_scalar(others[0] if others else options["fill_value"]):
        TRIAL_COUNT.reject_operation()
    return TrialArray(override((*shape[: axes[0]], *shape[axes[0] + 1 :]), *others, **options), axes[0])


def _get_length(value: Any) -> Any:
    return value.shape[0] if type(value) is TrialArray else len(value)


def _build_range(*bounds: Any) -> Any:
    if bounds[-1] is TRIAL_COUNT and bounds[:-1] in ((), (0,)):
        return TrialSequence(lambda index: index)
    return range(*bounds)


def _is_trial_sequence(value: Any) -> bool:
    return type(value) is TrialSequence or (type(value) is TrialArray and not value.axis)


def _enumerate_items(iterable: Any, start: int = 0) -> Any:
    if _is_trial_sequence(iterable) and start == 0:
        return TrialSequence(lambda index: (index, iterable.build_item(index)))
    return enumerate(iterable, start)


def _zip_items(*iterables: Any, strict: bool = False) -> Any:
    if iterables and all(map(_is_trial_sequence, iterables)):
        return TrialSequence(lambda index: tuple(iterable.build_item(index) for iterable in iterables))
    return zip(*iterables, strict=strict)


SEQUENCE_OVERRIDES: dict[Any, Callable[..., Any]] = {
    len: _get_length,
    range: _build_range,
    enumerate: _enumerate_items,
    zip: _zip_items,
}
