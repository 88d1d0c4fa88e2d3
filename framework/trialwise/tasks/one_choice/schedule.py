"""Counterfactual outcomes for a real study's trials, resampled from the outcomes of similar trials."""

from typing import NamedTuple

import numpy as np

from trialwise.core.task_spec import drop_levels
from trialwise.ingestion.column_decoding import ResetEach, factorize_keys, mark_resets
from trialwise.tasks.one_choice.trials import compute_net_outcomes, stack_option_columns
from trialwise.util.arrays import Array, Columns, runs, starts, take

_WINDOW = 10  # The number of trials over which a schedule is assumed to be stationary.
_PRIOR_WEIGHT = 2  # A cell of n trials is sampled with probability n / (n + this); otherwise a coarser cell is.
_MAX_DESIGNS = 20


class _OutcomeStratum(NamedTuple):
    """A partition of the trials into cells by group, by option, and by whether that option was the better one."""

    groups: Array
    """The group index of each row."""
    cells: Array
    members: Array
    """The rows that have an outcome, sorted by cell. `cells` holds their cell indices."""


class Schedule:
    """A study's outcome schedule. It uses the stratification of trials with the lowest leave-one-out error."""

    def __init__(self, columns: Columns, n_options: int, reset_each: ResetEach) -> None:
        subject = factorize_keys(columns["subject"])
        size = len(columns["choice"])
        self.n_options = n_options
        self.row_indices = np.argsort(columns["row"]).astype(np.int32)
        self.reward = columns["reward"]
        self.loss = columns.get("loss")
        self.better = columns.get("better", np.full(size, -1)).astype(np.int8)
        restart = mark_resets(columns, reset_each) | starts(subject)
        segment_ids = np.cumsum(restart) - 1
        position = np.arange(size)
        window = (position - np.flatnonzero(restart)[segment_ids]) // _WINDOW
        segment_number = segment_ids - segment_ids[starts(subject)][subject]
        cue = columns.get("cue", np.zeros(size))
        constant_key = np.zeros(size)
        keys = {
            "all trials of that option and cue": [columns.get("cue_type", cue)],
            "all subjects at about that trial": [cue, segment_number, window],
            "the subject's own trials": [cue, segment_ids],
            "the subject's own nearby trials": [cue, segment_ids, window],
        }
        self.outcome_rows = np.flatnonzero(~np.isnan(compute_net_outcomes(columns))).astype(np.int32)
        option_types = self._encode_option_types(self.outcome_rows, columns["choice"][self.outcome_rows])
        overall = self._build_stratum(factorize_keys(constant_key), option_types)
        shared, timed, per_subject, nearby = (
            self._build_stratum(factorize_keys(*key), option_types) for key in keys.values()
        )
        chains = [[shared], [shared, timed], [shared, per_subject], [shared, per_subject, nearby]]
        errors = [self._compute_prediction_error([overall, *chain], compute_net_outcomes(columns)) for chain in chains]
        self.strata = [overall, *chains[np.argmin(errors)]]
        self.source = list(keys)[np.argmin(errors)]
        self.source += ", apart for where it is the better one" if "better" in columns else ""
        spans = runs(subject)[:: subject.max() // _MAX_DESIGNS + 1]
        designs = (take(columns, span) for span in spans if (columns["choice"][span] >= 0).any())
        self.designs = [take(design, design["choice"] >= 0) for design in designs]

    def _encode_option_types(self, rows: Array, options: Array) -> Array:
        return 2 * options + (options == self.better[rows])

    def _build_stratum(self, groups: Array, option_types: Array) -> _OutcomeStratum:
        cells = groups[self.outcome_rows] * 2 * self.n_options + option_types
        order = np.argsort(cells, kind="stable")
        return _OutcomeStratum(groups.astype(np.int32), cells[order], self.outcome_rows[order])

    def _compute_prediction_error(self, strata: list[_OutcomeStratum], outcomes: Array) -> float:
        """Return the leave-one-out mean squared error of predicting `outcomes` from `strata`, coarsest first."""
        predicted = np.full(len(outcomes), outcomes[self.outcome_rows].mean())
        for _, cells, members in strata:
            cell = np.cumsum(starts(cells)) - 1
            member_outcomes = outcomes[members]
            leave_one_out_sum = (
                np.bincount(cell, member_outcomes)[cell] - member_outcomes + _PRIOR_WEIGHT * predicted[members]
            )
            predicted[members] = leave_one_out_sum / (np.bincount(cell)[cell] - 1 + _PRIOR_WEIGHT)
        return float(np.mean((predicted - outcomes)[self.outcome_rows] ** 2))

    def draw_outcomes(self, design: Columns, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return rewards and losses by row of `design` and option.

        Observed outcomes are copied; the rest are resampled.
        """
        rows = self.row_indices[design["row"]][:, None]
        option_types = self._encode_option_types(rows, np.arange(self.n_options))
        donors = rng.choice(self.outcome_rows, option_types.shape)
        for groups, cells, members in self.strata:
            target_cells = groups[rows].astype(np.int64) * 2 * self.n_options + option_types
            first = np.searchsorted(cells, target_cells)
            size = np.searchsorted(cells, target_cells, side="right") - first
            drawn = (rng.random(option_types.shape) * (size + _PRIOR_WEIGHT)).astype(int)
            donors = np.where(drawn < size, members[np.minimum(first + drawn, len(members) - 1)], donors)
        donors = np.where(
            (design["choice"][:, None] == np.arange(self.n_options)) | np.isnan(self.reward[rows]), rows, donors
        )
        rewards = self.reward[donors]
        losses = np.zeros(donors.shape) if self.loss is None else self.loss[donors]
        shown = stack_option_columns(design, "shown", self.n_options, np.nan)
        is_observed = ~np.isnan(shown) & (donors != rows)
        return np.where(is_observed, shown, rewards), np.where(is_observed, 0, losses)

    def draw_design(self, n_trials: int | None, rng: np.random.Generator) -> Columns:
        """Return a randomly chosen real subject's design, truncated or repeated to `n_trials` trials."""
        design = self.designs[rng.integers(len(self.designs))]
        size = n_trials or len(design["choice"])
        design = {k: np.resize(v, size) for k, v in drop_levels(design).items() if k not in ("subject", "epoch")}
        block = {"block": np.cumsum(starts(design["session"], design["block"]))} if "block" in design else {}
        session = np.cumsum(starts(design["session"])).astype(str).astype(object)
        return design | block | {"session": session, "trial": np.arange(1, size + 1)}
