"""Running a model on a subject whose parameters differ between within-subject levels, one episode at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from trialwise.core.subject import Episode, Subject
from trialwise.util.arrays import Array, Columns, Likelihood, stack, take


def _bind_model(model: Any, episode: Episode, is_varying: Array) -> tuple[Any, Array]:
    """Return the model for `episode`, and the indices of the records whose vectors it takes, end to end."""
    if len(episode.record_indices) > 1 and is_varying.any():
        return model.with_levels(episode.level_indices, is_varying), episode.record_indices
    return model, episode.record_indices[:1]


def bind_vectors(model: Any, episode: Episode, vectors: Array) -> tuple[Any, Array]:
    """Return the model for `episode` and its one row of parameters. `vectors` has a row for each record, or one."""
    if len(vectors) == 1:
        return model, vectors
    used = vectors[episode.record_indices]
    bound_model, record_indices = _bind_model(model, episode, (used != used[0]).any(axis=0))
    return bound_model, vectors[record_indices].reshape(1, -1)


def iter_episodes(model: Any, subject: Subject, vectors: Array) -> Iterator[tuple[Any, Subject, Array]]:
    """Yield the model, the trials and the parameters of each episode that has trials, or of `subject` as a whole."""
    if not subject.episodes:
        yield model, subject, vectors
    for episode in subject.episodes:
        if episode.subject.n_trials:
            bound_model, row = bind_vectors(model, episode, vectors)
            yield bound_model, episode.subject, row


def map_episodes(
    function: Callable[[Any, Subject, Array], Columns], model: Any, subject: Subject, vectors: Array
) -> Columns:
    """Apply `function` to each item of `iter_episodes`, and return its per-trial results in the order of the trials."""
    if not subject.episodes:
        return function(model, subject, vectors)
    results = stack(function(*item) for item in iter_episodes(model, subject, vectors))
    return take(results, np.argsort(np.concatenate([episode.subject.rows for episode in subject.episodes])))


def sum_episode_likelihoods(model: Any, subject: Subject, is_varying: Array) -> Likelihood:
    """Return the log likelihood of vectors that hold the parameters of each of `subject.records`, end to end."""
    entries = np.arange(len(subject.records) * len(is_varying)).reshape(len(subject.records), -1)
    parts = []
    for episode in subject.episodes:
        if episode.subject.n_observations:
            bound_model, record_indices = _bind_model(model, episode, is_varying)
            parts.append((bound_model.likelihood(episode.subject), entries[record_indices].ravel()))
    return lambda vectors: np.sum([likelihood(vectors.T[indices].T) for likelihood, indices in parts], axis=0)


def require_level_support(model: Any, subjects: Iterable[Subject], is_varying: Array) -> None:
    """Raise `InputError` if `model` cannot change the parameters in `is_varying` within an episode that needs it."""
    episodes = [episode for subject in subjects for episode in subject.episodes]
    if episodes:
        _bind_model(model, max(episodes, key=lambda episode: len(episode.record_indices)), is_varying)
