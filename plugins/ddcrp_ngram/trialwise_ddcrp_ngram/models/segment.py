"""Evaluation of a predictor over a segment of events, conditional on the earlier seatings."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from trialwise.compiled import rows, tiles
from trialwise.extend import Array, starts, thread_map
from trialwise_ddcrp_ngram.models import restaurants
from trialwise_ddcrp_ngram.models.event_stream import EventStream
from trialwise_ddcrp_ngram.models.restaurants import ALPHA, LEVEL_ROWS, OUTPUT_ROWS, RETENTION, TAU

_SEATINGS_PER_GROUP = 16  # Seatings are run this many at a time, which bounds memory and lets threads run in parallel.
_TILES_PER_CHUNK = 16
_MAX_SHARED_ROWS = 1500  # Up to this many rows, all segments use the same rows, so grids are reusable.
_MIN_MASS = 1e-24  # Smaller masses are flushed to zero, as denormal numbers are slow.
_NO_OUTPUTS = np.empty((0, 0, 0, 0))

# Starting masses are smooth in ln tau. For a large batch they are replayed on this grid and interpolated,
# with an error near 1e-10. It covers the taus from 1 to 2000, with extra nodes on each side.
_NODE_COUNT = 96
_STENCIL_SIZE = 12
_SPACING = math.log(2000) / (_NODE_COUNT - _STENCIL_SIZE - 1)
_FIRST_LOG_TAU = -_STENCIL_SIZE / 2 * _SPACING
_NODE_TAUS = np.exp(_FIRST_LOG_TAU + _SPACING * np.arange(_NODE_COUNT))
_OFFSETS = np.arange(_STENCIL_SIZE) - (_STENCIL_SIZE // 2 - 1)
_BASIS_ROOTS = [np.delete(_OFFSETS, j) for j in range(_STENCIL_SIZE)]
# Row k holds the coefficient of position**k in each node's Lagrange polynomial.
_BASIS = np.array(
    [np.poly(roots)[::-1] / np.prod(offset - roots) for offset, roots in zip(_OFFSETS, _BASIS_ROOTS, strict=True)]
).T


def _compute_lagrange_weights(tau: Array) -> tuple[Array, Array]:
    """Return, for each `tau`, the index of the first interpolation node and the Lagrange weight of each node."""
    node, fraction = np.divmod((np.log(tau, dtype=float) - _FIRST_LOG_TAU) / _SPACING, 1)
    powers = np.ones((_STENCIL_SIZE, fraction.size))
    for exponent in range(1, _STENCIL_SIZE):  # `np.vander` takes five times as long.
        np.multiply(powers[exponent - 1], fraction.ravel(), out=powers[exponent])
    weights = powers.T @ _BASIS
    return node.astype(np.int64) + _OFFSETS[0], weights.reshape(*tau.shape, _STENCIL_SIZE).astype(tau.dtype)


class TrialOutputs(NamedTuple):
    """The outputs of one candidate. Per-level arrays are indexed by event and level, and averaged over seatings."""

    customers: Array
    """The seated fraction of a customer, by seating, event and level."""
    probability: Array
    level_probability: Array
    level_contribution: Array


@dataclass
class SeatingHistory:
    """All earlier customers. They are stored individually because each new tau reweights them."""

    parts: tuple[Array, ...] = ()
    """For each unit, its customers by seating, event and level. Later histories share these arrays."""
    scales: tuple[float, ...] = ()
    """For each unit, the product of the retentions since."""
    grids: tuple[Array, ...] = ()
    """For each group of seatings, the masses at every node before the first `gridded_parts` end, over `grid_scale`."""
    gridded_parts: int = 0
    grid_scale: float = 1.0

    def extend(self, customers: Array, retention: float) -> SeatingHistory:
        """Return a history with these customers multiplied by `retention`, followed by the new `customers`."""
        scales = (*(scale * retention for scale in self.scales), 1.0)
        return SeatingHistory(
            (*self.parts, customers), scales, self.grids, self.gridded_parts, self.grid_scale * retention
        )

    def count_events(self, part_count: int) -> int:
        return sum(part.shape[1] for part in self.parts[:part_count])

    def concatenate_customers(self, group: slice, first_part: int) -> Array:
        """Return the retained customers of the seatings in `group`, from the part with index `first_part` on."""
        pairs = zip(self.parts[first_part:], self.scales[first_part:], strict=True)
        return np.concatenate([part[group] if scale == 1 else part[group] * scale for part, scale in pairs], axis=1)


class Segment:
    """The events in `span`, after those of the `history`. `seeds` has one entry for each sampled seating.

    With `conditions`, the within-subject level of each trial, alphas and taus have rows for each condition in turn.
    Masses then decay on each trial by the tau of its condition, and there is no `history`.
    """

    def __init__(
        self,
        rule: int,
        stream: EventStream,
        span: slice,
        history: SeatingHistory | None,
        seeds: list[int] | None,
        conditions: Array | None = None,
    ) -> None:
        self.rule = rule
        self.stream = stream
        self.history = history
        self.time = stream.time[span]
        self.conditions = np.zeros_like(self.time)
        self.elapsed = self.time[:, None]
        if conditions is not None:
            self.conditions = conditions[self.time]
            is_in_condition = self.conditions[:, None] == np.arange(conditions.max() + 1)
            self.elapsed = np.cumsum(is_in_condition * starts(self.time)[:, None], axis=0)
        events = range(len(stream.time))[span]
        self.session_starts = np.array([events.index(e) for e in stream.session_starts if e in events], dtype=np.int64)
        stream_rows = stream.rows[span]
        self.shares_rows = stream.edges[-1] <= _MAX_SHARED_ROWS
        used = np.full(stream.edges[-1] + 1, self.shares_rows)  # The extra last entry is for row -1.
        if not self.shares_rows:
            used[stream_rows] = True
        used[-1] = False
        used_count = np.cumsum(used)
        self.row_map = np.where(used, used_count - 1, -1).astype(np.int32)
        self.rows = stream_rows if self.shares_rows else self.row_map[stream_rows]
        self.edges = np.append(0, used_count)[stream.edges]
        self.n_levels = stream_rows.shape[1]
        self.n_seatings = len(seeds or [0])
        self.sampled = seeds is not None
        self.groups = [
            slice(first, first + _SEATINGS_PER_GROUP) for first in range(0, self.n_seatings, _SEATINGS_PER_GROUP)
        ]
        self.uniforms = np.empty((self.n_seatings, len(stream_rows) if seeds else 0, self.n_levels))
        for seating, seed in enumerate(seeds or []):
            np.random.default_rng(seed).random(out=self.uniforms[seating])
        self._grids: dict[np.dtype, tuple[Array, ...]] = {}

    def score_candidates(
        self, alpha: Array, tau: Array, score: Callable[[Array, Array], Array], retention: Array | None = None
    ) -> Array:
        """Return a score for each candidate, in the precision of `alpha` and `tau`, which are by level and candidate.

        `score` maps a tile of probabilities (event, lane), averaged over seatings, and the index of each lane's
        candidate, to a result for each lane.
        """
        n_candidates = alpha.shape[1]
        dtype = alpha.dtype if alpha.dtype == np.float32 else np.dtype(float)
        has_grid_taus = self.history is not None and tau.min() >= 1 and tau.max() <= 2000
        gridded = has_grid_taus and (n_candidates > _NODE_COUNT or dtype in self._grids)
        order = np.argsort(tau.min(axis=0))  # Group short taus: each makes its whole tile rescale often.
        alphas = tiles(alpha[:, order])
        taus = tiles(tau[:, order])
        width = taus.shape[2]
        indices = np.append(order, order[-1].repeat(-n_candidates % width)).reshape(-1, width)
        nodes, weights = _compute_lagrange_weights(taus) if gridded else (taus, taus)
        if gridded and dtype not in self._grids:
            self._grids[dtype] = self._build_initial_grids(dtype)
        customers = [] if gridded else [self._get_customers(group) for group in self.groups]

        def score_chunk(first_tile: int) -> list[Array]:
            levels = rows(len(alpha), LEVEL_ROWS, dtype=dtype)
            out = rows(len(self.time), dtype=dtype)
            scores = []
            masses = rows(min(self.n_seatings, _SEATINGS_PER_GROUP), self.edges[-1], dtype=dtype)
            block = rows(width, dtype=dtype)
            for tile in range(first_tile, min(first_tile + _TILES_PER_CHUNK, len(alphas))):
                levels[:, ALPHA] = alphas[tile]
                levels[:, TAU] = taus[tile]
                levels[:: self.n_levels, RETENTION] = 1 if retention is None else retention[:, indices[tile]]
                out[:] = 0
                for index, group in enumerate(self.groups):
                    initial_masses = masses[: len(self.uniforms[group])]
                    if gridded:
                        restaurants.interpolate_masses(
                            self._grids[dtype][index], nodes[tile], weights[tile], self.edges, block, initial_masses
                        )
                    else:
                        self._replay_history(customers[index], levels, initial_masses)
                    self._run_events(group, levels, initial_masses, out, _NO_OUTPUTS)
                if self.n_seatings > 1:
                    out *= 1 / self.n_seatings
                scores.append(score(out, indices[tile]))
            return scores

        chunks = thread_map(score_chunk, range(0, len(alphas), _TILES_PER_CHUNK))
        return np.concatenate([scores for chunk_scores in chunks for scores in chunk_scores])[np.argsort(order)]

    def compute_trial_outputs(self, alpha: Array, tau: Array, retention: Array | None = None) -> TrialOutputs:
        """Return the outputs and seated customers of one candidate. `alpha` and `tau` have shape (levels, 1)."""

        def run_group(group: slice) -> TrialOutputs:
            levels = rows(len(alpha), LEVEL_ROWS)
            out = rows(len(self.time))
            levels[:, ALPHA] = alpha
            levels[:, TAU] = tau
            levels[:: self.n_levels, RETENTION] = 1 if retention is None else retention
            n_seatings = len(self.uniforms[group])
            outputs = np.zeros((OUTPUT_ROWS.stop - OUTPUT_ROWS.start, self.n_levels, n_seatings, len(self.time)))
            masses = rows(n_seatings, self.edges[-1])
            self._replay_history(self._get_customers(group), levels, masses)
            self._run_events(group, levels, masses, out, outputs)
            seated, contribution, backoff_weight, prediction = outputs
            backoff_weight += self.rows[:, :, 0].T[:, None] < 0
            # A level's contribution is its direct term times the backoff weights of all deeper levels.
            for n in range(1, self.n_levels):
                contribution[:n] *= backoff_weight[n]
            customers = seated.transpose(1, 2, 0).astype(np.uint8 if self.sampled else float, order="C")
            return TrialOutputs(customers, out[:, 0], prediction.sum(axis=1).T, contribution.sum(axis=1).T)

        customers, *sums = zip(*thread_map(run_group, self.groups), strict=True)
        return TrialOutputs(np.concatenate(customers), *(reduce(np.add, parts) / self.n_seatings for parts in sums))

    def _run_events(self, group: slice, levels: Array, masses: Array, out: Array, outputs: Array) -> None:
        row_events = np.empty(self.edges[-1], dtype=np.int64)
        p_uniform = 1 / self.stream.n_symbols
        events = (self.time, self.conditions, self.elapsed, self.rows, self.session_starts)
        restaurants.run_events(
            self.rule, *events, p_uniform, self.uniforms[group], levels, masses, row_events, out, outputs
        )

    def _get_customers(self, group: slice, first_part: int = 0) -> Array | None:
        """Return the customers of the history from `first_part` on, for the seatings in `group`, or None if none."""
        if not self.history or first_part == len(self.history.parts):
            return None
        return self.history.concatenate_customers(group, first_part)

    def _replay_history(self, customers: Array | None, levels: Array, masses: Array) -> None:
        """Set `masses` to the decayed `customers`, who end where this segment starts."""
        masses[:] = 0
        if self.history and customers is not None:
            first_event = self.history.count_events(len(self.history.parts)) - customers.shape[1]
            time = self.stream.time[first_event:]
            events = self.stream.rows[first_event:]
            restaurants.replay_customers(customers, time, events, self.row_map, self.time[0], levels, masses)

    def _build_initial_grids(self, dtype: np.dtype) -> tuple[Array, ...]:
        """Return, for each group of seatings, the masses at the segment's start at every node.

        Only customers after the history's own grids are replayed, so a search is linear in the number of units.
        """
        assert self.history
        history = self.history
        earlier_grids = history.grids if history.grids and history.grids[0].dtype == dtype else ()
        first_part = history.gridded_parts if earlier_grids else 0
        grids = tuple(self._build_grid(group, first_part, dtype) for group in self.groups)
        age = self.time[0] - self.stream.time[history.count_events(first_part)]
        decay = history.grid_scale * np.exp(-age / _NODE_TAUS)[:, None, None, None]
        for grid, earlier in zip(grids, earlier_grids, strict=False):
            decayed = earlier * np.where(decay > _MIN_MASS, decay, 0)
            grid += np.where(decayed > _MIN_MASS, decayed, 0)
        if self.shares_rows:
            history.grids = grids
            history.gridded_parts = len(history.parts)
            history.grid_scale = 1.0
        return grids

    def _build_grid(self, group: slice, first_part: int, dtype: np.dtype) -> Array:
        levels = rows(self.n_levels, LEVEL_ROWS, dtype=dtype)
        width = levels.shape[2]
        masses = rows(len(self.uniforms[group]), self.edges[-1], dtype=dtype)
        grid = rows(_NODE_COUNT, len(masses), -(-self.edges[-1] // width), dtype=dtype)
        by_row = grid.reshape(_NODE_COUNT, len(masses), -1)[:, :, : self.edges[-1]]
        customers = self._get_customers(group, first_part)
        for first in range(0, _NODE_COUNT, width):
            levels[:, TAU] = _NODE_TAUS[first : first + width]
            self._replay_history(customers, levels, masses)
            by_row[first : first + width] = np.moveaxis(masses, -1, 0)
        return grid
