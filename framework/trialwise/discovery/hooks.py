"""The hooks through which a plugin registers its objects. They do nothing else."""

from collections.abc import Iterable
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("trialwise")
hookimpl = pluggy.HookimplMarker("trialwise")


@hookspec
def trialwise_tasks() -> Iterable[Any]:
    """Return `Task` objects."""
    return ()


@hookspec
def trialwise_models() -> Iterable[Any]:
    """Return `Model` objects."""
    return ()


@hookspec
def trialwise_fitters() -> Iterable[Any]:
    """Return `Fitter` objects."""
    return ()


@hookspec
def trialwise_comparators() -> Iterable[Any]:
    """Return `Comparator` objects."""
    return ()


@hookspec
def trialwise_analyses() -> Iterable[Any]:
    """Return `Analysis` objects."""
    return ()


@hookspec
def trialwise_response_models() -> Iterable[Any]:
    """Return `ResponseModel` objects."""
    return ()
