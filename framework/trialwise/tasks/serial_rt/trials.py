"""The trials that a serial reaction time model receives, and the scoring of its probabilities."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trialwise.core.problems import NOT_LEARNING, Problem
from trialwise.core.response_model import ResponseModel
from trialwise.core.subject import Subject
from trialwise.tasks.serial_rt.joint_model import build_joint_model
from trialwise.tasks.serial_rt.key_model import KeyRegression, KeyResult, build_key_regressions
from trialwise.tasks.serial_rt.response_models import Lognormal
from trialwise.util.arrays import Array, Columns, from_rows, stack, take
from trialwise.util.hashing import compute_digest

if TYPE_CHECKING:
    from trialwise.tasks.serial_rt.regression import Regression, RegressionResult

MAX_STIMULI = 64
UNKNOWN = ""
WARM_UP = "warm-up"
RANDOM = "random"
PATTERN = "pattern"
_MOSTLY_ERRORS = Problem("most responses are errors", "warning", "Check how these subjects' keys are coded.")


class SerialTrials(NamedTuple):
    """All of a subject's trials. Stimuli and responses are numbered from 0; a response of -1 is unknown."""

    stimulus: Array
    response: Array
    unit_start: Array
    """1 on the first trial of each unit, where contexts start empty."""
    n_stimuli: int
    reset: Array
    """1 where the model must reset its state before the trial, as on the first trial."""


class UnitSolution(NamedTuple):
    values: dict[str, float]
    """The task's parameters that were given."""
    times: RegressionResult
    keys: KeyResult | None
    log_likelihood: Array


@dataclass(frozen=True, eq=False)
class SerialSubject(Subject):
    """A subject of the serial-rt task. `scored` is the mask of the training trials."""

    holds_out = True

    rt: Array
    held_out: Array
    regressors: dict[str, Array]
    sessions: tuple[str, ...]
    """The session of each unit."""
    response_model: ResponseModel = field(default_factory=Lognormal, kw_only=True)
    scores_keys: bool = field(default=False, kw_only=True)
    """Whether the likelihood includes the probability of each key, as well as the density of its time."""

    @cached_property
    def regressions(self) -> list[Regression]:
        from trialwise.tasks.serial_rt.regression import Regression  # It loads numba, which reading does not need.

        return [
            Regression(self.rt[unit], take(self.regressors, unit), self.scored[0, unit], self.response_model)
            for unit in self.units
        ]

    @cached_property
    def key_regressions(self) -> list[KeyRegression]:
        """Each unit's model of the keys. It is empty unless `scores_keys`."""
        if not self.scores_keys:
            return []
        trials = self.trials
        return build_key_regressions(trials.stimulus, trials.response, trials.n_stimuli, self.scored[0], self.units)

    @property
    def unit_sessions(self) -> tuple[str, ...]:
        return self.sessions

    def extend_model(self, model: Any, with_coefficients: bool) -> Any:
        return build_joint_model(model, self, with_coefficients)

    @property
    def usable(self) -> Array:
        return self.scored[0] | self.held_out

    @property
    def penalty(self) -> float:
        key_count = len(self.key_regressions[0].names) if self.scores_keys else 0
        unit_penalty = sum(0.5 * r.n_coefficients * np.log(len(r.train)) for r in self.regressions if len(r.train))
        return unit_penalty + 0.5 * key_count * np.log(max(self.n_observations, 1))

    @property
    def baseline_penalty(self) -> float:
        return self.penalty - sum(0.5 * np.log(len(r.train)) for r in self.regressions if len(r.train))

    def unit_problems(self, units: Columns) -> list[Problem]:
        """Return a problem if `b_surprisal` is negative in `units`: faster responses to surprise are not learning."""
        slopes = np.array(units["b_surprisal"], dtype=float)
        if not (slopes < 0).any():
            return []
        if np.nanmedian(slopes) < 0:
            return [replace(NOT_LEARNING, detail="b_surprisal is negative")]
        return [
            Problem("b_surprisal is negative in some units", "note", "Those units show no learning. See units.csv.")
        ]

    @property
    def data_problems(self) -> list[Problem]:
        problems = super().data_problems
        if np.mean(self.trials.response == self.trials.stimulus) < 0.5:
            problems.append(_MOSTLY_ERRORS)
        return problems

    def digest(self) -> str:
        keys = [self.trials.response[self.usable]] if self.scores_keys else []
        return compute_digest(self.scored, self.held_out, self.rt[self.usable].round(6), *keys)

    def log_likelihood(self, probabilities: Array) -> Array:
        pairs = zip(self.units, self.regressions, strict=True)
        return np.sum([regression.log_likelihood(probabilities[0, unit]) for unit, regression in pairs], axis=0)

    def tile_scorer(self, units: Iterable[int]) -> Callable[..., Array]:
        """Return a function that scores one tile of probabilities (trial, lane) over consecutive `units`.

        Its optional second argument has each lane's index in the batch. A pooled fit can then pass larger batches.
        """
        unit_indices = list(units)
        first = self.units[unit_indices[0]].start
        parts = [(self.regressions[u], self.units[u].start - first, self.units[u].stop - first) for u in unit_indices]
        return lambda tile, indices=None: reduce(
            np.add, (regression.score_tile(tile[start:stop], 1, indices) for regression, start, stop in parts)
        )

    def _solve_unit(self, index: int, predictions: Columns) -> UnitSolution:
        """Solve the regressions of one unit, under any values of the task's parameters among `predictions`."""
        unit = self.units[index]
        names = ("b_surprisal", "b_key", *(parameter.name for parameter in self.response_model.parameters))
        values = {name: float(predictions[name][unit.start]) for name in names if name in predictions}
        times = self.regressions[index].solve(predictions["p_response"][unit], values)
        if not self.scores_keys:
            return UnitSolution(values, times, None, times.log_density)
        probabilities = np.ones((self.trials.n_stimuli, unit.stop - unit.start))
        if "b_key" in values:
            probabilities = np.array([predictions[f"p_stimulus_{key + 1}"][unit] for key in range(len(probabilities))])
        keys = self.key_regressions[index].solve(probabilities, values.get("b_key", 0))
        return UnitSolution(values, times, keys, times.log_density + keys.log_probability)

    def trial_scores(self, probabilities: Array) -> Columns:
        return self.score_predictions({"p_response": probabilities[0]})

    def score_predictions(self, predictions: Columns) -> Columns:
        """Return `trial_scores`, under any values of the task's parameters among `predictions`."""
        solutions = [self._solve_unit(index, predictions) for index in range(len(self.units))]
        scores = {
            "log_likelihood": np.where(self.usable, np.concatenate([unit.log_likelihood for unit in solutions]), 0.0),
            "predicted_rt": np.concatenate([unit.times.predicted for unit in solutions]),
            "split": np.array(["unscored", "train", "held-out"], dtype=object)[self.scored[0] + 2 * self.held_out],
        }
        if self.scores_keys:
            log_probability = np.concatenate([unit.keys.log_probability for unit in solutions if unit.keys])
            scores["p_key"] = np.where(self.trials.response < 0, np.nan, np.exp(log_probability))
        return scores

    def unit_scores(self, predictions: Columns) -> Columns:
        rows = []
        for index, (unit, regression) in enumerate(zip(self.units, self.regressions, strict=True)):
            values, fit, keys, log_likelihood = self._solve_unit(index, predictions)
            baseline = regression.solve(None, values)
            is_held_out = self.held_out[unit]
            rt = self.rt[unit]
            rows.append(
                {
                    "unit": index + 1,
                    "session": self.sessions[index],
                    "n_train": len(regression.train),
                    "n_test": int(is_held_out.sum()),
                    "r2_test": _compute_squared_correlation(fit.predicted[is_held_out], rt[is_held_out]),
                    "r2_test_baseline": _compute_squared_correlation(baseline.predicted[is_held_out], rt[is_held_out]),
                    "log_likelihood_train": log_likelihood[regression.train].sum(),
                    "log_likelihood_test": log_likelihood[is_held_out].sum(),
                    **{
                        f"b_{name}": fit.coefficients.get(name) for name in ("intercept", *self.regressors, "surprisal")
                    },
                    **fit.noise,
                    **values,
                    **(keys.coefficients if keys else {}),
                    "problems": "b_surprisal is negative" if fit.coefficients.get("surprisal", 0) < 0 else "",
                }
            )
        return from_rows(rows)


def _compute_squared_correlation(predicted: Array, measured: Array) -> float:
    if len(measured) < 3 or not np.ptp(predicted) > 1e-9 or not np.ptp(measured) > 0:
        return np.nan
    return float(np.corrcoef(predicted, measured)[0, 1] ** 2)


def serial(subject: Subject) -> SerialSubject:
    """A subject that is known to be of this task, with its type.

    Args:
        subject: One subject's trials.

    Returns:
        The same subject.
    """
    if not isinstance(subject, SerialSubject):
        raise TypeError(f"subject {subject.id} is not from the serial-rt task")
    return subject


def predict_by_unit(
    subject: Subject, vectors: Array, advance: Callable[[int, Any, Array], tuple[Any, Columns]]
) -> Columns:
    """The `predict` of a `UnitModel` of this task, with `surprisal` added, and NaN where the response is unknown.

    Args:
        subject: Whose trials to predict.
        vectors: One row for each unit, or one for all.
        advance: Given a unit, the state carried into it (at first None) and its vector, returns the state after it and
            its per-trial outputs, which include `p_response`.

    Returns:
        An array over all of the subject's trials for each output.
    """
    state = None
    parts = []
    for unit, vector in enumerate(np.broadcast_to(vectors, (len(subject.units), vectors.shape[1]))):
        state, part = advance(unit, state, vector)
        parts.append(part)
    outputs = {name: np.where(subject.trials.response < 0, np.nan, values) for name, values in stack(parts).items()}
    return {"p_response": outputs["p_response"], "surprisal": -np.log(outputs["p_response"])} | outputs
