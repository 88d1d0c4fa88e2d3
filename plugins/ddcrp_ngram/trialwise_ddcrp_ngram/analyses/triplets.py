"""Classification of a subject's trials into the triplet classes that the effects compare."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from trialwise import NotApplicable, Settings
from trialwise.extend import MEASURED, Array, Case, Inputs, context_ids, lagged, starts
from trialwise.tasks.serial_rt import (
    PATTERN,
    RANDOM,
    WARM_UP,
    block_numbers,
    epoch_numbers,
    low_level_effects,
    serial,
    skipped_before,
)
from trialwise_ddcrp_ngram.analyses.sequence_design import Design, infer_design

_MAX_MISMATCH_RATE = 0.02  # The proportion of pattern trials that may be mislabelled.


class TripletSettings(Settings):
    triplets: Literal["standard", "all"] | None = Field(
        default=None, description="As the task's setting, which it follows unless it is set."
    )


@dataclass(frozen=True)
class TrialSubset:
    """One unit's scored trials, or its held-out ones, whose triplet lies after the warm-up in its block."""

    unit: int
    session: str
    trials: str
    rows: Array


class Triplets:
    """Per-trial triplet classes of one subject. A triplet is a trial's stimulus and the two before it."""

    def __init__(self, case: Case) -> None:
        self.subject = serial(case.subject)
        self.columns = case.columns
        self.includes_all_triplets = case.task.settings.triplets == "all"
        self.stimulus = self.subject.trials.stimulus
        self.response = self.subject.trials.response
        self.first = lagged(self.stimulus, 2, fill=0)
        self.correct = self.response == self.stimulus
        self.is_pattern = case.columns["trial_type"] == PATTERN
        self.is_random = case.columns["trial_type"] == RANDOM
        self.blocks = block_numbers(case.columns) - 1
        warm_up = case.columns["trial_type"] == WARM_UP
        after_warm_up = ~(warm_up | lagged(warm_up, 1, True) | lagged(warm_up, 2, True))
        self.has_complete_triplet = (self.blocks == lagged(self.blocks, 2)) & after_warm_up
        if "trial" in case.columns:  # A trial with no row would join stimuli that did not follow each other.
            follows = ~skipped_before(case.columns)
            self.has_complete_triplet &= follows & lagged(follows, 1, False)
        self.pattern_steps = self.has_complete_triplet & self.is_pattern & lagged(self.is_pattern, 2, False)
        self.design = infer_design(self.is_pattern, self.is_random, self.has_complete_triplet)
        self.alternating = self.design is Design.ALTERNATING

    @cached_property
    def effects(self) -> dict[str, Array]:
        return low_level_effects(self.columns)

    @cached_property
    def exclusion_masks(self) -> dict[str, Array]:
        """Masks of the conventionally excluded trials. Trills and repetitions are always low, and have distinct RTs."""
        matches_first = self.stimulus == self.first
        repeats = self.stimulus == lagged(self.stimulus)
        has_pattern = np.bincount(self.blocks, self.is_pattern) > 0
        no_pattern = ~has_pattern[self.blocks] & (self.is_random | self.is_pattern).any()
        return {"no_pattern": no_pattern, "trills": matches_first & ~repeats, "repetitions": matches_first & repeats}

    @cached_property
    def standard(self) -> Array:
        """Mask of the trials that the setting `triplets` includes in a comparison of high with low."""
        return self.includes_all_triplets | ~np.any(list(self.exclusion_masks.values()), axis=0)

    @cached_property
    def classified(self) -> Array:
        """Whether a trial is either high or low. An epoch with no pattern has neither."""
        return self.has_complete_triplet & self._high_continuations.any(axis=1)

    @cached_property
    def training(self) -> Array:
        """For each trial, whether its session comes before any change of pattern."""
        sessions = np.cumsum(starts(self.columns["session"]))
        if not self.alternating:
            return sessions > 0
        is_complete = (self.patterns >= 0).all(axis=1)
        changed = (is_complete & (self.patterns != self.patterns[is_complete.argmax()]).any(axis=1))[self.blocks]
        return sessions < max(sessions[changed.argmax()], 2) if changed.any() else sessions > 0

    def iter_subsets(self) -> Iterator[TrialSubset]:
        """Yield two subsets for each unit: all of its classified scored trials, and the held-out ones."""
        subject = self.subject
        masks = {"all": subject.scored[0] | subject.held_out, "held-out": subject.held_out}
        for number, unit in enumerate(subject.units):
            for name, mask in masks.items():
                yield TrialSubset(
                    number + 1,
                    subject.sessions[number],
                    name,
                    unit.start + np.flatnonzero((mask & self.classified)[unit]),
                )

    @cached_property
    def patterns(self) -> Array:
        """By block and stimulus, the modal successor in the block, or else in its epoch; -1 if neither has one."""
        n_stimuli = self.subject.trials.n_stimuli
        first = self.first[self.pattern_steps]
        following = self.stimulus[self.pattern_steps]

        def find_modal_successors(segment_ids: Array) -> Array:
            cells = (segment_ids[self.pattern_steps] * n_stimuli + first) * n_stimuli + following
            counts = np.bincount(cells, minlength=(segment_ids[-1] + 1) * n_stimuli**2).reshape(
                -1, n_stimuli, n_stimuli
            )
            return np.where(counts.any(axis=2), counts.argmax(axis=2), -1)

        epochs = np.cumsum(starts(self.columns["session"], epoch_numbers(self.columns))) - 1
        block_patterns = find_modal_successors(self.blocks)
        epoch_patterns = find_modal_successors(epochs)[epochs[starts(self.blocks)]]
        patterns = np.where(block_patterns >= 0, block_patterns, epoch_patterns)
        mismatch_rate = np.mean(patterns[self.blocks[self.pattern_steps], first] != following)
        if mismatch_rate > _MAX_MISMATCH_RATE:
            raise NotApplicable(
                f"{mismatch_rate:.0%} of subject {self.subject.id}'s pattern trials do not follow one cycle "
                "within their block. If the pattern changes, fit again with a block column that changes with it"
            )
        return patterns

    @cached_property
    def _high_continuations(self) -> Array:
        """By trial and stimulus, whether that stimulus would complete a high triplet."""
        size = self.subject.trials.n_stimuli
        if self.alternating:
            return self.patterns[self.blocks, self.first, None] == np.arange(size)
        pairs = self.first * size + lagged(self.stimulus, fill=0)
        expected = []
        for unit in self.subject.units:
            triplet_ids = (pairs * size + self.stimulus)[unit][self.has_complete_triplet[unit]]
            counts = np.bincount(triplet_ids, minlength=size**3).reshape(-1, size)
            expected.append((counts == counts.max(axis=1, keepdims=True))[pairs[unit]])
        return np.concatenate(expected)

    def is_high_continuation(self, keys: Array) -> Array:
        """Return, for each trial, whether its entry of `keys` would complete a high triplet. A key of -1 never does."""
        return self._high_continuations[np.arange(len(keys)), keys] & (keys >= 0)

    @cached_property
    def high(self) -> Array:
        return self.is_high_continuation(self.stimulus)

    @cached_property
    def bigram_lag(self) -> Array:
        """Trials since the session's latest triplet with the same last two stimuli and another first; NaN if none."""
        session_start = starts(self.columns["session"])
        sessions = np.cumsum(session_start)
        rows = np.flatnonzero(sessions == lagged(sessions, 2))
        keys = (self.stimulus[rows], self.stimulus[rows - 1], sessions[rows])
        order = np.lexsort(keys)
        rows = rows[order]
        new_bigram = starts(*(key[order] for key in keys))
        # Within a bigram, the latest such triplet is the one just before the current run of equal first stimuli.
        run_start = np.maximum.accumulate(np.where(new_bigram | starts(self.first[rows]), np.arange(len(rows)), 0))
        lags = np.full(len(sessions), np.nan)
        lags[rows] = np.where(new_bigram[run_start], np.nan, rows - rows[run_start - 1])
        return lags

    @cached_property
    def last_response(self) -> Array:
        """The response last given after the same two stimuli; -1 if there is none."""
        contexts = context_ids(self.stimulus, np.zeros(len(self.stimulus), dtype=bool), 3)[:, 2]
        order = np.argsort(contexts, kind="stable")
        context_start = starts(contexts[order])
        previous_responses = lagged(self.response[order])
        previous_responses[context_start] = -1
        responses = np.empty_like(previous_responses)
        latest = np.maximum.accumulate(np.where(context_start | (previous_responses >= 0), np.arange(len(order)), 0))
        responses[order] = previous_responses[latest]
        return responses


def _predict_reaction_times(case: Case) -> Array:
    return np.column_stack([case.columns["rt"], *(case.predict(fit)["predicted_rt"] for fit in case.fits)])


def iter_reaction_times(inputs: Inputs) -> Iterator[tuple[Triplets, list[str], Array]]:
    """Yield each subject's triplets, the source names, and a column of measured or predicted RTs for each source."""
    sources = [MEASURED, *(model.name for model in inputs.models)]
    for case, rt in zip(inputs.cases, inputs.each(_predict_reaction_times), strict=True):
        yield Triplets(case), sources, rt
