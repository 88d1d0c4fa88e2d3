"""The posterior mode of the hyperparameters in ln SD, by Newton's method on fresh importance draws in each step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import expit

from trialwise.inference.hierarchical.cohort import Cohort
from trialwise.inference.hierarchical.group_prior import GroupPrior
from trialwise.inference.hierarchical.hyperparameters import MIN_ROOT_SD, HyperparameterModel
from trialwise.inference.hierarchical.importance import ImportanceSampler, Posteriors
from trialwise.inference.hierarchical.louis import Moves, derivatives
from trialwise.util.arrays import Array

_DIFFERENCE_STEP = 1e-5
_MAX_WEAK_INFORMATION = 0.1
_WEAK_NOISE_RATIO = 0.3
_CONDITIONAL_DRAWS = 32
_MIN_CURVATURE = 0.5
"""Of the log posterior in any direction, as a proportion of the prior's. Monte Carlo error can make it negative."""


def compute_jacobian(function: Callable[[Array], Array], vector: Array) -> Array:
    """Return the derivatives of a batched `function` at `vector` by central differences, by input and output."""
    steps = _DIFFERENCE_STEP * np.eye(len(vector))
    forward, backward = function(vector + np.stack([steps, -steps]))
    return (forward - backward) / (2 * _DIFFERENCE_STEP)


@dataclass(frozen=True)
class Expansion:
    """The log posterior of the hyperparameters to second order around `vector`, from draws under that vector."""

    model: HyperparameterModel
    vector: Array
    posteriors: Posteriors
    """Given that each subject follows the model, with the moments of `Moves.statistics`."""
    is_weak: Array
    """For each entry, whether its moments come from `_refine_weak_moments`, and so have little Monte Carlo error."""

    @cached_property
    def prior(self) -> GroupPrior:
        return self.model.build_prior(self.vector)

    @cached_property
    def random_probabilities(self) -> Array:
        return self.model.compute_random_probabilities(self.vector, self.posteriors.log_evidence)

    @property
    def log_evidence(self) -> Array:
        """Each subject's, with any class of random responders."""
        return self.model.add_random_class(self.vector, self.posteriors.log_evidence)

    @cached_property
    def _move_jacobian(self) -> Array:
        """The derivatives of a move, by entry of `vector` and of the move."""
        moves = self.model.moves

        def compute_stretches(vectors: Array) -> Array:
            factors = self.prior.whitener @ self.model.compute_factors(vectors)
            return np.vecdot(factors[..., moves.entries[0], :], factors[..., moves.entries[1], :])

        by_shift = np.eye(len(self.vector), moves.n_shifts) @ np.linalg.inv(self.prior.axes).T
        return np.hstack([by_shift, compute_jacobian(compute_stretches, self.vector)])

    @cached_property
    def _derivatives(self) -> tuple[Array, Array, Array]:
        """Each subject's score, the observed information (Louis 1982), and the gradient's Monte Carlo covariance."""
        moves = self.model.moves
        posteriors = self.posteriors
        size = moves.size
        # A random responder's posterior is the prior, under which the statistics have these moments.
        is_square = np.append(np.zeros(size), moves.entries[0] == moves.entries[1])
        random = self.random_probabilities[:, None]
        excess = posteriors.means - is_square / 2
        means = posteriors.means - random * excess
        covariances = posteriors.covariances + random[..., None] * excess[..., None] * excess[:, None]
        covariances = (1 - random[..., None]) * covariances + random[..., None] * np.diag(1 - is_square / 2)
        informed = 1 - np.einsum("nii->ni", covariances)[:, :size].mean(axis=0)
        is_noisy = len(means) * informed**2 < 5 * np.sum(1 / posteriors.ess) ** 0.5
        noise_ess = posteriors.ess / np.maximum(1 - random[:, 0], 1e-3) ** 2
        _, information, noise = derivatives(moves, self.prior, means, covariances, noise_ess, is_noisy | self.is_weak)

        jacobian = self._move_jacobian
        scores = np.hstack([np.vecmat(excess[:, :size], self.prior.shifts), excess[:, size:]]) @ jacobian.T
        scores *= 1 - random
        information = jacobian @ information @ jacobian.T
        if self.model.log_chance is not None:
            proportions = expit(self.model.split(self.vector)[4])
            memberships = np.eye(len(self.vector))[-len(proportions) :][self.model.design.strata]
            expected = proportions[self.model.design.strata, None]
            cross = memberships.T @ (random * scores)
            variances = expected * (1 - expected) - random * (1 - random)
            information += cross + cross.T + np.diag(np.sum(memberships * variances, axis=0))
            scores += memberships * (random - expected)
        noise_scales = np.ones(len(self.vector))
        coefficient_scales, root_sd_scales, *_ = self.model.split(noise_scales)
        coefficient_scales[self.is_weak[self.model.design.owners]] = root_sd_scales[self.is_weak] = _WEAK_NOISE_RATIO
        return scores, information, jacobian @ noise @ jacobian.T * np.outer(noise_scales, noise_scales)

    @property
    def scores(self) -> Array:
        """The gradient of each subject's log evidence."""
        return self._derivatives[0]

    @cached_property
    def gradient(self) -> Array:
        """With the coefficients integrated out of the covariance's part, as in restricted maximum likelihood."""
        moves = self.model.moves
        prior = self.prior
        informed = np.eye(moves.size) - self.posteriors.covariances[:, : moves.size, : moves.size]
        informed *= 1 - self.random_probabilities[:, None, None]
        shift_covariance = prior.compute_shift_covariance(np.eye(moves.size) - informed, self.model.design.prior[1])
        restriction = moves.by_entry((informed @ prior.passed_on(shift_covariance) @ informed).sum(axis=0) / 2)
        gradient = self.scores.sum(axis=0) + self._move_jacobian[:, moves.n_shifts :] @ restriction
        return gradient + self.model.compute_prior_derivatives(self.vector)[0]

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        """The likelihood's information relative to the prior's: eigenvalues, and axes scaled by the prior's root."""
        root = np.sqrt(self.model.compute_prior_derivatives(self.vector)[1])
        values, vectors = np.linalg.eigh(self._derivatives[1] / np.outer(root, root))
        return values, root[:, None] * vectors

    @cached_property
    def covariance(self) -> Array:
        """Of the Gaussian approximation to the posterior."""
        values, axes = self._spectrum
        return np.linalg.inv(axes * np.maximum(values + 1, _MIN_CURVATURE) @ axes.T)

    @property
    def is_concave(self) -> bool:
        """Whether the log posterior curves downward in every direction, as `covariance` assumes."""
        return bool(self._spectrum[0].min() > -1)

    @cached_property
    def newton_step(self) -> tuple[Array, float, float]:
        """The step, its expected gain in log posterior, and the gain that Monte Carlo error alone would promise."""
        values, axes = self._spectrum
        noise = self._derivatives[2]
        prior = self.prior
        n_shifts = self.model.moves.n_shifts
        # Damping by the gradient's own error holds still whatever the draws say nothing about.
        units = np.linalg.norm(self._move_jacobian, axis=1)
        inverse = np.linalg.inv(axes * (np.abs(values) + 1) @ axes.T + np.diag(units * np.sqrt(np.diag(noise))))
        step = inverse @ self.gradient
        gain = float(step @ self.gradient) / 2
        coefficient_steps, root_steps, atanh_steps, _, logit_steps = self.model.split(step)
        root_sds = self.model.split(self.vector)[1]
        sds = np.sqrt(np.diag(prior.covariance))[self.model.design.owners]
        coefficient_steps /= max(np.max(np.abs(step[:n_shifts]) / np.maximum(sds, self.model.design.prior[1] / 4)), 1)
        root_steps.clip(np.maximum(-0.25 * root_sds, 3 * MIN_ROOT_SD - root_sds), 0.3 * root_sds, out=root_steps)
        atanh_steps.clip(-0.4, 0.4, out=atanh_steps)
        logit_steps.clip(-1.5, 1.5, out=logit_steps)
        return step, gain, float(np.sum(inverse * noise)) / 2

    @property
    def evidence_error(self) -> float:
        """By how much the summed evidence may differ from its value at the exact mode."""
        slopes = self.covariance @ self.scores.sum(axis=0)
        variance = (slopes @ self.gradient) ** 2 + slopes @ self._derivatives[2] @ slopes
        return float(np.sqrt(variance + self.newton_step[1] ** 2))

    @property
    def laplace_log_marginal_likelihood(self) -> float:
        """Laplace's approximation at the end of the Newton step."""
        log_volume = np.linalg.slogdet(2 * np.pi * self.covariance)[1] / 2
        return (
            float(self.log_evidence.sum() + self.model.compute_log_prior(self.vector) + log_volume)
            + self.newton_step[1]
        )


def _compute_statistics(moves: Moves, whitener: Array, deviations: Array) -> Array:
    return moves.statistics(whitener @ deviations)


def _refine_weak_moments(cohort: Cohort, prior: GroupPrior, posteriors: Posteriors) -> Array:
    """Replace the moments of each whitened entry that the data hardly inform, and return which those are.

    Under a small SD, a posterior differs from the prior by less than the draws' Monte Carlo error. So the likelihood is
    evaluated along that entry instead, for a few draws of the others, and the conditional Gaussians are averaged.
    """
    n_subjects, size, n_points = posteriors.points.shape
    information = 1 - np.einsum("nii->ni", posteriors.covariances)[:, :size].mean(axis=0)
    is_weak = information < min(12 * np.sqrt(2 * np.sum(1 / posteriors.ess)) / n_subjects, _MAX_WEAK_INFORMATION)
    points = posteriors.points[..., :: n_points // _CONDITIONAL_DRAWS]
    for entry in np.flatnonzero(is_weak):
        whitened = prior.whitener[entry] @ (points - prior.means[..., None])
        moves = np.array([[-1.5], [0], [1.5]]) - whitened[:, None]
        stencil = points.transpose(1, 0, 2)[:, :, None] + prior.root[:, entry, None, None, None] * moves
        values = cohort.evaluate_block(np.arange(n_subjects), stencil.astype(np.float32).reshape(size, n_subjects, -1))
        below, centre, above = np.maximum(values, -1e30).reshape(moves.shape).transpose(1, 0, 2)
        precisions = 1 + (2 * centre - below - above) / 1.5**2
        means = (above - below) / 3 / np.maximum(precisions, 0.5)
        is_smooth = ((precisions > 0.6) & (precisions < 3) & (centre > -1e30)).all(axis=1) & ~posteriors.has_boundary
        means = means[is_smooth]
        variances = np.mean(1 / precisions[is_smooth], axis=1) + means.var(axis=1)
        posteriors.means[is_smooth, entry] = means.mean(axis=1)
        posteriors.means[is_smooth, size + entry] = (variances + means.mean(axis=1) ** 2) / 2
        posteriors.covariances[is_smooth, entry, entry] = variances
    return is_weak & ~posteriors.has_boundary.any()


def expand_posterior(
    model: HyperparameterModel,
    vector: Array,
    sampler: ImportanceSampler,
    ess: float,
    max_draws: int,
    point_count: int = 0,
    min_ess: float = 0.0,
) -> Expansion:
    """Draw one round under the group prior of `vector`. The other arguments are those of `sampler.sample`."""
    prior = model.build_prior(vector)
    sampler.proposal.set_prior(prior.means, prior.precision)
    compute_statistics = partial(_compute_statistics, model.moves, prior.whitener.astype(np.float32))
    posteriors = sampler.sample(
        ess, max_draws, compute_statistics, point_count or _CONDITIONAL_DRAWS, min_ess, point_count > 0
    )
    return Expansion(model, vector, posteriors, _refine_weak_moments(sampler.cohort, prior, posteriors))
