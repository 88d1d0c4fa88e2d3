"""Overrides of the functions of Python, `math`, NumPy and SciPy that apply while a loop is traced."""

import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import special

from trialwise.compiled import tape
from trialwise.loop_models.tracing.traced_values import (
    TracedValue,
    TracingError,
    apply_elementwise,
    select_where,
    to_condition,
    to_numpy_scalar,
)
from trialwise.loop_models.tracing.trial_axis import (
    SEQUENCE_OVERRIDES,
    TrialArray,
    allocate_trial_array,
    map_trial_arrays,
)

Function = Callable[..., Any]


def _make_unary_recorder(operation: int) -> Function:
    return lambda x: x.records.record_operation(operation, x)


def _select_larger(a: Any, b: Any) -> Any:
    if type(a) is not TracedValue and type(b) is not TracedValue:
        return max(a, b)
    return (a if type(a) is TracedValue else b).records.record_operation(tape.MAXIMUM, a, b)


def _select_smaller(a: Any, b: Any) -> Any:
    return select_where(b < a, b, a)


def _is_nan(x: Any) -> Any:
    return False if type(x) is TracedValue and x.is_finite else x != x


def _make_nan_propagating(pairwise: Function) -> Function:
    """Return NumPy's version of Python's `max` or `min`, which return NaN only if it is the first operand."""
    return lambda a, b: to_numpy_scalar(select_where(_is_nan(b), b, pairwise(a, b)))


def _select_larger_or_nan(a: Any, b: Any) -> Any:
    if type(a) is TracedValue and type(b) is TracedValue:
        return to_numpy_scalar(a.records.record_operation(tape.MAXIMUM_OR_NAN, a, b))
    return _make_nan_propagating(_select_larger)(a, b)


_select_smaller_or_nan = _make_nan_propagating(_select_smaller)

# For each function of `math`, the range of arguments for which it may raise.
_RAISING_RANGES: dict[Any, tuple[float, float]] = {
    **dict.fromkeys((math.exp, math.expm1), (709.0, math.inf)),
    **dict.fromkeys((math.log, math.log2, math.log10, math.lgamma), (-math.inf, 0.0)),
    math.log1p: (-math.inf, -1.0),
    math.sqrt: (-math.inf, -1e-37),
}


def _make_elementwise(plain: Function, traced: Function) -> Function:
    """Return an elementwise function that calls `traced` on a `TracedValue` and `plain` on other numbers."""

    raising_range = _RAISING_RANGES.get(plain)
    returns_numpy = getattr(plain, "__module__", None) != "math"

    def call_override(*values: Any) -> Any:
        kinds = set(map(type, values))
        if TrialArray in kinds:
            return map_trial_arrays(call_override, *values)
        if kinds.isdisjoint((np.ndarray, list, tuple)):
            if TracedValue not in kinds:
                return plain(*values)
            if raising_range and type(values[0]) is TracedValue:
                values[0].records.record_guard(values[0], *raising_range)
            if returns_numpy:
                return to_numpy_scalar(traced(*map(to_numpy_scalar, values)))
            return _to_python_scalar(traced(*values))
        if all(np.asarray(value).dtype != object for value in values):
            return plain(*values)
        return apply_elementwise(call_override, *values)

    return call_override


def _to_python_scalar(value: Any) -> Any:
    return TracedValue(value.records, value.index, False, value.is_condition) if type(value) is TracedValue else value


_exp = _make_elementwise(np.exp, _make_unary_recorder(tape.EXP))
_log = _make_elementwise(np.log, _make_unary_recorder(tape.LOG))
_maximum = _make_elementwise(np.maximum, _select_larger_or_nan)
_minimum = _make_elementwise(np.minimum, _select_smaller_or_nan)


def _compute_log1p(x: Any) -> Any:
    return select_where(abs(x) < 1e-4, x * (1 - x * (1 / 2 - x / 3)), _log(1 + x))


def _compute_expm1(x: Any) -> Any:
    return select_where(abs(x) < 1e-2, x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120)))), _exp(x) - 1)


def _compute_tanh(x: Any) -> Any:
    return select_where(abs(x) < 1e-2, x * (1 - x * x * (1 / 3 - x * x * (2 / 15))), 1 - 2 / (_exp(2 * x) + 1))


def _replace_infinities(x: Any) -> Any:
    return select_where(abs(x) < np.inf, x, select_where(x > 0, sys.float_info.max, -sys.float_info.max))


def _log_add(a: Any, b: Any) -> Any:
    return select_where(a == b, a + math.log(2), _select_larger(a, b) + _compute_log1p(_exp(-abs(a - b))))


def _make_reduction(plain: Function, pairwise: Function) -> Function:
    def call_override(values: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        if np.asarray(values).dtype != object:
            return plain(values, axis=axis, keepdims=keepdims)
        return np.frompyfunc(pairwise, 2, 1, identity=None).reduce(np.asarray(values), axis=axis, keepdims=keepdims)

    return call_override


_reduce_max = _make_reduction(np.max, _select_larger_or_nan)
_reduce_min = _make_reduction(np.min, _select_smaller_or_nan)


def _sum_values(values: Any, *arguments: Any, **options: Any) -> Any:
    """Return `np.sum(values)`, which counts booleans."""
    array = np.asarray(values)
    if array.dtype == object:
        options.setdefault("initial", np.float64(0))
    return array.sum(*arguments, **options)


def _make_builtin_extremum(plain: Function, pairwise: Function) -> Function:
    def call_override(*values: Any, **options: Any) -> Any:
        return plain(*values, **options) if options else reduce(pairwise, values if len(values) > 1 else values[0])

    return call_override


def _log_sum_exp(values: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    terms: Any = np.asarray(_exp(values - _reduce_max(values, axis, keepdims=True)))
    total = terms.sum(axis=axis, keepdims=keepdims)
    return _log(total) + _reduce_max(values, axis, keepdims)


def _compute_softmax(values: Any, axis: int | None = None) -> Any:
    weights = _exp(values - _reduce_max(values, axis, keepdims=True))
    return weights / weights.sum(axis=axis, keepdims=True)


def _clip_values(values: Any, lower: Any = None, upper: Any = None) -> Any:
    values = values if lower is None else _maximum(values, lower)
    return values if upper is None else _minimum(values, upper)


def _make_conversion(plain: type) -> Function:
    def call_override(value: Any = 0) -> Any:
        if type(value) is not TracedValue:
            return plain(value)
        if plain is bool:
            return _to_python_scalar(to_condition(value))
        if plain is int and not value.is_condition:
            return int(value)
        return TracedValue(value.records, value.index, plain is np.float64)

    return call_override


def to_object_array(value: Any) -> Any:
    """Convert `value` to dtype object if it is a newly allocated float array, so that it can hold traced values."""
    if type(value) is not np.ndarray or value.dtype != float or value.base is not None:
        return value
    return np.fromiter(value.flat, object, value.size).reshape(value.shape).copy()


def _make_constructor(plain: Function) -> Function:
    def call_override(*arguments: Any, **options: Any) -> Any:
        if arguments and (trial_array := allocate_trial_array(plain, call_override, arguments, options)) is not None:
            return trial_array
        try:
            array = plain(*arguments, **options)
        except TracingError, TypeError, ValueError:  # A traced value cannot be converted to float.
            if np.dtype(options.get("dtype", int)) != float:
                raise
            array = plain(*arguments, **options | {"dtype": object})
        return array if any(array is argument for argument in arguments) else to_object_array(array)

    return call_override


def _make_like_constructor(value: float) -> Function:
    """Return an override of `zeros_like` or `ones_like`, which would fill an object array with integers."""

    def create_like(like: Any, dtype: Any = None) -> Any:
        if type(like) is TrialArray:
            return TrialArray(create_like(like.values, dtype), like.axis)
        like_dtype = np.asarray(like).dtype
        default_dtype = float if like_dtype.kind == "O" else like_dtype
        return to_object_array(np.full(np.shape(like), value, dtype or default_dtype))

    return create_like


_ELEMENTWISE: dict[tuple[Function, ...], Function] = {
    (np.exp, math.exp): _make_unary_recorder(tape.EXP),
    (np.log, math.log): lambda x, base=None: _log(x) if base is None else _log(x) / _log(base),
    (np.log2, math.log2): lambda x: _log(x) / math.log(2),
    (np.log10, math.log10): lambda x: _log(x) / math.log(10),
    (np.log1p, math.log1p): _compute_log1p,
    (np.expm1, math.expm1): _compute_expm1,
    (np.tanh, math.tanh): _compute_tanh,
    (np.sqrt, math.sqrt): _make_unary_recorder(tape.SQRT),
    (np.sin, math.sin): _make_unary_recorder(tape.SIN),
    (np.cos, math.cos): _make_unary_recorder(tape.COS),
    (np.floor, math.floor): _make_unary_recorder(tape.FLOOR),
    (special.erf, math.erf): _make_unary_recorder(tape.ERF),
    (special.erfc, math.erfc): _make_unary_recorder(tape.ERFC),
    (special.gammaln, math.lgamma): _make_unary_recorder(tape.LGAMMA),
    (special.ndtr,): lambda x: _make_unary_recorder(tape.ERFC)(x * -math.sqrt(0.5)) / 2,
    (special.expit,): lambda x: 1 / (1 + _exp(-x)),
    (special.logit,): lambda x: _log(x / (1 - x)),
    (np.abs, np.fabs, math.fabs): abs,
    (np.square,): lambda x: x * x,
    (np.power, math.pow): operator.pow,
    (np.sign,): lambda x: select_where(x > 0, 1.0, select_where(x < 0, -1.0, x)),
    (np.isnan, math.isnan): _is_nan,
    (np.isfinite, math.isfinite): lambda x: x.is_finite or abs(x) < np.inf,
    (np.nan_to_num,): lambda x: select_where(_is_nan(x), 0.0, _replace_infinities(x)),
    (np.logaddexp,): _log_add,
    (np.maximum,): _select_larger_or_nan,
    (np.minimum,): _select_smaller_or_nan,
}
_where = _make_elementwise(np.where, select_where)
OVERRIDES: dict[Any, Function] = {
    **{plain: _make_elementwise(plain, traced) for originals, traced in _ELEMENTWISE.items() for plain in originals},
    **{plain: _make_conversion(plain) for plain in (bool, int, float, np.float64)},
    **{
        plain: _make_constructor(plain)
        for plain in (np.zeros, np.ones, np.full, np.array, np.asarray, np.eye, np.identity)
    },
    np.empty: _make_constructor(np.zeros),
    np.zeros_like: _make_like_constructor(0),
    np.empty_like: _make_like_constructor(0),
    np.ones_like: _make_like_constructor(1),
    max: _make_builtin_extremum(max, _select_larger),
    min: _make_builtin_extremum(min, _select_smaller),
    np.max: _reduce_max,
    np.amax: _reduce_max,
    np.min: _reduce_min,
    np.amin: _reduce_min,
    np.sum: _sum_values,
    np.clip: _clip_values,
    np.where: lambda *values: _where(*values) if len(values) == 3 else np.where(*values),
    special.logsumexp: _log_sum_exp,
    special.softmax: _compute_softmax,
    **{plain: plain for plain in (abs, sum, reversed, list, tuple, dict)},
    **SEQUENCE_OVERRIDES,
}


def get_method_override(array: np.ndarray, name: str) -> Function | None:
    """Return the override of the method `name`, bound to `array`, or None if the method needs none."""
    if name == "astype":
        return partial(_as_type, array)
    overrides: dict[str, Function] = {"max": _reduce_max, "min": _reduce_min, "clip": _clip_values, "sum": _sum_values}
    return partial(overrides[name], array) if name in overrides else None


def _as_type(array: np.ndarray, dtype: Any) -> Any:
    return array.copy() if array.dtype == object and np.dtype(dtype) == float else to_object_array(array.astype(dtype))
