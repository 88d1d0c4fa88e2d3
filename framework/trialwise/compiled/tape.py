"""A recorded calculation, replayed on many parameter vectors at once.

A record is (operation, a, b, c, scale, shift). Its value is operation(a, b, c) * scale + shift, where a, b and c
number earlier records, or are -1. A comparison gives 1 or 0. A tape is a sequence of segments, each of which is the
code of one trial or of a whole subject. Registers carry values from one segment to the next.
"""

import math
from typing import NamedTuple

import numpy as np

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
    splat_like,
    sqrt,
    store,
    where,
)
from trialwise.compiled.simd_math import exp, log
from trialwise.util.arrays import Array

COPY, ADD, SUBTRACT, MULTIPLY, MULTIPLY_ADD, DIVIDE, RECIPROCAL, MAXIMUM, LESS, NOT_MORE, SELECT = range(11)
MAXIMUM_OR_NAN, EXP, LOG, SQRT = range(11, 15)
ERF, ERFC, LGAMMA, SIN, COS, FLOOR = range(15, 21)  # These go lane by lane, with no scale or shift.
CONSTANT, PARAMETER, DATA, REGISTER = range(21, 25)  # `shift` is the value, or a row, column or register index.
GUARD = 25  # Counts the vectors for which scale <= a <= shift, where the condition b holds.
STORE = 26  # Copies a to the register `shift`. These records end a segment.
OUTPUT, PROBABILITY, LOG_PROBABILITY = range(27, 30)  # The use of a, which is output `scale` of trial `shift`.
ROUNDING = 1e-9
"""How far outside 0 to 1 a probability may lie."""
_SINGLE_ROUNDING = 1e-5

TILES = 16  # Each operation is done on this many tiles of lanes, which spreads the cost of choosing it.
_MANTISSA, _EXPONENT, _LOGS, _INVALID, _GUARDS, FIRST_SLOT = range(0, 6 * TILES, TILES)


class Replay(NamedTuple):
    """The result of `Tape.replay`. The last axis of each array runs over the vectors."""

    outputs: Array
    """By output and trial. NaN where the tape has no such output."""
    log_likelihood: Array
    needs_python: Array
    """Nonzero if a guard tripped, so that Python might raise, or if a probability lay outside 0 to 1."""


class Tape(NamedTuple):
    """Assembled code. Its operands are rows of a scratch array of `n_slots` rows."""

    code: Array
    constants: Array
    n_slots: int
    spans: Array
    """For each segment in execution order, its start and stop index in `code`."""
    data: Array
    """For each segment in execution order, the values that `DATA` reads."""

    def replay(self, batch: Array, output_shape: tuple[int, int] = (0, 0)) -> Replay:
        """Evaluate the tape in the precision of `batch`, a C-ordered array of parameters by vectors.

        `output_shape` is (outputs, trials). By default, only the log likelihood is computed.
        """
        outputs = np.full((*output_shape, batch.shape[1]), np.nan, batch.dtype)
        totals = np.empty((2, batch.shape[1]))
        slots = rows(self.n_slots, dtype=batch.dtype)
        _replay_tape(self.code, self.constants, self.spans, self.data, batch, slots, outputs, totals)
        return Replay(outputs, totals[0], totals[1])


@step
def _compute_general_log(x: Lanes) -> Lanes:
    """Return ln x for any x, including zero, denormal, negative and infinite numbers, and NaN."""
    tiny = x < (1e-30 if is_single(x) else 1e-300)
    usual = log(where(tiny, x * 2.0**100, x)) - where(tiny, 100 * math.log(2), 0.0)
    return where(x > 0.0, where(x < np.inf, usual, x), where(x < 0.0, np.nan, x - np.inf))


@step
def _apply_scalar_function(operation: int, x: float) -> float:
    if operation == ERF:
        return math.erf(x)
    if operation == ERFC:
        return math.erfc(x)
    if operation == LGAMMA:
        return math.lgamma(x)
    return math.sin(x) if operation == SIN else math.cos(x) if operation == COS else np.floor(x)


@step
def _add_probability(slots: Array, k: int, p: Lanes) -> None:
    """The product is kept as a mantissa and an exponent, so that an ordinary probability needs no logarithm."""
    rounding = _SINGLE_ROUNDING if is_single(p) else ROUNDING
    ordinary = where(p > (1e-36 if is_single(p) else 1e-290), where(p < 1 + rounding, p, 0.0), 0.0)
    if any_lane(ordinary <= 0.0):
        odd = where(ordinary > 0.0, 1.0, where(p < 0.0, 0.0, where(p > 1.0, np.nan, p)))
        store(slots, _LOGS + k, load(slots, _LOGS + k) + _compute_general_log(odd))
        beyond = where(p < 0.0, 0.0 - p, p - 1.0)
        store(
            slots,
            _INVALID + k,
            load(slots, _INVALID + k) + where(beyond > rounding, where(beyond < np.inf, 1.0, 0.0), 0.0),
        )
        ordinary = where(ordinary > 0.0, ordinary, 1.0)
    mantissa, exponent = frexp(load(slots, _MANTISSA + k) * ordinary)
    store(slots, _MANTISSA + k, mantissa)
    store(slots, _EXPONENT + k, load(slots, _EXPONENT + k) + exponent)


@step
def _get_width(slots: Array) -> int:
    return SINGLE_WIDTH if is_single(slots) else WIDTH


@step
def run_operations(
    code: Array,
    constants: Array,
    first: int,
    stop: int,
    data: Array,
    trial: int,
    batch: Array,
    start: int,
    size: int,
    slots: Array,
    outputs: Array,
) -> None:
    """Execute `code[first:stop]` for `trial`, on the `size` vectors of `batch` from index `start`."""
    n = (size + _get_width(slots) - 1) // _get_width(slots)
    for i in range(np.uint64(first), np.uint64(stop)):  # An unsigned index needs no test for a negative value.
        operation = code[i, 0]
        a = code[i, 1]
        b = code[i, 2]
        c = code[i, 3]
        to = code[i, 4]
        scale = splat_like(slots, constants[i, 0])
        shift = splat_like(slots, constants[i, 1])
        if operation == COPY:
            for k in range(n):
                store(slots, to + k, load(slots, a + k) * scale + shift)
        elif operation == ADD:
            for k in range(n):
                store(slots, to + k, (load(slots, a + k) + load(slots, b + k)) * scale + shift)
        elif operation == SUBTRACT:
            for k in range(n):
                store(slots, to + k, (load(slots, a + k) - load(slots, b + k)) * scale + shift)
        elif operation == MULTIPLY:
            for k in range(n):
                store(slots, to + k, load(slots, a + k) * load(slots, b + k) * scale + shift)
        elif operation == MULTIPLY_ADD:
            for k in range(n):
                store(slots, to + k, (load(slots, a + k) * load(slots, b + k) + load(slots, c + k)) * scale + shift)
        elif operation == DIVIDE:
            for k in range(n):
                store(slots, to + k, load(slots, a + k) / load(slots, b + k) * scale + shift)
        elif operation == RECIPROCAL:
            for k in range(n):
                store(slots, to + k, scale / load(slots, a + k) + shift)
        elif operation == MAXIMUM:
            for k in range(n):  # As Python's max, it keeps the first unless the second is greater.
                x = load(slots, a + k)
                y = load(slots, b + k)
                store(slots, to + k, where(y > x, y, x) * scale + shift)
        elif operation == MAXIMUM_OR_NAN:
            for k in range(n):
                x = load(slots, a + k)
                y = load(slots, b + k)
                store(slots, to + k, where(y <= x, x, where(x < y, y, x + y)) * scale + shift)
        elif operation == LESS:
            for k in range(n):
                store(slots, to + k, where(load(slots, a + k) < load(slots, b + k), scale + shift, shift))
        elif operation == NOT_MORE:
            for k in range(n):
                store(slots, to + k, where(load(slots, a + k) <= load(slots, b + k), scale + shift, shift))
        elif operation == SELECT:
            for k in range(n):
                x = where(load(slots, a + k) > 0.5, load(slots, b + k), load(slots, c + k))
                store(slots, to + k, x * scale + shift)
        elif operation == EXP:
            for k in range(n):
                x = load(slots, a + k)
                store(slots, to + k, where(x > (88.0 if is_single(x) else 709.0), np.inf, exp(x)) * scale + shift)
        elif operation == LOG:
            for k in range(n):
                store(slots, to + k, _compute_general_log(load(slots, a + k)) * scale + shift)
        elif operation == SQRT:
            for k in range(n):
                store(slots, to + k, sqrt(load(slots, a + k)) * scale + shift)
        elif operation == CONSTANT:
            for k in range(n):
                store(slots, to + k, shift)
        elif operation == STORE:
            for k in range(n):
                store(slots, to + k, load(slots, a + k))
        elif operation == DATA:
            for k in range(n):
                store(slots, to + k, data[trial, int(constants[i, 1])])
        elif operation == GUARD:
            for k in range(n):
                x = load(slots, a + k)
                is_active = load(slots, b + k) if b >= 0 else splat_like(slots, 1.0)
                is_tripped = where(scale <= x, where(x <= shift, is_active, 0.0), 0.0)
                store(slots, _GUARDS + k, load(slots, _GUARDS + k) + is_tripped)
        elif operation >= OUTPUT:
            if operation == PROBABILITY:
                for k in range(n):
                    _add_probability(slots, k, load(slots, a + k))
            elif operation == LOG_PROBABILITY:
                for k in range(n):
                    store(slots, _LOGS + k, load(slots, _LOGS + k) + load(slots, a + k))
            if len(outputs):
                _write_output(
                    slots, a, n, outputs[int(constants[i, 0]), trial + int(constants[i, 1]), start : start + size]
                )
        else:
            _apply_lanewise(operation, a, to, int(constants[i, 1]), batch, start, size, slots)


@step
def has_tripped_guard(slots: Array) -> bool:
    """Return whether a guard has tripped for the first vector."""
    return slots[_GUARDS, 0] > 0


@kernel
def _replay_tape(
    code: Array, constants: Array, spans: Array, data: Array, batch: Array, slots: Array, outputs: Array, totals: Array
) -> None:
    width = _get_width(slots)
    for start in range(0, batch.shape[1], TILES * width):
        size = min(batch.shape[1] - start, TILES * width)
        for k in range(FIRST_SLOT):
            store(slots, k, 1.0 if k < _EXPONENT else 0.0)
        for trial in range(len(spans)):
            first = spans[trial, 0]
            run_operations(code, constants, first, spans[trial, 1], data, trial, batch, start, size, slots, outputs)
        for lane in range(size):
            k, position = divmod(lane, width)
            product = (
                math.log(np.float64(slots[_MANTISSA + k, position])) + math.log(2) * slots[_EXPONENT + k, position]
            )
            totals[0, start + lane] = product + slots[_LOGS + k, position]
            totals[1, start + lane] = slots[_INVALID + k, position] + slots[_GUARDS + k, position]


@step
def _write_output(slots: Array, a: int, n: int, row: Array) -> None:
    width = _get_width(slots)
    for k in range(len(row) // width):
        store(row[k * width :], (), load(slots, a + k))
    for lane in range(len(row) - len(row) % width, len(row)):
        row[lane] = slots[a + n - 1, lane % width]


@step
def _apply_lanewise(
    operation: int, a: int, to: int, row: int, batch: Array, start: int, size: int, slots: Array
) -> None:
    width = _get_width(slots)
    for lane in range((size + width - 1) // width * width):
        k, position = divmod(lane, width)
        if operation == PARAMETER:
            slots[to + k, position] = batch[row, start + min(lane, size - 1)]
        else:
            slots[to + k, position] = _apply_scalar_function(operation, slots[a + k, position])
