"""The E-step: each subject's posterior mode and the curvature there, by batched Newton steps or by BOBYQA."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from trialwise import Parameter
from trialwise.extend import Array, Likelihood, to_natural
from trialwise.inference import GroupPrior

# The difference step, as a share of a parameter's default prior SD: 0.1 for the RL families. The maximum
# over actions puts kinks in a likelihood, and a smaller step would mistake one for a sharp peak.
STEP = 0.05
_FRACTIONS = np.append(0.7 ** np.arange(1, 32), 0)
_MAX_STEPS = 40
_SLACK = 0.01


class LaplaceApproximations(NamedTuple):
    """Laplace approximations, in the prior's whitened coordinates."""

    means: Array
    covariances: Array
    log_determinants: Array
    """Of the precisions; NaN where one is not positive definite."""
    gains: Array
    """How far each mean is expected to lie above the point that it was worked out at."""


@cache
def _build_stencil(size: int) -> tuple[Array, Array, Array]:
    """Offsets in steps, and the matrices that turn values there into a gradient and a negative Hessian."""
    eye = np.eye(size)
    pairs = [(j, k) for j in range(size) for k in range(j)]
    directions = np.array([*eye, *(eye[j] + eye[k] for j, k in pairs)])
    n = len(directions)
    second_differences = np.vstack([np.full(n, 2.0), -np.eye(n), -np.eye(n)])
    curvature = np.zeros((1 + 2 * n, size, size))
    curvature[:, range(size), range(size)] = second_differences[:, :size]
    for column, (j, k) in enumerate(pairs, size):
        curvature[:, j, k] = curvature[:, k, j] = (
            second_differences[:, column] - second_differences[:, j] - second_differences[:, k]
        ) / 2
    gradient = np.vstack([np.zeros(size), np.eye(n, size) / 2, -np.eye(n, size) / 2])
    return np.vstack([np.zeros(size), directions, -directions]), gradient, curvature.reshape(1 + 2 * n, -1)


class Modes:
    """Each subject's unconstrained point, with the log likelihood's value, gradient and curvature there.

    None of these depends on the prior, so they stay valid, and cost nothing, until the mode moves away.
    """

    def __init__(self, parameters: Sequence[Parameter], likelihoods: Sequence[Likelihood], points: Array) -> None:
        self.parameters = parameters
        self.likelihoods = likelihoods
        self.steps = STEP * np.array([parameter.sd for parameter in parameters])
        n_subjects, size = points.shape
        self.points = points.copy()
        self.values = np.full(n_subjects, -np.inf)
        self.gradients = np.zeros((n_subjects, size))
        self.curvatures = np.zeros((n_subjects, size, size))
        self.converged = np.zeros(n_subjects, dtype=bool)

    def evaluate_points(self, subjects: Array, points: Array) -> Array:
        """Log likelihoods of points (subjects, batch, parameters), with -inf for anything undefined."""
        natural = to_natural(self.parameters, points)
        values = np.array([self.likelihoods[subject](batch) for subject, batch in zip(subjects, natural, strict=True)])
        return np.where(values < np.inf, values, -np.inf)

    def move_points(self, subjects: Array, points: Array, prior: GroupPrior) -> Array:
        """Move these subjects, unless that is clearly downhill. Returns which of them moved."""
        offsets, gradient, curvature = _build_stencil(points.shape[1])
        values = self.evaluate_points(subjects, points[:, None] + offsets * self.steps)
        better = (
            _compute_log_posterior(values[:, 0], points, prior, subjects)
            > self.compute_log_posteriors(prior)[subjects] - _SLACK
        )
        moved = better & np.isfinite(values).all(axis=1)
        subjects = subjects[moved]
        values = values[moved]
        self.points[subjects] = points[moved]
        self.values[subjects] = values[:, 0]
        values = values - values[:, :1]
        self.gradients[subjects] = values @ gradient / self.steps
        self.curvatures[subjects] = (values @ curvature).reshape(-1, *self.curvatures.shape[1:]) / np.outer(
            self.steps, self.steps
        )
        return moved

    def compute_log_posteriors(self, prior: GroupPrior) -> Array:
        """The log posterior at each point, up to a constant."""
        return _compute_log_posterior(self.values, self.points, prior, slice(None))

    def approximate_posteriors(self, prior: GroupPrior) -> LaplaceApproximations:
        z = prior.whiten(self.points)
        posterior_gradients = self.gradients @ prior.root - z
        precisions = prior.root.T @ self.curvatures @ prior.root + np.eye(z.shape[1])
        try:
            log_determinants = 2 * np.log(np.einsum("nii->ni", np.linalg.cholesky(precisions))).sum(axis=1)
            covariances = np.linalg.inv(precisions)
        except np.linalg.LinAlgError:  # Such a covariance only steers the next step.
            values, vectors = np.linalg.eigh(precisions)
            log_determinants = np.log(np.where(values > 0, values, np.nan)).sum(axis=1)
            values = np.where(values > 0, values, np.maximum(-values, 1))
            covariances = vectors / values[:, None] @ vectors.transpose(0, 2, 1)
        steps = np.einsum("nij,nj->ni", covariances, posterior_gradients)
        return LaplaceApproximations(
            z + steps, covariances, log_determinants, np.einsum("ni,ni->n", steps, posterior_gradients) / 2
        )

    def run_newton(self, prior: GroupPrior, tolerance: float) -> LaplaceApproximations:
        """Step until no subject is expected to gain more than `tolerance`, or can."""
        is_stuck = ~np.isfinite(self.values)
        for _ in range(_MAX_STEPS):
            approximations = self.approximate_posteriors(prior)
            subjects = np.flatnonzero((approximations.gains > tolerance) & ~is_stuck)
            if not len(subjects):
                break
            steps = prior.means[subjects] + approximations.means[subjects] @ prior.root.T - self.points[subjects]
            steps /= np.maximum(np.abs(steps / self.steps).max(axis=1, keepdims=True) / 15, 1)
            failed = ~self.move_points(subjects, self.points[subjects] + steps, prior)
            if failed.any():
                is_stuck[subjects[failed]] = ~self._search_line(subjects[failed], steps[failed], prior, tolerance)
        else:
            approximations = self.approximate_posteriors(prior)
        # On a kink the differences go on promising a little that no step delivers.
        self.converged = np.isfinite(self.values) & (approximations.gains < 0.1)
        return approximations

    def _search_line(self, subjects: Array, steps: Array, prior: GroupPrior, tolerance: float) -> Array:
        """Move to the best of many shorter steps. Returns which subjects gained."""
        points = self.points[subjects, None] + _FRACTIONS[:, None] * steps[:, None]
        log_posteriors = _compute_log_posterior(
            self.evaluate_points(subjects, points), points, prior, subjects[:, None]
        )
        gained = log_posteriors.max(axis=1) > log_posteriors[:, -1] + tolerance
        if gained.any():
            gained[gained] = self.move_points(
                subjects[gained], points[gained, log_posteriors[gained].argmax(axis=1)], prior
            )
        return gained

    def run_bobyqa(self, subjects: Array, prior: GroupPrior) -> LaplaceApproximations:
        """The paper's method: NLopt's BOBYQA for the mode, and numdifftools for the Hessian.

        Without NLopt, SciPy's Powell method takes its place as a rescue.
        """
        for subject in subjects:
            self._find_mode(subject, prior)
        return self.approximate_posteriors(prior)

    def _find_mode(self, subject: int, prior: GroupPrior) -> None:
        import numdifftools

        subjects = np.array([subject])

        def compute_log_likelihood(point: Array) -> float:
            return float(self.evaluate_points(subjects, point[None, None])[0, 0])

        # NLopt reports success on a non-finite value, and discards its solution on a round-off error,
        # so the best point is recorded here.
        best = (-np.inf, prior.whiten(self.points[subject], subject))

        def compute_objective(z: Array) -> float:
            nonlocal best
            log_posterior = compute_log_likelihood(prior.means[subject] + prior.root @ z) - float(z @ z) / 2
            if not np.isfinite(log_posterior):
                raise FloatingPointError
            if log_posterior > best[0]:
                best = (log_posterior, z.copy())
            return log_posterior

        size = len(self.steps)
        try:
            finished = (_run_nlopt if has_nlopt() else _run_powell)(compute_objective, best[1])
        except FloatingPointError:
            finished = False
        mode = prior.means[subject] + prior.root @ best[1]
        with np.errstate(invalid="ignore"):
            step = numdifftools.MinStepGenerator(base_step=1.0, num_steps=1, step_nom=1.0)
            hessian = numdifftools.Hessian(
                lambda x: compute_log_likelihood(mode + x * self.steps), step=step, method="central2"
            )(np.zeros(size))
        self.converged[subject] = finished and np.isfinite(hessian).all()
        if np.isfinite(hessian).all():
            self.points[subject] = mode
            self.values[subject] = compute_log_likelihood(mode)
            self.gradients[subject] = best[1] @ prior.whitener  # At a mode it balances the prior's.
            self.curvatures[subject] = -hessian / np.outer(self.steps, self.steps)


def has_nlopt() -> bool:
    """It has no wheel for some systems, and is then not installed."""
    return find_spec("nlopt") is not None


def _run_nlopt(objective: Callable[[Array], float], start: Array) -> bool:
    """Maximise, and say whether the search finished."""
    import nlopt

    search = nlopt.opt(nlopt.LN_BOBYQA, len(start))
    search.set_max_objective(lambda z, _: objective(z))
    search.set_initial_step(0.1)
    search.set_xtol_abs(1e-4)
    search.set_maxeval(500 * len(start))
    with suppress(nlopt.RoundoffLimited):
        search.optimize(start)
    return search.last_optimize_result() != nlopt.MAXEVAL_REACHED


def _run_powell(objective: Callable[[Array], float], start: Array) -> bool:
    from scipy.optimize import minimize

    options = {"direc": 0.1 * np.eye(len(start)), "xtol": 1e-4, "ftol": 1e-9, "maxfev": 500 * len(start)}
    return bool(minimize(lambda z: -objective(z), start, method="Powell", options=options).success)


def _compute_log_posterior(values: Array, points: Array, prior: GroupPrior, subjects: Array | slice) -> Array:
    return values - (prior.whiten(points, subjects) ** 2).sum(axis=-1) / 2
