"""The predictors as models of two-stage choices: habits of repetition, with no values and no plan."""

from typing import Literal

import numpy as np
from pydantic import Field

from trialwise import Subject
from trialwise.extend import Array, Columns, Likelihood, context_ids
from trialwise_ddcrp_ngram.models.event_stream import build_stream
from trialwise_ddcrp_ngram.models.predictor import Predictor, PredictorSettings
from trialwise_ddcrp_ngram.models.segment import Segment

_MISSED = 2  # The symbol for a missing value in later contexts.


class ChoiceSettings(PredictorSettings):
    seating: Literal["sampled", "expected"] = Field(
        default="expected", description="expected seats fractional customers."
    )
    context: Literal["actions", "all"] = Field(
        default="actions", description="all adds states and rewards to contexts."
    )


class TwoStagePredictor(Predictor):
    """Predicts a subject's actions from the earlier ones, with separate restaurants for the two stages."""

    task = "two-stage"
    settings: ChoiceSettings = ChoiceSettings()

    def methods(self) -> str:
        inputs = "actions" if self.settings.context == "actions" else "actions, states and rewards"
        return f"{super().methods()} They read each subject's {inputs} as one stream."

    def likelihood(self, subject: Subject) -> Likelihood:
        segment = self._build_segment(subject, None)
        scored = np.flatnonzero(subject.scored.T[_get_response_mask(subject)])
        return lambda vectors: segment.score_candidates(
            *self.expand_per_level(vectors), lambda tile, _: np.log(tile[scored]).sum(axis=0)
        )

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        probabilities = np.full((subject.n_trials, 2), np.nan)
        outputs = self._build_segment(subject, seed).compute_trial_outputs(*self.expand_per_level(vectors[:1]))
        probabilities[_get_response_mask(subject)] = outputs.probability
        first, second = probabilities.T
        return {"p_action1": first, "p_action2": second, "surprisal1": -np.log(first), "surprisal2": -np.log(second)}

    def _build_segment(self, subject: Subject, seed: int | None) -> Segment:
        trials = subject.trials
        fields = (
            ("action1", "action2") if self.settings.context == "actions" else ("action1", "state", "action2", "reward")
        )
        symbols = np.stack([getattr(trials, field) for field in fields], axis=1).ravel()
        symbols = np.where(symbols < 0, -1, symbols > 0.5)  # A graded reward is binarised at 0.5.
        trial, slot = np.divmod(np.arange(len(symbols)), len(fields))
        restaurant = (np.cumsum(trials.reset) - 1)[trial] * len(fields) + slot  # New restaurants per reset.
        restart = (trials.reset[trial] == 1) & (slot == 0)
        contexts = context_ids(np.where(symbols < 0, _MISSED, symbols), restart, max(self.orders) + 1, restaurant)
        is_choice = (symbols >= 0) & ((slot == 0) | (slot == fields.index("action2")))
        events = build_stream(
            trial[is_choice], contexts[is_choice][:, self.orders], symbols[is_choice], symbols[is_choice], 2
        )
        return self.build_whole_segment(events, seed)


def _get_response_mask(subject: Subject) -> Array:
    """Return a mask, by trial and stage, that is true where `subject` made a choice."""
    return np.stack([subject.trials.action1, subject.trials.action2], axis=1) >= 0
