"""Tools for writing batched numba kernels that read like the equations.

A `Lanes` value holds one number for each of `WIDTH` parameter vectors. Arithmetic on it becomes SIMD
instructions, so a loop over trials that is written for one vector evaluates `WIDTH` of them.
"""

from trialwise.compiled.jit import kernel, step
from trialwise.compiled.lanes import (
    SINGLE_WIDTH,
    WIDTH,
    Lanes,
    any_lane,
    frexp,
    is_single,
    load,
    rows,
    splat,
    splat_like,
    store,
    where,
)
from trialwise.compiled.simd_math import exp, log, log_add, log_sigmoid, maximum, minimum
from trialwise.compiled.tiling import gather, tiles

__all__ = [
    "SINGLE_WIDTH",
    "WIDTH",
    "Lanes",
    "any_lane",
    "exp",
    "frexp",
    "gather",
    "is_single",
    "kernel",
    "load",
    "log",
    "log_add",
    "log_sigmoid",
    "maximum",
    "minimum",
    "rows",
    "splat",
    "splat_like",
    "step",
    "store",
    "tiles",
    "where",
]
