"""Reward schedules for the rat and human versions of the two-stage task."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from trialwise.core.subject import Subject
from trialwise.util.arrays import Array


class RandomDraws(NamedTuple):
    """All random numbers of one simulated run, drawn in advance."""

    rare: Array
    """Whether each trial's transition is the rare one."""
    pays: Array
    """The reward, by trial, phase, state and second action. A run starts in phase 0."""
    switches: Array
    """Whether a reward on this trial ends the phase."""
    uniforms: Array
    """By stage and trial: the choice is R if this is below its probability."""

    def outcome(self, action1: Array, action2: Array) -> tuple[Array, Array]:
        """Return the states and rewards that result from the choice sequences `action1` and `action2`."""
        states = (1 - action1) ^ self.rare
        by_phase = self.pays[np.arange(len(states)), :, states, action2]
        phases = np.zeros(len(states), dtype=np.int64)
        for trial in np.flatnonzero(self.switches):
            phases[trial + 1 :] ^= int(by_phase[trial, phases[trial]])
        return states, np.where(phases, by_phase[:, 1], by_phase[:, 0])


@runtime_checkable
class SimulatesChoices(Protocol):
    """A model that simulates the same choices as the task would from its `predict`, but faster."""

    def simulate_choices(self, subject: Subject, vectors: Array, draws: RandomDraws) -> Array:
        """Return the actions simulated from `vectors`, with shape (stages, trials)."""


def draw_rat_rewards(n_trials: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """One state pays, for L in S1 or R in S2. After a reward, the other state takes over with probability 0.14."""
    pays = np.zeros((n_trials, 2, 2, 2))
    first = int(rng.integers(2))
    pays[:, 0, first, first] = pays[:, 1, 1 - first, 1 - first] = 1
    return pays, rng.random(n_trials) < 0.14


def draw_human_rewards(n_trials: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Four reward probabilities drift with an SD of 0.025, and are reflected at 0.25 and 0.75."""
    free_walk = rng.uniform(0, 0.5, (2, 2)) + np.cumsum(rng.normal(0, 0.025, (n_trials, 2, 2)), axis=0)
    pays = rng.random((n_trials, 2, 2)) < 0.75 - np.abs(free_walk % 1.0 - 0.5)
    return np.stack([pays, pays], axis=1).astype(float), np.zeros(n_trials, dtype=bool)


def draw_graded_rewards(n_trials: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Four payoffs of 0 to 9 points drift with an SD of 2, and are reflected at those ends (Kool et al. 2016)."""
    free_walk = rng.uniform(0, 9, (2, 2)) + np.cumsum(rng.normal(0, 2, (n_trials, 2, 2)), axis=0)
    pays = np.round(9 - np.abs(free_walk % 18 - 9)) / 9
    return np.stack([pays, pays], axis=1), np.zeros(n_trials, dtype=bool)


class Environment(NamedTuple):
    common_probability: float
    n_trials: int
    rewards: Callable[[int, np.random.Generator], tuple[Array, Array]]


ENVIRONMENTS = {
    "rat": Environment(0.8, 135, draw_rat_rewards),
    "human": Environment(0.7, 200, draw_human_rewards),
    "points": Environment(0.7, 200, draw_graded_rewards),
}
