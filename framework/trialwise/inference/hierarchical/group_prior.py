"""The Gaussian group prior on the unconstrained scale."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.util.arrays import Array


@dataclass(frozen=True)
class GroupPrior:
    """Subject i's parameters are design[i] @ effects + root @ z, for a standard normal z.

    A *shift* is a change of the effects in whitened units: it changes them by `axes @ shift`, and moves subject i's
    whitened mean by `shifts[i] @ shift`.
    """

    design: Array
    effects: Array
    root: Array

    @cached_property
    def means(self) -> Array:
        return self.design @ self.effects

    @cached_property
    def whitener(self) -> Array:
        return np.linalg.inv(self.root)

    @cached_property
    def log_determinant(self) -> float:
        """The log determinant of `root`."""
        return float(np.linalg.slogdet(self.root)[1])

    @cached_property
    def axes(self) -> Array:
        rows = (self.whitener @ self.design).reshape(-1, len(self.effects))
        squares = rows.T @ rows / len(self.design)
        return np.linalg.inv(np.linalg.cholesky(squares + np.diag(1e-12 * np.diag(squares) + 1e-12))).T

    @cached_property
    def shifts(self) -> Array:
        return self.whitener @ self.design @ self.axes

    def summed(self, matrices: Array) -> Array:
        """Sum `matrices`, one over each subject's whitened parameters, into one matrix over shifts."""
        size = len(self.effects)
        return self.shifts.reshape(-1, size).T @ (matrices @ self.shifts).reshape(-1, size)

    def gradient(self, means: Array) -> Array:
        """Return the gradient of the log evidence with respect to a shift, given whitened posterior `means`."""
        return means.ravel() @ self.shifts.reshape(-1, len(self.effects))

    def information(self, covariances: Array) -> Array:
        """Return the information about a shift, given the subjects' whitened posterior `covariances`."""
        return self.summed(np.eye(len(self.root)) - covariances)

    def passed_on(self, covariance: Array) -> Array:
        """Return the covariance of each subject's whitened mean, given the `covariance` of a shift."""
        return self.shifts @ covariance @ self.shifts.transpose(0, 2, 1)

    def compute_shift_covariance(self, covariances: Array, scales: Array) -> Array:
        """Return a shift's posterior covariance, given the subjects' whitened ones and the effects' prior SDs."""
        values, vectors = np.linalg.eigh(self.information(covariances))
        return np.linalg.inv(vectors * np.maximum(values, 0) @ vectors.T + self.axes.T / scales**2 @ self.axes)

    @property
    def precision(self) -> Array:
        return self.whitener.T @ self.whitener

    @property
    def covariance(self) -> Array:
        return self.root @ self.root.T

    def whiten(self, points: Array, who: Array | slice | int = slice(None)) -> Array:
        """Return the standard normal vectors of `points`, which belong to the subjects with the indices `who`."""
        return (points - self.means[who]) @ self.whitener.T


def eigh_by_block(matrix: Array, blocks: Array) -> tuple[Array, Array]:
    """The eigenvalues and vectors of a symmetric matrix's blocks, each in its own block's place.

    Args:
        matrix: The matrix.
        blocks: For each row, the number of its block.

    Returns:
        The values, and the vectors in columns.
    """
    values = np.diag(matrix).copy()
    vectors = np.eye(len(matrix))
    for block in np.flatnonzero(np.bincount(blocks) > 1):
        members = np.flatnonzero(blocks == block)
        values[members], vectors[np.ix_(members, members)] = np.linalg.eigh(matrix[np.ix_(members, members)])
    return values, vectors
