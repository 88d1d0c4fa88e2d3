"""Units within subjects, in closed form given each unit's Gaussian site.

    unit's vector = unit_matrix @ coefficients + subject's deviation + unit's deviation

Both deviations are Gaussian, with an SD for each parameter. Arrays may have a leading axis over hyperparameter vectors.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy

from trialwise.inference.design import Design
from trialwise.inference.hierarchical.hyperparameters import MIN_ROOT_SD, HyperparameterModel
from trialwise.inference.hierarchical.proposal import factorise_matrices
from trialwise.inference.hierarchical.unit_sites import Gaussians, Sites
from trialwise.inference.unit_design import UnitDesign
from trialwise.util.arrays import Array

_UNIT_LEVEL = "unit"
_MAX_LOG_ROOT_RISE = 0.25  # The sites say little about SDs far above those that they were fitted under.


class NestedHyperparameters(HyperparameterModel):
    """Its design has every parameter twice: for the subjects' deviations, and then for the units'."""

    @classmethod
    def build(cls, design: UnitDesign, sd_scales: Array) -> Self:
        size = len(design.parameters)
        doubled = Design(
            np.concatenate([design.matrix, np.zeros_like(design.matrix)], axis=1),
            design.parameters * 2,
            ("",) * size + (_UNIT_LEVEL,) * size,
            np.arange(2 * size),
            design.owners,
            design.terms,
            design.term_loadings,
            design.stratum_labels,
            design.stratum_indices,
        )
        return cls(doubled, np.tile(sd_scales, 2))

    @cached_property
    def _is_reported(self) -> Array:
        return np.array([(kind, level) != ("mean", _UNIT_LEVEL) for kind, _, level, _ in super().list_quantities()])

    def list_quantities(self) -> list[tuple[str, ...]]:
        quantities = zip(super().list_quantities(), self._is_reported, strict=True)
        return [
            (kind.replace("sd", "unit_sd") if level else kind, parameter, "", other)
            for (kind, parameter, level, other), is_reported in quantities
            if is_reported
        ]

    def compute_quantities(self, vectors: Array) -> Array:
        return super().compute_quantities(vectors)[..., self._is_reported]


def _invert_with_prior(precisions: Array, sds: Array) -> tuple[Array, Array]:
    """Return the inverse of `precisions` plus those of `sds`, and the log of its root determinant over theirs."""
    factors, covariances, is_valid = factorise_matrices(precisions + np.eye(sds.shape[-1]) / sds[..., None] ** 2)
    if not is_valid.all():
        raise ArithmeticError("the precision of a subject's or a unit's deviation is not positive definite")
    return covariances, -np.log(np.einsum("...ii->...i", factors) * sds).sum(axis=-1)


class Messages(NamedTuple):
    """The sites with each unit's own deviation integrated out, as functions of the rest of its vector."""

    shifts: Array
    precisions: Array
    subject_covariances: Array
    """Of each subject's deviation, given the coefficients."""
    subject_constants: Array


@dataclass(frozen=True)
class NestedPosterior:
    """The posterior of the coefficients and deviations under the SDs in `sd_vector`, a hyperparameter vector."""

    model: NestedHyperparameters
    design: UnitDesign
    sites: Sites
    sd_vector: Array

    def _sum_units(self, values: Array, trailing_axes: int) -> Array:
        return np.add.reduceat(values, self.design.first_units, axis=-1 - trailing_axes)

    @cached_property
    def _sds(self) -> tuple[Array, Array]:
        """The SDs of the deviations, by subject and by unit."""
        sds = self.model.compute_sds(self.sd_vector)[..., self.model.sd_strata, :]
        subject_sds, unit_sds = np.split(sds, 2, axis=-1)
        return subject_sds, unit_sds[..., self.design.unit_subjects, :]

    @cached_property
    def messages(self) -> Messages:
        subject_sds, unit_sds = self._sds
        covariances, constants = _invert_with_prior(self.sites.precisions, unit_sds)
        means = np.matvec(covariances, self.sites.shifts)
        constants += np.vecdot(means, self.sites.shifts) / 2
        scales = unit_sds**-2
        precisions = (np.eye(scales.shape[-1]) - covariances * scales[..., None, :]) * scales[..., None]
        subject_covariances, subject_constants = _invert_with_prior(self._sum_units(precisions, 2), subject_sds)
        subject_constants += self._sum_units(constants, 0)
        return Messages(means * scales, precisions, subject_covariances, subject_constants)

    def condition(self, coefficients: Array) -> tuple[Array, Array]:
        """Return each subject's log evidence under the sites, and their mean deviation, given `coefficients`."""
        messages = self.messages
        means = np.tensordot(coefficients, self.design.unit_matrix, axes=(-1, -1))
        gradients = messages.shifts - np.matvec(messages.precisions, means)
        subject_gradients = self._sum_units(gradients, 1)
        deviations = np.matvec(messages.subject_covariances, subject_gradients)
        squares = self._sum_units(np.vecdot(messages.shifts + gradients, means), 0)
        return messages.subject_constants + (squares + np.vecdot(deviations, subject_gradients)) / 2, deviations

    @cached_property
    def _coefficient_terms(self) -> tuple[Array, Array, Array]:
        """The coefficients' posterior mean and precision, and the derivative of each subject's deviation by them."""
        messages = self.messages
        matrix = self.design.unit_matrix
        rows = matrix.reshape(-1, matrix.shape[2])
        weighted = messages.precisions @ matrix
        couplings = self._sum_units(weighted, 2)
        slopes = -messages.subject_covariances @ couplings

        def flatten(values: Array) -> Array:
            return values.reshape(*self.sd_vector.shape[:-1], -1, values.shape[-1])

        prior_means, prior_sds = self.design.prior
        precision = rows.T @ flatten(weighted) + flatten(couplings).mT @ flatten(slopes) + np.diag(prior_sds**-2)
        shift = rows.T @ flatten(messages.shifts[..., None]) + (prior_means / prior_sds**2)[:, None]
        shift += flatten(slopes).mT @ flatten(self._sum_units(messages.shifts, 1)[..., None])
        return np.linalg.solve(precision, shift)[..., 0], precision, slopes

    @cached_property
    def vector(self) -> Array:
        """`sd_vector` with the coefficients at their posterior mean."""
        vector = self.sd_vector.copy()
        self.model.split(vector)[0][:] = self._coefficient_terms[0]
        return vector

    @cached_property
    def covariance(self) -> Array:
        """Of the coefficients."""
        return np.linalg.inv(self._coefficient_terms[1])

    @cached_property
    def _at_mean(self) -> tuple[Array, Array]:
        return self.condition(self._coefficient_terms[0])

    @property
    def subject_log_evidence(self) -> Array:
        return self._at_mean[0]

    @property
    def subject_means(self) -> Array:
        """The posterior mean of each subject's average vector, without the units' own deviations."""
        return self.design.matrix @ self._coefficient_terms[0] + self._at_mean[1]

    @cached_property
    def log_density(self) -> Array:
        """The log of the SDs' prior density times the sites' evidence, with the coefficients integrated out."""
        log_volume = -np.linalg.slogdet(self._coefficient_terms[1] / (2 * np.pi))[1] / 2
        return self.subject_log_evidence.sum(axis=-1) + self.model.compute_log_prior(self.vector) + log_volume

    @cached_property
    def _unit_means(self) -> tuple[Array, Array]:
        """The posterior mean and covariance of each unit's vector without its own deviation."""
        subjects = self.design.unit_subjects
        coefficients, _, slopes = self._coefficient_terms
        total_slopes = self.design.unit_matrix + slopes[subjects]
        covariances = total_slopes @ self.covariance @ total_slopes.mT + self.messages.subject_covariances[subjects]
        return self.design.unit_matrix @ coefficients + self._at_mean[1][subjects], covariances

    @cached_property
    def _unit_gradients(self) -> Array:
        return self.messages.shifts - np.matvec(self.messages.precisions, self._unit_means[0])

    @property
    def scores(self) -> Array:
        """The gradient of each subject's log evidence by the coefficients."""
        return self._sum_units(np.vecmat(self._unit_gradients, self.design.unit_matrix), 1)

    def compute_sd_gradient(self) -> Array:
        """Return the gradient by the root SDs of the log posterior, as a density over ln SD."""
        subject_sds, unit_sds = self._sds
        slopes = self._coefficient_terms[2]
        variances = np.einsum("nii->ni", self.messages.subject_covariances)
        subject_squares = self._at_mean[1] ** 2 + variances + np.vecdot(slopes @ self.covariance, slopes)
        precisions = self.messages.precisions
        unit_squares = self._unit_gradients**2 + np.vecdot(precisions @ self._unit_means[1], precisions)
        by_log_sd = np.append(
            np.sum(subject_squares / subject_sds**2 - 1, axis=0),
            np.sum(unit_sds**2 * (unit_squares - np.einsum("nii->ni", precisions)), axis=0),
        )
        of_prior = self.model.split(self.model.compute_prior_derivatives(self.vector)[0])[1]
        return 2 * by_log_sd / self.model.split(self.vector)[1] + of_prior

    def compute_cavities(self) -> Gaussians:
        """Return the prior of each unit's vector given the sites of all other units."""
        means, covariances = self._unit_means
        precisions = np.linalg.inv(covariances)
        covariances = np.linalg.inv(precisions - self.messages.precisions)
        means = np.matvec(covariances, np.matvec(precisions, means) - self.messages.shifts)
        precisions = np.linalg.inv(covariances + np.eye(means.shape[1]) * self._sds[1][..., None] ** 2)
        return Gaussians(means, (precisions + precisions.mT) / 2)

    def with_root_sds(self, root_sds: Array) -> NestedPosterior:
        """Return the posterior under each row of `root_sds`, or under one such vector."""
        vectors = np.tile(self.sd_vector, (*root_sds.shape[:-1], 1))
        self.model.split(vectors)[1][:] = root_sds
        return NestedPosterior(self.model, self.design, self.sites, vectors)

    def maximise_sds(self) -> NestedPosterior:
        """Return the posterior at the mode of the SDs in ln SD, within a bounded rise of each."""

        def compute_loss(log_roots: Array) -> tuple[float, Array]:
            posterior = self.with_root_sds(np.exp(log_roots))
            return -posterior.log_density - log_roots.sum(), -posterior.compute_sd_gradient() * np.exp(log_roots)

        start = np.log(self.model.split(self.sd_vector)[1])
        offset = compute_loss(start)[0]

        def compute_relative_loss(log_roots: Array) -> tuple[float, Array]:
            loss, gradient = compute_loss(log_roots)
            return loss - offset, gradient

        bounds = [(np.log(2 * MIN_ROOT_SD), value + _MAX_LOG_ROOT_RISE) for value in start]
        result = scipy.optimize.minimize(
            compute_relative_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-4}
        )
        return self.with_root_sds(np.exp(result.x))
