"""The gradient and the observed information of a group prior's exact marginal likelihood (Louis 1982).

All is in the whitened coordinates z of one prior. A neighbouring prior has z ~ N(shifts @ shift, I + stretch),
and a *move* is the shift followed by the stretch's free entries, as one vector.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialwise.inference.hierarchical.group_prior import GroupPrior
from trialwise.util.arrays import Array


@dataclass(frozen=True)
class Moves:
    """How a move is laid out.

    Args:
        n_shifts: The number of coefficients.
        blocks: A number for each parameter. The stretch has an entry for each pair with the same one.
    """

    n_shifts: int
    blocks: Array

    @property
    def size(self) -> int:
        return len(self.blocks)

    @cached_property
    def full(self) -> bool:
        """Whether the stretch has entries off its diagonal."""
        return len(self.entries[0]) > self.size

    @property
    def pairs(self) -> tuple[Array, Array]:
        """The entries off the diagonal."""
        return self.entries[0][self.size :], self.entries[1][self.size :]

    @cached_property
    def entries(self) -> tuple[Array, Array]:
        """The row and the column of each free entry of the stretch. The diagonal comes first."""
        rows, columns = np.nonzero(np.triu(self.blocks == self.blocks[:, None], 1))
        return np.append(np.arange(self.size), rows), np.append(np.arange(self.size), columns)

    @cached_property
    def basis(self) -> Array:
        """For each free entry, the symmetric matrix that has ones there."""
        rows, columns = self.entries
        basis = np.zeros((len(rows), self.size, self.size))
        index = np.arange(len(rows))
        basis[index, rows, columns] = basis[index, columns, rows] = 1
        return basis

    def split(self, move: Array) -> tuple[Array, Array]:
        """The shift, and the stretch as a matrix."""
        stretch = move[self.n_shifts :] @ self.basis.reshape(len(self.basis), -1)
        return move[: self.n_shifts], stretch.reshape(self.size, self.size)

    def by_entry(self, gradient: Array) -> Array:
        """A gradient with respect to the whole stretch, as one with respect to its free entries."""
        rows, columns = self.entries
        return gradient[..., rows, columns] * (1 + (rows != columns))

    def traces(self, left: Array, right: Array) -> Array:
        """trace(A left B right) for each pair A, B of the basis, summed over the first axis of both."""
        if not self.full:
            return np.einsum("nij,nij->ij", left, right)
        rows, columns = self.entries
        pairs = [(rows, rows, columns, columns), (rows, columns, columns, rows)]
        pairs += [(columns, rows, rows, columns), (columns, columns, rows, rows)]
        total = sum(np.einsum("nab,nab->ab", left[:, i[:, None], j], right[:, k[:, None], m]) for i, j, k, m in pairs)
        twice_counted = 1 + (rows == columns)
        return total / np.outer(twice_counted, twice_counted)

    def statistics(self, z: Array) -> Array:
        """For draws in columns: z, then the products whose posterior mean is the gradient of each free entry."""
        if not self.full:
            return np.concatenate([z, 0.5 * z * z])
        rows, columns = self.entries
        return np.concatenate([z, z[rows] * z[columns] / (1 + (rows == columns)).astype(z.dtype)[:, None]])


class Derivatives(NamedTuple):
    """Of the log marginal likelihood, with respect to a move."""

    gradient: Array
    information: Array
    gradient_noise: Array
    """The covariance of the gradient's Monte Carlo error."""


def derivatives(
    moves: Moves, prior: GroupPrior, means: Array, covariances: Array, ess: Array, noisy: Array
) -> Derivatives:
    """From each subject's posterior mean and covariance of `Moves.statistics`.

    Args:
        moves: The layout.
        prior: The prior that the posteriors are under.
        means: By subject and statistic.
        covariances: By subject and pair of statistics.
        ess: The effective draws behind each subject's moments.
        noisy: For each parameter, whether the data say so little that its higher moments would be mostly Monte Carlo
            error. Those of a Gaussian then stand in for them.

    Returns:
        The gradient, the observed information, and the gradient's Monte Carlo covariance.
    """
    size = moves.size
    eye = np.eye(moves.size)
    centres = means[:, :size]
    spreads = covariances[:, :size, :size]
    outer = centres[:, :, None] * centres[:, None]
    second = spreads + outer
    gradient = np.append(prior.gradient(centres), moves.by_entry((second - eye).sum(axis=0) / 2))

    def sum_subjects(blocks: Array) -> Array:
        """A matrix over statistics for each subject, as one over moves."""
        shifts = prior.summed(blocks[:, :size, :size])
        cross = np.tensordot(prior.shifts, blocks[:, :size, size:], axes=((0, 1), (0, 1)))
        return np.block([[shifts, cross], [cross.T, blocks[:, size:, size:].sum(axis=0)]])

    # What the information would be if each subject's parameters were known, less what their posteriors leave open.
    complete = np.zeros_like(covariances)
    complete[:, :size, :size] = eye
    complete[:, :size, size:] = (moves.basis @ centres.T).transpose(2, 1, 0)
    observed = complete - covariances
    informed = eye - spreads
    is_noisy = noisy[moves.entries[0]] | noisy[moves.entries[1]]
    np.copyto(observed[:, :size, size:], informed @ complete[:, :size, size:], where=is_noisy)
    information = sum_subjects(observed)
    stretches = information[moves.n_shifts :, moves.n_shifts :]
    stretches += moves.traces((second - eye / 2).sum(axis=0)[None], eye[None])
    if noisy.any():
        np.copyto(stretches, moves.traces(informed, outer - informed / 2), where=is_noisy | is_noisy[:, None])
    return Derivatives(gradient, information, sum_subjects(covariances / ess[:, None, None]))
