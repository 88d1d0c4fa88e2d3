"""The state that a loop carries between trials, split into a hashable layout and the values of registers.

The layout holds containers, aliases and integers. Every float is a register, so that few layouts occur.
"""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np

from trialwise.compiled import tape
from trialwise.loop_models.tracing.traced_values import (
    Recording,
    TracedValue,
    TracingError,
    get_owner,
    is_boolean,
    is_numpy,
)

type Layout = tuple[Any, ...]

_MAX_INTEGER = 64  # A larger integer is taken for a counter, which would give each trial a layout of its own.
_MAX_REGISTERS = 1000


class StateEncoder:
    """Encodes values as layouts, and collects their floats in `registers`.

    Args:
        records: The recording, which knows the frozen containers.
        shared_ids: The `id` of each object that outlives a call.
        excluded_ids: The `id` of each container over the trials, which state must not alias.
    """

    def __init__(self, records: Recording, shared_ids: Collection[int], excluded_ids: Collection[int]) -> None:
        self.records = records
        self.shared_ids = shared_ids
        self.excluded_ids = excluded_ids
        self.registers: list[Any] = []
        self._container_numbers: dict[int, int] = {}

    def encode_value(self, value: Any) -> Layout:
        if isinstance(value, TracedValue | float):
            return self._encode_register(value, is_numpy(value))
        if isinstance(value, int | np.integer | np.bool_ | str | None):
            if isinstance(value, int | np.integer) and abs(int(value)) > _MAX_INTEGER:
                raise TracingError(f"an integer above {_MAX_INTEGER} is carried between trials")
            return "constant", type(value), value
        if type(value) is tuple:
            return "tuple", *map(self.encode_value, value)
        if id(value) in self.excluded_ids:
            raise TracingError("an entry of an array over the trials is carried between trials by reference")
        if id(value) in self.shared_ids:
            return "shared", id(value)
        if id(value) in self._container_numbers:
            return "alias", self._container_numbers[id(value)]
        if (owner := get_owner(value)) is not value:
            if not (value.flags.c_contiguous and owner.flags.c_contiguous and value.dtype == owner.dtype):
                raise TracingError("a strided view is carried between trials")
            offset = (value.ctypes.data - owner.ctypes.data) // owner.itemsize
            return "view", self.encode_value(owner), offset, value.shape
        number = self._container_numbers[id(value)] = len(self._container_numbers)
        return "container", number, id(value) in self.records.frozen, type(value), self._encode_contents(value)

    def _encode_register(self, value: Any, is_numpy: bool) -> Layout:
        self.registers.append(value)
        if len(self.registers) > _MAX_REGISTERS:
            raise TracingError(f"over {_MAX_REGISTERS} numbers are carried between trials")
        return "register", len(self.registers) - 1, is_numpy, is_boolean(value)

    def _encode_contents(self, container: Any) -> Layout:
        if type(container) is np.ndarray:
            if container.dtype in (object, float):
                items = [self._encode_register(item, True) for item in container.flat]
                return np.dtype(object), container.shape, *items
            return container.dtype, container.shape, *map(self.encode_value, container.flat)
        if type(container) is list:
            return tuple(map(self.encode_value, container))
        if type(container) is not dict:
            is_plain_class = id(type(container)) in self.shared_ids and type(container).__new__ is object.__new__
            if not (is_plain_class or type(container) is SimpleNamespace) or hasattr(container, "__slots__"):
                raise TracingError(f"a {type(container).__name__} is carried between trials")
            container = vars(container)
        return tuple((key, self.encode_value(item)) for key, item in container.items())


class StateDecoder:
    """Rebuilds values from the layouts of a `StateEncoder`, with each float read from its register."""

    def __init__(self, records: Recording) -> None:
        self.records = records
        self._containers: dict[int, Any] = {}

    def decode_value(self, layout: Layout) -> Any:
        match layout:
            case "register", register, is_numpy, is_condition:
                value = self.records.record_input(tape.REGISTER, register, is_numpy)
                value.is_condition = is_condition
                return value
            case "constant", _, value:
                return value
            case "tuple", *items:
                return tuple(map(self.decode_value, items))
            case "shared", object_id:
                return self.records.frozen[object_id]
            case "alias", number:
                return self._containers[number]
            case "view", owner, offset, shape:
                return self.decode_value(owner).reshape(-1)[offset:][: int(np.prod(shape))].reshape(shape)
        return self._decode_container(*layout[1:])

    def _decode_container(self, number: int, is_frozen: bool, container_type: Any, contents: Layout) -> Any:
        container: Any
        if container_type is np.ndarray:
            dtype, shape, *items = contents
            container = self._containers[number] = np.empty(shape, dtype)
            container.reshape(-1)[:] = np.fromiter(map(self.decode_value, items), dtype, len(items))
        elif container_type is list:
            container = self._containers[number] = []
            container.extend(map(self.decode_value, contents))
        else:
            container = self._containers[number] = container_type.__new__(container_type)
            entries = container if container_type is dict else vars(container)
            entries.update((key, self.decode_value(item)) for key, item in contents)
        if is_frozen:
            self.records.freeze_container(container)
        return container
