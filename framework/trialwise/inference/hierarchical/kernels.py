"""Compiled loops of the engine.

Draws are `float32` arrays by row, tile and lane. Subject i has the tiles from `offsets[i]` to `offsets[i + 1]`.
"""

import math
from typing import Any

from trialwise.compiled.jit import kernel, step
from trialwise.compiled.lanes import SINGLE_WIDTH, Lanes, load, splat_like, sqrt, store, sum_lanes
from trialwise.compiled.simd_math import exp, log, maximum
from trialwise.util.arrays import Array

DEGREES = 8
"""Of freedom of the Student-t components."""

_DIAGONAL_INFLATION = 1.00001
"""Keeps a single-precision Cholesky factor bounded where a tiny SD and a high correlation make a matrix singular."""


@step
def _factorise_matrix(matrix: Array, factor: Array) -> bool:
    """Write the lower Cholesky factor of `matrix` to `factor`. Return False if it is not positive definite."""
    for i in range(len(matrix)):
        for j in range(i + 1):
            value = matrix[i, j]
            for k in range(j):
                value -= factor[i, k] * factor[j, k]
            if i == j and not value > 0:
                return False
            factor[i, j] = math.sqrt(value) if i == j else value / factor[j, j]
    return True


@kernel
def factorise_matrices(matrices: Array, factors: Array, inverses: Array, is_valid: Array) -> None:
    """Write each matrix's Cholesky factor, whether it exists and, unless `inverses` is empty, its inverse.

    LAPACK spends several times as long on each call as this does on a matrix of ten rows.
    """
    size = matrices.shape[1]
    for n in range(len(matrices)):
        factor = factors[n]
        is_valid[n] = _factorise_matrix(matrices[n], factor)
        if not (is_valid[n] and len(inverses)):
            continue
        inverse = inverses[n]
        for j in range(size - 1, -1, -1):
            reciprocal = 1 / factor[j, j]
            for i in range(size - 1, j - 1, -1):
                value = reciprocal if i == j else 0.0
                for k in range(j + 1, size):
                    value -= factor[k, j] * inverse[i, k]
                inverse[i, j] = inverse[j, i] = value * reciprocal


@kernel
def draw_points(
    means: Array, factors: Array, edges: Array, starts: Array, pools: Any, scratch: Array, points: Array
) -> None:
    """Fill the columns of `points` with Student-t draws: mean + factor^-T normal * scale.

    Component k of subject i has the columns from `edges[i, k]` to `edges[i, k + 1]`. It writes whole tiles, and the
    next component overwrites the excess, so the last must have whole tiles. `starts[i]` holds a row of the `pools` of
    normal variates and scales to begin at, and an odd stride between the rows of successive parameters.
    """
    normals, scales = pools
    size = means.shape[2]
    row_mask = len(normals) - 1
    for i in range(len(means)):
        index = 0
        for k in range(means.shape[1]):
            factor = factors[i, k]
            for column in range(edges[i, k], edges[i, k + 1], SINGLE_WIDTH):
                index += 1
                stride = starts[i, 1] + 2 * (index // len(normals))
                scale = load(scales, (starts[i, 0] + index) & row_mask)
                for j in range(size - 1, -1, -1):
                    value = scale * load(normals, (starts[i, 0] + index + (j + 1) * stride) & row_mask)
                    for m in range(j + 1, size):
                        value -= factor[m, j] * load(scratch, m)
                    value *= 1 / factor[j, j]
                    store(scratch, j, value)
                    store(points[j][column:], (), value + means[i, k, j])


@kernel
def evaluate_densities(
    means: Array, factors: Array, log_scales: Array, offsets: Array, points: Array, scratch: Array, out: Array
) -> None:
    """Write rows to `out`: each component's log density, the mixture's, and last the Gaussian prior's.

    `log_scales` is the log of each component's proportion times its normalising constant. The last component is
    centred and scaled as the prior is. The prior's log density lacks its normalising constant.
    """
    n_components = means.shape[1]
    size = means.shape[2]
    for i in range(len(means)):
        for tile in range(offsets[i], offsets[i + 1]):
            largest = distance = splat_like(points, -1e30)
            for k in range(n_components):
                factor = factors[i, k]
                distance = splat_like(points, 0.0)
                for j in range(size - 1, -1, -1):
                    deviation = load(points, (j, tile)) - means[i, k, j]
                    store(scratch, j, deviation)
                    whitened = factor[j, j] * deviation
                    for m in range(j + 1, size):
                        whitened += factor[m, j] * load(scratch, m)
                    distance += whitened * whitened
                log_density = log_scales[i, k] - (DEGREES + size) / 2 * log(1.0 + distance * (1 / DEGREES))
                store(out, (k, tile), log_density)
                largest = maximum(largest, log_density)
            total = splat_like(points, 0.0)
            for k in range(n_components):
                total += exp(load(out, (k, tile)) - largest)
            store(out, (n_components, tile), largest + log(total))
            store(out, (n_components + 1, tile), -0.5 * distance)


@kernel
def accumulate_moments(
    values: Array, weights: Array, offsets: Array, scratch: Array, totals: Array, means: Array, scatters: Array
) -> None:
    """For each subject and row of `weights`, write the total weight, and the mean and scatter matrix of `values`."""
    size = len(values)
    for i in range(len(totals)):
        first = offsets[i]
        n_tiles = offsets[i + 1] - first
        for k in range(len(weights)):
            total = splat_like(values, 1e-30)
            for tile in range(n_tiles):
                total += load(weights, (k, first + tile))
                store(scratch, (size, tile), sqrt(load(weights, (k, first + tile))))
            totals[i, k] = sum_lanes(total)
            for a in range(size):
                total = splat_like(values, 0.0)
                for tile in range(first, first + n_tiles):
                    total += load(weights, (k, tile)) * load(values, (a, tile))
                mean = sum_lanes(total) / totals[i, k]
                means[i, k, a] = mean
                for tile in range(n_tiles):
                    store(scratch, (a, tile), (load(values, (a, first + tile)) - mean) * load(scratch, (size, tile)))
                for b in range(a + 1):
                    total = splat_like(values, 0.0)
                    for tile in range(n_tiles):
                        total += load(scratch, (a, tile)) * load(scratch, (b, tile))
                    scatters[i, k, a, b] = scatters[i, k, b, a] = sum_lanes(total)


@kernel
def temper_weights(log_weights: Array, offsets: Array, min_ess: float, weights: Array, ess: Array) -> None:
    """Write normalised weights, raised to the largest power of 0.7**n that leaves each subject `min_ess`.

    Each subject's largest value of `log_weights` must be 0.
    """
    for i in range(len(ess)):
        power = total = 1.0
        for _ in range(40):
            sums = squares = splat_like(weights, 0.0)
            for tile in range(offsets[i], offsets[i + 1]):
                weight = exp(maximum(power * load(log_weights, tile), -40.0))  # Squaring must not give a denormal.
                store(weights, tile, weight)
                sums += weight
                squares += weight * weight
            total = sum_lanes(sums)
            ess[i] = total * total / sum_lanes(squares)
            if ess[i] >= min_ess:
                break
            power *= 0.7
        for tile in range(offsets[i], offsets[i + 1]):
            store(weights, tile, load(weights, tile) * (1 / total))


@step
def _factorise_posterior(site_precision: Array, prior_precisions: Array, tile: int, factor: Array) -> Lanes:
    """Write the Cholesky factor of a site's plus the prior's precision, with its diagonal inverted.

    Returns the log determinant of the factor's inverse.
    """
    log_volume = splat_like(factor, 0.0)
    for a in range(len(site_precision)):
        for b in range(a + 1):
            value = site_precision[a, b] + load(prior_precisions, (a, b, tile))
            if a == b:
                value *= _DIAGONAL_INFLATION
            for m in range(b):
                value -= load(factor, (a, m)) * load(factor, (b, m))
            if a == b:
                value = 1.0 / sqrt(maximum(value, 1e-12))
                log_volume += log(value)
            else:
                value *= load(factor, (b, b))
            store(factor, (a, b), value)
    return log_volume


@kernel
def transport_residuals(
    sites: Any, strata: Array, means: Array, precisions: Array, residuals: Array, scratch: Array, out: Any
) -> None:
    """Map standardised `residuals` to points, under the Gaussian that is each site times each lane's prior.

    Args:
        sites: By subject: the centre c, gradient g and precision of the log likelihood g.(x - c) - (x - c)^2 / 2.
        strata: Each subject's index into `precisions`.
        means: The prior means, by parameter, subject, tile and lane.
        precisions: The prior precisions, by stratum, two parameters, tile and lane.
        residuals: By parameter, subject, member, tile and lane.
        scratch: Lanes by two parameters, with two further rows.
        out: The points, shaped as `residuals`; the log of their prior density times the Jacobian; and the log
            evidence of each site. Both lack the prior's normalising constant.
    """
    centres, gradients, site_precisions = sites
    points, log_densities, log_evidence = out
    size = len(means)
    for i in range(len(centres)):
        prior_precisions = precisions[strata[i]]
        for tile in range(means.shape[2]):
            log_volume = _factorise_posterior(site_precisions[i], prior_precisions, tile, scratch)
            total = log_volume
            for a in range(size):  # Row `size` becomes the whitened shift from the prior's mean to the posterior's.
                gradient = splat_like(means, gradients[i, a])
                for b in range(size):
                    gradient -= site_precisions[i, a, b] * (load(means, (b, i, tile)) - centres[i, b])
                total += 0.5 * (gradient + gradients[i, a]) * (load(means, (a, i, tile)) - centres[i, a])
                for b in range(a):
                    gradient -= load(scratch, (a, b)) * load(scratch, (size, b))
                gradient *= load(scratch, (a, a))
                store(scratch, (size, a), gradient)
                total += 0.5 * gradient * gradient
            store(log_evidence, (i, tile), total)
            for member in range(residuals.shape[2]):
                total = log_volume
                for a in range(size - 1, -1, -1):  # Row `size + 1` becomes the deviation from the prior's mean.
                    deviation = load(scratch, (size, a)) + load(residuals, (a, i, member, tile))
                    cross = splat_like(means, 0.0)
                    for b in range(a + 1, size):
                        deviation -= load(scratch, (b, a)) * load(scratch, (size + 1, b))
                        cross += load(prior_precisions, (b, a, tile)) * load(scratch, (size + 1, b))
                    deviation *= load(scratch, (a, a))
                    store(scratch, (size + 1, a), deviation)
                    store(points, (a, i, member, tile), load(means, (a, i, tile)) + deviation)
                    total -= deviation * (cross + 0.5 * load(prior_precisions, (a, a, tile)) * deviation)
                store(log_densities, (i, member, tile), total)
