"""The simulation of choices and outcomes on `one-choice`."""

import copy
from typing import Self

import numpy as np

from trialwise.core.model import Model
from trialwise.simulation.choice_simulation import Alternatives, choose
from trialwise.tasks.one_choice.base_task import OneChoiceBase
from trialwise.tasks.one_choice.schedule import Schedule
from trialwise.tasks.one_choice.trials import stack_option_columns
from trialwise.util.arrays import Array, Columns, count_rows, take
from trialwise.util.errors import InputError


class OneChoiceSimulator(OneChoiceBase):
    """Draws designs from an environment or a study's schedule, and choices from a model."""

    _schedule: Schedule | None = None

    def like(self, columns: Columns) -> Self:
        task = copy.copy(self)
        task._schedule = Schedule(columns, len(self._options), self.settings.reset_each)
        return task

    def describe_simulation(self) -> str:
        if self._schedule and not self.simulation.environment:
            return f"the study's own schedule, in which outcomes that were not shown come from {self._schedule.source}"
        units = ", ".join(f"{name}={self._get_outcome_setting(name):g}" for name in ("reward_scale", "initial_value"))
        return f"environment={self.simulation.environment or 'reversal'}, {units}"

    def design(self, n_trials: int | None, rng: np.random.Generator) -> Columns:
        if self._schedule and not self.simulation.environment:
            return self._schedule.draw_design(n_trials, rng)
        environment = self._environment
        n_options = len(self._options)
        if n_options != len(environment.options) and not environment.supports_any_option_count:
            raise InputError(
                f"The environment {self.simulation.environment} has "
                f"{len(environment.options)} options, not {n_options}."
            )
        n_trials = n_trials or environment.n_trials
        counters = {"session": np.full(n_trials, "1", dtype=object), "trial": np.arange(1, n_trials + 1)}
        blank = {"choice": np.zeros(n_trials, dtype=np.int64), "reward": np.zeros(n_trials)}
        return counters | blank | environment.draw_outcomes(n_trials, n_options, rng)

    def simulate(self, model: Model, vectors: Array, design: Columns, rng: np.random.Generator) -> Columns:
        n_options = len(self._options)
        has_choice = design["choice"] >= 0
        if "pays_0" in design:
            pays, costs = (stack_option_columns(design, name, n_options, 0.0)[has_choice] for name in ("pays", "costs"))
        elif self._schedule and not self.simulation.environment:
            pays, costs = (values[has_choice] for values in self._schedule.draw_outcomes(design, rng))
        else:
            raise InputError("Omit environment=: a real subject's trials are simulated with the study's schedule.")
        subject = self.subject("", design, np.arange(len(has_choice)))
        choice_columns = design if has_choice.all() else take(design, has_choice)
        trial = np.arange(subject.n_trials)
        has_losses = "loss" in design or "costs_0" in design
        forced = choice_columns.get("forced", np.zeros(len(trial))) == 1
        is_available = np.where(
            forced[:, None], choice_columns["choice"][:, None] == np.arange(n_options), subject.trials.offered
        )
        counts = is_available.sum(axis=1)
        sorted_options = np.argsort(-is_available, axis=1, kind="stable").T[: counts.max(initial=1)]
        candidate_events = [
            self._build_events(choice_columns, k, pays[trial, k], costs[trial, k] if has_losses else None)
            for k in sorted_options
        ]
        fields = {name: np.stack([events[name] for events in candidate_events]) for name in self.events}
        alternatives = Alternatives(fields, counts, rng.random(len(trial)))
        seed = int(rng.integers(2**62))
        choice = choose(model, subject, vectors, "p_choice", alternatives, seed)["choice"]
        columns = {name: values for name, values in design.items() if name != "rt" or "rt" in model.outcomes.names}
        simulated = {"choice": choice, "reward": pays[trial, choice]}
        if has_losses:
            simulated["loss"] = costs[trial, choice]
        for name, values in simulated.items():
            columns[name] = np.full(len(has_choice), -1 if name == "choice" else np.nan)
            columns[name][has_choice] = values
        if "rt" in design and "rt" not in columns:
            columns["rt"] = np.full(len(has_choice), np.nan)
        return columns

    def with_misses(self, columns: Columns) -> Columns:
        return columns | {"reward": np.where(np.arange(count_rows(columns)) % 10 == 7, np.nan, columns["reward"])}

    def readable(self, columns: Columns) -> Columns:
        n_options = len(self._options)
        labels = np.array([*self._options, None])
        table = {k: v for k, v in columns.items() if k.rpartition("_")[0] not in ("pays", "costs", "offered", "shown")}
        table |= {name: labels[columns[name]] for name in ("choice", "better") if name in columns}
        if not self._has_choices:
            del table["choice"]
        if "rt" in table and np.isnan(table["rt"]).all():
            del table["rt"]
        offered = stack_option_columns(columns, "offered", n_options, 1)
        shown = stack_option_columns(columns, "shown", n_options, np.nan)
        sorted_options = np.argsort(-offered, axis=1, kind="stable")[:, : offered.sum(axis=1).max()]
        for number, option in enumerate(sorted_options.T, 1):
            index = np.arange(len(option)), option
            if "offered_0" in columns:
                table[f"option{number}"] = labels[np.where(offered[index], option, -1)]
            if "shown_0" in columns:
                table[f"reward{number}"] = np.where(option == columns["choice"], columns["reward"], shown[index])
        return table
