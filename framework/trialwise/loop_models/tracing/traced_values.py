"""Values that depend on the parameters and record the operations applied to them."""

import math
import operator
from array import array
from collections.abc import Callable
from itertools import chain
from typing import Any, NoReturn

import numpy as np

from trialwise.compiled import tape
from trialwise.compiled.tape import ADD, COPY, MULTIPLY, SUBTRACT
from trialwise.compiled.tape_assembly import assemble_segment
from trialwise.util.arrays import Array

_MAX_CACHED_RECORDS = 20_000
_BOOLEAN_TYPES = (bool, np.bool_)


class TracingError(Exception):
    """The loop cannot be batched: a parameter affects its control flow, an index or a shape."""


class Recording(dict[tuple[Any, ...], int]):
    """The operations of one traced run. It maps recent records to their indices, so that repeated ones are merged."""

    def __init__(self) -> None:
        self.code = array("i")
        self.constants = array("d")
        self.flushed_count = 0
        self.conditions: list[TracedValue] = []
        """For each open arm, outermost first: its condition combined with those of the enclosing arms."""
        self.frozen: dict[int, Any] = {}
        """By `id`, the containers whose mutation ends the trace."""

    def __missing__(self, record: tuple[Any, ...]) -> int:
        if len(self) >= _MAX_CACHED_RECORDS:
            self._flush_records()
        index = self[record] = self.flushed_count + len(self)
        return index

    def _flush_records(self) -> None:
        records = np.fromiter(chain.from_iterable(self), float, 6 * len(self)).reshape(-1, 6)
        code = np.full((len(self), 5), -1, np.int32)
        code[:, :4] = records[:, :4]
        self.code.frombytes(code.tobytes())
        self.constants.frombytes(records[:, 4:].tobytes())
        self.flushed_count += len(self)
        self.clear()

    def assemble_code(self) -> tuple[Array, Array, int]:
        """Return the result of `assemble_segment` for all records. The recording cannot be used afterwards."""
        self._flush_records()
        code = np.frombuffer(self.code, np.int32).reshape(-1, 5)
        return assemble_segment(code, np.frombuffer(self.constants).reshape(-1, 2))

    def get_index(self, value: Any) -> int:
        """Return the record index of a traced value or a number."""
        if type(value) is TracedValue:
            return value.index
        if not isinstance(value, int | float | np.number | np.bool_):
            raise TracingError(f"a {type(value).__name__} is used where a number that depends on a parameter is needed")
        return self[tape.CONSTANT, -1, -1, -1, 1.0, float(value)]

    def as_traced(self, value: Any) -> TracedValue:
        return value if type(value) is TracedValue else TracedValue(self, self.get_index(value), is_numpy(value))

    def record_input(self, operation: int, position: int, is_numpy: bool) -> TracedValue:
        """Return the `PARAMETER`, `DATA` or `REGISTER` value at `position`."""
        value = TracedValue(self, self[operation, -1, -1, -1, 1.0, position], is_numpy)
        value.is_finite = operation == tape.DATA
        return value

    def record_operation(self, operation: int, *operands: Any, is_condition: bool = False) -> TracedValue:
        a, b, c = (*map(self.get_index, operands), -1, -1)[:3]
        return TracedValue(self, self[operation, a, b, c, 1.0, 0.0], all(map(is_numpy, operands)), is_condition)

    def record_effect(self, operation: int, value: Any, scale: float, shift: float, mask: int = -1) -> None:
        """Record a `GUARD`, `STORE` or output operation on `value`."""
        self.__getitem__((operation, self.get_index(value), mask, -1, scale, shift))

    def record_guard(self, value: Any, lower: float, upper: float) -> None:
        """Leave a vector to Python if it reaches this point with `value` from `lower` to `upper`."""
        self.record_effect(tape.GUARD, value, lower, upper, self.conditions[-1].index if self.conditions else -1)

    def freeze_container(self, container: Any) -> None:
        owner = get_owner(container)
        self.frozen[id(owner)] = owner


def get_owner(value: Any) -> Any:
    """Return the array that owns the memory of the view `value`, or else `value`."""
    return value.base if type(value) is np.ndarray and type(value.base) is np.ndarray else value


def is_numpy(value: Any) -> bool:
    """Return whether `value` is certainly a NumPy scalar, whose arithmetic raises no exception."""
    return value.is_numpy if type(value) is TracedValue else isinstance(value, np.generic)


def is_boolean(value: Any) -> bool:
    return value.is_condition if type(value) is TracedValue else type(value) in _BOOLEAN_TYPES


def apply_elementwise(function: Callable[..., Any], *values: Any) -> Any:
    result = np.frompyfunc(function, len(values), 1)(*(np.asarray(value, dtype=object) for value in values))
    is_mask = type(result) is np.ndarray and result.size and all(type(item) in _BOOLEAN_TYPES for item in result.flat)
    return result.astype(bool) if is_mask else result


def _broadcast_over_arrays(method: Callable[[TracedValue, Any], Any]) -> Callable[[TracedValue, Any], Any]:
    return lambda self, other: (
        apply_elementwise(method, self, other) if type(other) is np.ndarray else method(self, other)
    )


class TracedValue:
    """A scalar that differs between parameter vectors. A condition has the values 1 and 0."""

    __slots__ = ("index", "is_condition", "is_finite", "is_numpy", "records")
    __array_ufunc__ = None  # Makes NumPy's operators defer to the reflected methods below.
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, records: Recording, index: int, is_numpy: bool, is_condition: bool = False) -> None:
        self.records = records
        self.index = index
        self.is_numpy = is_numpy
        self.is_condition = is_condition
        self.is_finite = False

    def __deepcopy__(self, _: Any) -> TracedValue:
        return self

    def _apply_affine(self, scale: Any, shift: Any, other: Any = None) -> Any:
        """Return `self * scale + shift`. `other` is the operand that `scale` or `shift` was derived from."""
        if type(other) is np.ndarray:
            return apply_elementwise(lambda a, b: self._apply_affine(a, b, np.float64(0)), scale, shift)
        if type(scale) is TracedValue or type(shift) is TracedValue:
            return self * scale + shift
        if not isinstance(other, int | float | np.generic | None):
            return NotImplemented
        is_identity = scale == 1 and shift == 0
        index = self.index if is_identity else self.records[COPY, self.index, -1, -1, float(scale), float(shift)]
        return TracedValue(self.records, index, self.is_numpy or isinstance(other, np.generic))

    def _apply_binary(self, operation: int, other: TracedValue) -> TracedValue:
        index = self.records[operation, self.index, other.index, -1, 1.0, 0.0]
        return TracedValue(self.records, index, self.is_numpy or other.is_numpy)

    def _reject_boolean_pair(self, other: Any) -> None:
        if is_boolean(other) or (type(other) is np.ndarray and any(map(is_boolean, other.flat))):
            raise TracingError("two booleans are added or subtracted, which Python and NumPy define differently")

    def __add__(self, other: Any) -> Any:
        if self.is_condition:
            self._reject_boolean_pair(other)
        return self._apply_binary(ADD, other) if type(other) is TracedValue else self._apply_affine(1, other, other)

    def __sub__(self, other: Any) -> Any:
        if self.is_condition:
            self._reject_boolean_pair(other)
        if type(other) is TracedValue:
            return self._apply_binary(SUBTRACT, other)
        return self._apply_affine(1, -1.0 * other, other)

    def __mul__(self, other: Any) -> Any:
        if self.is_condition and is_boolean(other):
            return self & other
        if type(other) is TracedValue:
            return self._apply_binary(MULTIPLY, other)
        return self._apply_affine(other, 0, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Any) -> Any:
        if self.is_condition:
            self._reject_boolean_pair(other)
        return self._apply_affine(-1, other, other)

    def __neg__(self) -> Any:
        return self._apply_affine(-1, 0)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self.records.record_operation(tape.MAXIMUM, self, -self)

    @_broadcast_over_arrays
    def __truediv__(self, other: Any) -> Any:
        if type(other) is not TracedValue and other != 0:
            return self * (1 / other)
        if not (self.is_numpy or is_numpy(other)):
            self.records.record_guard(other, 0.0, 0.0)
        return self._apply_binary(tape.DIVIDE, self.records.as_traced(other))

    @_broadcast_over_arrays
    def __rtruediv__(self, other: Any) -> Any:
        if type(other) is TracedValue:
            return other / self
        has_numpy_operand = self.is_numpy or is_numpy(other)
        if not has_numpy_operand:
            self.records.record_guard(self, 0.0, 0.0)
        index = self.records[tape.RECIPROCAL, self.index, -1, -1, float(other), 0.0]
        return TracedValue(self.records, index, has_numpy_operand)

    @_broadcast_over_arrays
    def __pow__(self, power: Any) -> Any:
        if type(power) is not TracedValue and float(power).is_integer():
            if power < 0:
                return 1 / self**-power
            half = self ** (power // 2) if power > 1 else 1.0
            return half * half * (self if power % 2 else 1.0)
        if type(power) is not TracedValue and power == 0.5:
            return self.records.record_operation(tape.SQRT, self)
        return select_where(
            power == 0,
            1.0,
            self.records.record_operation(tape.EXP, power * self.records.record_operation(tape.LOG, self)),
        )

    @_broadcast_over_arrays
    def __rpow__(self, base: Any) -> Any:
        if type(base) is not TracedValue and base > 0:
            return self.records.record_operation(tape.EXP, self * math.log(base))
        return self.records.as_traced(base) ** self

    @_broadcast_over_arrays
    def __lt__(self, other: Any) -> Any:
        return self.records.record_operation(tape.LESS, self, other, is_condition=True)

    @_broadcast_over_arrays
    def __le__(self, other: Any) -> Any:
        return self.records.record_operation(tape.NOT_MORE, self, other, is_condition=True)

    @_broadcast_over_arrays
    def __gt__(self, other: Any) -> Any:
        return self.records.as_traced(other) < self

    @_broadcast_over_arrays
    def __ge__(self, other: Any) -> Any:
        return self.records.as_traced(other) <= self

    def __eq__(self, other: Any) -> Any:
        return operator.and_(self <= other, self >= other)

    def __ne__(self, other: Any) -> Any:
        return apply_elementwise(negate_condition, self == other)

    @_broadcast_over_arrays
    def __and__(self, other: Any) -> Any:
        return select_where(_require_boolean(self), _require_boolean(other), False)

    @_broadcast_over_arrays
    def __or__(self, other: Any) -> Any:
        return select_where(_require_boolean(self), True, _require_boolean(other))

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Any:
        if not (self.is_condition and self.is_numpy):
            raise TracingError("~ is applied to a value that may be a Python bool or int: use `not`")
        return negate_condition(self)

    def _reject_conversion(self, *_: Any) -> NoReturn:
        raise TracingError("a value that depends on a parameter is used as an index, an integer or a plain number")

    __index__ = __int__ = __float__ = __round__ = _reject_conversion

    def __bool__(self) -> NoReturn:
        raise TracingError("a parameter decides how long a loop runs, or a condition that is not an `if`")


def _require_boolean(value: Any) -> Any:
    if not is_boolean(value):
        raise TracingError("a bitwise operator is applied to a number that depends on a parameter")
    return value


def negate_condition(value: Any) -> Any:
    """Return `not value`."""
    if type(value) is not TracedValue:
        return not value
    negation = 1 - to_condition(value)
    negation.is_condition = True
    return negation


def to_numpy_scalar(value: Any) -> Any:
    """Return `value` as an element of a NumPy array."""
    if type(value) is TracedValue:
        return value if value.is_numpy else TracedValue(value.records, value.index, True, value.is_condition)
    return np.bool_(value) if type(value) is bool else np.float64(value) if type(value) is float else value


def to_condition(value: Any) -> Any:
    """Return the truth value of `value`: a bool, or a traced condition if `value` depends on a parameter."""
    if type(value) is not TracedValue:
        return bool(value)
    return value if value.is_condition else value != 0


def select_where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false`, for scalars, arrays, lists and tuples."""
    condition = to_condition(condition)
    if type(condition) is not TracedValue:
        return if_true if condition else if_false
    if if_true is if_false:
        return if_true
    if type(if_true) in (np.ndarray, list, tuple) or type(if_false) in (np.ndarray, list, tuple):
        return _select_container(condition, if_true, if_false)
    if type(if_true) is type(if_false) and isinstance(if_true, int | float | str | np.generic) and if_true == if_false:
        return if_true
    has_boolean_arms = is_boolean(if_true) and is_boolean(if_false)
    result = condition.records.record_operation(
        tape.SELECT, condition, if_true, if_false, is_condition=has_boolean_arms
    )
    result.is_numpy = is_numpy(if_true) and is_numpy(if_false)
    return result


def _select_container(condition: TracedValue, if_true: Any, if_false: Any) -> Any:
    """Merge two containers into a new one. It aliases neither, so a later mutation of any of them ends the trace."""
    is_array = type(if_true) is np.ndarray
    if type(if_true) is not type(if_false) or (
        if_true.shape != if_false.shape if is_array else len(if_true) != len(if_false)
    ):
        raise TracingError("a parameter decides the type or shape of a container")
    if is_array:
        merged = apply_elementwise(select_where, condition, if_true, if_false)
    else:
        merged = type(if_true)(select_where(condition, *pair) for pair in zip(if_true, if_false, strict=True))
    for container in (if_true, if_false, merged):
        condition.records.freeze_container(container)
    return merged
