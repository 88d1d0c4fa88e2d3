"""Expectation-maximisation with Laplace approximations (Dezfouli & Balleine 2019, eqs. 23-28)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from trialwise import Parameter
from trialwise.extend import Array, Likelihood, to_natural
from trialwise.inference import Cohort, Design, GroupPrior, ImportanceSampler
from trialwise_rl_two_stage.laplace_em.m_step import MStep
from trialwise_rl_two_stage.laplace_em.modes import LaplaceApproximations, Modes

_TOLERANCE = 1e-3  # EM ends when a further move of the hyperparameters is worth less evidence than this.
_MIN_MODE_LEAD = 0.1
_MAX_SEARCHES = 6
_MAX_VARIANCE_RATIO = 4.0  # A posterior variance beyond this many times the prior's is not believed.


class LaplaceEMResult(NamedTuple):
    prior: GroupPrior
    modes: Modes
    approximations: LaplaceApproximations
    covariances: Array
    """The whitened posterior covariances that the M-step used."""
    iterations: int
    converged: bool

    @property
    def laplace_evidence(self) -> Array:
        """Eq. 27, in whitened coordinates."""
        return self.modes.compute_log_posteriors(self.prior) - self.approximations.log_determinants / 2


class EM:
    """No seed enters: the few random numbers are fixed, so a group prior is the same in every run."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        likelihoods: Sequence[Likelihood],
        bobyqa: bool,
        single_precision: bool = False,
    ) -> None:
        self.parameters = parameters
        self.likelihoods = likelihoods
        self.bobyqa = bobyqa
        self.cohort = Cohort(likelihoods, partial(to_natural, parameters), single_precision)
        self.all_subjects = np.arange(len(likelihoods))

    def build_default_prior(self, design: Design) -> GroupPrior:
        return GroupPrior(design.matrix, design.prior[0], np.diag([float(p.sd) for p in self.parameters]))

    def run(self, design: Design, max_iterations: int) -> LaplaceEMResult:
        prior = self.build_default_prior(design)
        n_subjects = len(design.matrix)
        modes = self.initialise_modes(prior)
        m_step = MStep(design)
        gain = np.inf
        small_gain_count = 0
        search_count = 0
        for iteration in range(1, max_iterations + 1):
            approximations = self.run_e_step(modes, prior, float(np.clip(gain / n_subjects, 2e-4, 0.2)))
            next_prior, gain = m_step(prior, *self._compute_moments(modes, approximations, prior, thorough=gain < 0.1))
            small_gain_count = small_gain_count + 1 if gain < _TOLERANCE else 0
            if small_gain_count >= 2:
                search_count += 1
                if search_count > _MAX_SEARCHES or not self._move_to_higher_modes(modes, prior, search_count):
                    return self._finish_search(modes, prior, approximations, iteration)
                m_step = MStep(design)
                small_gain_count = 0
            prior = next_prior
        return self.solve_modes(prior, modes)._replace(iterations=max_iterations, converged=False)

    def solve_modes(self, prior: GroupPrior, modes: Modes | None = None) -> LaplaceEMResult:
        """Run the E-step alone under a fixed `prior`, from `modes` or from near its mean."""
        modes = modes or self.initialise_modes(prior)
        self.run_e_step(modes, prior, 1e-3)
        self._move_to_higher_modes(modes, prior, 0)
        return self._finish_search(modes, prior, self.run_e_step(modes, prior, 1e-3), 0)

    def _move_to_higher_modes(self, modes: Modes, prior: GroupPrior, seed: int) -> bool:
        """Climb from each subject's best importance draw, and return whether any subject found a higher mode.

        Newton's method follows one mode even where another is far higher, narrow and out in the prior's tail.
        """
        sampler = ImportanceSampler(self.cohort, prior.means, prior.precision, np.random.default_rng(seed))
        sampler.explore(768, 3)
        posteriors = sampler.sample(60, 2000, point_count=128)
        points = posteriors.points.transpose(0, 2, 1).astype(float)
        distances = np.sum(prior.whiten(points, self.all_subjects[:, None]) ** 2, axis=2)
        best = np.argmax(posteriors.log_likelihoods - distances / 2, axis=1)
        candidates = Modes(self.parameters, self.likelihoods, prior.means)
        candidates.move_points(self.all_subjects, points[self.all_subjects, best], prior)
        candidates.run_newton(prior, _MIN_MODE_LEAD)
        leads = candidates.compute_log_posteriors(prior) - modes.compute_log_posteriors(prior)
        higher = np.flatnonzero(leads > _MIN_MODE_LEAD)
        return bool(len(higher) and modes.move_points(higher, candidates.points[higher], prior).any())

    def initialise_modes(self, prior: GroupPrior) -> Modes:
        """Each subject at the best of some points around the prior's mean."""
        modes = Modes(self.parameters, self.likelihoods, prior.means)
        z = 0.5 * np.random.default_rng(0).standard_normal((32, len(self.parameters)))
        z[0] = 0
        points = prior.means[:, None] + z @ prior.root.T
        log_posteriors = modes.evaluate_points(self.all_subjects, points) - (z**2).sum(axis=1) / 2
        modes.move_points(self.all_subjects, points[self.all_subjects, log_posteriors.argmax(axis=1)], prior)
        return modes

    def run_e_step(self, modes: Modes, prior: GroupPrior, tolerance: float) -> LaplaceApproximations:
        return modes.run_bobyqa(self.all_subjects, prior) if self.bobyqa else modes.run_newton(prior, tolerance)

    def _finish_search(
        self,
        modes: Modes,
        prior: GroupPrior,
        approximations: LaplaceApproximations,
        iterations: int,
    ) -> LaplaceEMResult:
        """BOBYQA rescues the subjects on whom Newton's method failed."""
        if not self.bobyqa and not modes.converged.all():
            approximations = modes.run_bobyqa(np.flatnonzero(~modes.converged), prior)
        _, covariances = self._compute_moments(modes, approximations, prior, thorough=True)
        return LaplaceEMResult(prior, modes, approximations, covariances, iterations, True)

    def _compute_moments(
        self, modes: Modes, approximations: LaplaceApproximations, prior: GroupPrior, thorough: bool
    ) -> tuple[Array, Array]:
        """Posterior means and covariances. Where no Laplace approximation holds, they are sampled instead.

        At a nearly flat mode its variance has no bound, and one subject would throw the prior far off.
        """
        means = approximations.means.copy()
        covariances = approximations.covariances.copy()
        flat = np.einsum("nii->ni", covariances).max(axis=1) > _MAX_VARIANCE_RATIO
        if flat.any():  # Enough to steer by, until EM is near its end.
            means[flat] = prior.whiten(modes.points)[flat]
            covariances[flat] = np.eye(len(self.parameters))
        sampled = np.flatnonzero((flat | np.isnan(approximations.log_determinants)) & thorough)
        if len(sampled):
            cohort = Cohort(
                [self.likelihoods[subject] for subject in sampled.tolist()], partial(to_natural, self.parameters)
            )
            sampler = ImportanceSampler(cohort, prior.means[sampled], prior.precision, np.random.default_rng(0))
            posteriors = sampler.integrate(0.05, 8000, compute_statistics=prior.whitener.astype(np.float32).__matmul__)
            means[sampled] = posteriors.means
            covariances[sampled] = posteriors.covariances
        return means, covariances
