"""Delta: a model of reaction times that learns next-stimulus probabilities by the transition update (eq. 3)."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from trialwise import Parameter, Subject, UnitModel
from trialwise.compiled import is_single, kernel, load, maximum, rows, store, tiles
from trialwise.extend import DEZFOULI, Array, Columns, Likelihood, stimulus_contexts
from trialwise.tasks.serial_rt import predict_by_unit, serial

ORDERS = range(4)


class Transitions(NamedTuple):
    contexts: Array
    """For each of the subject's trials; -1 while a unit has had too few stimuli."""
    probabilities: Array
    """By context and next stimulus."""


@kernel
def _run_trials(
    etas: Array, levels: Array, contexts: Array, stimulus: Array, responses: Array, table: Array, out: Array
) -> None:
    """Write each trial's probability of `responses` to `out`, and update `table` (context, stimulus, lane) in place."""
    n_stimuli = table.shape[1]
    floor = 1e-30 if is_single(table) else 1e-290  # Denormal numbers are slow.
    for t in range(len(contexts)):
        context = contexts[t]
        rate = load(etas, levels[t])
        store(out, t, 1 / n_stimuli)
        if context >= 0:
            store(out, t, load(table, (context, responses[t])))
            # P(option | context) <- (1 - eta) P(option | context) + eta [option == stimulus]
            for option in range(n_stimuli):
                decayed = maximum((1.0 - rate) * load(table, (context, option)), floor)
                store(table, (context, option), decayed + rate * int(option == stimulus[t]))


class Delta(UnitModel):
    """Learns a probability for each stimulus after each context of `order` stimuli. Initially all are equal."""

    task = "serial-rt"
    family = "Delta"
    ns_per_trial = 3
    vetted = thread_safe = single_precision = ignores_responses = switches_levels = True
    parameters = (Parameter("eta", 0, 1, mean=-3),)

    references = (DEZFOULI,)

    def methods(self) -> str:
        return "Delta models learn next-stimulus probabilities by the transition update of Dezfouli & Balleine (2019)."

    def __init__(self, order: int) -> None:
        self.order = order
        self.name = f"Delta{order}"

    def likelihood(self, subject: Subject) -> Likelihood:
        return self._build_likelihood(
            subject, slice(None), None, serial(subject).tile_scorer(range(len(subject.units)))
        )

    def unit_likelihood(self, subject: Subject, unit: int, carried: Transitions | None, seed: int | None) -> Likelihood:
        return self._build_likelihood(subject, subject.units[unit], carried, serial(subject).tile_scorer([unit]))

    def carry(
        self, subject: Subject, unit: int, carried: Transitions | None, vector: Array, seed: int | None
    ) -> Transitions:
        return self._advance_unit(subject, unit, carried, vector)[0]

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        return predict_by_unit(subject, vectors, partial(self._advance_unit, subject))

    def _initialise_transitions(self, subject: Subject) -> Transitions:
        trials = subject.trials
        contexts = stimulus_contexts(trials, self.order + 1)[:, -1]
        return Transitions(contexts, np.full((contexts.max() + 1, trials.n_stimuli), 1 / trials.n_stimuli))

    def _build_likelihood(
        self, subject: Subject, span: slice, carried: Transitions | None, score: Callable[..., Array]
    ) -> Likelihood:
        start = carried or self._initialise_transitions(subject)

        def score_vectors(vectors: Array) -> Array:
            scores = []
            for index, (out, _) in enumerate(self._run_tiles(subject, span, start, vectors)):
                lanes = index * out.shape[1] + np.arange(out.shape[1])
                scores.append(score(out, np.minimum(lanes, len(vectors) - 1)))
            return np.concatenate(scores)[: len(vectors)]  # Drop the padding of the last tile.

        return score_vectors

    def _advance_unit(
        self, subject: Subject, unit: int, carried: Transitions | None, vector: Array
    ) -> tuple[Transitions, Columns]:
        start = carried or self._initialise_transitions(subject)
        [(out, table)] = self._run_tiles(subject, subject.units[unit], start, vector[None])
        return Transitions(start.contexts, table[..., 0].copy()), {"p_response": out[:, 0].copy()}

    def _run_tiles(
        self, subject: Subject, span: slice, start: Transitions, vectors: Array
    ) -> Iterator[tuple[Array, Array]]:
        """Yield, for each tile of `vectors`, the response probabilities over `span` and the final transition table."""
        contexts = np.ascontiguousarray(start.contexts[span])
        stimulus = subject.trials.stimulus[span]
        responses = np.maximum(subject.trials.response[span], 0)
        levels = np.zeros(len(contexts), np.int64) if self.level_indices is None else self.level_indices[span]
        etas = tiles(vectors.T)
        table = rows(*start.probabilities.shape, dtype=etas.dtype)
        out = rows(len(contexts), dtype=etas.dtype)
        for eta in etas:
            table[:] = start.probabilities[..., None]
            _run_trials(eta, levels, contexts, stimulus, responses, table, out)
            yield out, table
