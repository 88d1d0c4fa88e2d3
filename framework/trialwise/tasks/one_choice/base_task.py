"""The settings of `one-choice`, and the construction of its subjects."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from trialwise.core.settings import Names, Settings, split_names
from trialwise.core.subject import Subject
from trialwise.ingestion import column_decoding
from trialwise.tasks.one_choice import label_decoding, outcome_scaling
from trialwise.tasks.one_choice.environments import ENVIRONMENTS, Environment
from trialwise.tasks.one_choice.trials import (
    ChoicelessSubject,
    OneChoiceSubject,
    OneChoiceTrials,
    stack_option_columns,
)
from trialwise.tasks.task import Task
from trialwise.util.arrays import Array, Columns, take

NO_CHOICE = "(no choice)"  # The only option of a study without a `choice` column.


def _validate_interval(bounds: tuple[float, ...] | None) -> tuple[float, ...] | None:
    if bounds and (len(bounds) != 2 or bounds[0] >= bounds[1]):
        raise ValueError("give the lower value and then the higher, or nothing")
    return bounds


_Interval = Annotated[tuple[float, ...] | None, BeforeValidator(split_names), AfterValidator(_validate_interval)]


class OneChoiceSettings(Settings):
    options: Names = Field(default=(), description="The options' labels, in order. Inferred unless set.")
    sides: Names = Field(
        default=(),
        description="If choices are sides or keys, their labels in the order of the offer. Inferred unless set.",
    )
    reset_each: column_decoding.ResetEach = Field(
        default="session", description="When learning resets: session, block or never."
    )
    reward_scale: float | None = Field(
        default=None, gt=0, description="What outcomes are divided by. Inferred unless set."
    )
    initial_value: float | None = Field(
        default=None, description="What values start at, in the outcomes' own units. Inferred unless set."
    )
    outcome_pair: _Interval = Field(
        default=None,
        description="A study's only two outcomes, whose midpoint is neutral. Inferred unless a scale or start is set.",
    )
    observation_sd: float | None = Field(
        default=None,
        gt=0,
        description="The noise in an outcome, in its own units, for a Kalman filter. Inferred unless set.",
    )
    rewarded: str | None = Field(default=None, description="The value of the reward column that means a reward.")
    missed: Names = Field(
        default=(), description="Labels that mark a missed choice or a lost value, other than blanks and NA."
    )
    rt_unit: column_decoding.RTUnit | None = Field(
        default=None, description="The unit of reaction times. Inferred unless set."
    )
    least_rt: float = Field(default=0, ge=0, description="Faster reaction times, in seconds, count as unknown.")
    outlier_probability: float = Field(
        default=0.02, ge=0, lt=1, description="For RLDDM, the probability that a trial's choice and RT are random."
    )
    outlier_rt_range: _Interval = Field(
        default=None, description="The seconds over which such an RT is uniform. By default, the study's range."
    )
    ndt_scale: Literal["seconds", "share"] = Field(
        default="seconds", description="share fits RLDDM's ndt as a proportion of each subject's fastest RT."
    )


class OneChoiceSimulationSettings(Settings):
    environment: Literal["reversal", "bandit", "points", "go-no-go", "gambling"] | None = Field(
        default=None,
        description="reversal, bandit, points, go-no-go or gambling. Follows the study, or else is reversal.",
    )
    n_options: int | None = Field(
        default=None, ge=2, le=label_decoding.MAX_OPTIONS, description="For reversal, bandit and points."
    )


class OneChoiceBase(Task):
    """What decoding and simulation share."""

    observed = ("choice",)
    probabilities = ("p_choice",)
    events = ("choice", "reward", "gain", "loss", "shown")
    chance = 0.5
    settings: OneChoiceSettings = OneChoiceSettings()
    simulation: OneChoiceSimulationSettings = OneChoiceSimulationSettings()

    @property
    def _has_choices(self) -> bool:
        return self.settings.options != (NO_CHOICE,)

    def n_options(self, subject: Subject) -> int:
        return subject.trials.n_options

    def options(self, subject: Subject, trial: int) -> Sequence[int]:
        return np.flatnonzero(subject.trials.offered[trial]).tolist()

    def log_chance(self, subject: Subject) -> float:
        return -float(np.log(subject.trials.offered.sum(axis=1))[subject.scored[0]].sum())

    def subject(self, id: str, columns: Columns, rows: Array) -> Subject:
        has_choice = columns["choice"] >= 0
        choice_columns = columns if has_choice.all() else take(columns, has_choice)
        n_options = len(self._options)
        n_trials = int(has_choice.sum())
        cue = np.zeros(n_trials, dtype=np.int64)
        if "cue" in columns:
            cue = np.unique(choice_columns["cue"], return_inverse=True)[1]
        rt = np.array(choice_columns.get("rt", np.full(n_trials, np.nan)), dtype=float)
        scale = self._get_outcome_setting("reward_scale")
        lower_outcome, higher_outcome = self._outcome_pair or (-scale, scale)
        trials = OneChoiceTrials(
            **self._build_events(
                choice_columns,
                choice_columns["choice"].astype(np.int64),
                choice_columns["reward"],
                choice_columns.get("loss"),
            ),
            offered=stack_option_columns(choice_columns, "offered", n_options, 1).astype(np.int64),
            cue=cue,
            reset=column_decoding.mark_resets(choice_columns, self.settings.reset_each).astype(np.int64),
            rt=rt,
            n_options=n_options,
            n_cues=int(cue.max(initial=0)) + 1,
            initial_value=self._get_outcome_setting("initial_value") / scale,
            observation_sd=self._get_outcome_setting("observation_sd") / scale,
            fastest_rt=float(np.fmin.reduce(rt, initial=np.nan)),
            midpoint=(higher_outcome + lower_outcome) / 2 / scale,
            half_range=(higher_outcome - lower_outcome) / 2 / scale,
            **self._outlier_fields,
        )
        subject_type = OneChoiceSubject if self._has_choices else ChoicelessSubject
        return subject_type(
            id, trials, rows[has_choice], np.full((1, n_trials), self._has_choices), (slice(0, n_trials),)
        )

    def _build_events(self, columns: Columns, choice: Array, reward: Array, loss: Array | None) -> Columns:
        """Return the trial fields that depend on `choice`, divided by the reward scale."""
        scale = self._get_outcome_setting("reward_scale")
        net = (reward if loss is None else reward - loss) / scale
        if loss is None:
            gain = np.maximum(net, 0)
            loss = np.maximum(-net, 0)
        else:
            gain = reward / scale
            loss = loss / scale
        shown = stack_option_columns(columns, "shown", len(self._options), np.nan) / scale
        shown[np.arange(len(choice)), choice] = net
        return dict(zip(self.events, (choice, net, gain, loss, shown), strict=True))

    @property
    def _environment(self) -> Environment:
        return ENVIRONMENTS[self.simulation.environment or "reversal"]

    @property
    def _options(self) -> tuple[str, ...]:
        numbers = tuple(str(number + 1) for number in range(self.simulation.n_options or 0))
        return self.settings.options or numbers or self._environment.options

    @property
    def _outcome_pair(self) -> tuple[float, ...]:
        return outcome_scaling.resolve_outcome_pair(self.settings, self._environment.outcome_pair)

    @property
    def _outlier_fields(self) -> dict[str, Any]:
        """The fields of the trials that describe outliers. A design with no `outlier_rt_range` has none."""
        if not (self.settings.outlier_rt_range and self.settings.outlier_probability):
            return {}
        min_rt, max_rt = self.settings.outlier_rt_range
        return {
            "outlier_probability": self.settings.outlier_probability,
            "outlier_min_rt": min_rt,
            "outlier_max_rt": max_rt,
        }

    def _get_outcome_setting(self, setting: str) -> float:
        value = getattr(self.settings, setting)
        if value is None and setting == "initial_value" and self._outcome_pair:
            return sum(self._outcome_pair) / 2
        return float(getattr(self._environment, setting) if value is None else value)
