"""A user's loop with its rewritten forms, and its evaluation one parameter vector at a time."""

import copy
import re
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numba
import numpy as np

from trialwise.loop_models.compilation import compile_loop
from trialwise.loop_models.level_switching import (
    LEVEL_FIELD,
    ParameterUseError,
    find_trial_loop,
    insert_level_switch,
    require_use_within_loop,
)
from trialwise.loop_models.numba_repairs import promote_integers
from trialwise.loop_models.tracing.rewrite import (
    compile_definition,
    find_definition,
    get_code_key,
    insert_tracer_calls,
    list_reachable_objects,
    rewrite_functions,
)
from trialwise.loop_models.tracing.trial_tracer import split_at_trial_loop
from trialwise.loop_models.verification import find_output_lines
from trialwise.util.arrays import Array
from trialwise.util.code_digest import list_referenced_names
from trialwise.util.errors import InputError
from trialwise.util.hashing import compute_digest

_MATH_DOMAIN_ERROR = re.compile(r"math domain error|expected (a|argument) .*(input|value|number|integer)")


class CompilationError(Exception):
    """numba cannot compile the loop."""


class LoopProgram:
    """One version of a loop and its helpers. Their source is read here, because a worker may not have the files.

    Args:
        function: The loop, which takes `trials` and then the parameters.
        source_digest: A digest of the code of `function`.
        order: For each parameter of `function`, its row in a batch.
        family: The model family's name in messages.
        names: The names of the arrays that `function` returns.
    """

    def __init__(
        self, function: Any, source_digest: str, order: list[int], family: str, names: tuple[str, ...]
    ) -> None:
        self.function = function
        self.source_digest = source_digest
        self.file = function.__code__.co_filename
        self.order = order
        self.family = family
        self.names = names
        objects = list_reachable_objects(function)
        self.traced_codes: dict[Any, Any] = rewrite_functions(objects, insert_tracer_calls)
        self.numba_codes: dict[Any, Any] = rewrite_functions(objects, promote_integers)
        root_codes = rewrite_functions([function], split_at_trial_loop)
        self.trial_codes: dict[Any, Any] = self.traced_codes | root_codes if root_codes else {}
        codes = (part.__code__ for part in objects if hasattr(part, "__code__"))
        self.referenced_names = set().union(*map(list_referenced_names, codes))
        definition = self.definition = find_definition(function)
        self.output_lines = find_output_lines(definition) if definition else [function.__code__.co_firstlineno]

    def with_levels(self, rows: Sequence[int], level_count: int, row_count: int) -> LoopProgram:
        """Return a program in which the parameters in `rows` of a batch take the values of each trial's level.

        Its batch has `row_count` rows for each of `level_count` levels.
        """
        if self.definition is None:
            raise InputError(f"The source of {self.family} cannot be found, so its parameters cannot change by trial.")
        names = [self.function.__code__.co_varnames[1 + self.order.index(row)] for row in rows]
        try:
            require_use_within_loop(self.definition, names)
        except ParameterUseError as error:
            raise self._build_level_error(*error.args) from None
        strict, lenient = (insert_level_switch(self.definition, names, level_count, flag) for flag in (True, False))
        code: Any = compile_definition(self.function.__code__, strict, lambda definition: definition)
        key = get_code_key(code)
        program = copy.copy(self)
        program.function = FunctionType(code, self.function.__globals__, closure=self.function.__closure__)
        program.source_digest = compute_digest(self.source_digest, rows, level_count)
        program.order = self.order + [level * row_count + row for level in range(1, level_count) for row in rows]
        program.referenced_names = self.referenced_names | {LEVEL_FIELD}
        program.traced_codes = self.traced_codes | {key: compile_definition(code, strict, insert_tracer_calls)}
        program.numba_codes = self.numba_codes | {key: compile_definition(code, lenient, promote_integers)}
        if self.trial_codes:
            program.trial_codes = self.trial_codes | {key: compile_definition(code, strict, split_at_trial_loop)}
        return program

    def _build_level_error(self, line: int, reason: str) -> InputError:
        return InputError(
            f"{self.family} {reason} ({self.file}, line {line}), so a parameter cannot change there with the level. "
            "Use the parameter inside the loop, leave it out of the setting varying, or restart learning at each "
            "level with the setting reset_each or separate_levels=true."
        )

    def compile_for_trials(self, trials: Any) -> Any:
        """Return a numba dispatcher for the field types of `trials`, with integers promoted if that compiles."""
        signature = (numba.typeof(trials), *[numba.float64] * len(self.order))
        for tag, codes in (("promoted", self.numba_codes), ("original", {})):
            try:
                dispatcher = compile_loop(self.function, self.file, self.source_digest + tag, codes)
                dispatcher.compile(signature)
                return dispatcher
            except Exception as error:  # Compiling the user's code can raise any type of exception.
                reason = _summarise_numba_error(error)
        raise CompilationError(reason)

    def evaluate_vectors(self, trials: Any, trial_count: int, batch: Array, dispatcher: Any = None) -> Array:
        """Return the outputs (names, trials, vectors) of `batch`, from Python or else from a numba `dispatcher`.

        All outputs are NaN for a vector at which Python raises an arithmetic or math domain error.
        """
        shape = (len(self.names), trial_count)
        results = np.full((batch.shape[1], *shape), np.nan)
        with np.errstate(all="ignore"):
            for row, values in enumerate(batch[self.order].T.tolist()):
                try:
                    result = self._call_loop(trials, values, dispatcher)
                except ArithmeticError:
                    continue
                except ValueError as error:
                    if _MATH_DOMAIN_ERROR.match(str(error)):
                        continue
                    if self.definition and LEVEL_FIELD in self.referenced_names and str(error).startswith("zip()"):
                        line = find_trial_loop(self.definition).lineno
                        raise self._build_level_error(line, "does not iterate once over each trial") from None
                    raise
                except IndexError as error:
                    raise InputError(
                        f"{self.family} used an index out of bounds ({error}), perhaps a missing value's -1"
                    ) from error
                if not row and np.atleast_2d(result).shape != shape:
                    raise InputError(
                        f"{self.family} must return {', '.join(self.names)}, each with a value for every trial"
                    )
                results[row] = result
        return results.transpose(1, 2, 0)

    def _call_loop(self, trials: Any, values: list[float], dispatcher: Any) -> Any:
        try:
            return (dispatcher or self.function)(trials, *values)
        except ZeroDivisionError:
            if dispatcher is None:
                raise
            return self.function(trials, *values)  # numba also raises for NumPy scalars, where Python does not.


def _summarise_numba_error(error: Exception) -> str:
    """Return the first informative line of a numba `error`, with the source location that it reports."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("Failed in")]
    location = re.search(r'File "(.*)", line (\d+)', text)
    return (lines[0] if lines else type(error).__name__) + (f" ({location[1]}, line {location[2]})" if location else "")
