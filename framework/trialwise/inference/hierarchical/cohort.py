"""The likelihoods of all subjects, evaluated on the unconstrained scale in the lowest precision that is accurate."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from trialwise.compiled.denormals import flush_denormals
from trialwise.util.arrays import Array, Likelihood

type MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]

_MAX_PRECISION_ERROR = 0.01


def map_serially(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Apply `function` to each of `items` in this thread."""
    return [function(item) for item in items]


class Cohort:
    """One log likelihood for each subject.

    Args:
        likelihoods: Each subject's, as a function of natural vectors in rows.
        transform: Maps points whose last axis runs over the parameters to the natural scale, keeping their dtype.
        single_precision: Whether `likelihoods` accept `float32` vectors.
        map_function: Applies a function to a list of chunks of subjects, possibly on several threads.
    """

    def __init__(
        self,
        likelihoods: Sequence[Likelihood],
        transform: Callable[[Array], Array],
        single_precision: bool = False,
        map_function: MapFunction = map_serially,
    ) -> None:
        self.likelihoods = likelihoods
        self.transform = transform
        self.map_function = map_function
        self.uses_single = np.full(len(likelihoods), single_precision)

    def __len__(self) -> int:
        return len(self.likelihoods)

    def evaluate(self, subjects: Array, offsets: Array, points: Array) -> Array:
        """Return the log likelihood of each column of `points`, with NaN where it is undefined.

        Args:
            subjects: The indices of some subjects.
            offsets: `subjects[i]` has the columns from `offsets[i]` to `offsets[i + 1]`.
            points: A `float32` array on the unconstrained scale, by parameter and draw.

        Returns:
            A `float64` array with a value for each draw.
        """
        values = np.empty(points.shape[1])
        uses_single = self.uses_single[subjects]
        spans = list(map(slice, offsets[:-1].tolist(), offsets[1:].tolist(), strict=True))
        single = self.transform(points.T) if uses_single.any() else points
        double = points if uses_single.all() else self.transform(points.T.astype(float))
        with flush_denormals():
            for index in np.flatnonzero(uses_single).tolist():
                values[spans[index]] = self.likelihoods[subjects[index]](single[spans[index]])
        for index in np.flatnonzero(~uses_single).tolist():
            values[spans[index]] = self.likelihoods[subjects[index]](double[spans[index]])
        is_finite = np.isfinite(values)
        if is_finite.all():
            return values
        # Single precision overflows and underflows sooner, so only double precision may call a likelihood zero or NaN.
        for index in np.flatnonzero(uses_single & ~np.logical_and.reduceat(is_finite, offsets[:-1])).tolist():
            columns = offsets[index] + np.flatnonzero(~is_finite[spans[index]])
            values[columns] = self.likelihoods[subjects[index]](self.transform(points[:, columns].T.astype(float)))
        return np.where(values < np.inf, values, np.nan)

    def evaluate_block(self, subjects: Array, points: Array) -> Array:
        """Evaluate the same number of draws for each of `subjects`, with -inf where the likelihood is undefined.

        Args:
            subjects: The indices of some subjects.
            points: A `float32` array on the unconstrained scale, by parameter, subject and draw.

        Returns:
            Log likelihoods by subject and draw.
        """
        offsets = np.arange(len(subjects) + 1) * points.shape[2]
        values = self.evaluate(subjects, offsets, points.reshape(len(points), -1))
        return np.fmax(values, -np.inf).reshape(len(subjects), -1)

    def check_precision(self, subjects: Array, points: Array, values: Array) -> Array:
        """Switch to double precision each of `subjects` whose `values` at `points` are not accurate enough.

        Args:
            subjects: The indices of some subjects.
            points: A few posterior draws, by parameter, subject and draw.
            values: Their log likelihoods, by subject and draw.

        Returns:
            For each of `subjects`, whether it was switched.
        """
        vectors = self.transform(points.transpose(1, 2, 0).astype(float))
        is_switched = np.zeros(len(subjects), dtype=bool)
        for index in np.flatnonzero(self.uses_single[subjects]):
            error = np.abs(self.likelihoods[subjects[index]](vectors[index]) - values[index]).max()
            is_switched[index] = not error <= _MAX_PRECISION_ERROR
        self.uses_single[subjects[is_switched]] = False
        return is_switched


class GaussianCohort(Cohort):
    """Subject i's log likelihood of an unconstrained x is constants[i] + shifts[i] @ x - x @ precisions[i] @ x / 2."""

    def __init__(
        self, constants: Array, shifts: Array, precisions: Array, map_function: MapFunction = map_serially
    ) -> None:
        self.constants = constants
        self.shifts = shifts
        self.precisions = precisions
        likelihoods = [partial(self._evaluate_subject, index) for index in range(len(shifts))]
        super().__init__(likelihoods, np.asarray, map_function=map_function)

    def _evaluate_subject(self, index: int, points: Array) -> Array:
        return self.constants[index] + np.vecdot(self.shifts[index] - points @ self.precisions[index] / 2, points)
