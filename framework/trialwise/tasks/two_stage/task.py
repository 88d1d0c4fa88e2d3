"""The `two-stage` task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from trialwise.core.model import Model
from trialwise.core.settings import Names, Settings, split_names
from trialwise.core.subject import Subject
from trialwise.ingestion.column_decoding import ResetEach, mark_resets, require_reset_column
from trialwise.ingestion.table import Table
from trialwise.ingestion.task_decoder import Tidy
from trialwise.simulation.choice_simulation import settle
from trialwise.tasks.task import Task
from trialwise.tasks.two_stage import label_decoding, transitions
from trialwise.tasks.two_stage.environments import ENVIRONMENTS, Environment, RandomDraws, SimulatesChoices
from trialwise.tasks.two_stage.trials import TwoStageSubject, TwoStageTrials
from trialwise.util.arrays import Array, Columns, starts

_EVENTS = ("action1", "state", "action2", "reward")


def _validate_reward_range(reward_range: tuple[float, ...]) -> tuple[float, ...]:
    if reward_range and (len(reward_range) != 2 or reward_range[0] >= reward_range[1]):
        raise ValueError("give the lowest reward and then the highest")
    return reward_range


class TwoStageSettings(Settings):
    common_probability: float | None = Field(
        default=None, ge=0.5, le=1, description="Probability of the common transition. Inferred unless set."
    )
    check_transitions: bool = Field(
        default=True, description="Stop if the data contradict common_probability, or the transitions reverse."
    )
    rewarded: str | None = Field(default=None, description="The value of the reward column that means a reward.")
    reward_range: Annotated[tuple[float, ...], BeforeValidator(split_names), AfterValidator(_validate_reward_range)] = (
        Field(
            default=(), description="For graded rewards, the two that become 0 and 1, as in -4,5. Inferred unless set."
        )
    )
    missed: Names = Field(
        default=(), description="Labels that mark a missed choice or a lost value, other than blanks and NA."
    )
    reset_each: ResetEach | None = Field(
        default=None,
        description="When learning resets: session, block or never. Unless set, at a new session of a new level.",
    )


class TwoStageSimulationSettings(Settings):
    environment: Literal["rat", "human", "points"] | None = Field(
        default=None,
        description=(
            "How rewards are given: rat, human or points. Follows the study, or else is rat if "
            "common_probability > 0.75."
        ),
    )


class TwoStage(Task):
    """Two choices and a reward on each trial. Tidy columns are coded as in `TwoStageTrials`."""

    name = "two-stage"
    required = events = _EVENTS
    observed = ("action1", "action2")
    counters = ("block", "trial")
    optional = ("transition", "stage", "response", "rt1", "rt2", "timeout", "timeout1", "timeout2")
    column_roles = label_decoding.COLUMN_ROLES
    layouts = {"hBayesDM": {"subject": "subjID", "action1": "level1_choice", "action2": "level2_choice"}}  # noqa: RUF012
    probabilities = ("p_action1", "p_action2")
    chance = 0.5
    settings: TwoStageSettings = TwoStageSettings()
    simulation: TwoStageSimulationSettings = TwoStageSimulationSettings()

    def methods(self) -> str:
        resets = f"was reset at the start of each {self._reset_each}"
        if self._reset_each == "never":
            resets = "carried over to a new session" + " in the same condition" * (not self.settings.reset_each)
        graded = (
            " Rewards from {:g} to {:g} were mapped to 0 to 1.".format(*reward_range)
            if (reward_range := self.settings.reward_range)
            else ""
        )
        return (
            f"Both choices of each two-stage trial were modelled, with a common transition probability of "
            f"{self._common_probability:.3g}. On a trial that ended early only the first choice was scored, and what "
            f"was learned {resets}.{graded}"
        )

    def missing(self, table: Table) -> list[str]:
        absent = [
            name for name in super().missing(table) if name != "state"
        ]  # Second choices coded 1-4 imply the state.
        return (
            absent
            if label_decoding.read_stage_numbers(table) is None
            else [name for name in absent if name == "reward"]
        )

    def one_row_each(self, table: Table, chosen_by: Sequence[str], notes: list[str]) -> Table:
        numbers = label_decoding.read_stage_numbers(table)
        return table if numbers is None else label_decoding.join_stages(table, numbers, notes)

    def tidy(self, table: Table, order: Columns) -> Tidy:
        settings = self.settings
        notes: list[str] = []
        require_reset_column(table, self._reset_each)
        segment_ids = np.cumsum(mark_resets(order, self._reset_each) | starts(order["subject"])) - 1
        action1, state_labels, action2 = label_decoding.decode_choices(
            table, order["subject"], segment_ids, settings.missed, notes
        )
        state = transitions.orient_states(order["subject"], action1, state_labels, notes)
        state = transitions.orient_segments(
            table, order, segment_ids, action1, state, settings.check_transitions, notes
        )
        transitions.validate_transition_column(table, order, action1, state, notes)
        common = transitions.resolve_common_probability(
            action1, state, settings.common_probability, settings.check_transitions, notes
        )
        reached = (action1 >= 0) & (state >= 0) & (action2 >= 0)
        reward, reward_range = label_decoding.decode_rewards(table, order["subject"], reached, settings, notes)
        counts = {
            "are complete": reward >= 0,
            "have no first choice and are left out": action1 < 0,
            "lack the state or the second choice, so only the first choice is scored": (action1 >= 0) & ~reached,
            "lack the reward, so nothing is learned from them": reached & (reward < 0),
        }
        count_text = "; ".join(f"{rows.sum()} {description}" for description, rows in counts.items() if rows.any())
        notes.insert(0, f"Trials: {count_text}.")
        events = (action1, np.where(reached, state, -1), np.where(reached, action2, -1), reward)
        return Tidy(
            dict(zip(_EVENTS, events, strict=True)), notes, {"common_probability": common, "reward_range": reward_range}
        )

    def subject(self, id: str, columns: Columns, rows: Array) -> Subject:
        has_choice = columns["action1"] >= 0
        action1, state, action2 = (columns[name][has_choice].astype(np.int64) for name in _EVENTS[:3])
        reward = columns["reward"][has_choice].astype(float if self._has_graded_rewards else np.int64)
        reset = mark_resets(
            {name: columns[name][has_choice] for name in ("session", "block") if name in columns},
            self._reset_each,
        )
        trials = TwoStageTrials(action1, state, action2, reward, reset.astype(np.int64), self._common_probability)
        return TwoStageSubject(
            id, trials, rows[has_choice], np.stack([action1, action2]) >= 0, (slice(0, len(action1)),)
        )

    @property
    def _reset_each(self) -> ResetEach:
        return self.settings.reset_each or "never"

    @property
    def _has_graded_rewards(self) -> bool:
        return bool(self.settings.reward_range) or self.simulation.environment == "points"

    @property
    def _environment_name(self) -> str:
        if self._has_graded_rewards:
            default = "points"
        else:
            default = "rat" if (self.settings.common_probability or 0) > 0.75 else "human"
        return self.simulation.environment or default

    @property
    def _environment(self) -> Environment:
        return ENVIRONMENTS[self._environment_name]

    def simulation_like(self, columns: Columns) -> dict[str, Any]:
        """Return the environment that matches `columns`. It is `rat` if only L in S1 and R in S2 are ever rewarded."""
        if self.settings.reward_range:
            return {"environment": "points"}
        is_rewarded = columns["reward"] == 1
        return {
            "environment": "rat"
            if is_rewarded.any() and (columns["state"] == columns["action2"])[is_rewarded].all()
            else "human"
        }

    def describe_simulation(self) -> str:
        return f"environment={self._environment_name}, common_probability={self._common_probability:.4g}"

    @property
    def _common_probability(self) -> float:
        return self.settings.common_probability or self._environment.common_probability

    def design(self, n_trials: int | None, rng: np.random.Generator) -> Columns:
        n_trials = n_trials or self._environment.n_trials
        blank = {name: np.zeros(n_trials, dtype=np.int64) for name in _EVENTS}
        return {"session": np.full(n_trials, "1", dtype=object), "trial": np.arange(1, n_trials + 1), **blank}

    def simulate(self, model: Model, vectors: Array, design: Columns, rng: np.random.Generator) -> Columns:
        has_choice = design["action1"] >= 0
        n_trials = int(has_choice.sum())
        counters = {k: design[k][has_choice] for k in ("session", "block") if k in design}
        rare = rng.random(n_trials) >= self._common_probability
        rewards = self._environment.rewards(n_trials, rng)
        seed = int(rng.integers(2**62))
        draws = RandomDraws(rare, *rewards, rng.random((2, n_trials)))
        blank = self.subject("", counters | dict.fromkeys(_EVENTS, np.zeros(n_trials)), np.arange(n_trials))

        def compute_events(actions: Array) -> Columns:
            state, reward = draws.outcome(*actions)
            reward = reward.astype(blank.trials.reward.dtype)
            return dict(zip(_EVENTS, (actions[0], state, actions[1], reward), strict=True))

        def predict_probabilities(actions: Array) -> Array:
            predicted = model.predict(
                replace(blank, trials=blank.trials._replace(**compute_events(actions))), vectors, seed
            )
            return np.array([predicted[name] for name in self.probabilities])

        columns = design | {name: np.full(len(has_choice), -1, getattr(blank.trials, name).dtype) for name in _EVENTS}
        if isinstance(model, SimulatesChoices):
            actions = model.simulate_choices(blank, vectors, draws)
        else:
            actions = settle(predict_probabilities, draws.uniforms)
        for name, values in compute_events(actions).items():
            columns[name][has_choice] = values
        return columns

    def with_misses(self, columns: Columns) -> Columns:
        cycle_position = np.arange(len(columns["reward"])) % 10
        ended_early = {name: np.where(cycle_position == 3, -1, columns[name]) for name in ("state", "action2")}
        return (
            columns
            | ended_early
            | {"reward": np.where((cycle_position == 3) | (cycle_position == 7), -1, columns["reward"])}
        )

    def readable(self, columns: Columns) -> Columns:
        names = {"action1": ("L", "R"), "state": ("S1", "S2"), "action2": ("L", "R")}
        low, high = self.settings.reward_range or ((0, 9) if self._has_graded_rewards else (0, 1))
        points = np.round(low + (high - low) * columns["reward"], 9)
        return (
            columns
            | {"reward": np.where(columns["reward"] < 0, None, points)}
            | {name: np.array([*pair, None])[columns[name]] for name, pair in names.items()}
        )
