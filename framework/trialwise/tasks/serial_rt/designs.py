"""Stimulus sequences for simulated subjects."""

from typing import Literal

import numpy as np
from pydantic import Field

from trialwise.core.settings import Settings
from trialwise.tasks.serial_rt.trials import MAX_STIMULI, PATTERN, RANDOM, UNKNOWN, WARM_UP
from trialwise.tasks.serial_rt.units import BLOCKS_PER_EPOCH
from trialwise.util.arrays import Array, Columns

_TRIALS_PER_BLOCK = 85
_WARM_UP_TRIALS = 5


class SerialSimulationSettings(Settings):
    sequence: Literal["asrt", "deterministic", "probabilistic"] = Field(
        default="asrt", description="Alternating, a fixed second-order cycle, or that cycle with deviations."
    )
    n_stimuli: int = Field(default=4, ge=3, le=MAX_STIMULI, description="How many stimuli there are.")
    blocks_per_session: int = Field(default=25, ge=1, description="Blocks of 85 trials in a session.")
    new_pattern_session: int = Field(
        default=9, ge=2, description="The session with a new pattern; later epochs alternate."
    )
    regularity: float = Field(
        default=0.85, ge=0, le=1, description="How often a probabilistic sequence follows its rule."
    )
    error_rate: float = Field(default=0.1, ge=0, lt=1, description="How often a wrong key is pressed.")
    b_intercept: float = Field(default=300, description="Response coefficient, in ms.")
    b_distance: float = Field(default=5, description="Response coefficient, in ms per position.")
    b_repetition: float = Field(default=-30, description="Response coefficient, in ms.")
    b_error: float = Field(default=-20, description="Response coefficient, in ms.")
    b_post_error: float = Field(default=15, description="Response coefficient, in ms.")
    b_surprisal: float = Field(default=40, description="Response coefficient, in ms per nat.")
    sd_log_rt: float = Field(default=0.15, gt=0, description="SD of ln RT around its prediction.")


def build_design(settings: SerialSimulationSettings, n_trials: int | None, rng: np.random.Generator) -> Columns:
    """Return the tidy columns of a new design with `n_trials` trials, or of one session if `n_trials` is None."""
    per_session = settings.blocks_per_session * _TRIALS_PER_BLOCK
    session, within = np.divmod(np.arange(n_trials or per_session), per_session)
    block, position = np.divmod(within, _TRIALS_PER_BLOCK)
    epoch = block // BLOCKS_PER_EPOCH
    change = settings.new_pattern_session - 1
    is_new_pattern = (session == change) | ((session > change) & (epoch % 2 == 1))
    if settings.sequence == "asrt":
        stimulus, trial_type = _generate_asrt_sequence(settings.n_stimuli, position, is_new_pattern, rng)
    else:
        regularity = settings.regularity if settings.sequence == "probabilistic" else 1.0
        stimulus = _generate_second_order_sequence(settings.n_stimuli, regularity, is_new_pattern, rng)
        trial_type = np.full(len(is_new_pattern), UNKNOWN, dtype=object)
    return {
        "session": (session + 1).astype(str).astype(object),
        "epoch": epoch + 1,
        "block": block + 1,
        "trial": within + 1,
        "trial_type": trial_type,
        "stimulus": stimulus + 1,
        "response": stimulus + 1,
        "rt": np.ones(len(is_new_pattern)),
        "error": np.zeros(len(is_new_pattern), dtype=np.int64),
    }


def _generate_asrt_sequence(
    n_stimuli: int, position: Array, is_new_pattern: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return ASRT stimuli and trial types.

    Random and pattern trials alternate after the warm-up. Where `is_new_pattern` is set, two steps of the pattern are
    swapped.
    """
    old_pattern = rng.permutation(n_stimuli)
    patterns = np.stack([old_pattern, old_pattern[[1, 0, *range(2, n_stimuli)]]])
    pattern_step, on_pattern = np.divmod(position - _WARM_UP_TRIALS, 2)
    trial_type = np.where(position < _WARM_UP_TRIALS, 0, 1 + on_pattern)
    stimulus = np.where(
        trial_type == 2,
        patterns[is_new_pattern.astype(int), pattern_step % n_stimuli],
        rng.integers(n_stimuli, size=len(is_new_pattern)),
    )
    return stimulus, np.array([WARM_UP, RANDOM, PATTERN], dtype=object)[trial_type]


def _generate_second_order_sequence(
    n_stimuli: int, regularity: float, is_new_pattern: Array, rng: np.random.Generator
) -> Array:
    """Return a second-order sequence without repeats.

    With probability 1 - `regularity`, a stimulus is replaced by any other that is not a repeat.
    """
    rules = [_draw_successors(n_stimuli, rng) for _ in range(2)]
    sequence = rng.permutation(n_stimuli)[:2].tolist()
    for is_new, regular in zip(
        is_new_pattern.tolist(), (rng.random(len(is_new_pattern)) < regularity).tolist(), strict=True
    ):
        expected = rules[is_new][sequence[-2], sequence[-1]]
        deviants = [] if regular else [s for s in range(n_stimuli) if s not in (expected, sequence[-1])]
        sequence.append(expected if regular else deviants[rng.integers(len(deviants))])
    return np.array(sequence[2:])


def _draw_successors(n_stimuli: int, rng: np.random.Generator) -> dict[tuple[int, int], int]:
    """Map each pair of distinct stimuli to its successor in a random Eulerian cycle (Hierholzer's algorithm)."""
    unused = [[int(b) for b in rng.permutation(n_stimuli) if b != a] for a in range(n_stimuli)]
    path = [0]
    cycle = []
    while path:
        if unused[path[-1]]:
            path.append(unused[path[-1]].pop())
        else:
            cycle.append(path.pop())
    cycle.pop()
    return {(cycle[i - 2], cycle[i - 1]): cycle[i] for i in range(len(cycle))}
