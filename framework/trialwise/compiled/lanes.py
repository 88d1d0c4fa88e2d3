"""A numba type for `WIDTH` doubles, or `SINGLE_WIDTH` single-precision floats, that are computed on together.

Left to itself, LLVM vectorises a loop over candidates only when it can prove that no two rows overlap,
and gives up silently. This type states the vectors outright; LLVM maps them to whatever the processor has.
Lanes have the precision of the array that they were loaded from, so numba compiles one kernel for both.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

from trialwise.util.arrays import Array

WIDTH = 16
SINGLE_WIDTH = 32
type Lanes = Any

_CACHE_LINE_BYTES = 64
_INDEX = ir.IntType(32)


class _VectorType(types.Type):
    """numba's type for `width` values of the scalar type `dtype`."""

    def __init__(self, dtype: Any, element: Any, width: int) -> None:
        super().__init__(f"lanes({dtype} x {width})")
        self.width = width
        self.dtype = dtype
        self.llvm_type = ir.VectorType(element, width)

    def broadcast_integer(self, value: int) -> Any:
        """Return an LLVM constant with `value` in every lane, as integers of the width of `dtype`."""
        return ir.VectorType(ir.IntType(self.dtype.bitwidth), self.width)([value] * self.width)


_DOUBLE = _VectorType(types.float64, ir.DoubleType(), WIDTH)
_SINGLE = _VectorType(types.float32, ir.FloatType(), SINGLE_WIDTH)
_MASKS = {lanes: _VectorType(types.boolean, ir.IntType(1), lanes.width) for lanes in (_DOUBLE, _SINGLE)}


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _infer_precision(*operand_types: Any) -> Any:
    """Return the lanes type of the first operand that is lanes, a mask or an array; by default double."""
    for operand_type in operand_types:
        if isinstance(operand_type, _VectorType | types.Array):
            return _SINGLE if operand_type.dtype == types.float32 or operand_type == _MASKS[_SINGLE] else _DOUBLE
    return _DOUBLE


def rows(*shape: int, dtype: DTypeLike = np.float64) -> Array:
    """Allocate a zeroed array of shape (*shape, WIDTH) to `load` from and `store` to, aligned to cache lines.

    Args:
        shape: All of its dimensions but the last.
        dtype: `float64`, or `float32` for a last dimension of `SINGLE_WIDTH`.

    Returns:
        The array.
    """
    width = SINGLE_WIDTH if dtype == np.float32 else WIDTH
    size = math.prod(shape) * width
    memory = np.zeros(size + width, dtype)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES // memory.itemsize
    return memory[start : start + size].reshape(*shape, width)


def _emit_broadcast(context: Any, builder: Any, value_type: Any, value: Any, lanes_type: Any) -> Any:
    """Convert `value`, which is a plain number or already of `lanes_type`, to `lanes_type`."""
    if value_type == lanes_type:
        return value
    if isinstance(value_type, _VectorType):
        raise TypeError(f"{value_type} cannot be combined with {lanes_type}; use splat_like in place of splat")
    number = context.cast(builder, value, value_type, lanes_type.dtype)
    first = builder.insert_element(lanes_type.llvm_type(ir.Undefined), number, _INDEX(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, lanes_type.width)(None))


def _define_operator(symbols: list[Any], emit: Callable[[Any, Any, Any], Any], is_comparison: bool = False) -> None:
    """Define a binary operator on lanes, and on lanes with a plain number on either side."""

    def infer_type(*operands: Any) -> Any:
        lanes_type = _infer_precision(*operands)
        if lanes_type in operands and all(kind == lanes_type or isinstance(kind, types.Number) for kind in operands):
            return _MASKS[lanes_type] if is_comparison else lanes_type
        return None

    def emit_operator(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes_type = _infer_precision(*signature.args)
        operands = zip(signature.args, values, strict=True)
        return emit(builder, *(_emit_broadcast(context, builder, *operand, lanes_type) for operand in operands))

    for symbol in symbols:
        type_callable(symbol)(lambda _: lambda left, right: infer_type(left, right))
        for operand_types in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(symbol, *operand_types)(emit_operator)


_FUSE = ("contract",)
_define_operator([operator.add, operator.iadd], lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_define_operator([operator.sub, operator.isub], lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_define_operator([operator.mul, operator.imul], lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))
_define_operator([operator.truediv, operator.itruediv], lambda builder, a, b: builder.fdiv(a, b))
_define_operator([operator.lt], lambda builder, a, b: builder.fcmp_ordered("<", a, b), is_comparison=True)
_define_operator([operator.le], lambda builder, a, b: builder.fcmp_ordered("<=", a, b), is_comparison=True)
_define_operator([operator.gt], lambda builder, a, b: builder.fcmp_ordered(">", a, b), is_comparison=True)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Put the same number in every lane, in double precision.

    Args:
        number: The number.

    Returns:
        Lanes.
    """
    return _DOUBLE(number), lambda context, builder, _, values: _emit_broadcast(
        context, builder, number, values[0], _DOUBLE
    )


@intrinsic
def splat_like(_: Any, template: Any, number: Any) -> Any:
    """Put the same number in every lane, in the precision of `template`.

    Args:
        template: Lanes, or an array.
        number: The number.

    Returns:
        Lanes.
    """
    lanes_type = _infer_precision(template)
    return lanes_type(template, number), lambda context, builder, _, values: _emit_broadcast(
        context, builder, number, values[1], lanes_type
    )


@intrinsic
def is_single(_: Any, template: Any) -> Any:
    """Return whether `template` is in single precision. The compiler removes a branch on the result.

    Args:
        template: Lanes, or an array.

    Returns:
        A boolean.
    """
    return types.boolean(template), lambda *_: ir.IntType(1)(_infer_precision(template) == _SINGLE)


@intrinsic
def where(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    """Select, lane by lane, `yes` where the comparison holds and `no` elsewhere.

    Args:
        mask: The result of comparing lanes.
        yes: Lanes, or a number.
        no: Lanes, or a number.

    Returns:
        Lanes.
    """
    lanes_type = _infer_precision(mask)

    def emit_select(context: Any, builder: Any, _: Any, values: Any) -> Any:
        if_true = _emit_broadcast(context, builder, yes, values[1], lanes_type)
        if_false = _emit_broadcast(context, builder, no, values[2], lanes_type)
        return builder.select(values[0], if_true, if_false)

    return lanes_type(_MASKS[lanes_type], yes, no), emit_select


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    """Return the square root of each lane of `value`."""

    def emit_call(_: Any, builder: Any, __: Any, values: Any) -> Any:
        function_type = ir.FunctionType(value.llvm_type, [value.llvm_type])
        name = f"llvm.sqrt.v{value.width}f{value.dtype.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)

    return value(value), emit_call


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    """Return the sum of the lanes of `value`, added pairwise in a fixed order."""

    def emit_sum(_: Any, builder: Any, __: Any, values: Any) -> Any:
        total = values[0]
        while (half := total.type.count // 2) > 0:
            index_type = ir.VectorType(_INDEX, half)
            lower = builder.shuffle_vector(total, total, index_type(list(range(half))))
            upper = builder.shuffle_vector(total, total, index_type(list(range(half, 2 * half))))
            total = builder.fadd(lower, upper)
        return builder.extract_element(total, _INDEX(0))

    return value.dtype(value), emit_sum


@intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    """Return whether a comparison holds in at least one lane.

    Args:
        mask: The result of comparing lanes.

    Returns:
        A boolean.
    """

    def emit_test(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = ir.IntType(mask.width)
        return builder.icmp_unsigned("!=", builder.bitcast(values[0], bits), bits(0))

    return types.boolean(mask), emit_test


def _emit_row_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Return a pointer to a row. The index is a number, or a tuple for an array of more than two dimensions."""
    array_type, index_type = signature.args[:2]
    if array_type.layout != "C" or array_type.dtype not in (types.float64, types.float32):
        raise TypeError("lanes are loaded from and stored to C-contiguous float64 or float32 arrays")
    indices = [(values[1], index_type)]
    if isinstance(index_type, types.BaseTuple):
        indices = list(zip(cgutils.unpack_tuple(builder, values[1]), index_type, strict=True))
    array = context.make_array(array_type)(context, builder, values[0])
    row = context.get_constant(types.intp, 0)
    for length, index in zip(cgutils.unpack_tuple(builder, array.shape)[:-1], indices, strict=True):
        row = builder.add(builder.mul(row, length), context.cast(builder, *index, types.intp))
    start = builder.gep(
        array.data, [builder.mul(row, context.get_constant(types.intp, _infer_precision(array_type).width))]
    )
    return builder.bitcast(start, _infer_precision(array_type).llvm_type.as_pointer())


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """Read `array[row]`, for an array whose last dimension is `WIDTH`.

    Args:
        array: A C-ordered array whose last dimension is `WIDTH` doubles, or `SINGLE_WIDTH` of `float32`.
        row: An index, or a tuple of them.

    Returns:
        Lanes, in the precision of `array`.
    """
    lanes_type = _infer_precision(array)

    def emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_row_address(context, builder, signature, values), align=4, typ=lanes_type.llvm_type)

    return lanes_type(array, row), emit_load


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    """Write `array[row] = value`, for an array whose last dimension is `WIDTH`.

    Args:
        array: A C-ordered array whose last dimension is `WIDTH` doubles, or `SINGLE_WIDTH` of `float32`.
        row: An index, or a tuple of them.
        value: Lanes in the precision of `array`, or a number.

    Returns:
        Nothing.
    """

    def emit_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_row_address(context, builder, signature, values)
        builder.store(_emit_broadcast(context, builder, value, values[2], _infer_precision(array)), address, align=4)
        return context.get_dummy_value()

    return types.void(array, row, value), emit_store


@intrinsic
def frexp(_: Any, value: Any) -> Any:
    """Split a positive, normal x into (m, e) with x = m * 2**e and m between sqrt(1/2) and sqrt(2).

    Args:
        value: Lanes.

    Returns:
        Two lanes.
    """
    dtype = np.dtype(value.dtype.name)
    mantissa_bits = value.broadcast_integer(np.finfo(dtype).nmant)
    root_half = value.broadcast_integer(np.array(0.5**0.5, dtype).view(f"i{dtype.itemsize}").item())

    def emit_split(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], root_half.type)
        exponent = builder.ashr(builder.sub(bits, root_half), mantissa_bits)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, mantissa_bits)), value.llvm_type)
        exponent = builder.sitofp(builder.trunc(exponent, ir.VectorType(_INDEX, value.width)), value.llvm_type)
        return context.make_tuple(builder, signature.return_type, [mantissa, exponent])

    return types.UniTuple(value, 2)(value), emit_split


@intrinsic
def shift_to_exponent(_: Any, value: Any) -> Any:
    """Return the float whose exponent field is the lowest bits of `value`, and whose mantissa is zero."""
    mantissa_bits = value.broadcast_integer(np.finfo(value.dtype.name).nmant)

    def emit_shift(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], mantissa_bits.type)
        return builder.bitcast(builder.shl(bits, mantissa_bits), value.llvm_type)

    return value(value), emit_shift
