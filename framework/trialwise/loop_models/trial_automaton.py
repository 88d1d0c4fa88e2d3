"""A loop as a finite automaton, whose transitions are tape segments that all subjects share.

A state is the layout of what the loop carries between trials. An input is a trial's discrete data; continuous data are
read at run time. Each transition is traced when it is first needed.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np

from trialwise.compiled import tape
from trialwise.compiled.jit import kernel
from trialwise.compiled.lanes import rows
from trialwise.compiled.tape_assembly import coalesce_stores
from trialwise.loop_models.loop_program import LoopProgram
from trialwise.loop_models.tracing.rewrite import list_reachable_objects
from trialwise.loop_models.tracing.traced_values import Recording, TracingError
from trialwise.loop_models.tracing.trial_axis import TrialArray
from trialwise.loop_models.tracing.trial_state import Layout
from trialwise.loop_models.tracing.trial_tracer import TrialFields, TrialTracer
from trialwise.util.arrays import Array, Columns

_MAX_STATES = 300
_MAX_SEGMENTS = 4000
_MAX_DISCRETE_VALUE = 12  # A float that is a whole number up to this size is part of the input.
_CONTINUOUS = 0.5  # In an input, this stands for any other finite float.
_FIRST, _FIRST_STORE, _STOP, _NEXT_STATE = range(4)  # The columns of `segments`.
_DONE = -1
_GUARD_TRIPPED = -2


class TrialAutomaton:
    """The transitions of one loop, for trials whose fields have the types and scalar values of `fields`.

    Args:
        program: The loop.
        fields: The fields of a subject's trials that the loop reads.
        use: `OUTPUT`, `PROBABILITY` or `LOG_PROBABILITY`.
    """

    def __init__(self, program: LoopProgram, fields: Mapping[str, Any], use: int) -> None:
        self.program = program
        self.use = use
        self.shared_objects = list_reachable_objects(program.function)
        self.scalars = {name: value for name, value in fields.items() if type(value) is not np.ndarray}
        self.templates = {name: value[:1].copy() for name, value in fields.items() if name not in self.scalars}
        if not all(isinstance(value, int | float | str | np.generic) for value in self.scalars.values()):
            raise TracingError("the loop reads a field that is neither an array nor a scalar")
        if any(template.dtype.kind not in "bif" for template in self.templates.values()):
            raise TracingError("the loop reads a column of text")
        is_float = [t.dtype.kind == "f" for t in self.templates.values() for _ in range(t.size)]
        self.float_columns = np.flatnonzero(is_float)
        self.state_ids: dict[Layout | None, int] = {None: 0}
        self.input_ids: dict[bytes, int] = defaultdict(count().__next__)
        self.transitions = np.zeros((1, 1), np.int32)
        """By state and input, a row of `segments`, or 0 if the transition is not yet traced."""
        self.segments = np.zeros((_MAX_SEGMENTS + 1, 4), np.int32)
        self.segment_count = 0
        self.code = np.empty((0, 5), np.int32)
        self.constants = np.empty((0, 2))
        self.slot_count = tape.FIRST_SLOT

    def build_tape(self, fields: Columns, result_mask: Array) -> tape.Tape:
        """Return the tape of a subject's `fields`. `result_mask` selects its results, by output and trial."""
        data, inputs = self._encode_trials(fields, result_mask)
        spans = np.empty((len(inputs), 2), np.int32)
        while (missing := _follow_transitions(self.transitions, self.segments, inputs, spans))[0] != _DONE:
            self._trace_transition(*missing)
        return tape.Tape(self.code, self.constants, self.slot_count, spans, data)

    def simulate_choices(
        self,
        candidates: list[Columns],
        counts: Array,
        uniforms: Array,
        batch: Array,
        output: int,
        in_logs: bool,
        tried: Array,
    ) -> tuple[Array, Array, bool]:
        """Draw a choice on each trial. Return the choices, the outputs, and whether Python might raise.

        Args:
            candidates: For each option, the fields of the trials if it is always chosen.
            counts: The number of options on each trial.
            uniforms: A uniform random number for each trial.
            batch: One parameter vector, as a column.
            output: The index of the output that holds the probability of the choice.
            in_logs: Whether that output is a logarithm.
            tried: Receives the probability of each option that is tried, by option and trial.
        """
        result_mask = np.ones((len(self.program.names), len(counts)), bool)
        data, inputs = map(
            np.array, zip(*(self._encode_trials(fields, result_mask) for fields in candidates), strict=True)
        )
        choices = np.zeros(len(counts), np.int64)
        outputs = np.full((*result_mask.shape, 1), np.nan)
        while True:
            program = (self.code, self.constants, self.transitions, self.segments)
            draws = (np.asarray(counts, np.int64), np.ascontiguousarray(uniforms), output, in_logs)
            missing = _simulate_trials(
                *program, data, inputs, *draws, batch, rows(self.slot_count), outputs, choices, tried
            )
            if missing[0] < 0:
                return choices, outputs, missing[0] == _GUARD_TRIPPED
            self._trace_transition(*missing)

    def _encode_trials(self, fields: Columns, result_mask: Array) -> tuple[Array, Array]:
        """Return the numeric data by trial and column, and each trial's input id."""
        trial_count = result_mask.shape[1]
        if any(len(fields[name]) != trial_count for name in self.templates):
            raise TracingError("the loop reads an array that does not run over the trials")
        parts = [fields[name].reshape(trial_count, -1) for name in self.templates]
        data = np.ascontiguousarray(np.concatenate([*parts, result_mask.T], axis=1, dtype=float))
        keys = data.copy()
        _mask_continuous_values(keys, self.float_columns)
        input_ids = self.input_ids
        key_bytes = keys.view(f"V{keys.shape[1] * keys.itemsize}").ravel().tolist()
        inputs = np.fromiter(map(input_ids.__getitem__, key_bytes), np.int32, trial_count)
        if len(input_ids) > _MAX_SEGMENTS:
            raise TracingError(f"the trials have over {_MAX_SEGMENTS} distinct combinations of discrete values")
        self._grow_transitions()
        return data, inputs

    def _grow_transitions(self) -> None:
        state_count, input_count = self.transitions.shape
        if state_count < len(self.state_ids) or input_count < len(self.input_ids):
            padding = [(0, len(self.state_ids) - state_count), (0, max(len(self.input_ids) - input_count, 0))]
            self.transitions = np.pad(self.transitions, padding)

    def _trace_transition(self, state: int, input_id: int) -> None:
        if self.segment_count == _MAX_SEGMENTS or len(self.state_ids) > _MAX_STATES:
            raise TracingError("the integers that the loop carries between trials have too many combinations")
        program = self.program
        tracer = TrialTracer(program.trial_codes, self.shared_objects, list(self.state_ids)[state])
        key = np.frombuffer(list(self.input_ids)[input_id])
        trials, column_count = self._build_trial_fields(tracer.records, key)
        result = tracer.trace_function(program.function, trials, program.order)
        results = (
            list(result) if type(result) in (tuple, list) or (type(result) is TrialArray and result.axis) else [result]
        )
        if len(results) != len(program.names) or any(type(r) is not TrialArray or r.values.ndim for r in results):
            raise TracingError("the loop does not return arrays that it fills one trial at a time")
        for output in np.flatnonzero(key[column_count:]).tolist():
            tracer.records.record_effect(self.use, results[output].values[()], output, 0)
        tracer.record_stores()
        next_state = self.state_ids.setdefault(tracer.next_layout, len(self.state_ids))
        self._append_segment(*tracer.records.assemble_code(), next_state)
        self._grow_transitions()
        self.transitions[state, input_id] = self.segment_count

    def _build_trial_fields(self, records: Recording, key: Array) -> tuple[TrialFields, int]:
        """Return the `trials` argument for the input `key`, and the number of entries of `key` that it used."""
        fields = dict(self.scalars)
        column = 0
        for name, template in self.templates.items():
            entries = key[column : column + template.size]
            values = entries.astype(template.dtype)
            if (entries == _CONTINUOUS).any():
                values = np.fromiter(values, object)
                for offset in np.flatnonzero(entries == _CONTINUOUS).tolist():
                    values[offset] = records.record_input(tape.DATA, column + offset, is_numpy=True)
            values.flags.writeable = False
            fields[name] = TrialArray(values.reshape(template.shape[1:]))
            column += template.size
        return TrialFields(fields), column

    def _append_segment(self, code: Array, constants: Array, slot_count: int, next_state: int) -> None:
        if self.use != tape.OUTPUT:  # A simulation tries options before it runs their stores.
            code, constants = coalesce_stores(code, constants)
        first = self.segments[self.segment_count, _STOP]
        stop = first + len(code)
        if stop > len(self.code):
            self.code = np.resize(self.code, (2 * stop, 5))
            self.constants = np.resize(self.constants, (2 * stop, 2))
        self.code[first:stop] = code
        self.constants[first:stop] = constants
        self.slot_count = max(self.slot_count, slot_count)
        self.segment_count += 1
        self.segments[self.segment_count] = first, stop - np.count_nonzero(code[:, 0] == tape.STORE), stop, next_state


@kernel
def _mask_continuous_values(keys: Array, float_columns: Array) -> None:
    for trial in range(len(keys)):
        for column in float_columns:
            value = keys[trial, column]
            if np.isfinite(value) and (value != np.floor(value) or abs(value) > _MAX_DISCRETE_VALUE):
                keys[trial, column] = _CONTINUOUS


@kernel
def _follow_transitions(transitions: Array, segments: Array, inputs: Array, spans: Array) -> tuple[int, int]:
    """Fill `spans`. Return the state and input of the first transition that is not yet traced, or `_DONE`."""
    state = 0
    for trial in range(len(inputs)):
        segment = transitions[state, inputs[trial]]
        if not segment:
            return state, np.int64(inputs[trial])  # type: ignore[return-value]
        spans[trial, 0] = segments[segment, _FIRST]
        spans[trial, 1] = segments[segment, _STOP]
        state = segments[segment, _NEXT_STATE]
    return _DONE, 0


@kernel
def _simulate_trials(
    code: Array,
    constants: Array,
    transitions: Array,
    segments: Array,
    data: Array,
    inputs: Array,
    counts: Array,
    uniforms: Array,
    output: int,
    in_logs: bool,
    batch: Array,
    slots: Array,
    outputs: Array,
    choices: Array,
    tried: Array,
) -> tuple[int, int]:
    """Fill `choices` as `tried_in_turn` would. Only the chosen option's stores run, so no state has to be restored.

    Return as `_follow_transitions` does, or `_GUARD_TRIPPED`.
    """
    state = 0
    for trial in range(len(counts)):
        total = 0.0
        option = counts[trial] - 1
        is_chosen = False
        while True:
            segment = transitions[state, inputs[option, trial]]
            if not segment:
                return state, np.int64(inputs[option, trial])  # type: ignore[return-value]
            first = segments[segment, _FIRST_STORE if is_chosen else _FIRST]
            stop = segments[segment, _STOP if is_chosen else _FIRST_STORE]
            size = batch.shape[1]
            tape.run_operations(
                code, constants, first, stop, data[option], trial, batch, size - 1, size, slots, outputs
            )
            if is_chosen:
                break
            tried[option, trial] = np.exp(outputs[output, trial, 0]) if in_logs else outputs[output, trial, 0]
            total += tried[option, trial]
            is_chosen = option == 0 or not uniforms[trial] >= total
            option -= not is_chosen
        choices[trial] = option
        state = segments[segment, _NEXT_STATE]
    return (_GUARD_TRIPPED if tape.has_tripped_guard(slots) else _DONE), 0
