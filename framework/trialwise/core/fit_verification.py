"""Verification of a model's optimised likelihood at the estimates of a fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from trialwise.core.episodes import iter_episodes
from trialwise.core.model import Model
from trialwise.core.subject import Subject
from trialwise.util.arrays import Array, Columns

_TRIAL_BUDGET = 8000  # Trials times vectors per fit, which is about 0.1 s of Python.
_POINT_COLUMNS = ("estimate", "lower", "upper")


def verify_fit(model: Model, subjects: Sequence[Subject], parameters: Columns) -> bool:
    """Return whether `model.verify_likelihood` holds at the estimates and interval ends in the table `parameters`.

    If all points would exceed `_TRIAL_BUDGET`, those with the most extreme value of any parameter come first. A
    `vetted` model gets only the first three.
    """
    if type(model).verify_likelihood is Model.verify_likelihood:
        return True
    if not model.parameters:
        return all(model.verify_likelihood(subject, np.empty((1, 0))) for subject in subjects)
    points = list(_iter_points(model, subjects, parameters)) if parameters else []
    if not points:
        return True
    ranks = np.array([row[0, : len(model.parameters)] for *_, row in points]).argsort(axis=0).argsort(axis=0)
    order = np.argsort(np.minimum(ranks, len(points) - 1 - ranks).min(axis=1), kind="stable")
    # The extremes alternate with a sample of the rest.
    order = np.column_stack([order, np.random.default_rng(0).permutation(len(points))]).ravel()
    trial_count = 0
    for point_count, index in enumerate(dict.fromkeys(order.tolist())):
        bound_model, episode, row = points[index]
        if (model.vetted or trial_count > _TRIAL_BUDGET) and point_count >= len(_POINT_COLUMNS):
            break
        if not bound_model.verify_likelihood(episode, row):
            return False
        trial_count += episode.n_trials
    return True


def _iter_points(
    model: Model, subjects: Sequence[Subject], parameters: Columns
) -> Iterator[tuple[Model, Subject, Array]]:
    """Yield the items of `iter_episodes` for each subject's finite estimates and interval ends in `parameters`."""
    subjects_by_id = {subject.id: subject for subject in subjects}
    blanks = [""] * len(parameters["subject"])
    units = zip(parameters["subject"], parameters.get("unit", blanks), strict=True)
    entries = zip(parameters.get("level", blanks), parameters["parameter"], strict=True)
    row_indices: dict[tuple[str, int], dict[tuple[str, str], int]] = {}
    for row, (unit, entry) in enumerate(zip(units, entries, strict=True)):
        row_indices.setdefault(unit, {})[entry] = row
    values = np.array([parameters[name] for name in _POINT_COLUMNS], dtype=float)
    for (subject_id, _), rows in row_indices.items():
        subject = subjects_by_id[subject_id]
        indices = [[rows[level, parameter.name] for parameter in model.parameters] for level in subject.records or [""]]
        for vectors in values[:, indices]:
            if np.isfinite(vectors).all():
                yield from iter_episodes(model, subject, vectors)
