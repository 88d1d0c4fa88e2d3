"""The posterior of a model of units within subjects, by MCMC over its hyperparameters on the units' Gaussian sites."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from trialwise.inference.hierarchical.mcmc import HyperparameterChains
from trialwise.inference.hierarchical.nested_estimator import NestedSearch, estimate_sd_covariance
from trialwise.inference.hierarchical.nested_model import NestedPosterior
from trialwise.util.arrays import Array


class NestedChainSampler(HyperparameterChains):
    """Samples the model of `search`, with SDs for each stratum if it has several.

    The SDs move with the coefficients integrated out. Those and the subjects' vectors are then drawn exactly.
    """

    def __init__(self, search: NestedSearch, chain_count: int) -> None:
        mode = search.mode
        covariance = block_diag(mode.covariance, estimate_sd_covariance(mode))
        super().__init__(mode.model, mode.vector, covariance, search.sampler.rng, chain_count)
        self.mode = replace(mode, model=self.model)  # type: ignore[arg-type]
        self.log_densities = np.full(chain_count, -np.inf)
        self.points = np.zeros((chain_count, *mode.subject_means.shape))

    def advance(self) -> float:
        proposed, log_ratios = self.propose_vectors(len(self.mode.design.terms))
        is_invalid = np.isinf(self.model.compute_log_prior(proposed))
        proposed[is_invalid] = self.centre
        posterior = replace(self.mode, sd_vector=proposed)
        log_densities = np.where(is_invalid, -1e300, posterior.log_density)
        is_accepted = np.log(self.rng.random(len(proposed))) < log_densities - self.log_densities + log_ratios
        self.log_densities = np.where(is_accepted, log_densities, self.log_densities)
        vectors, points = self._draw_coefficients_and_subjects(posterior)
        self.vectors = np.where(is_accepted[:, None], vectors, self.vectors)
        self.points = np.where(is_accepted[:, None, None], points, self.points)
        return float(is_accepted.mean())

    def _draw_coefficients_and_subjects(self, posterior: NestedPosterior) -> tuple[Array, Array]:
        def draw_deviations(covariances: Array) -> Array:
            return np.matvec(np.linalg.cholesky(covariances), self.rng.standard_normal(covariances.shape[:-1]))

        vectors = posterior.vector.copy()
        coefficients = self.model.split(vectors)[0]
        coefficients += draw_deviations(posterior.covariance)
        deviations = posterior.condition(coefficients)[1] + draw_deviations(posterior.messages.subject_covariances)
        return vectors, np.tensordot(coefficients, posterior.design.matrix, axes=(1, 2)) + deviations

    def get_subject_points(self) -> Array:
        return self.points.astype(np.float32)
