"""Inference of a subject's design from `trial_type`, and the trials that its learning score compares."""

from enum import Enum

import numpy as np

from trialwise.extend import Array, Columns, lagged, runs, starts
from trialwise.tasks.serial_rt import PATTERN, RANDOM, block_numbers

_MIN_BLOCK_LENGTH = 8  # The median run of each trial type in a blocked design is at least this long.


class Design(Enum):
    """How pattern and random trials are arranged. Each value states how trials are classified."""

    ALTERNATING = "triplets classified by the alternating pattern"
    INTERLEAVED = "trials classified by trial_type"
    BLOCKED = "blocks classified by trial_type"
    RANDOM_ONLY = "random trials only"
    UNLABELLED = "triplets classified by the most frequent continuation"

    @property
    def compares_triplets(self) -> bool:
        return self in (Design.ALTERNATING, Design.UNLABELLED)


def infer_design(is_pattern: Array, is_random: Array, has_complete_triplet: Array) -> Design:
    """Return the design of one subject, given masks over their trials."""
    if not is_random.any():
        return Design.UNLABELLED
    if not is_pattern.any():
        return Design.RANDOM_ONLY
    rows = is_pattern & has_complete_triplet
    if rows.any():
        # Independent trial types cannot meet both conditions, because the two proportions would sum to 1.
        follows_random = lagged(is_random, 1, False)[rows].mean() > 0.75
        recurs_at_lag_two = lagged(is_pattern, 2, False)[rows].mean() > 0.6
        if follows_random and recurs_at_lag_two:
            return Design.ALTERNATING
    types = is_pattern[is_pattern | is_random]
    run_lengths = np.diff(np.flatnonzero(starts(types)), append=len(types))
    shorter_median = min(np.median(run_lengths[::2]), np.median(run_lengths[1::2]))
    return Design.BLOCKED if shorter_median >= _MIN_BLOCK_LENGTH else Design.INTERLEAVED


def assign_comparisons(design: Design, columns: Columns, epoch: Array) -> Array:
    """Return, for each trial, the index of the epoch whose `rule` score it enters, or -1.

    In a blocked design, a run of random blocks is compared with the pattern blocks on either side, which cancels a
    linear practice effect. The comparison counts in the epoch where the run starts.
    """
    if design is Design.INTERLEAVED:
        return epoch
    comparisons = np.full(len(epoch), -1)
    rows = np.flatnonzero((columns["trial_type"] == PATTERN) | (columns["trial_type"] == RANDOM))
    is_random = columns["trial_type"][rows] == RANDOM
    sessions = columns["session"][rows]
    blocks = runs(block_numbers(columns)[rows], is_random)
    block_is_random = is_random[[block.start for block in blocks]]
    block_sessions = sessions[[block.start for block in blocks]]
    for run in runs(block_is_random):
        if not block_is_random[run.start] or run.start == 0:  # Nothing is learned before the first pattern block.
            continue
        run_rows = rows[blocks[run.start].start : blocks[run.stop - 1].stop]
        comparisons[run_rows] = epoch[run_rows[0]]
        neighbours = [index for index in (run.start - 1, run.stop) if index < len(blocks)]
        same_session = [index for index in neighbours if block_sessions[index] in block_sessions[run]]
        for index in same_session or neighbours:
            block_rows = rows[blocks[index]]
            if comparisons[block_rows[0]] >= 0:  # A block between two random runs gives its nearer half to each.
                block_rows = block_rows[len(block_rows) // 2 :]
            comparisons[block_rows] = epoch[run_rows[0]]
    return comparisons
