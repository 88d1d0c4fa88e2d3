"""The predictors as models of one-choice tasks: habits of repetition and alternation, with no values."""

import numpy as np

from trialwise import Subject
from trialwise.extend import Array, Columns, Likelihood, context_ids, renumber, starts
from trialwise_ddcrp_ngram.models.event_stream import build_stream
from trialwise_ddcrp_ngram.models.predictor import Predictor
from trialwise_ddcrp_ngram.models.segment import Segment
from trialwise_ddcrp_ngram.models.two_stage import ChoiceSettings


class OneChoicePredictor(Predictor):
    """Predicts a subject's choices from earlier choices for the same cue, renormalised over the offered options."""

    task = "one-choice"
    settings: ChoiceSettings = ChoiceSettings()

    def methods(self) -> str:
        inputs = "choices" if self.settings.context == "actions" else "choices and whether they won"
        return f"{super().methods()} They read each subject's {inputs} as a stream for each cue."

    def likelihood(self, subject: Subject) -> Likelihood:
        segments = self._build_segments(subject, None)
        choice_segment, _ = segments[0]
        scored = np.flatnonzero(subject.scored[0])

        def score_full_offers(vectors: Array) -> Array:
            return choice_segment.score_candidates(
                *self.expand_per_level(vectors), lambda tile, _: np.log(tile[scored]).sum(axis=0)
            )

        def score_partial_offers(vectors: Array) -> Array:
            chosen, *unchosen = (
                segment.score_candidates(*self.expand_per_level(vectors), lambda tile, _: tile[scored].T)
                * is_offered[scored]
                for segment, is_offered in segments
            )
            return np.log(chosen / (chosen + sum(unchosen))).sum(axis=1)

        return score_full_offers if subject.trials.offered.all() else score_partial_offers

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        chosen, *unchosen = (
            segment.compute_trial_outputs(*self.expand_per_level(vectors[:1])).probability * is_offered
            for segment, is_offered in self._build_segments(subject, seed)
        )
        p = chosen if subject.trials.offered.all() else chosen / (chosen + sum(unchosen))
        return {"p_choice": p, "surprisal": -np.log(p)}

    def _build_segments(self, subject: Subject, seed: int | None) -> list[tuple[Segment, Array]]:
        """Return a segment that predicts the choice and, if offers vary, one for each unchosen offered option.

        Each segment is paired with a per-trial weight: 1 where its option is offered, otherwise 0.
        """
        trials = subject.trials
        time = np.arange(subject.n_trials)
        symbols = trials.choice
        if self.settings.context == "all":
            symbols = 3 * symbols + np.where(np.isnan(trials.reward), 2, trials.reward > trials.initial_value)
        restaurant = renumber(np.cumsum(trials.reset) * trials.n_cues + trials.cue)  # New restaurants per reset.
        order = np.argsort(restaurant, kind="stable")
        contexts = context_ids(symbols[order], starts(restaurant[order]), max(self.orders) + 1, restaurant[order])
        contexts = contexts[np.argsort(order)][:, self.orders]
        queries = [(trials.choice, np.ones(len(time)))]
        if not trials.offered.all():
            unchosen_mask = trials.offered * (np.arange(trials.n_options) != trials.choice[:, None])
            unchosen_options = np.argsort(-unchosen_mask, axis=1, kind="stable").T[: unchosen_mask.sum(axis=1).max()]
            queries += [(options, unchosen_mask[time, options]) for options in unchosen_options]
        segments = []
        for options, is_offered in queries:
            events = build_stream(time, contexts, trials.choice, options, trials.n_options)
            segments.append((self.build_whole_segment(events, seed), is_offered))
        return segments
