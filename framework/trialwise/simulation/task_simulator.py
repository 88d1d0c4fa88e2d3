"""The part of a task that simulates its environment."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from trialwise.core.model import Model
from trialwise.core.settings import Settings
from trialwise.core.subject import Subject
from trialwise.core.task_spec import TaskSpec
from trialwise.util.arrays import Array, Columns, count_rows
from trialwise.util.errors import InputError


class TaskSimulator(TaskSpec):
    """Generates designs, and simulates the behaviour of a model in them."""

    simulation: Any = Settings()
    """Settings that matter only to `design` and `simulate`."""

    def design(self, n_trials: int | None, rng: np.random.Generator) -> Columns:
        """Generate the tidy columns of one new subject, with placeholder values for the behaviour.

        Args:
            n_trials: The number of trials. None selects the task's default.
            rng: The random number generator.

        Returns:
            The columns that `simulate` and `subject` need.
        """
        raise InputError(f"The task {self.name} cannot be simulated: it does not implement `design`.")

    def blank_subject(self, id: str, n_trials: int | None, rng: np.random.Generator) -> tuple[Columns, Subject]:
        """Generate a design, and build a `Subject` with placeholder behaviour from it.

        Args:
            id: The subject's id.
            n_trials: The number of trials. None selects the task's default.
            rng: The random number generator.

        Returns:
            The design and the subject.
        """
        design = self.design(n_trials, rng)
        return design, self.subject(id, design, np.arange(count_rows(design)))

    def simulate(self, model: Model, vectors: Array, design: Columns, rng: np.random.Generator) -> Columns:
        """Return one subject's tidy columns, with the behaviour in `design` replaced by that of `model`.

        Args:
            model: The model.
            vectors: Parameter vectors on the natural scale, one in each row.
            design: Tidy columns from `design`, or a real subject's.
            rng: The random number generator.

        Returns:
            New tidy columns.
        """
        raise InputError(f"The task {self.name} cannot be simulated: it does not implement `simulate`.")

    def with_misses(self, columns: Columns) -> Columns:
        """Return `columns` with each kind of incomplete trial that a model must handle. Used by `check`.

        Args:
            columns: Tidy columns.

        Returns:
            A changed copy.
        """
        return columns

    def readable(self, columns: Columns) -> Columns:
        """Convert tidy `columns` to the columns of a simulated data file, which the task must be able to read.

        Args:
            columns: Tidy columns.

        Returns:
            The columns of the file.
        """
        return columns

    def simulation_like(self, columns: Columns) -> dict[str, Any]:
        """Infer the simulation settings that match the study in `columns`.

        Args:
            columns: Tidy columns.

        Returns:
            Values of settings, by name.
        """
        return {}

    def like(self, columns: Columns) -> Self:
        """Return a copy of the task with the settings that `simulation_like` infers from `columns`.

        Args:
            columns: Tidy columns.

        Returns:
            A copy of the task.
        """
        return self.for_simulation(self.simulation_like(columns))

    def describe_simulation(self) -> str:
        """Return a description of the simulation settings, for messages."""
        return ", ".join(f"{key}={value}" for key, value in self.simulation) or "the task's one environment"

    def calibrated(self, units: Columns) -> Self:
        """Return the task calibrated to simulate one fitted subject.

        Args:
            units: The subject's rows of a fit's `units` table.

        Returns:
            This task, or a copy.
        """
        return self

    def for_simulation(self, values: Mapping[str, Any]) -> Self:
        """Return a copy of the task with `settings` and `simulation` updated from `values`.

        Args:
            values: Values of settings, by name. Undeclared names are ignored.

        Returns:
            The copy.
        """
        task = self.configured(values)
        task.simulation = type(self.simulation).pick({**dict(self.simulation), **values})
        return task
