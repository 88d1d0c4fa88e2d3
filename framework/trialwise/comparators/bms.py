"""Random-effects model selection (Stephan et al. 2009; Rigoux et al. 2014)."""

import numpy as np
import pandas as pd
from scipy.special import digamma, expit, gammaln, logsumexp

from trialwise.core.comparator import Comparator, Fits, subject_scores
from trialwise.util.arrays import Array
from trialwise.util.references import PENNY, RIGOUX, STEPHAN

# With the other usual choice, 1 / K, the variational fit reports a confident winner among many equivalent models.
_PRIOR_COUNT = 1.0
_GAMMA_DRAWS = 10_000_000


class BMS(Comparator):
    """Random-effects selection: how common each model is among subjects."""

    name = "bms"

    references = (PENNY, RIGOUX, STEPHAN)

    def methods(self) -> str:
        return (
            "Families were also compared by random-effects model selection (Stephan et al. 2009; Rigoux et al. 2014), "
            "with a Dirichlet prior of 1 for each family and, if any had several variants, by Gibbs sampling over "
            "those (Penny et al. 2010)."
        )

    def compare(self, fits: Fits, families: bool) -> pd.DataFrame:
        models = fits.models.set_index("model")
        rng = np.random.default_rng(fits.seed)
        evidence = subject_scores(fits.models, fits.evidence)
        if families:
            codes, names = pd.factorize(models.loc[evidence.index, "family"], sort=True)
            frequency, exceedance, risk = _compare_families(evidence.to_numpy(), codes, rng)
            family_scores = models.groupby("family")["score"]
            labels = pd.DataFrame(
                {"n_models": family_scores.count(), "n_failed": family_scores.size() - family_scores.count()}
            )
        else:
            frequency, exceedance, risk = _compare_models(evidence.to_numpy(), rng)
            names = evidence.index
            labels = models[["family", "problems"]]
        columns = {
            "frequency": frequency,
            "exceedance": exceedance,
            "protected_exceedance": (1 - risk) * exceedance + risk / len(names),
            "omnibus_risk": risk,
        }
        table = labels.join(pd.DataFrame(columns, index=names))
        return table.sort_values("frequency", ascending=False, kind="stable").reset_index()


def _compare_models(log_evidence: Array, rng: np.random.Generator) -> tuple[Array, Array, float]:
    """Return each model's frequency and exceedance probability, and the probability of equal frequencies."""
    counts, risk = fit_dirichlet_posterior(log_evidence)
    return counts / counts.sum(), _estimate_exceedance(counts, rng), risk


def _compare_families(log_evidence: Array, families: Array, rng: np.random.Generator) -> tuple[Array, Array, float]:
    """Return each family's frequency and exceedance probability, and the probability of equal frequencies.

    `log_evidence` has shape (variants, subjects), and `families` holds each variant's family index. If each family has
    one variant, the result is that of `_compare_models`.
    """
    if len(set(families)) == len(families):
        frequency, exceedance, risk = _compare_models(log_evidence, rng)
        order = np.argsort(families)
        return frequency[order], exceedance[order], risk
    from trialwise.comparators.family_gibbs import sample_family_counts  # Deferred: imports numba.

    # Given each draw, the frequencies are Dirichlet.
    counts = _PRIOR_COUNT + sample_family_counts(log_evidence, families, rng)
    n_families = counts.shape[1]
    total = counts[0].sum()
    winners = rng.standard_gamma(np.tile(counts, (3, 1))).argmax(axis=1)
    # The Bayes factor for equal frequencies is their posterior density over their prior density (Savage-Dickey).
    log_densities = gammaln(total) - gammaln(counts).sum(axis=1) - (total - n_families) * np.log(n_families)
    risk = expit(logsumexp(log_densities) - np.log(len(counts)) - gammaln(n_families))
    return counts.mean(axis=0) / total, np.bincount(winners, minlength=n_families) / len(winners), float(risk)


def fit_dirichlet_posterior(log_evidence: Array) -> tuple[Array, float]:
    """Return the variational Dirichlet counts and the omnibus risk for `log_evidence` (models, subjects)."""
    n_models = len(log_evidence)
    likelihood = np.exp(log_evidence - log_evidence.max(axis=0))
    counts = np.full(n_models, _PRIOR_COUNT)
    for _ in range(100_000):
        weights = np.exp(digamma(counts) - digamma(counts.sum()))
        previous_counts = counts
        counts = _PRIOR_COUNT + weights * (likelihood @ (1 / (weights @ likelihood)))
        if np.abs(counts - previous_counts).max() < 1e-8:
            break
    log_frequency = digamma(counts) - digamma(counts.sum())
    prior = np.full(n_models, _PRIOR_COUNT)
    divergence = _log_beta(prior) - _log_beta(counts) + (counts - prior) @ log_frequency
    free_energy = np.log(np.exp(log_frequency) @ likelihood).sum() - divergence
    return counts, float(expit(np.log(likelihood.mean(axis=0)).sum() - free_energy))


def _log_beta(counts: Array) -> float:
    return float(gammaln(counts).sum() - gammaln(counts.sum()))


def _estimate_exceedance(counts: Array, rng: np.random.Generator) -> Array:
    """Return the probability that each model is the most frequent, from at least 20,000 Dirichlet(`counts`) draws."""
    batch_count = int(np.clip(_GAMMA_DRAWS / len(counts) / 1000, 20, 1000))
    winners = np.concatenate(
        [rng.standard_gamma(counts, (1000, len(counts))).argmax(axis=1) for _ in range(batch_count)]
    )
    return np.bincount(winners, minlength=len(counts)) / len(winners)
