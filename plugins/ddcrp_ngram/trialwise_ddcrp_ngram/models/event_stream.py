"""A subject's trials as a stream of events, each with the indices of its mass rows at every level."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from trialwise import Subject
from trialwise.extend import Array, renumber, stimulus_contexts


class EventStream(NamedTuple):
    time: Array
    """The trial of each event. It increases by at most one from event to event."""
    rows: Array
    """By event, level and role; -1 where the level has no context yet."""
    edges: Array
    """Level n has the rows from edges[n] up to edges[n + 1]."""
    n_symbols: int
    session_starts: tuple[int, ...] = ()
    """The first event of each session after the first."""


def build_stream(time: Array, contexts: Array, learned: Array, queried: Array, n_symbols: int) -> EventStream:
    """Assign a mass row to each context, and to each pair of a context and a symbol, at every level.

    `contexts` is indexed by event and level. Each event predicts its `queried` symbol and then seats its `learned` one.
    """
    rows = np.empty((*contexts.shape, 3), dtype=np.int32)
    edges = [0]
    roles = np.stack([np.full(len(time), n_symbols), learned, queried], axis=1)
    for n, context in enumerate(contexts.T[:, :, None]):
        row_indices = renumber((context * (n_symbols + 1) + roles).ravel(), edges[-1]).reshape(-1, 3)
        rows[:, n] = row_indices
        edges.append(max(row_indices.max(initial=-1) + 1, edges[-1]))
    return EventStream(time, rows, np.array(edges), n_symbols)


def build_stimulus_stream(subject: Subject, orders: Sequence[int]) -> EventStream:
    """Return one event per trial, which predicts the response and learns the stimulus, for context lengths `orders`."""
    trials = subject.trials
    contexts = stimulus_contexts(trials, max(orders) + 1)[:, orders]
    queried = np.where(trials.response < 0, trials.stimulus, trials.response)
    stream = build_stream(np.arange(subject.n_trials), contexts, trials.stimulus, queried, trials.n_stimuli)
    session_pairs = zip(subject.units[1:], pairwise(subject.unit_sessions), strict=True)
    return stream._replace(session_starts=tuple(unit.start for unit, (old, new) in session_pairs if old != new))
