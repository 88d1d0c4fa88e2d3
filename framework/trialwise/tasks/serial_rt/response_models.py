"""The built-in response models."""

import math

import numpy as np

from trialwise.core.parameters import Parameter
from trialwise.core.response_model import ResponseModel
from trialwise.util.arrays import Array, Columns

FLOOR_MS = 1.0
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_OUTLIER_PROBABILITY = 1e-4
_OUTLIER_MEDIAN_MS = 400.0
_OUTLIER_SD = 1.5
_MAX_ERROR = 2.0
_MAX_Z = 5.0


def _compute_normal_log_density(errors: Array, sd: Array | float) -> Array:
    return -0.5 * (errors / sd) ** 2 - (np.log(sd, dtype=errors.dtype) + _LOG_ROOT_TWO_PI)


class Lognormal(ResponseModel):
    """ln RT is Gaussian around the log of the prediction, with the maximum-likelihood SD."""

    name = "lognormal"
    noise = {"sd_log_rt": 0.15}  # noqa: RUF012

    def methods(self) -> str:
        return "The likelihood was Gaussian on ln RT."

    def estimate_noise(self, rt: Array, predicted: Array, values: Columns) -> Columns:
        return {"sd_log_rt": np.sqrt(np.mean(np.log(rt / predicted) ** 2, axis=0))}

    def compute_log_density(self, rt: Array, predicted: Array, values: Columns) -> Array:
        return _compute_normal_log_density(np.log(rt / predicted), values["sd_log_rt"])

    def draw_rt(self, predicted: Array, values: Columns, rng: np.random.Generator) -> Array:
        return predicted * np.exp(values["sd_log_rt"] * rng.standard_normal(predicted.shape))

    def compute_log_likelihood(self, rt: Array, predicted: Array, values: Columns) -> Array:
        from trialwise.tasks.serial_rt.kernels import sum_lognormal_densities  # Reading must not load numba.

        log_likelihoods = np.empty(predicted.shape[1])
        sum_lognormal_densities(rt, predicted, np.empty_like(predicted[:1]), log_likelihoods)
        return log_likelihoods


class ShiftedLognormal(ResponseModel):
    """RT less `rt_shift` ms is lognormal around the prediction less the same, except for rare outliers."""

    name = "shifted-lognormal"
    parameters = (Parameter("rt_shift", lower=0, mean=math.log(120), sd=0.7),)
    noise = {"sd_log_rt": 0.15}  # noqa: RUF012

    def methods(self) -> str:
        return (
            "The likelihood was lognormal in RT less a fitted shift, mixed with a wide outlier distribution of weight "
            f"{_OUTLIER_PROBABILITY:g}."
        )

    def _compute_errors(self, rt: Array, predicted: Array, values: Columns) -> tuple[Array, Array]:
        """Return the error of ln(RT - shift), which is very negative at or below the shift, and ln(RT - shift)."""
        log_excess = np.log(np.maximum(rt - values["rt_shift"], 1e-12))
        return log_excess - np.log(np.maximum(predicted - values["rt_shift"], FLOOR_MS)), log_excess

    def estimate_noise(self, rt: Array, predicted: Array, values: Columns) -> Columns:
        """Return the root mean square of winsorised errors, so that an outlier hardly affects the SD."""
        squares = np.minimum(self._compute_errors(rt, predicted, values)[0] ** 2, _MAX_ERROR**2)
        return {"sd_log_rt": np.sqrt(np.minimum(squares, _MAX_Z**2 * squares.mean(axis=0)).mean(axis=0))}

    def compute_log_density(self, rt: Array, predicted: Array, values: Columns) -> Array:
        errors, log_excess = self._compute_errors(rt, predicted, values)
        log_jacobian = np.log(rt) - log_excess
        regular = np.exp(np.maximum(_compute_normal_log_density(errors, values["sd_log_rt"]) + log_jacobian, -80))
        outlier = np.exp(_compute_normal_log_density(np.log(rt / _OUTLIER_MEDIAN_MS), _OUTLIER_SD))
        return np.log((1 - _OUTLIER_PROBABILITY) * regular + _OUTLIER_PROBABILITY * outlier)

    def draw_rt(self, predicted: Array, values: Columns, rng: np.random.Generator) -> Array:
        z = rng.standard_normal(predicted.shape)
        shift = values["rt_shift"]
        regular = shift + np.maximum(predicted - shift, FLOOR_MS) * np.exp(values["sd_log_rt"] * z)
        is_outlier = rng.random(predicted.shape) < _OUTLIER_PROBABILITY
        return np.where(is_outlier, _OUTLIER_MEDIAN_MS * np.exp(_OUTLIER_SD * z), regular)
