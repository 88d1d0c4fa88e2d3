"""The regression of one unit's reaction times on a few regressors and on the surprisal of the response.

Coefficients are least squares in ms on the training trials, except for `b_surprisal` where it is given. A
`ResponseModel` scores the measured times against the predicted ones.
"""

import copy
import threading
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from trialwise.compiled import WIDTH, rows, tiles
from trialwise.core.response_model import ResponseModel
from trialwise.tasks.serial_rt import kernels
from trialwise.tasks.serial_rt.batch import Batch, BatchSizeError
from trialwise.tasks.serial_rt.kernels import BASIS_GROUP, MIN_PROBABILITY, NEGLIGIBLE
from trialwise.tasks.serial_rt.response_models import FLOOR_MS, Lognormal
from trialwise.util.arrays import Array, Columns


class RegressionResult(NamedTuple):
    coefficients: dict[str, float]
    noise: dict[str, float]
    predicted: Array
    log_density: Array

    @property
    def sd(self) -> float:
        return self.noise.get("sd_log_rt", np.nan)


class Regression:
    """The regression of one unit. Terms that do not depend on the surprisal are computed once."""

    batch: Batch | None = None
    unit = 0

    def __init__(
        self, rt: Array, regressors: dict[str, Array], train: Array, response_model: ResponseModel | None = None
    ) -> None:
        self.rt = rt
        self.response_model = response_model or Lognormal()
        self.train = np.flatnonzero(train)
        self.columns: dict[str, Array] = {}
        basis = np.zeros((len(regressors) + BASIS_GROUP, len(self.train)))
        for name, values in {"intercept": np.ones(len(rt)), **regressors}.items():
            residual = values[self.train].astype(float)
            size = residual @ residual
            earlier = basis[: len(self.columns)]
            for _ in range(2):  # Gram-Schmidt needs a second pass to stay orthogonal.
                residual = residual - (earlier @ residual) @ earlier
            if residual @ residual > NEGLIGIBLE * size:  # Otherwise the column is constant or collinear.
                basis[len(self.columns)] = residual / np.linalg.norm(residual)
                self.columns[name] = values
        measured = rt[self.train]
        self.basis = basis[: len(self.columns)].T
        explained = self.basis @ (measured @ self.basis)
        self.targets = np.stack([explained, measured - explained, np.log(measured)])
        self.n_coefficients = len(self.columns) + 1
        padded_basis = basis[: -(-len(self.columns) // BASIS_GROUP) * BASIS_GROUP]
        self._kernel_inputs: dict[np.dtype, tuple[Array, ...]] = {
            np.dtype(float): (padded_basis, self.targets, measured[:, None])
        }

    def with_batch(self, batch: Batch, unit: int) -> Self:
        """Return a copy that takes its candidates' values from `batch`, in which it has the index `unit`."""
        regression = copy.copy(self)
        regression.batch = batch
        regression.unit = unit
        return regression

    def score_tile(self, probabilities: Array, step: int = 1, indices: Array | None = None) -> Array:
        """Return the training log likelihood of one tile, from every `step`-th row of `probabilities`.

        `indices` has each lane's index in the batch that the likelihood was called with.
        """
        width = probabilities.shape[1]
        batch = self.batch
        if batch is None:
            return self._score_lanes(probabilities, step, {})
        if indices is None:
            if batch.size > width:
                raise BatchSizeError
            indices = np.minimum(np.arange(width), batch.size - 1)
        batch.is_used = True
        if not batch.is_recording:
            return self._score_lanes(probabilities, step, {name: row[indices] for name, row in batch.values.items()})
        recorded = batch.recorded.setdefault(self.unit, np.empty((batch.size, len(self.rt)), probabilities.dtype))
        recorded[indices] = probabilities[::step].T
        return np.zeros(width)

    def _score_lanes(self, probabilities: Array, step: int, values: Columns) -> Array:
        n = len(self.train)
        if not n:
            return np.zeros(probabilities.shape[1])
        dtype = probabilities.dtype
        if dtype not in self._kernel_inputs:
            self._kernel_inputs[dtype] = tuple(part.astype(dtype) for part in self._kernel_inputs[np.dtype(float)])
        basis, targets, rt = self._kernel_inputs[dtype]
        scratch = _get_scratch_buffer(1 << n.bit_length(), dtype, threading.get_ident())
        scratch[-1] = values.get("b_surprisal", 0)
        train = self.train * step if step > 1 else self.train
        kernels.predict_rt(probabilities, train, basis, targets, "b_surprisal" not in values, FLOOR_MS, scratch)
        return self.response_model.compute_log_likelihood(rt, scratch[:n], values)

    def log_likelihood(self, probabilities: Array, values: Columns | None = None) -> Array:
        """Return the training log likelihood of each column of `probabilities` (trials by candidates).

        `values` has each candidate's `b_surprisal` and parameters of the response model.
        """
        size = probabilities.shape[1]
        if values is not None:
            return self.with_batch(Batch(size, values), self.unit).log_likelihood(probabilities)
        if self.batch and self.batch.size != size:
            raise BatchSizeError
        if size % WIDTH or probabilities.dtype == np.float32:
            parts = list(tiles(probabilities))
            step = 1
        else:
            interleaved = np.ascontiguousarray(probabilities, dtype=float).reshape(-1, WIDTH)
            step = size // WIDTH
            parts = [interleaved[first:] for first in range(step)]
        indices = np.minimum(np.arange(len(parts) * parts[0].shape[1]), size - 1).reshape(len(parts), -1)
        pairs = zip(parts, indices, strict=True)
        return np.concatenate([self.score_tile(part, step, part_indices) for part, part_indices in pairs])[:size]

    @cached_property
    def _triangle(self) -> Array:
        """The regressors' coordinates in `basis`."""
        return self.basis.T @ self._build_design()[self.train]

    def _build_design(self) -> Array:
        return np.array(list(self.columns.values()), dtype=float).T

    def solve(self, probabilities: Array | None, values: dict[str, float] | None = None) -> RegressionResult:
        """Return coefficients and per-trial results for one candidate, or with None for the baseline.

        `values` has any parameters of the response model, and `b_surprisal` unless it is to be solved for.
        """
        values = values or {}
        if not len(self.train):
            missing = np.full(len(self.rt), np.nan)
            return RegressionResult({}, dict.fromkeys(self.response_model.noise, np.nan), missing, missing)
        slopes = {}
        learned = np.zeros(len(self.rt))
        if probabilities is not None:
            surprisal = -np.log(np.maximum(probabilities, MIN_PROBABILITY))
            centred = surprisal[self.train] - surprisal[self.train[0]]
            if not np.isfinite(centred).all():
                raise ValueError("the model's probabilities are not all numbers")
            residual = centred - self.basis @ (centred @ self.basis)
            if "b_surprisal" in values:
                slopes["surprisal"] = values["b_surprisal"]
            elif _is_informative(centred @ centred, residual @ residual):
                slopes["surprisal"] = float(residual @ self.targets[1] / (residual @ residual))
            if slopes:
                learned = slopes["surprisal"] * surprisal
        coefficients = np.linalg.solve(self._triangle, (self.rt - learned)[self.train] @ self.basis)
        predicted = np.maximum(self._build_design() @ coefficients + learned, FLOOR_MS)
        arrays = {name: np.array([value]) for name, value in values.items()}
        noise = self.response_model.estimate_noise(self.rt[self.train, None], predicted[self.train, None], arrays)
        is_known = ~np.isnan(self.rt + predicted)
        log_density = np.full(len(self.rt), np.nan)
        log_density[is_known] = self.response_model.compute_log_density(
            self.rt[is_known, None], predicted[is_known, None], arrays | noise
        )[:, 0]
        return RegressionResult(
            dict(zip(self.columns, coefficients.tolist(), strict=True)) | slopes,
            {name: float(value[0]) for name, value in noise.items()},
            predicted,
            log_density,
        )

    def predict_many(self, probabilities: Array) -> Array:
        """Return least-squares predictions of the reaction times, with a column for each column of `probabilities`."""
        if not len(self.train):
            return np.full(probabilities.shape, np.nan)
        surprisal = -np.log(np.maximum(probabilities, MIN_PROBABILITY))
        targets = np.column_stack([self.rt, surprisal - surprisal[self.train[0]]])
        explained = self._build_design() @ np.linalg.solve(self._triangle, self.basis.T @ targets[self.train])
        residuals = (targets - explained)[:, 1:]
        totals, squares = (np.sum(part[self.train] ** 2, axis=0) for part in (targets[:, 1:], residuals))
        denominators = np.where(_is_informative(totals, squares), squares, np.inf)
        slopes = self.targets[1] @ residuals[self.train] / denominators
        return np.maximum(explained[:, :1] + slopes * residuals, FLOOR_MS)


@lru_cache(maxsize=16)
def _get_scratch_buffer(size: int, dtype: np.dtype, thread: int) -> Array:
    """Return a work buffer of `size` rows, cached for each `thread` so that threads never share one."""
    return rows(size, dtype=dtype)


def _is_informative(total_squares: Any, residual_squares: Any) -> Any:
    return residual_squares > NEGLIGIBLE * total_squares + 1e-20
