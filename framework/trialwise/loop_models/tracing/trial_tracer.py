"""Tracing one trial of a loop from a given state, so that the record serves every trial with that state and input."""

import ast
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from trialwise.compiled import tape
from trialwise.loop_models.tracing.masking import UNSET
from trialwise.loop_models.tracing.rewrite import TRACER, insert_tracer_calls
from trialwise.loop_models.tracing.traced_values import TracedValue, TracingError, get_owner
from trialwise.loop_models.tracing.tracer import Tracer
from trialwise.loop_models.tracing.trial_axis import TrialArray, TrialAxisValue, TrialIndex, TrialSequence
from trialwise.loop_models.tracing.trial_state import Layout, StateDecoder, StateEncoder


class LoopVariables(NamedTuple):
    """The local variables of a loop's function."""

    function_name: str
    names: tuple[str, ...]
    live: frozenset[str]
    """Those whose value at the start of a trial may be read."""
    assigned: frozenset[str]
    """Those that the body of the loop assigns."""
    appended: frozenset[str]
    """Those that the body uses only in `name.append(...)`."""


def split_at_trial_loop(function: ast.FunctionDef) -> ast.FunctionDef | None:
    """Rewrite `function` for a `TrialTracer`. Return None unless it has a top-level `for` that runs to its end."""
    loops = [statement for statement in function.body if isinstance(statement, ast.For)]
    if not loops or loops[-1].orelse or _can_leave_early(loops[-1].body):
        return None
    loop = loops[-1]
    position = function.body.index(loop)
    if _can_leave_early(function.body[:position]):
        return None
    variables = _classify_variables(function, loop, function.body[position + 1 :])
    targets = ", ".join(variables.names)
    fields = (function.name, *(tuple(sorted(names)) for names in variables[1:]))
    hooks = ast.parse(
        f"[{targets}] = {TRACER}.enter_trial(locals(), {fields!r})\n[{targets}] = {TRACER}.leave_trial(locals())"
    ).body
    for node in (node for hook in hooks for node in ast.walk(hook)):
        ast.copy_location(node, loop.iter)
    loop.iter = ast.Call(ast.Attribute(ast.Name(TRACER), "list_current_item"), [loop.iter])
    function = insert_tracer_calls(function)
    position = function.body.index(loop)
    function.body[position : position + 1] = [hooks[0], loop, hooks[1]]
    return function


def _can_leave_early(nodes: Iterable[ast.AST], exits: tuple[type, ...] = (ast.Return, ast.Break)) -> bool:
    return any(
        isinstance(node, exits)
        or _can_leave_early(
            ast.iter_child_nodes(node), (ast.Return,) if isinstance(node, ast.For | ast.While) else exits
        )
        for node in nodes
        if not isinstance(node, ast.FunctionDef)
    )


def _list_names(nodes: Iterable[ast.AST], context: Any = ast.expr_context) -> list[str]:
    parts = (part for node in nodes for part in ast.walk(node))
    return [part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, context)]


def _find_exposed_reads(statements: list[ast.stmt], assigned: set[str]) -> set[str]:
    """Return the names that `statements` may read before assigning. Add those certainly assigned to `assigned`."""
    exposed = set()
    for statement in statements:
        match statement:
            case ast.Assign(targets, _):
                exposed |= set(_list_names([statement], ast.Load)) - assigned
                assigned.update(_list_names(targets, ast.Store))
            case ast.If(test, body, orelse):
                after_body = set(assigned)
                after_orelse = set(assigned)
                exposed |= set(_list_names([test])) - assigned
                exposed |= _find_exposed_reads(body, after_body) | _find_exposed_reads(orelse, after_orelse)
                assigned.update(after_body & after_orelse)
            case ast.For(target, iterable, body, []):
                exposed |= set(_list_names([iterable]) + _list_names([target], ast.Load)) - assigned
                exposed |= _find_exposed_reads(body, assigned | set(_list_names([target], ast.Store)))
            case _:
                exposed |= set(_list_names([statement])) - assigned
    return exposed


def _classify_variables(function: ast.FunctionDef, loop: ast.For, epilogue: list[ast.stmt]) -> LoopVariables:
    nested = [
        node
        for statement in function.body
        for node in ast.walk(statement)
        if isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef)
    ]
    arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    definitions = {node.name for node in function.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names = arguments | definitions | _find_local_names(function.body)
    assigned = set(_list_names([loop], ast.Store))
    live = _find_exposed_reads([loop], set()) | set(_list_names(nested)) | set(_list_names(epilogue)) - assigned
    receivers = [
        ast.unparse(node.func.value)
        for node in ast.walk(loop)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "append"
    ]
    uses = _list_names([loop, *nested])
    appended = {name for name in receivers if receivers.count(name) == uses.count(name)}
    return LoopVariables(function.name, tuple(sorted(names)), frozenset(live), frozenset(assigned), frozenset(appended))


def _find_local_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that `nodes` assign in their own scope."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, ast.FunctionDef | ast.Lambda | ast.ClassDef | ast.comprehension):
            names |= _find_local_names(ast.iter_child_nodes(node))
    return names


class TrialFields(TrialAxisValue):
    """The `trials` argument of a single trial's trace."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        vars(self).update(fields)


class TrialTracer(Tracer):
    """Runs the code from `split_at_trial_loop`: the prologue, one trial from `layout`, and then the epilogue.

    A `layout` of None selects the first trial. Afterwards, `next_layout` describes the state that the trial leaves.
    """

    next_layout: Layout

    def __init__(
        self, codes: Mapping[tuple[Any, ...], CodeType], shared_objects: Iterable[Any], layout: Layout | None
    ) -> None:
        super().__init__(codes, shared_objects)
        self.layout = layout
        self._shared_ids = set(self.records.frozen)
        self._registers: list[Any] = []

    def list_current_item(self, sequence: Any) -> list[Any]:
        if not isinstance(sequence, TrialSequence | TrialArray):
            self.raise_error("the last `for` statement does not iterate over the trials")
        return [sequence.build_item(TrialIndex(self.layout is None))]

    def enter_trial(self, values: Mapping[str, Any], fields: tuple[Any, ...]) -> list[Any]:
        """Return the local variables at the start of the trial, given their `values` after the prologue."""
        variables = self._variables = LoopVariables(*fields)
        self._output_lists = {
            name for name in variables.appended if type(values.get(name)) is list and not values[name]
        }
        self._state_names = [
            name
            for name in variables.names
            if name in variables.live
            and name not in self._output_lists
            and (name in variables.assigned or not self._is_invariant(values.get(name)))
        ]
        restored = dict(values)
        if self.layout is not None:
            decoder = StateDecoder(self.records)
            restored |= dict.fromkeys(self._state_names, UNSET)
            restored |= {name: decoder.decode_value(layout) for name, layout in self.layout}
        return [restored.get(name, UNSET) for name in variables.names]

    def _is_invariant(self, value: Any) -> bool:
        """Return whether the prologue's `value` of a variable that the body never assigns is valid on every trial."""
        if type(value) is FunctionType and id(value) not in self._shared_ids:
            is_nested_in_root = value.__code__.co_qualname.split(".<locals>.")[1:-1] == [self._variables.function_name]
            return is_nested_in_root and not (value.__defaults__ or value.__kwdefaults__)
        return isinstance(value, TrialAxisValue | int | float | str | np.generic | range | np.ufunc)

    def leave_trial(self, values: Mapping[str, Any]) -> list[Any]:
        """Encode the state in `values`, and return the local variables that the epilogue may read."""
        variables = self._variables
        arrays = [get_owner(value.values) for value in values.values() if type(value) is TrialArray]
        excluded_ids = {*map(id, arrays), *(id(values[name]) for name in self._output_lists)}
        encoder = StateEncoder(self.records, self._shared_ids, excluded_ids)
        self.next_layout = tuple(
            (name, encoder.encode_value(values[name])) for name in self._state_names if values[name] is not UNSET
        )
        self._registers = encoder.registers
        available = {
            name: value
            for name, value in values.items()
            if name not in variables.assigned and (type(value) is TracedValue or self._is_invariant(value))
        }
        for name in self._output_lists:
            if len(values[name]) != 1:
                self.raise_error(f"{name} does not grow by one item on each trial")
            available[name] = TrialArray.from_item(values[name][0], is_list=True)
        return [available.get(name, UNSET) for name in variables.names]

    def record_stores(self) -> None:
        """Record the writes to the registers that the trial changed. They must be the last records."""
        records = self.records
        previous_indices = {record[-1]: index for record, index in records.items() if record[0] == tape.REGISTER}
        if records.flushed_count:
            raise TracingError("a single trial has too many operations")
        sources = {}
        for register, value in enumerate(self._registers):
            index = records.get_index(value)
            if index != previous_indices.get(register):
                # An earlier store may overwrite a source that is itself a register.
                is_register = index in previous_indices.values()
                sources[register] = records.record_operation(tape.COPY, value) if is_register else value
        for register, value in sources.items():
            records.record_effect(tape.STORE, value, 1.0, register)
