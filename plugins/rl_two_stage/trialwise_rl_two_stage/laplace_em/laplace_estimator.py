"""`refine=false`: the group prior and the modes of Laplace-EM, with the evidence sampled under that prior."""

from dataclasses import dataclass, replace

import numpy as np

from trialwise import Fit, Problem
from trialwise.extend import Array, StudyCohort
from trialwise.inference import GroupFit, GroupPrior, HierarchicalProblem, ImportanceSampler, Posteriors, TEstimates
from trialwise_rl_two_stage.laplace_em import laplace_uncertainty
from trialwise_rl_two_stage.laplace_em.em import EM, LaplaceEMResult
from trialwise_rl_two_stage.laplace_em.m_step import MIN_VARIANCE
from trialwise_rl_two_stage.laplace_em.settings import EMSettings

_QUANTILE_DRAWS = 1024
_NO_MODE = Problem("the mode was not found", "warning", "Do not rely on these subjects' estimates.")
_BAD_HESSIAN = Problem(
    "the Hessian is not positive definite", "note", "There is no Laplace evidence. log_evidence stands."
)
_COLLAPSED = Problem(
    "collapsed variance", "note", "Maximum likelihood put the SD at zero. Do not correlate the estimates with anything."
)


@dataclass(frozen=True)
class LaplaceEstimator:
    """The paper's method, with the interface of `HierarchicalEstimator`."""

    settings: EMSettings

    @property
    def allowed_error(self) -> float:
        return self.settings.evidence_error

    def fit(self, problem: HierarchicalProblem, seed: int) -> GroupFit:
        """Run Laplace-EM on `problem`, and sample each subject's evidence and intervals under its prior."""
        design = problem.design
        result = self._build_em(problem).run(design, self.settings.max_iterations)
        prior = result.prior
        posteriors = self._sample_posteriors(problem, result, seed)
        quantiles = np.quantile(posteriors.points.astype(float), [0.025, 0.5, 0.975], axis=2).transpose(1, 0, 2)
        remaining = np.diag(prior.root @ result.covariances.mean(axis=0) @ prior.root.T) / np.diag(prior.covariance)
        return GroupFit(
            prior,
            posteriors,
            result.modes.points,
            laplace_uncertainty.widen_intervals(quantiles, design, result),
            laplace_uncertainty.estimate_linear(design, result, design.average),
            laplace_uncertainty.estimate_linear(design, result, design.term_weights),
            laplace_uncertainty.estimate_linear(design, result, design.condition_weights),
            laplace_uncertainty.estimate_correlations(design, prior, result.covariances),
            is_unconstrained=remaining > 0.99,
            iterations=result.iterations,
            converged=result.converged,
            evidence_columns={
                "converged": result.modes.converged & (posteriors.errors <= self.allowed_error),
                "laplace_log_evidence": result.laplace_evidence,
                "hessian_positive_definite": np.isfinite(result.laplace_evidence),
                "mode_found": result.modes.converged,
            },
        )

    def estimate_coefficients(self, problem: HierarchicalProblem, seed: int) -> tuple[TEstimates, bool]:
        """Return the effects of the design's terms, and whether EM converged."""
        result = self._build_em(problem).run(problem.design, self.settings.max_iterations)
        weights = problem.design.term_weights
        return laplace_uncertainty.estimate_linear(problem.design, result, weights), result.converged

    def predict_evidence(self, train: HierarchicalProblem, test: HierarchicalProblem, seed: int) -> tuple[Array, Array]:
        """Return the log evidence of the subjects of `train` and of `test`, under the prior fitted to `train`."""
        fit = self.fit(train, seed)
        result = self._build_em(test).solve_modes(GroupPrior(test.design.matrix, fit.prior.effects, fit.prior.root))
        return fit.posteriors.log_evidence, self._sample_posteriors(test, result, seed + 1).log_evidence

    def _build_em(self, problem: HierarchicalProblem) -> EM:
        return EM(
            problem.design.parameters,
            problem.cohort.likelihoods,
            self.settings.optimizer == "bobyqa",
            bool(problem.cohort.uses_single.all()),
        )

    def _sample_posteriors(self, problem: HierarchicalProblem, result: LaplaceEMResult, seed: int) -> Posteriors:
        """Sample from proposals that are adapted to the whole prior, with one component at each subject's mode."""
        prior = result.prior
        sampler = ImportanceSampler(problem.cohort, prior.means, prior.precision, np.random.default_rng(seed))
        sampler.explore(512, 2)
        sampler.proposal.add_component(result.modes.points, prior.root @ result.covariances @ prior.root.T)
        return sampler.integrate(self.settings.evidence_error, self.settings.max_draws, _QUANTILE_DRAWS)


def add_laplace_details(fit: Fit, study: StudyCohort, group_fit: GroupFit) -> Fit:
    """Return `fit` with the problems and the summary columns that only Laplace-EM has."""
    evidence = fit.tables["evidence"]
    has_failed = np.isnan(evidence["log_evidence"])
    flags = {_NO_MODE: ~evidence.pop("mode_found"), _BAD_HESSIAN: ~evidence["hessian_positive_definite"]}
    ids = np.array(evidence["subject"], dtype=object)
    problems = [problem.about(id) for problem, is_flagged in flags.items() for id in ids[is_flagged & ~has_failed]]
    variances = np.diag(group_fit.prior.covariance)
    is_small = group_fit.is_unconstrained & (variances < [0.01 * p.sd**2 for p in study.design.parameters])
    for index in np.flatnonzero(((variances < 1.5 * MIN_VARIANCE) | is_small) & ~study.is_inert):
        problems.append(_COLLAPSED.about(parameter=study.design.parameters[index].name))
    details = {
        "laplace_log_evidence": evidence["laplace_log_evidence"].sum(),
        "n_bad_hessians": int(np.sum(flags[_BAD_HESSIAN] & ~has_failed)),
    }
    return replace(fit, problems=[*fit.problems, *problems], details=fit.details | details)
