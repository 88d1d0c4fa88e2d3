"""Flushing denormal numbers to zero. Single precision reaches them easily, and Intel cores take 100 times as long."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from trialwise.compiled.jit import kernel

_FLUSH_BITS = 0x8040  # The flags flush-to-zero and denormals-are-zero of the x86 register MXCSR.


@intrinsic
def _exchange_flush_bits(_: Any, bits: Any) -> Any:
    def emit_exchange(_: Any, builder: Any, __: Any, values: Any) -> Any:
        if not binding.get_process_triple().startswith("x86_64"):
            return values[0]
        word = ir.IntType(32)
        register = cgutils.alloca_once(builder, word)
        function_type = ir.FunctionType(ir.VoidType(), [register.type])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.stmxcsr"), [register])
        previous = builder.load(register)
        builder.store(builder.or_(builder.and_(previous, word(~_FLUSH_BITS)), values[0]), register)
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.sse.ldmxcsr"), [register])
        return builder.and_(previous, word(_FLUSH_BITS))

    return types.int32(types.int32), emit_exchange


@kernel
def _set_flush_bits(bits: int) -> int:
    """Set this thread's flush flags to `bits`, and return what they were."""
    return _exchange_flush_bits(bits)


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormal numbers as zero in this thread. It has no effect on ARM, where they are fast."""
    previous = _set_flush_bits(_FLUSH_BITS)
    try:
        yield
    finally:
        _set_flush_bits(previous)
