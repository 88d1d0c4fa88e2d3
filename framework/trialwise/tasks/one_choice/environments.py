"""Environments for a newly simulated study. Each draws every option's reward (`pays`) and loss (`costs`) per trial."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialwise.tasks.one_choice.trials import split_option_columns
from trialwise.util.arrays import Array, Columns


def draw_reversal_outcomes(n_trials: int, n_options: int, rng: np.random.Generator) -> Columns:
    """Draw reversal outcomes: the better option wins 80% of trials and the rest 20%. It changes every 20-40 trials."""
    lengths = rng.integers(20, 41, n_trials // 20 + 1)
    first_option = rng.integers(n_options)
    shifts = np.cumsum(rng.integers(1, n_options, len(lengths)))
    better = ((first_option + shifts) % n_options).repeat(lengths)
    win_probabilities = np.where(better[:n_trials, None] == np.arange(n_options), 0.8, 0.2)
    return {"better": better[:n_trials]} | split_option_columns(
        "pays", np.where(rng.random(win_probabilities.shape) < win_probabilities, 1.0, -1.0)
    )


def _draw_random_walk(shape: tuple[int, int], sd: float, rng: np.random.Generator) -> Array:
    """Return Gaussian random walks along the first axis of `shape`, with step `sd`, reflected at 0.2 and 0.8."""
    walk = rng.uniform(0, 0.6, shape[1]) + np.cumsum(rng.normal(0, sd, shape), axis=0)
    return 0.8 - np.abs(walk % 1.2 - 0.6)


def draw_bandit_outcomes(n_trials: int, n_options: int, rng: np.random.Generator) -> Columns:
    win_probabilities = _draw_random_walk((n_trials, n_options), 0.04, rng)
    return split_option_columns("pays", (rng.random(win_probabilities.shape) < win_probabilities).astype(float))


def draw_points_outcomes(n_trials: int, n_options: int, rng: np.random.Generator) -> Columns:
    return split_option_columns(
        "pays", np.round(rng.normal(100 * _draw_random_walk((n_trials, n_options), 0.028, rng), 4))
    )


def draw_go_no_go_outcomes(n_trials: int, n_options: int, rng: np.random.Generator) -> Columns:
    """Draw go/no-go outcomes: the correct response has the better outcome on 80% of trials, and the other on 20%."""
    names = np.array(["go to win", "no-go to win", "go to avoid", "no-go to avoid"], dtype=object)
    cue = rng.permutation(np.arange(n_trials) % 4)
    is_better_outcome = rng.random((n_trials, 2)) < np.where(cue[:, None] % 2 != np.arange(2), 0.8, 0.2)
    return {"cue": names[cue], "better": 1 - cue % 2} | split_option_columns(
        "pays", is_better_outcome - 1.0 * (cue[:, None] > 1)
    )


def draw_gambling_outcomes(n_trials: int, n_options: int, rng: np.random.Generator) -> Columns:
    """The Iowa task: two decks pay 100 and lose 125 on average, and two pay 50 and lose 25."""
    costs = (rng.random((n_trials, 4)) < [0.5, 0.1, 0.5, 0.1]) * np.array([250.0, 1250, 50, 250])
    return split_option_columns("pays", np.tile([100.0, 100, 50, 50], (n_trials, 1))) | split_option_columns(
        "costs", costs
    )


class Environment(NamedTuple):
    draw_outcomes: Callable[[int, int, np.random.Generator], Columns]
    n_trials: int
    options: tuple[str, ...]
    supports_any_option_count: bool
    """Whether the environment supports a number of options other than `len(options)`."""
    reward_scale: float = 1.0
    initial_value: float = 0.0
    observation_sd: float = 0.5
    outcome_pair: tuple[float, ...] = ()
    """Its outcomes, if it has just two."""


ENVIRONMENTS = {
    "reversal": Environment(draw_reversal_outcomes, 160, ("1", "2"), True, outcome_pair=(-1.0, 1.0)),
    "bandit": Environment(draw_bandit_outcomes, 200, ("1", "2"), True, outcome_pair=(0.0, 1.0)),
    "points": Environment(draw_points_outcomes, 200, ("1", "2", "3", "4"), True, 100, 50, 4),
    "go-no-go": Environment(draw_go_no_go_outcomes, 240, ("no-go", "go"), False),
    "gambling": Environment(draw_gambling_outcomes, 100, ("1", "2", "3", "4"), False, 100, 0, 200),
}
