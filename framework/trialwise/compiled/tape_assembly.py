"""Assembly of operation records into the code of a tape: fusion, dead-code elimination and slot allocation."""

import numpy as np

from trialwise.compiled import tape
from trialwise.compiled.jit import kernel, step
from trialwise.util.arrays import Array


def assemble_segment(code: Array, constants: Array) -> tuple[Array, Array, int]:
    """Return the executable code, its constants and its slot count. The arrays are views of the modified arguments.

    Args:
        code: For each record, as int32: the operation, three operands, and -1, which becomes the slot of its result.
        constants: The scale and shift of each record.
    """
    uses = np.zeros(len(code) + 1, np.int32)  # The last entry counts the operand -1.
    for column in (1, 2, 3):
        np.add.at(uses, code[:, column], np.int32(1))
    _fuse_operations(code, constants, uses[:-1])
    del uses
    # An output is consumed as soon as its value is known, which frees its slot.
    positions = np.where(code[:, 0] >= tape.OUTPUT, code[:, 1], np.arange(len(code), dtype=np.int32))
    order = np.argsort(positions, kind="stable").astype(np.int32)
    del positions
    n_slots = _allocate_slots(code, constants, order, np.full(len(code), -1, np.int32), np.empty(len(code), np.int32))
    order = order[code[order, 4] >= 0]
    for column_values in (*code.T, *constants.T):  # One column at a time, as a long tape takes over 100 MB.
        column_values[: len(order)] = column_values[order]
    return code[: len(order)], constants[: len(order)], n_slots


def coalesce_stores(code: Array, constants: Array) -> tuple[Array, Array]:
    """Return assembled `code` and `constants` in which a result goes straight to its register, where that is safe.

    It is safe if no later operation reads the register's old value. The segment then changes registers as it runs.
    """
    is_kept = np.ones(len(code), bool)
    operands = code[:, 1:4]
    for store in np.flatnonzero(code[:, 0] == tape.STORE):
        source = code[store, 1]
        register = code[store, 4]
        definition = np.flatnonzero((code[:store, 4] == source) & is_kept[:store])[-1]
        later_operands = operands[definition + 1 :]
        is_temporary = (source - tape.FIRST_SLOT) // tape.TILES % 2 == 0
        if is_temporary and register not in later_operands:
            later_operands[later_operands == source] = register
            code[definition, 4] = register
            is_kept[store] = False
    return code[is_kept], constants[is_kept]


def _fuse_operations(code: Array, constants: Array, uses: Array) -> None:
    """Fold a value that is used only once into the sum, or the scale and shift, that uses it."""
    unscaled = (uses == 1) & (constants[:, 0] == 1) & (constants[:, 1] == 0)
    for product, other in ((1, 2), (2, 1)):
        sums = np.flatnonzero((code[:, 0] == tape.ADD) & (unscaled & (code[:, 0] == tape.MULTIPLY))[code[:, product]])
        code[sums, 3] = code[sums, other]
        code[sums, 1:3] = code[code[sums, product], 1:3]
        code[sums, 0] = tape.MULTIPLY_ADD
    copies = np.flatnonzero((code[:, 0] == tape.COPY) & (unscaled & (code[:, 0] < tape.ERF))[code[:, 1]])
    code[copies] = code[code[copies, 1]]


@step
def _get_register_slot(register: float) -> int:
    """Registers and temporaries alternate, so that segments agree on the slots of registers."""
    return tape.FIRST_SLOT + (2 * int(register) + 1) * tape.TILES


@kernel
def _allocate_slots(code: Array, constants: Array, order: Array, slots: Array, free: Array) -> int:
    """Going backwards through `order`, replace operands by slots and fill the last column, except for dead records."""
    targets = code[:, 4]
    n_free = 0
    next_slot = tape.FIRST_SLOT
    highest_slot = tape.FIRST_SLOT
    for i in order[::-1]:
        if code[i, 0] == tape.STORE or code[i, 0] == tape.REGISTER:
            highest_slot = max(highest_slot, _get_register_slot(constants[i, 1]))
        if code[i, 0] >= tape.GUARD:
            targets[i] = _get_register_slot(constants[i, 1]) if code[i, 0] == tape.STORE else 0
        elif slots[i] >= 0:
            targets[i] = slots[i]
            free[n_free] = slots[i]
            n_free += 1
        else:
            continue
        for column in range(1, 4):
            operand = code[i, column]
            if operand < 0:
                continue
            if code[operand, 0] == tape.REGISTER:
                code[i, column] = _get_register_slot(constants[operand, 1])
                continue
            if slots[operand] < 0 and n_free:
                n_free -= 1
                slots[operand] = free[n_free]
            elif slots[operand] < 0:
                slots[operand] = next_slot
                next_slot += 2 * tape.TILES
            code[i, column] = slots[operand]
    return max(next_slot, highest_slot + tape.TILES)
