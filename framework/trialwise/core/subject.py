"""One subject's trials as arrays, and the rule by which a model's probabilities for them are scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trialwise.core.problems import TOO_FEW_TRIALS, Problem
from trialwise.util.arrays import Array, Columns
from trialwise.util.hashing import compute_digest


class Episode(NamedTuple):
    """Some of a subject's trials, at whose start learning restarts. The within-subject level may change among them."""

    subject: Subject
    row_indices: Array
    """Among the whole subject's tidy rows."""
    record_indices: Array
    """The indices of its levels among the whole subject's `records`, in order of first occurrence."""
    level_indices: Array
    """For each trial, an index into `record_indices`."""


@dataclass(frozen=True, eq=False)
class Subject:
    """One subject's data, as passed to a model. A task with a response model overrides the scoring methods.

    Probabilities are arrays of shape (observations per trial, trials, parameter vectors).
    """

    holds_out: ClassVar[bool] = False

    id: str
    trials: Any
    """The task's named tuple of arrays, in the order of the trials."""
    rows: Array
    """For each trial, its row in the dataset's table."""
    scored: Array
    """Which observations count in the likelihood: booleans, observations per trial by trials."""
    units: tuple[slice, ...]
    """The slices of trials that may have separate parameter values."""
    covariates: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """The subject's row of the subjects table; in a fit, the columns that the fitter or a model asks for."""
    columns: Mapping[str, Array] = field(default_factory=dict, kw_only=True)
    """The per-trial values of the extra columns that the models require."""
    records: Mapping[str, Subject] = field(default_factory=dict, kw_only=True)
    """If parameters differ within subjects: the trials at each level, in order of first occurrence."""
    episodes: tuple[Episode, ...] = field(default=(), kw_only=True)
    """If there are `records`: the same trials, divided where learning restarts at a new level."""
    log_chance: float | None = field(default=None, kw_only=True)
    """The log likelihood of choosing uniformly on every trial, if only choices are scored."""

    @property
    def n_trials(self) -> int:
        return len(self.rows)

    @cached_property
    def n_observations(self) -> int:
        return int(self.scored.sum())

    @property
    def usable(self) -> Array:
        """A mask of the trials on which an additional outcome, such as a rating, can be scored."""
        return np.asarray(self.scored.any(axis=0))

    @property
    def penalty(self) -> float:
        """The BIC penalty for the parameters that the task itself fits to this subject."""
        return 0.0

    @property
    def baseline_penalty(self) -> float:
        """The `penalty` under the task's baseline model, which may need fewer of those parameters."""
        return self.penalty

    @property
    def unit_sessions(self) -> tuple[str, ...]:
        """The session of each unit, for a task whose formulas may use it. It is otherwise empty for every unit."""
        return ("",) * len(self.units)

    def extend_model(self, model: Any, with_coefficients: bool) -> Any:
        """Return a model whose vectors hold the parameters of `model`, and then any of the task's own likelihood.

        Args:
            model: A prepared model.
            with_coefficients: Whether to include the coefficients that the task otherwise solves for in each unit.

        Returns:
            `model` itself if the task adds no parameter.
        """
        return model

    def unit_problems(self, units: Columns) -> list[Problem]:
        """Return the problems detected in one model's `unit_scores`.

        Args:
            units: The result of `unit_scores`.

        Returns:
            Any problems.
        """
        return []

    @property
    def data_problems(self) -> list[Problem]:
        """The problems of this subject's data that affect the estimates of every model."""
        return [TOO_FEW_TRIALS] if self.n_observations < 10 else []

    def digest(self) -> str:
        """Return a digest of the scored data. Likelihoods are comparable only between subjects with equal digests."""
        return compute_digest(self.scored, *(values for values in self.trials if isinstance(values, np.ndarray)))

    def log_likelihood(self, probabilities: Array) -> Array:
        """Return the log likelihood of each parameter vector, summed over the scored observations.

        Args:
            probabilities: An array of shape (observations, trials, vectors).

        Returns:
            A value for each vector.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.log(probabilities[self.scored]).sum(axis=0)

    def trial_scores(self, probabilities: Array) -> Columns:
        """Return the per-trial `log_likelihood` and any task-specific columns, from one vector's probabilities.

        Args:
            probabilities: An array of shape (observations, trials).

        Returns:
            An array over the trials for each name.
        """
        with np.errstate(divide="ignore"):
            return {"log_likelihood": np.log(np.where(self.scored, probabilities, 1.0)).sum(axis=0)}

    def unit_scores(self, predictions: Columns) -> Columns:
        """Return a row per unit with `unit`, `n_test` and `log_likelihood_test`, if the task holds trials out.

        Args:
            predictions: What `Model.predict` returned.

        Returns:
            The columns, or an empty dict if no trial is held out.
        """
        return {}
