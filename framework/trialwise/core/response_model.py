"""The ResponseModel interface."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from trialwise.core.parameters import Parameter
from trialwise.core.settings import Component
from trialwise.util.arrays import Array, Columns


class ResponseModel(Component, ABC):
    """The distribution of a reaction time around its prediction from a learner's surprisal and the regressors.

    In every method, `rt` is a column of trials and `predicted` is by trial and candidate, both in ms. `values` has, for
    each name in `parameters` and `noise`, an array that broadcasts against `predicted`.
    """

    parameters: tuple[Parameter, ...] = ()
    """Parameters that are fitted with the learner's, and with the baseline."""
    noise: Mapping[str, float] = {}
    """The values that `estimate_noise` returns, each with its default for simulation."""

    def estimate_noise(self, rt: Array, predicted: Array, values: Columns) -> Columns:
        """Estimate the values in `noise` from one unit's training trials.

        Args:
            rt: The measured reaction times.
            predicted: The predicted reaction times.
            values: The `parameters`.

        Returns:
            For each name in `noise`, a value for each candidate.
        """
        return {}

    @abstractmethod
    def compute_log_density(self, rt: Array, predicted: Array, values: Columns) -> Array:
        """Return the log density of ln RT. For a density of RT, add ln RT.

        Args:
            rt: The measured reaction times.
            predicted: The predicted reaction times.
            values: The `parameters` and the `noise`.

        Returns:
            An array by trial and candidate.
        """

    @abstractmethod
    def draw_rt(self, predicted: Array, values: Columns, rng: np.random.Generator) -> Array:
        """Draw a reaction time in ms for each entry of `predicted`.

        Args:
            predicted: The predicted reaction times.
            values: The `parameters` and the `noise`.
            rng: The random number generator.

        Returns:
            An array of the shape of `predicted`.
        """

    def compute_log_likelihood(self, rt: Array, predicted: Array, values: Columns) -> Array:
        """Return the summed log density of one unit's training trials. An override may compute it faster.

        Args:
            rt: The measured reaction times.
            predicted: The predicted reaction times.
            values: The `parameters`.

        Returns:
            A `float64` value for each candidate.
        """
        noise = self.estimate_noise(rt, predicted, values)
        return self.compute_log_density(rt, predicted, values | noise).sum(axis=0, dtype=float)
