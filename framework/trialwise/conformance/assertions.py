"""Assertions and helpers shared by the checks of every kind of component."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from trialwise.analyses.analysis import NotApplicable
from trialwise.core.model import Model
from trialwise.core.parameters import Parameter
from trialwise.core.subject import Subject
from trialwise.parallel.executor import JobExecutor, JobFailure
from trialwise.tasks.task import Task
from trialwise.util.arrays import Array, Columns, Likelihood
from trialwise.util.errors import InputError, describe_error


class ConformanceError(AssertionError):
    """A check ran, and the component failed it."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ConformanceError(message)


def is_close(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` (arrays, tables or mappings of arrays) are equal up to rounding error."""
    if isinstance(first, Mapping) or hasattr(first, "columns"):
        return list(first.keys()) == list(second.keys()) and all(is_close(first[key], second[key]) for key in first)
    first = np.asarray(first)
    second = np.asarray(second)
    if first.shape != second.shape:
        return False
    if first.dtype.kind == "f" and second.dtype.kind == "f":
        return np.allclose(first, second, rtol=1e-9, atol=1e-9, equal_nan=True)
    return np.array_equal(first.astype(str), second.astype(str))


def require_same_in_a_worker(job: Callable[[], Any]) -> None:
    [(_, worker_result)] = JobExecutor(2, progress=False).run([job], "Checking", isolate=True)
    if isinstance(worker_result, JobFailure):
        raise ConformanceError(f"the component fails in a worker process: {worker_result.cause}")
    require(is_close(worker_result, job()), "the component's results differ in a worker process: look for global state")


def run_checks[Fixture](
    checks: Sequence[Callable[[Fixture], None]], build_fixture: Callable[[], Fixture]
) -> dict[str, str | None]:
    """Run `checks`, and map each name to its failure message: "" if it passed, and None if it does not apply."""
    messages: dict[str, str | None] = {}
    for check in checks:
        name = check.__name__.removeprefix("check_")
        try:
            check(build_fixture())  # A new fixture, so that one failure cannot affect the next check.
            messages[name] = ""
        except NotApplicable:
            messages[name] = None
        except AssertionError as error:
            messages[name] = str(error) or describe_error(error)
        except Exception as error:  # Raised by the user's component.
            messages[name] = describe_error(error)
    return messages


class RandomChoiceModel(Model):
    """A model that chooses at random, independently of the component under test, with a `bias` toward option 0."""

    name = family = "guess"
    parameters: tuple[Parameter, ...] = ()

    def __init__(self, task: Task, bias: float = 0.0) -> None:
        self.task = task.name
        self.task_object = task
        self.bias = bias

    def likelihood(self, subject: Subject) -> Likelihood:
        return lambda vectors: np.zeros(len(vectors))

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        if not self.task_object.observed:
            raise InputError(f"the task {self.task} must declare `events` and `observed`")
        uniform_probability = (1 - self.bias) / self.task_object.n_options(subject)
        pairs = zip(self.task_object.probabilities, self.task_object.observed, strict=True)
        return {name: uniform_probability + self.bias * (getattr(subject.trials, field) == 0) for name, field in pairs}


def simulate_subject(task: Task, model: Model, vectors: Array, n_trials: int | None, seed: int) -> Columns:
    """Return the tidy columns of one synthetic subject, simulated from `model` on `task`."""
    rng = np.random.default_rng(seed)
    return task.simulate(model, vectors, task.design(n_trials, rng), rng)


def require_simulation(task: Task) -> None:
    """Raise `NotApplicable` unless `task` implements `design` and `simulate`."""
    if type(task).design is Task.design or type(task).simulate is Task.simulate:
        raise NotApplicable(f"the task {task.name} cannot be simulated")
