"""The hyperparameters of a group as one vector, and their prior.

| Part of the vector | Prior |
|---|---|
| The design's coefficients | Gaussian: the parameter's default prior, centred on zero for an effect |
| The square root of each SD, on which scale an SD near zero has no long tail | The SD is half-normal |
| atanh of each canonical partial correlation | Each block's correlation matrix is uniform (LKJ(1)) |
| Optionally, each stratum's ln SD less the common one | N(0, 0.5²) |
| Optionally, the logit of each stratum's proportion of random responders | The proportion is Beta(1, 9) |
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import betaln, log_expit

from trialwise.inference.design import Design
from trialwise.inference.hierarchical.group_prior import GroupPrior
from trialwise.inference.hierarchical.louis import Moves
from trialwise.util.arrays import Array

MIN_ROOT_SD = 1e-2
_STRATUM_SD_SCALE = 0.5
_MODEL_PSEUDOCOUNT = 9


@dataclass(frozen=True)
class HyperparameterModel:
    """Interprets hyperparameter vectors. Its methods take any number of them, with the entries on the last axis.

    Args:
        design: Of the group prior.
        sd_scales: For each entry of a subject's vector, the scale of its SD's half-normal prior.
        log_chance: Each subject's log likelihood under random choice, or None for no class of random responders.
        has_stratum_sds: Whether the SDs differ between the design's strata.
        has_uniform_partials: Whether each partial correlation is uniform. LKJ(1) shrinks a large block toward zero.
    """

    design: Design
    sd_scales: Array
    log_chance: Array | None = None
    has_stratum_sds: bool = False
    has_uniform_partials: bool = False

    @cached_property
    def moves(self) -> Moves:
        return Moves(len(self.design.terms), self.design.blocks)

    @cached_property
    def entry_matrices(self) -> Array:
        """The design matrix in single precision, by entry, subject and coefficient."""
        return self.design.matrix.transpose(1, 0, 2).astype(np.float32, order="C")

    @cached_property
    def _slices(self) -> list[slice]:
        n_strata = len(self.design.stratum_labels)
        moves = self.moves
        sizes = [moves.n_shifts, moves.size, len(moves.pairs[0]), self.has_stratum_sds * n_strata * moves.size]
        edges = np.cumsum([0, *sizes, n_strata * (self.log_chance is not None)]).tolist()
        return list(map(slice, edges[:-1], edges[1:], strict=True))

    def split(self, vectors: Array) -> list[Array]:
        """Return views of the five parts of `vectors`."""
        return [vectors[..., part] for part in self._slices]

    def build_vector(self, leading: Array | None = None) -> Array:
        """Return a starting vector, with its first entries from `leading`. It has the default prior's means and SDs."""
        vector = np.zeros(self._slices[-1].stop)
        coefficients, root_sds, _, _, logits = self.split(vector)
        coefficients[:] = self.design.prior[0]
        root_sds[:] = np.sqrt(self.sd_scales)
        logits[:] = -math.log(_MODEL_PSEUDOCOUNT)
        if leading is not None:
            vector[: len(leading)] = leading
        return vector

    @cached_property
    def _correlation_shapes(self) -> Array:
        """For each pair, b such that its partial correlation is Beta(b, b) on (-1, 1) (Lewandowski et al. 2009)."""
        remaining = np.triu(self.design.blocks == self.design.blocks[:, None]).sum(axis=1)
        return np.where(self.has_uniform_partials, 1, remaining[self.moves.pairs[0]] / 2)

    def compute_correlation_factors(self, vectors: Array) -> Array:
        """Return the lower Cholesky factor of each vector's correlation matrix."""
        size = self.moves.size
        partial = np.zeros((*vectors.shape[:-1], size, size))
        partial[..., self.moves.pairs[1], self.moves.pairs[0]] = np.tanh(self.split(vectors)[2]) * (1 - 1e-9)
        factors = partial + np.eye(size)
        factors[..., 1:] *= np.cumprod(np.sqrt(1 - partial[..., :-1] ** 2), axis=-1)
        return factors

    @cached_property
    def sd_strata(self) -> Array:
        """Each subject's index into the strata of `compute_sds`."""
        return self.design.strata * self.has_stratum_sds

    def compute_sds(self, vectors: Array) -> Array:
        """Return the SDs by stratum and entry. There is one stratum unless `has_stratum_sds`."""
        _, root_sds, _, log_ratios, _ = self.split(vectors)
        sds = root_sds[..., None, :] ** 2
        return sds * np.exp(log_ratios.reshape(*sds.shape[:-2], -1, sds.shape[-1])) if self.has_stratum_sds else sds

    def compute_factors(self, vectors: Array) -> Array:
        """Return the lower Cholesky factor of each vector's covariance matrix, at the common SDs."""
        return self.split(vectors)[1][..., None] ** 2 * self.compute_correlation_factors(vectors)

    def build_prior(self, vector: Array) -> GroupPrior:
        """Return the group prior of one vector, at the common SDs."""
        return GroupPrior(self.design.matrix, self.split(vector)[0], self.compute_factors(vector))

    @cached_property
    def _log_prior_constant(self) -> float:
        shapes = self._correlation_shapes
        n_ratios, n_logits = (part.stop - part.start for part in self._slices[3:])
        gaussian_scales = np.concatenate([self.design.prior[1], self.sd_scales / 4, [_STRATUM_SD_SCALE] * n_ratios])
        of_correlations = (2 * shapes - 1) * math.log(2) + betaln(shapes, shapes)
        of_gaussians = np.log(gaussian_scales * math.sqrt(2 * math.pi))
        return float(n_logits * math.log(_MODEL_PSEUDOCOUNT) - of_gaussians.sum() - of_correlations.sum())

    def compute_log_prior(self, vectors: Array) -> Array:
        """Return the normalised log density of `vectors`. It is -inf where an SD is under `MIN_ROOT_SD` squared."""
        coefficients, root_sds, atanhs, log_ratios, logits = self.split(vectors)
        means, scales = self.design.prior
        standardised = [(coefficients - means) / scales, root_sds**2 / self.sd_scales, log_ratios / _STRATUM_SD_SCALE]
        terms = [
            -0.5 * np.concatenate(standardised, axis=-1) ** 2,
            np.log(root_sds, out=np.full(root_sds.shape, -np.inf), where=root_sds >= MIN_ROOT_SD),
            -2 * self._correlation_shapes * np.log(np.cosh(atanhs)),
            log_expit(logits) + _MODEL_PSEUDOCOUNT * log_expit(-logits),
        ]
        return np.concatenate(terms, axis=-1).sum(axis=-1) + self._log_prior_constant

    def compute_prior_derivatives(self, vector: Array) -> tuple[Array, Array]:
        """Return the gradient of the log prior, as a density over ln SD, and the diagonal of its information.

        The information includes the curvature of the map from `vector` to the covariance, as it is at the mode.
        """
        coefficients, root_sds, atanhs, _, logits = self.split(vector)
        means, scales = self.design.prior
        correlations = np.tanh(atanhs)
        proportions = np.exp(log_expit(logits))
        gradient = [
            (means - coefficients) / scales**2,
            2 * (1 - root_sds**4 / self.sd_scales**2) / root_sds,
            -2 * self._correlation_shapes * correlations,
            1 - (1 + _MODEL_PSEUDOCOUNT) * proportions,
        ]
        information = [
            1 / scales**2,
            8 / root_sds**2,
            2 * self._correlation_shapes * (1 + correlations**2),
            (1 + _MODEL_PSEUDOCOUNT) * proportions * (1 - proportions),
        ]
        return np.concatenate(gradient), np.concatenate(information)

    def add_random_class(self, vectors: Array, log_evidence: Array, subjects: Array | slice = slice(None)) -> Array:
        """Mix `log_evidence`, whose last axis runs over `subjects`, with the likelihood of random choice."""
        if self.log_chance is None:
            return log_evidence
        logits = self.split(vectors)[4]
        strata = self.design.strata[subjects]
        return (
            np.logaddexp(log_evidence, logits[..., strata] + self.log_chance[subjects])
            + log_expit(-logits)[..., strata]
        )

    def compute_random_probabilities(self, vectors: Array, log_evidence: Array) -> Array:
        """Return each subject's posterior probability of being a random responder, given their `log_evidence`."""
        if self.log_chance is None:
            return np.zeros(log_evidence.shape)
        return np.exp(log_expit(self.split(vectors)[4][..., self.design.strata] + self.log_chance - log_evidence))

    def compute_correlations(self, vectors: Array) -> Array:
        """Return the correlation of each of `moves.pairs`."""
        factors = self.compute_correlation_factors(vectors)
        return np.vecdot(factors[..., self.moves.pairs[0], :], factors[..., self.moves.pairs[1], :])

    def list_quantities(self) -> list[tuple[str, ...]]:
        """Return each reported quantity's kind, parameter, level, and term, stratum or other entry."""
        design = self.design
        names = [parameter.name for parameter in design.parameters]
        entries = list(zip(names, design.levels, strict=True))
        strata = design.stratum_labels
        return [
            *((kind, *entry, "") for kind in ("mean", "sd") for entry in entries),
            *(("effect", names[i], "", term) for i, term in zip(design.owners, design.terms, strict=True) if term),
            *(("correlation", *entries[i], design.label(j)) for i, j in zip(*self.moves.pairs, strict=True)),
            *(("stratum_sd", *entry, stratum) for stratum in strata * self.has_stratum_sds for entry in entries),
            *(("proportion", "random_responders", "", stratum) for stratum in strata * (self.log_chance is not None)),
        ]

    def compute_quantities(self, vectors: Array) -> Array:
        """Return the values of `list_quantities`. Effects are per unit of their term, and `sd` pools the strata."""
        design = self.design
        coefficients, *_, logits = self.split(vectors)
        sds = self.compute_sds(vectors)
        quantities = [
            coefficients @ design.average.T,
            np.sqrt(np.bincount(self.sd_strata, minlength=sds.shape[-2]) / len(design.matrix) @ sds**2),
            coefficients @ design.term_weights[design.is_effect].T,
            self.compute_correlations(vectors),
            *([sds.reshape(*vectors.shape[:-1], -1)] if self.has_stratum_sds else []),
            np.exp(log_expit(logits)),
        ]
        return np.concatenate(quantities, axis=-1)
