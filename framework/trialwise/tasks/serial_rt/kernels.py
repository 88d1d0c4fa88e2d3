"""The kernels that predict and score one unit's reaction times for a tile of candidates, in either precision."""

import math

import numpy as np

from trialwise.compiled import is_single, kernel, load, log, maximum, splat_like, store, where
from trialwise.util.arrays import Array

MIN_PROBABILITY = 1e-300
MIN_SINGLE_PROBABILITY = 1e-37
NEGLIGIBLE = 1e-12  # The proportion of a regressor's sum of squares that counts as rounding error.
BASIS_GROUP = 4  # Independent sums hide the latency of each addition.
_NEGLIGIBLE_SINGLE = 1e-5
_SUM_BLOCK = 64  # Summing in blocks bounds the rounding error in single precision.


@kernel
def predict_rt(
    probabilities: Array,
    train: Array,
    basis: Array,
    targets: Array,
    solves_slopes: bool,
    floor_ms: float,
    scratch: Array,
) -> None:
    """Write the predicted RT of each row in `train` to the first rows of `scratch`; NaN for invalid `probabilities`.

    `basis` is orthonormal and spans the other regressors. `targets` has the part of the RTs that it explains, and the
    rest. By the Frisch-Waugh theorem, the prediction is that part plus the slope times the surprisal's residual on
    `basis`. The slopes are in the last row of `scratch`, unless `solves_slopes` asks for least squares.
    """
    n_basis, n = basis.shape
    floor = MIN_SINGLE_PROBABILITY if is_single(scratch) else MIN_PROBABILITY
    zero = splat_like(scratch, 0.0)
    offset = log(maximum(load(probabilities, train[0]), floor))
    total = zero
    invalid = zero
    for i in range(n):
        p = load(probabilities, train[i])
        invalid = where(p > -floor, where(p < 1.000001, invalid, np.nan), np.nan)
        surprisal = offset - log(maximum(p, floor))
        store(scratch, i, surprisal)
        total += surprisal * surprisal
    for j in range(0, n_basis, BASIS_GROUP):
        first = second = third = fourth = zero
        for i in range(n):
            surprisal = load(scratch, i)
            first += surprisal * basis[j, i]
            second += surprisal * basis[j + 1, i]
            third += surprisal * basis[j + 2, i]
            fourth += surprisal * basis[j + 3, i]
        for i in range(n):
            residual = load(scratch, i) - first * basis[j, i] - second * basis[j + 1, i]
            store(scratch, i, residual - third * basis[j + 2, i] - fourth * basis[j + 3, i])
    slope = load(scratch, len(scratch) - 1)
    if solves_slopes:
        covariance = squares = zero
        for i in range(n):
            residual = load(scratch, i)
            covariance += residual * targets[1, i]
            squares += residual * residual
        negligible = _NEGLIGIBLE_SINGLE if is_single(scratch) else NEGLIGIBLE
        slope = where(squares > negligible * total + 1e-20, covariance / squares, 0.0)
    for i in range(n):
        store(scratch, i, maximum(targets[0, i] + slope * load(scratch, i), floor_ms) + invalid)


@kernel
def sum_lognormal_densities(rt: Array, predicted: Array, scratch: Array, log_likelihoods: Array) -> None:
    """Write the log likelihood of ln `rt` around ln `predicted`, with the maximum-likelihood SD, for each lane."""
    n = len(rt)
    squares = splat_like(predicted, 0.0)
    for start in range(0, n, _SUM_BLOCK):
        block_squares = splat_like(predicted, 0.0)
        for i in range(start, min(start + _SUM_BLOCK, n)):
            error = log(load(predicted, i) * (1 / rt[i, 0]))
            block_squares += error * error
        squares += block_squares
    store(scratch, 0, squares + 0.0 * load(predicted, 0))  # `log` does not propagate the NaN of an invalid lane.
    for lane in range(len(log_likelihoods)):
        variance = np.float64(scratch[0, lane]) / n + MIN_PROBABILITY
        log_likelihoods[lane] = -0.5 * n * (math.log(2 * math.pi * variance) + 1.0)
