"""The M-step, which fits the group prior to the subjects' posterior moments."""

import numpy as np

from trialwise.extend import Array
from trialwise.inference import Design, GroupPrior

MIN_VARIANCE = 1e-4
_MIN_INFORMATION = 1e-4


class MStep:
    """Moves the prior toward the fixed point of EM, in far fewer iterations than EM takes.

    In whitened coordinates, with posterior means m and covariances S, EM has converged when mean(m) = 0 and
    mean(m m' + S) = I. Its own step is those residuals, which is slow wherever the data say little: a
    variance that heads for zero takes thousands of iterations. This divides them by the information
    mean(I - S), which leaves the fixed point where it is. Each hyperparameter has a gain that grows while
    it keeps its direction and shrinks when it turns, as kinks in a likelihood can otherwise sustain a cycle.
    """

    def __init__(self, design: Design) -> None:
        self.free = design.blocks == design.blocks[:, None]
        self.scales = design.prior[1]
        self.full = self.free.sum() > len(self.free)
        self.gain: Array | float = 1.0
        self.ceiling: Array | float = 5.0
        self.last: Array | float = 0.0

    def __call__(self, prior: GroupPrior, means: Array, covariances: Array) -> tuple[GroupPrior, float]:
        """The next prior, and how much evidence the move is expected to gain."""
        (n_subjects, size) = means.shape
        n_shifts = len(prior.effects)
        gradient = prior.gradient(means)
        shift = _solve_symmetric(prior.information(covariances) / n_subjects, gradient / n_subjects)
        informed = np.eye(size) - covariances.mean(axis=0)
        excess = means.T @ means / n_subjects - informed
        if self.full:
            stretch = _solve_symmetric(informed * self.free, excess * self.free / 2) * self.free
        else:
            stretch = np.diag(np.diag(excess) / 2 / np.maximum(np.abs(np.diag(informed)), _MIN_INFORMATION))

        step = np.concatenate([prior.axes @ shift, stretch.ravel()])
        agreement = step * self.last
        self.ceiling = self.ceiling * np.where(agreement < 0, 0.8, 1)
        self.gain = np.minimum(self.gain * np.where(agreement > 0, 1.25, np.where(agreement < 0, 0.5, 1)), self.ceiling)
        self.last = step
        step = step * self.gain
        shift = np.clip(step[:n_shifts], -0.25 * self.scales, 0.25 * self.scales)
        root = self._stretch_root(prior.root, step[n_shifts:].reshape(size, size))
        gains = (
            np.abs(gradient * np.linalg.solve(prior.axes, shift)).sum()
            + n_subjects * np.abs(excess * (prior.whitener @ root - np.eye(size))).sum()
        )
        return GroupPrior(prior.design, prior.effects + shift, root), float(gains)

    def _stretch_root(self, root: Array, stretch: Array) -> Array:
        min_sd = MIN_VARIANCE**0.5
        if not self.full:
            return np.diag(np.maximum(np.diag(root) * (1 + np.clip(np.diag(stretch), -0.4, 0.4)), min_sd))
        left, sizes, right = np.linalg.svd(root + root @ stretch / max(np.linalg.norm(stretch, 2) / 0.4, 1))
        return (left * np.maximum(sizes, min_sd) @ right) * self.free


def _solve_symmetric(matrix: Array, vector: Array) -> Array:
    """Solve with a symmetric matrix, going uphill even where it is singular or indefinite."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors / np.maximum(np.abs(values), _MIN_INFORMATION) @ (vectors.T @ vector)
