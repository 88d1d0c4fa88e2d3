"""A learner together with the parameters of the likelihood of its reaction times and keys."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trialwise.core.model import Model, UnitModel
from trialwise.core.parameters import Parameter, Prior, default_prior
from trialwise.core.subject import Subject
from trialwise.tasks.serial_rt.batch import Batch, BatchSizeError
from trialwise.util.arrays import Array, Columns, Likelihood
from trialwise.util.errors import InputError

B_SURPRISAL = Parameter("b_surprisal", lower=0, mean=math.log(20), sd=1.5, limits=(-math.inf, math.inf))
B_KEY = Parameter("b_key", sd=0.5)
_BATCH_SIZES = (1 << 30, 64, 16, 1)
_KEY_BATCH_SIZES = (128, 64, 16, 1)

type LikelihoodBuilder = Callable[[Any, int], Likelihood]
"""Builds the learner's likelihood from a subject and its index in `list_queries`."""


def build_joint_model(learner: Model, subject: Any, with_coefficients: bool) -> Model:
    """Return `learner` with the further parameters that the likelihood of `subject` has, or as it is if it has none."""
    added = [B_SURPRISAL] if with_coefficients and not learner.is_baseline else []
    added += subject.response_model.parameters
    added += [B_KEY] if subject.scores_keys and not learner.is_baseline else []
    if duplicates := {parameter.name for parameter in added} & {parameter.name for parameter in learner.parameters}:
        raise InputError(f"{learner.name} has a parameter {min(duplicates)}, as does the response model. Rename it.")
    if not added:
        return learner
    return (JointUnitModel if isinstance(learner, UnitModel) else JointModel)(learner, tuple(added))


def _replace_responses(subject: Any, response: Array) -> Any:
    """Return a copy of `subject` that shares its regressions, and whose learner is asked about `response`."""
    query = replace(subject, trials=subject.trials._replace(response=response))
    vars(query)["regressions"] = subject.regressions
    return query


def predict_stimuli(learner: Model, subject: Any, vectors: Array, seed: int) -> Array:
    """Return the probability that `learner` gives every stimulus, by stimulus and trial."""
    trials = subject.trials
    responses = [np.full_like(trials.response, key) for key in range(trials.n_stimuli)]
    queries = [replace(subject, trials=trials._replace(response=response)) for response in responses]
    return np.array([learner.predict(query, vectors, seed)["p_response"] for query in queries])


class JointModel(Model):
    """A vector holds the parameters of `learner`, and then those in `added`."""

    def __init__(self, learner: Any, added: tuple[Parameter, ...]) -> None:
        vars(self).update((name, getattr(learner, name)) for name in ("name", *Model.__annotations__))
        self.switches_levels = False
        self.learner = learner
        self.added = added
        self.scores_keys = B_KEY in added

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return (*self.learner.parameters, *self.added)

    def split_vectors(self, vectors: Array) -> tuple[Array, Columns]:
        """Return the learner's part of `vectors`, and the added parameters by name."""
        size = vectors.shape[-1] - len(self.added)
        values = {parameter.name: vectors[..., size + index] for index, parameter in enumerate(self.added)}
        return vectors[..., :size], values

    def list_queries(self, subject: Any) -> list[Any]:
        """Return `subject` or, if keys are scored, a copy for each key, in which that key is every response."""
        if not self.scores_keys:
            return [subject]
        trials = subject.trials
        return [_replace_responses(subject, np.full_like(trials.response, key)) for key in range(trials.n_stimuli)]

    def likelihood(self, subject: Subject) -> Likelihood:
        return self._build_likelihood(subject, lambda query, _: self.learner.likelihood(query))

    def _build_likelihood(self, subject: Any, build_learner_likelihood: LikelihoodBuilder) -> Likelihood:
        """Return the joint likelihood. The learner's own likelihood scores, or records, through a `Batch`."""
        queries = [copy.copy(query) for query in self.list_queries(subject)]
        batches = [Batch(is_recording=self.scores_keys) for _ in queries]
        for query, batch in zip(queries, batches, strict=True):
            vars(query)["regressions"] = [r.with_batch(batch, unit) for unit, r in enumerate(subject.regressions)]
        likelihoods = [build_learner_likelihood(query, index) for index, query in enumerate(queries)]
        sizes = list(_KEY_BATCH_SIZES if self.scores_keys else _BATCH_SIZES)

        def evaluate_batch(vectors: Array) -> Array:
            learner_vectors, values = self.split_vectors(vectors)
            for batch, likelihood in zip(batches, likelihoods, strict=True):
                batch.size = len(vectors)
                batch.values = values
                batch.recorded = {}
                log_likelihoods = likelihood(learner_vectors)
                if not batch.is_used:
                    raise InputError(f"{self.name} must score its probabilities with `subject.log_likelihood`.")
            return _score_recordings(subject, batches, values) if self.scores_keys else log_likelihoods

        def evaluate_vectors(vectors: Array) -> Array:
            while True:
                try:
                    starts = range(0, len(vectors), sizes[0])
                    return np.concatenate([evaluate_batch(vectors[start : start + sizes[0]]) for start in starts])
                except BatchSizeError:  # The learner divides a batch of this size, so use the next smaller size.
                    if len(sizes) == 1:
                        raise InputError(f"{self.name} must score one column of probabilities per vector.") from None
                    del sizes[0]

        return evaluate_vectors

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        """Return the learner's outputs, each added parameter by trial, and the scores of the trials."""
        learner_vectors, values = self.split_vectors(vectors)
        sizes = [unit.stop - unit.start for unit in subject.units]
        outputs = self.learner.predict(subject, learner_vectors, seed)
        outputs |= {name: np.resize(by_unit, len(sizes)).repeat(sizes) for name, by_unit in values.items()}
        if self.scores_keys:
            by_stimulus = predict_stimuli(self.learner, subject, learner_vectors, seed)
            pressed = by_stimulus[subject.trials.response, np.arange(subject.n_trials)]
            if not np.allclose(pressed[subject.usable], outputs["p_response"][subject.usable], rtol=1e-6):
                raise InputError(
                    f"With score_keys=true, a learner must predict every stimulus from the earlier stimuli alone, but "
                    f"{self.name} learns from its responses."
                )
            outputs |= {f"p_stimulus_{key}": row for key, row in enumerate(by_stimulus, 1)}
        return subject.score_predictions(outputs) | outputs  # type: ignore[attr-defined]

    def verify_likelihood(self, subject: Subject, vectors: Array) -> bool:
        learner_vectors = self.split_vectors(vectors)[0]
        return all([self.learner.verify_likelihood(query, learner_vectors) for query in self.list_queries(subject)])  # noqa: C419

    def with_columns(self, columns: Columns) -> Model:
        return type(self)(self.learner.with_columns(columns), self.added)

    def source_digest(self) -> str:
        return self.learner.source_digest()


class JointUnitModel(JointModel, UnitModel):
    """The carried state is a list of the learner's states, one for each of `list_queries`."""

    def unit_likelihood(
        self, subject: Subject, unit: int, carried: Sequence[Any] | None, seed: int | None
    ) -> Likelihood:
        return self._build_likelihood(
            subject, lambda query, index: self.learner.unit_likelihood(query, unit, carried and carried[index], seed)
        )

    def carry(self, subject: Subject, unit: int, carried: Sequence[Any] | None, vector: Array, seed: int | None) -> Any:
        return [
            self.learner.carry(query, unit, carried and carried[index], self.split_vectors(vector)[0], seed)
            for index, query in enumerate(self.list_queries(subject))
        ]

    def unit_prior(self, subject: Subject, unit: int, previous: Array | None) -> Prior:
        size = len(self.learner.parameters)
        learner_prior = self.learner.unit_prior(subject, unit, None if previous is None else previous[:size])
        added_prior = default_prior(self.added)
        return lambda z: np.concatenate([learner_prior(z[..., :size]), added_prior(z[..., size:])], axis=-1)


def _score_recordings(subject: Any, batches: Sequence[Batch], values: Columns) -> Array:
    """Return the log likelihood of the keys and their times, from the probabilities that each key's batch recorded."""
    total = np.zeros(batches[0].size)
    for unit in batches[0].recorded:
        probabilities = np.stack([batch.recorded[unit] for batch in batches])
        keys = subject.key_regressions[unit]
        pressed = probabilities[keys.response, :, np.arange(len(keys.response))]
        total += subject.regressions[unit].log_likelihood(pressed, values)
        total += keys.compute_log_likelihood(probabilities, values["b_key"])
    return total
