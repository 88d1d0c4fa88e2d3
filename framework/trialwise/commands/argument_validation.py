"""Validating the arguments of a command against its annotations, before any work starts."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache, wraps
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from trialwise.core.model import Model
from trialwise.util.errors import InputError
from trialwise.util.paths import as_path

# The code that reads these arguments validates them, with more specific messages.
_DATA_ARGUMENTS = ("data", "study", "folders", "params", "subjects_table", "plugin")
# A single value is accepted in place of a list.
_LIST_ARGUMENTS = ("models", "only", "plugins")


def validate_command[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a command to validate its arguments, expand `~` in `out`, and convert `MemoryError` to `InputError`."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_command(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        arguments = {
            name: _normalise_argument(signature.parameters[name], value)
            for name, value in bound.arguments.items()
            if name not in _DATA_ARGUMENTS
        }
        try:
            _build_validator(function)(**arguments)
        except ValidationError as error:
            raise _build_input_error(error, arguments) from None
        if arguments.get("out") is not None:
            arguments["out"] = as_path(arguments["out"])
        bound.arguments.update(arguments)
        try:
            return function(*bound.args, **bound.kwargs)
        except MemoryError:
            raise InputError("There is not enough memory for these data. Split them, or use fewer --jobs.") from None

    return call_command


def _normalise_argument(parameter: inspect.Parameter, value: Any) -> Any:
    """Convert NumPy values to Python ones, iterables to lists, and None to an empty default."""
    if value is None:
        return () if parameter.default == () else None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | os.PathLike | Model):
        return [value] if parameter.name in _LIST_ARGUMENTS else value
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return list(value)
    return value


@cache
def _build_validator(function: Callable[..., Any]) -> Callable[..., None]:
    """Return a function that only validates keyword arguments against the annotations of `function`.

    It is separate from `function`, so that a `ValidationError` in a plugin is not reported as a wrong argument.
    """
    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in _DATA_ARGUMENTS
    ]

    def accept_arguments(**arguments: Any) -> None:
        pass

    vars(accept_arguments)["__signature__"] = inspect.Signature(parameters)
    accept_arguments.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return validate_call(config=ConfigDict(strict=True))(accept_arguments)


def _build_input_error(error: ValidationError, arguments: Mapping[str, Any]) -> InputError:
    """Return an error that names the first invalid argument, its value, and each type that it could have had."""
    name = str(error.errors()[0]["loc"][0])
    reasons = dict.fromkeys(detail["msg"] for detail in error.errors() if detail["loc"][0] == name)
    return InputError(f"The argument {name}={arguments[name]!r:.80} is invalid. {'. '.join(reasons)}.")
