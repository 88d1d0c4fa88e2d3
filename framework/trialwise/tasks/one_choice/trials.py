"""The trials that a one-choice model receives."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialwise.core.problems import TOO_FEW_TRIALS, Problem
from trialwise.core.subject import Subject
from trialwise.util.arrays import Array, Columns, count_rows
from trialwise.util.hashing import compute_digest


class OneChoiceTrials(NamedTuple):
    """The trials that have a choice. Options and cues count from 0. Outcomes are scaled, or NaN if unknown."""

    choice: Array
    reward: Array
    """The outcome of the choice: its gain less its loss."""
    gain: Array
    loss: Array
    """Like `gain`, never negative."""
    shown: Array
    """By trial and option, the outcomes that were shown, that of the choice among them."""
    offered: Array
    """By trial and option, 1 if it could be chosen."""
    cue: Array
    reset: Array
    """1 where the model must reset its state before the trial, as on the first trial."""
    rt: Array
    """In seconds, or NaN."""
    n_options: int
    n_cues: int
    initial_value: float
    observation_sd: float
    fastest_rt: float
    midpoint: float = 0.0
    """If the study has just two outcomes, their mean. Otherwise 0."""
    half_range: float = 1.0
    """If the study has just two outcomes, half of their difference. Otherwise 1."""
    outlier_probability: float = 0.0
    """The probability of a random choice with an RT that is uniform from `outlier_min_rt` to `outlier_max_rt`."""
    outlier_min_rt: float = 0.0
    outlier_max_rt: float = 1.0


@dataclass(frozen=True, eq=False)
class OneChoiceSubject(Subject):
    @property
    def data_problems(self) -> list[Problem]:
        problems = super().data_problems
        if not problems and len(set(self.trials.choice.tolist())) < 2:
            remedy = "Check these subjects' data. Their estimates lean on the prior, or lie at an extreme."
            problems.append(Problem("the choice never varies", "warning", remedy))
        return problems

    def digest(self) -> str:
        return compute_digest(self.trials.choice[self.scored[0]], self.trials.offered[self.scored[0]])


@dataclass(frozen=True, eq=False)
class ChoicelessSubject(Subject):
    """A subject of a study with no choices. Only a model of another outcome, such as a rating, scores its trials."""

    @property
    def usable(self) -> Array:
        return np.ones(self.n_trials, dtype=bool)

    @property
    def data_problems(self) -> list[Problem]:
        return [TOO_FEW_TRIALS] if self.n_trials < 10 else []


def stack_option_columns(columns: Columns, name: str, n_options: int, fill_value: float) -> Array:
    """Stack the columns `name_0`, `name_1`, ...

    by row and option, or return `fill_value` throughout if they are absent.
    """
    if f"{name}_0" not in columns:
        return np.full((count_rows(columns), n_options), fill_value)
    return np.column_stack([columns[f"{name}_{option}"] for option in range(n_options)])


def split_option_columns(name: str, values: Array) -> Columns:
    return {f"{name}_{option}": column for option, column in enumerate(values.T)}


def compute_net_outcomes(columns: Columns) -> Array:
    """Return reward minus loss for each row of `columns`, in the data's units."""
    return columns["reward"] - columns.get("loss", 0)
