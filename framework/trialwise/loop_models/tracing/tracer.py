"""One traced run of a loop. Where a branch depends on a parameter, both arms run and their results are merged."""

import dis
import operator
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from trialwise.compiled import tape
from trialwise.loop_models.tracing.function_overrides import OVERRIDES, Function, get_method_override, to_object_array
from trialwise.loop_models.tracing.masking import Branch, GuardedDefaultDict, MaskedStoreProxy
from trialwise.loop_models.tracing.rewrite import TRACER, get_code_key, list_reachable_objects
from trialwise.loop_models.tracing.traced_values import (
    Recording,
    TracedValue,
    TracingError,
    apply_elementwise,
    get_owner,
    negate_condition,
    select_where,
    to_condition,
    to_numpy_scalar,
)
from trialwise.loop_models.tracing.trial_axis import TrialAxisValue
from trialwise.util.arrays import Array
from trialwise.util.gc_tuning import pause_gc

# Methods of arrays and containers, and NumPy functions, that mutate an argument.
_MUTATING_NAMES = {"fill", "sort", "put", "append", "extend", "insert", "pop", "remove", "clear", "reverse", "update"}
_MUTATING_NAMES |= {"setdefault", "popitem", "at", "copyto", "fill_diagonal", "putmask", "place", "put_along_axis"}
_MUTATING_NAMES |= {"resize", "partition", "setflags", "setfield"}
_EXPLICIT_METHODS = ("__init__", "__post_init__", "__call__")
_PURE_BUILTINS = (all, any, divmod, pow, round, sorted, str)
_PURE_METHOD_OWNERS = (np.ndarray, np.generic, np.ufunc, list, tuple, dict, str, int, float)


def _is_pure(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Return whether a call of the library `function` is known to have no side effect."""
    name = getattr(function, "__name__", "__")
    if "out" in options or name.startswith("__"):
        return False
    if isinstance(function, np.ufunc):
        return len(arguments) == function.nin
    if isinstance(getattr(function, "__self__", None), _PURE_METHOD_OWNERS):
        return name not in _MUTATING_NAMES
    module = getattr(function, "__module__", None) or ""
    if module in ("math", "numpy", "numpy.linalg") or module.startswith("scipy.special"):
        return name not in _MUTATING_NAMES or name in ("append", "insert", "sort")
    return function in _PURE_BUILTINS


@cache
def _list_mutating_members(user_class: Any) -> list[str]:
    """Return the property getters and operator methods of `user_class` that store a value. They run unrewritten."""
    names = []
    for name, member in vars(user_class).items():
        function = member.fget if isinstance(member, property) else member
        is_implicit = isinstance(member, property) or (name.startswith("__") and name not in _EXPLICIT_METHODS)
        if is_implicit and type(function) is FunctionType:
            opnames = {instruction.opname for instruction in dis.get_instructions(function)}
            if opnames & {"STORE_ATTR", "STORE_SUBSCR"}:
                names.append(f"{user_class.__name__}.{name}")
    return names


def trace_subject(
    function: Any,
    codes: Mapping[tuple[Any, ...], CodeType],
    order: list[int],
    trials: Any,
    use: int,
    result_mask: Array,
) -> tape.Tape:
    """Return a tape of one run of `function` on `trials`. `result_mask` selects its results, by output and trial."""
    tracer = Tracer(codes, list_reachable_objects(function))
    with pause_gc():
        result = tracer.trace_function(function, trials, order)
        try:
            values = np.array(result, dtype=object, ndmin=2)[: len(result_mask)][result_mask]
        except (TypeError, ValueError, IndexError) as error:
            raise TracingError(f"the loop does not return a number for each trial: {error}") from None
        for value, output, trial in zip(values, *np.nonzero(result_mask), strict=True):
            tracer.records.record_effect(use, value, output, trial)
    del result, values
    code, constants, slot_count = tracer.records.assemble_code()
    return tape.Tape(code, constants, slot_count, np.array([[0, len(code)]], np.int32), np.empty((1, 0)))


class Tracer:
    """The runtime that rewritten code calls.

    Args:
        codes: The rewritten code of the user's functions, by `get_code_key`.
        shared_objects: The objects that outlive a call, such as globals and defaults. A loop may not mutate them.
    """

    index_builder = np.s_

    def __init__(self, codes: Mapping[tuple[Any, ...], CodeType], shared_objects: Iterable[Any]) -> None:
        self.codes = codes
        self.records = Recording()
        self.records.frozen.update((id(shared), shared) for shared in shared_objects)
        self.conditions = self.records.conditions
        classes = (shared for shared in self.records.frozen.values() if isinstance(shared, type))
        self._mutating_members = [name for user_class in classes for name in _list_mutating_members(user_class)]
        self._overrides = OVERRIDES | {defaultdict: partial(GuardedDefaultDict, self.conditions)}

    def trace_function(self, function: FunctionType, trials: Any, order: list[int]) -> Any:
        """Trace `function` on `trials` and return its result. `order` gives each parameter's row in a batch."""
        if get_code_key(function.__code__) not in self.codes:
            raise TracingError("the loop's source code cannot be found")
        parameters = [self.records.record_input(tape.PARAMETER, row, is_numpy=False) for row in order]
        try:
            with np.errstate(all="ignore"):
                return self.resolve_function(function)(trials, *parameters)
        except Exception as error:  # The user's code is running.
            frames = [
                (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if TRACER in frame.f_globals
            ]
            cause = error.__cause__ if isinstance(error.__cause__, TracingError) else error
            location = f"line {frames[-1][1]}, in {frames[-1][0].f_code.co_name}: " if frames else ""
            raise TracingError(f"{location}{cause}") from None

    def resolve_function(self, function: Any) -> Function:
        """Return the callable to trace instead of `function`: an override, a rewritten copy or a wrapper."""
        callable_type = type(function)
        if callable_type is MethodType:
            if isinstance(function.__self__, TrialAxisValue | Tracer):
                return function
            return MethodType(self.resolve_function(function.__func__), function.__self__)
        if override := function.__hash__ and self._overrides.get(function):
            return override
        if callable_type is partial:
            return partial(self.resolve_function(function.func), *function.args, **function.keywords)
        if callable_type is BuiltinFunctionType and type(function.__self__) is np.ndarray:
            return get_method_override(function.__self__, function.__name__) or self._wrap_library_function(function)
        python_function = getattr(function, "py_func", function)
        if type(python_function) is FunctionType and TRACER in python_function.__globals__:
            return python_function  # It was defined within rewritten code.
        if self._has_rewritten_code(python_function):
            rewritten_copy = FunctionType(
                self.codes[get_code_key(python_function.__code__)],
                python_function.__globals__ | {TRACER: self},
                None,
                python_function.__defaults__,
                python_function.__closure__,
                python_function.__kwdefaults__,
            )
            self._overrides[function] = rewritten_copy
            return rewritten_copy
        if self._has_rewritten_code(callable_type.__call__):
            return MethodType(self.resolve_function(callable_type.__call__), function)
        if callable_type is type and function.__new__ is object.__new__ and self._has_rewritten_code(function.__init__):
            return lambda *arguments, **options: self._create_instance(function, arguments, options)
        return self._wrap_library_function(function)

    def _has_rewritten_code(self, function: Any) -> bool:
        return type(function) is FunctionType and get_code_key(function.__code__) in self.codes

    def _create_instance(self, callable_type: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        instance = object.__new__(callable_type)
        self.resolve_function(callable_type.__init__)(instance, *arguments, **options)
        return instance

    def _wrap_library_function(self, function: Function) -> Function:
        def call_library(*arguments: Any, **options: Any) -> Any:
            is_pure = _is_pure(function, arguments, options)
            if not is_pure:
                self._validate_impure_call(function, [*arguments, *options.values()])
            try:
                result = function(*arguments, **options)
            except TypeError:  # Retry with float arrays, which works if they hold no traced value.
                if not is_pure:
                    raise
                float_arguments = (
                    a.astype(float) if type(a) is np.ndarray and a.dtype == object else a for a in arguments
                )
                result = function(*float_arguments, **options)
            if not is_pure:
                return result
            if any(result is argument for argument in arguments):
                if type(result) is np.ndarray and result is not arguments[0]:  # It was a positional `out`.
                    self._validate_impure_call(function, [result])
                return result
            return result if type(getattr(function, "__self__", None)) is dict else to_object_array(result)

        return call_library

    def _validate_impure_call(self, function: Any, arguments: list[Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        if self.conditions:
            self.raise_error(f"{name} is called under a condition on a parameter, and may have side effects")
        if function in (isinstance, type, hasattr, getattr):
            self.require_concrete(arguments[0])
        elif function is iter or "random" in str(getattr(function, "__module__", "")):
            self.raise_error(f"{name} has state that cannot be recorded")
        owner = getattr(function, "__self__", None)
        for argument in (owner, *arguments):
            if isinstance(argument, np.ndarray | list | dict | set):
                self._require_mutable(argument)

    def _require_mutable(self, container: Any) -> None:
        if id(get_owner(container)) in self.records.frozen:
            self.raise_error(
                "a container is changed that outlives the call, or that was rebound under a condition on a parameter"
            )

    def require_reiterable(self, iterable: Any) -> Any:
        if self.conditions and isinstance(iterable, Iterator):
            self.raise_error("an iterator is advanced under a condition on a parameter")
        return iterable

    def require_concrete(self, value: Any) -> Any:
        if isinstance(value, TracedValue | TrialAxisValue):
            self.raise_error("the type, identity or pattern of a recorded value is tested")
        return value

    def raise_error(self, reason: str) -> NoReturn:
        raise TracingError(reason)

    def evaluate_comparison(self, name: str, left: Any, right: Any) -> Any:
        if (type(left) is np.ndarray and left.dtype == object) or (type(right) is np.ndarray and right.dtype == object):
            return apply_elementwise(lambda a, b: to_numpy_scalar(getattr(operator, name)(a, b)), left, right)
        return getattr(operator, name)(left, right)

    def evaluate_not(self, value: Any) -> Any:
        negation = negate_condition(value)
        if type(negation) is TracedValue:
            negation.is_numpy = False
        return negation

    def evaluate_and(self, first: Any, second: Callable[[], Any]) -> Any:
        return self.evaluate_conditional(first, second, lambda: first)

    def evaluate_or(self, first: Any, second: Callable[[], Any]) -> Any:
        return self.evaluate_conditional(first, lambda: first, second)

    def evaluate_conditional(self, test: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        if type(test) is not TracedValue:
            return if_true() if test else if_false()
        values = []
        for condition, arm in ((to_condition(test), if_true), (negate_condition(test), if_false)):
            self.add_condition(condition)
            values.append(arm())
            self.conditions.pop()
        return select_where(test, *values)

    def open_branch(self, test: Any) -> bool | Branch:
        return Branch(self, to_condition(test)) if type(test) is TracedValue else bool(test)

    def add_condition(self, condition: TracedValue) -> None:
        if self._mutating_members:
            self.raise_error(f"{self._mutating_members[0]} changes its object, which a condition cannot mask")
        self.conditions.append(self.conditions[-1] & condition if self.conditions else condition)

    def wrap_store_target(self, container: Any) -> Any:
        self._require_mutable(container)
        if self.conditions:
            return MaskedStoreProxy(container, self.conditions[-1])
        return container

    def apply_in_place(self, old: Any, new: Any) -> Any:
        """Complete `old += ...` with the result `new`, in place if `old` is an array or a list."""
        if isinstance(old, TracedValue | float | int | np.generic | tuple | str):
            return new
        if type(old) is not np.ndarray and type(old) is not list:
            self.raise_error(f"a {type(old).__name__} is updated in place")
        if type(old) is np.ndarray and old.dtype != object and new.dtype == object:
            self.raise_error("a parameter updates an array derived from the data: allocate the array with np.zeros")
        self.wrap_store_target(old)[:] = new
        return old
