"""The `Analysis` interface and its inputs."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from trialwise.core.dataset import Dataset
from trialwise.core.fitter import Fitter
from trialwise.core.model import Model
from trialwise.core.predictions import predict_trials
from trialwise.core.settings import Component
from trialwise.core.subject import Subject
from trialwise.simulation.subject_simulation import log_invalid_run_counts, simulate_subject, take_invalid_run_counts
from trialwise.simulation.task_simulator import TaskSimulator
from trialwise.util.arrays import Array, Columns
from trialwise.util.hashing import derive_seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_JOBS = 32
MEASURED = "measured"


class NotApplicable(Exception):
    """Raised by an analysis that the data or fits cannot support. The message gives the reason."""


class Executor(Protocol):
    """Runs the jobs of an analysis."""

    def with_cost_estimate(self, seconds: float) -> Executor:
        """Return the executor to use for work that takes about `seconds` on one core."""

    def map[Result](self, work: Sequence[Callable[[], Result]], label: str) -> list[Result]:
        """Run each job in `work` and return the results in order. `label` is the progress text."""


@dataclass(frozen=True)
class Estimates:
    """The parameter estimates of one model for one subject."""

    model: Model
    vectors: Array
    units: Columns
    """The subject's rows of the fit's `units` table."""
    extended: Estimates | None = None
    """The same with the parameters that the task added in the fit, if it added any."""
    draws: Array | None = None
    """Posterior draws of `vectors` along a first axis, if the fit has a group prior."""

    @classmethod
    def from_complete(cls, model: Model, complete_model: Model, vectors: Array, units: Columns) -> Estimates:
        """Return the estimates of `model`, given the `vectors` of `complete_model` from `Subject.extend_model`."""
        extended = None if complete_model is model else cls(complete_model, vectors, units)
        return cls(model, vectors[:, : len(model.parameters)].copy(), units, extended)

    @property
    def complete(self) -> Estimates:
        """The estimates of every parameter that was fitted."""
        return self.extended or self

    def get_draw(self, index: int) -> Array:
        """Return the posterior draw `index` of `vectors`, or `vectors` if there are no `draws`."""
        return self.vectors if self.draws is None else self.draws[index % len(self.draws)]


@dataclass(frozen=True)
class Case:
    """One subject with their tidy columns and their estimates under each model."""

    task: TaskSimulator
    subject: Subject
    columns: Columns
    fits: Sequence[Estimates]
    seed: int

    def predict(self, fit: Estimates) -> Columns:
        return predict_trials(self.task, fit.complete.model, self.subject, fit.complete.vectors, self.seed)

    def simulate(self, fit: Estimates, repeat: int) -> Columns:
        """Return tidy columns simulated from `fit` under this subject's design. `repeat` selects the draw."""
        rng = np.random.default_rng(derive_seed(self.seed, "simulate", fit.model.name, self.subject.id, repeat))
        task = self.task.calibrated(fit.units) if fit.units else self.task
        return simulate_subject(task, fit.complete.model, fit.complete.get_draw(repeat), self.columns, rng)


@dataclass(frozen=True)
class Inputs:
    """A dataset and, if there are any, the fits to analyse."""

    dataset: Dataset
    cases: Sequence[Case]
    models: Sequence[Model]
    parameters: pd.DataFrame
    fitter: Fitter | None
    engine: Executor
    _shared: dict[Any, Any] = field(default_factory=dict)

    def each[Result](self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Return `function(case, *arguments)` for every case, computed in parallel and cached across analyses."""
        if (function, arguments) not in self._shared:
            batch_size = len(self.cases) // _MAX_JOBS + 1  # Shared objects are serialised once per job.
            batches = (self.cases[first : first + batch_size] for first in range(0, len(self.cases), batch_size))
            work = [partial(_apply_to_cases, function, batch, arguments) for batch in batches]
            # A loop is compared with plain Python for each subject, which takes about twice as long.
            cost_per_row = sum(1 if model.thread_safe else 2 for model in self.models)
            cost = len(self.dataset.columns["row"]) * max(cost_per_row, 1)
            batch_results = self.engine.with_cost_estimate(cost / 50_000).map(work, "Analysing")
            self._shared[function, arguments] = [result for results, _ in batch_results for result in results]
            log_invalid_run_counts(sum((counts for _, counts in batch_results), Counter()))
        if reasons := [result for result in self._shared[function, arguments] if isinstance(result, NotApplicable)]:
            raise reasons[0]
        return self._shared[function, arguments]


def _apply_to_cases(
    function: Callable[..., Any], cases: Sequence[Case], arguments: tuple[Any, ...]
) -> tuple[list[Any], Counter[str]]:
    """Return `function(case, *arguments)` for each of `cases`, or a list of the `NotApplicable` that it raised.

    The second result counts the invalid simulated runs of each model.
    """
    try:
        return [function(case, *arguments) for case in cases], take_invalid_run_counts()
    except NotApplicable as reason:  # If raised, the executor would record a failed job.
        return [reason], Counter()


class Analysis(Component, ABC):
    """Turns a dataset and its fits into a tidy table and a figure. The docstring is its caption in the report."""

    task: str | None = None
    title: str = ""
    """The heading in the report. Defaults to the name."""
    by: tuple[str, ...] = ("source",)
    """The columns to group by when averaging over subjects."""
    values: tuple[str, ...] = ("effect",)
    """The columns to average over subjects."""
    probabilities: tuple[str, ...] = ()
    """The columns in `values` that are probabilities; their intervals are clipped to [0, 1]."""

    headline: Mapping[str, Any] | None = None
    """If not None, a report with no other analysis shows this one for the best model, with these settings."""

    descriptive: bool = False
    """Whether `describe` runs this analysis, as a standard summary of the data that needs no model."""
    repeatable: bool = True
    """False if the table is not determined by the seed, for example because it holds timings."""

    def suits(self, task: TaskSimulator) -> bool:
        """Return whether this analysis applies to `task`.

        Args:
            task: A task.

        Returns:
            True if the analysis should run on that task's data.
        """
        return self.task in (None, task.name)

    @abstractmethod
    def run(self, inputs: Inputs) -> pd.DataFrame:
        """Compute the main table, with rows for each subject.

        Args:
            inputs: The dataset, and each subject with their estimates.

        Returns:
            The main table, with the columns in `by` and `values`, and `subject`. The values of any column
            `definition` are appended to the caption.
        """

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Derive additional tables from the main table. The default is `group`: means with 95% intervals.

        Args:
            table: The table that `run` returned.
            inputs: The dataset, and each subject with their estimates.

        Returns:
            Tables by file name suffix.
        """
        return {"group": group_means(table, self.by, self.values, self.probabilities)}

    @abstractmethod
    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        """Plot the main table and its group means.

        Args:
            table: The table that `run` returned.
            group: The group means of `table`.

        Returns:
            A matplotlib figure.
        """

    def draw(self, tables: Mapping[str, pd.DataFrame]) -> Figure:
        """Return the figure, given all tables by file name. Override this method to plot an additional table.

        Args:
            tables: The main table and the further ones.

        Returns:
            A matplotlib figure.
        """
        return self.figure(tables[self.name], tables.get(f"{self.name}-group", tables[self.name]))


def group_means(
    table: pd.DataFrame, by: Sequence[str], values: Sequence[str], probabilities: Collection[str] = ()
) -> pd.DataFrame:
    """Return means over subjects with 95% t intervals.

    Args:
        table: A row for each subject in each cell.
        by: The columns that identify a cell.
        values: The columns to average.
        probabilities: The columns in `values` whose intervals are clipped to [0, 1].

    Returns:
        A row for each cell, with `mean, lower, upper, n`; prefixed by its name for each value but the first.
    """
    from scipy.special import stdtrit

    groups = table.groupby(list(by), sort=False, dropna=False)
    columns: Columns = {}
    for index, name in enumerate(values):
        mean = groups[name].mean()
        n = groups[name].count()
        margin = stdtrit(np.maximum(n - 1, 1), 0.975) * groups[name].sem()
        prefix = f"{name}_" if index else ""
        count_column = f"n_{name}" if index else "n"
        lower = mean - margin
        upper = mean + margin
        if name in probabilities:
            lower = lower.clip(0, 1)
            upper = upper.clip(0, 1)
        columns |= {f"{prefix}mean": mean, f"{prefix}lower": lower, f"{prefix}upper": upper, count_column: n}
    return pd.DataFrame(columns).reset_index()
