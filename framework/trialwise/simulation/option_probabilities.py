"""One-step-ahead probabilities of every option, from a model that only returns those of the observed choices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np

from trialwise.core.episodes import iter_episodes
from trialwise.core.model import Model
from trialwise.core.subject import Subject
from trialwise.core.task_spec import TaskSpec
from trialwise.simulation.choice_simulation import Alternatives
from trialwise.util.arrays import Array


@runtime_checkable
class PredictsAlternatives(Protocol):
    """A model that can evaluate several choices on a trial, and then continue from the first of them."""

    def predict_alternatives(self, subject: Subject, vectors: Array, alternatives: Alternatives) -> Array | None:
        """Return the probabilities by alternative and trial, or None if the model cannot run stepwise."""


def predict_options(task: TaskSpec, model: Model, subject: Subject, draws: Sequence[Array], seed: int) -> Array:
    """Return the probability of each option given the subject's own history, by observation, trial and option.

    It is the mean over `draws`, and NaN where the observation is missing. A draw has a row for each of
    `subject.records`, if there are any.
    """
    is_offered = np.zeros((subject.n_trials, task.n_options(subject)), dtype=bool)
    for trial in range(subject.n_trials):
        is_offered[trial, task.options(subject, trial)] = True
    total = np.zeros((len(task.observed), *is_offered.shape))
    for vectors in draws:
        for bound_model, episode, row in iter_episodes(model, subject, vectors):
            trials = np.searchsorted(subject.rows, episode.rows)
            total[:, trials] += _predict_episode(task, bound_model, episode, row, is_offered[trials], seed)
    return total / len(draws)


def _predict_episode(
    task: TaskSpec, model: Model, subject: Subject, vectors: Array, is_offered: Array, seed: int
) -> Array:
    """Return `predict_options` for one row of parameters. `is_offered` is by trial and option."""
    probabilities = np.zeros((len(task.observed), *is_offered.shape))
    trials = np.arange(subject.n_trials)
    counts = is_offered.sum(axis=1)
    predictions = None if counts.max() > 2 else model.predict(subject, vectors, seed)
    for index, (field, output) in enumerate(zip(task.observed, task.probabilities, strict=True)):
        choices = getattr(subject.trials, field)
        is_chosen = choices[:, None] == np.arange(is_offered.shape[1])
        if predictions is None:
            # By alternative and trial: the observed choice, and then the other options on offer.
            options = np.argsort(-(is_offered + 2 * is_chosen), axis=1, kind="stable").T[: counts.max()]
            alternatives = Alternatives({field: options}, counts, np.full(len(trials), np.inf))
            values = _predict_alternatives(model, subject, vectors, alternatives, output, seed)
            probabilities[index, trials, options] = values
        else:
            chosen_probabilities = predictions[output][:, None]
            probabilities[index] = np.where(is_chosen, chosen_probabilities, (1 - chosen_probabilities) * is_offered)
        probabilities[index, choices < 0] = np.nan
    return probabilities


def _predict_alternatives(
    model: Model, subject: Subject, vectors: Array, alternatives: Alternatives, output: str, seed: int
) -> Array:
    """Return the `output` of each of `alternatives` on each trial. Without a stepwise model, the time is quadratic."""
    [(field, options)] = alternatives.fields.items()
    observed = getattr(subject.trials, field)
    if isinstance(model, PredictsAlternatives) and np.array_equal(options[0], observed):
        probabilities = model.predict_alternatives(subject, vectors, alternatives)
        if probabilities is not None:
            return probabilities
    probabilities = np.zeros(options.shape)
    probabilities[0] = model.predict(subject, vectors, seed)[output]
    for trial in np.flatnonzero(observed >= 0).tolist():
        for alternative in range(1, alternatives.counts[trial]):
            choices = observed.copy()
            choices[trial] = options[alternative, trial]
            changed = replace(subject, trials=subject.trials._replace(**{field: choices}))
            probabilities[alternative, trial] = model.predict(changed, vectors, seed)[output][trial]
    return probabilities
