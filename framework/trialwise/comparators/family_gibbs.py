"""Random-effects selection among families, by Gibbs sampling over their variants (Penny et al. 2010).

Each variant's frequency has a Dirichlet prior of 1 / (the size of its family), so every family's total has 1. The
frequencies are integrated out, which leaves the assignment of subjects to variants to be sampled.
"""

import math

import numpy as np

from trialwise.compiled import kernel, step
from trialwise.util.arrays import Array

_CHAINS = 4
_DRAWS_PER_CHAIN = 5000
_WARMUP_DRAWS = 1000
_MAX_THINNING = 6


def sample_family_counts(log_evidence: Array, families: Array, rng: np.random.Generator) -> Array:
    """Return posterior draws (draws, families) of the number of subjects in each family.

    `log_evidence` has shape (variants, subjects), and `families` holds each variant's family index.
    """
    n_variants, n_subjects = log_evidence.shape
    family_sizes = np.bincount(families)
    log_likelihood = np.ascontiguousarray((log_evidence - log_evidence.max(axis=0)).T)
    prior = 1 / family_sizes[families]
    likelihood = np.exp(log_likelihood)
    cumulative_prior_weights = np.cumsum(prior * likelihood, axis=1)
    # The log prior of a variant's having n subjects, up to a factor that is the same for all variants.
    log_rising = np.cumsum(np.log(np.arange(n_subjects)[:, None] + prior), axis=0)
    thinning = int(np.clip(n_subjects // 20, 1, max(_MAX_THINNING * 150 // n_subjects, 1)))
    draws = np.zeros((_CHAINS, _DRAWS_PER_CHAIN + _WARMUP_DRAWS, len(family_sizes)), dtype=np.int64)
    for chain in draws:
        assignments = (cumulative_prior_weights < rng.random((n_subjects, 1)) * cumulative_prior_weights[:, -1:]).sum(
            axis=1
        )
        counts = np.bincount(assignments, minlength=n_variants)
        for block in np.array_split(chain, max(len(chain) * thinning * n_subjects // 500_000, 1)):
            uniforms = rng.random((len(block), thinning, n_subjects + 2))
            scratch = np.empty(n_variants, dtype=np.int64), np.empty(n_variants)
            _run_chain(
                likelihood,
                log_likelihood,
                cumulative_prior_weights,
                log_rising,
                families,
                uniforms,
                assignments,
                counts,
                *scratch,
                block,
            )
    return draws[:, _WARMUP_DRAWS:].reshape(-1, len(family_sizes))


@kernel
def _run_chain(
    likelihood: Array,
    log_likelihood: Array,
    cumulative_prior_weights: Array,
    log_rising: Array,
    families: Array,
    uniforms: Array,
    assignments: Array,
    counts: Array,
    occupied: Array,
    weights: Array,
    out: Array,
) -> None:
    """Advance the chain state `assignments` and `counts` in place, and write each draw's family counts to `out`."""
    n_subjects = len(assignments)
    for draw in range(len(out)):
        for sweep in range(uniforms.shape[1]):
            _resample_subjects(
                likelihood, cumulative_prior_weights, uniforms[draw, sweep], assignments, counts, occupied
            )
        variant = assignments[int(uniforms[draw, 0, n_subjects] * n_subjects)]
        _relabel_cluster(
            log_likelihood, log_rising, variant, uniforms[draw, 0, n_subjects + 1], assignments, counts, weights
        )
        for subject in range(n_subjects):
            out[draw, families[assignments[subject]]] += 1


@step
def _resample_subjects(
    likelihood: Array,
    cumulative_prior_weights: Array,
    uniforms: Array,
    assignments: Array,
    counts: Array,
    occupied: Array,
) -> None:
    """Redraw each subject's variant, with weight (count of other subjects + prior count) * likelihood."""
    n_occupied = 0
    for variant in range(len(counts)):
        if counts[variant]:
            occupied[n_occupied] = variant
            n_occupied += 1
    for subject in range(len(assignments)):
        counts[assignments[subject]] -= 1
        occupied_weight = 0.0
        for index in range(n_occupied):
            occupied_weight += counts[occupied[index]] * likelihood[subject, occupied[index]]
        remainder = uniforms[subject] * (occupied_weight + cumulative_prior_weights[subject, -1])
        if remainder < occupied_weight:
            for index in range(n_occupied):
                chosen = occupied[index]
                remainder -= counts[chosen] * likelihood[subject, chosen]
                if remainder < 0:
                    break
        else:
            chosen = 0
            high = len(counts) - 1
            while chosen < high:
                middle = (chosen + high) // 2
                if cumulative_prior_weights[subject, middle] > remainder - occupied_weight:
                    high = middle
                else:
                    chosen = middle + 1
            index = 0
            while index < n_occupied and occupied[index] != chosen:
                index += 1
            occupied[index] = chosen
            n_occupied = max(n_occupied, index + 1)
        assignments[subject] = chosen
        counts[chosen] += 1


@step
def _relabel_cluster(
    log_likelihood: Array,
    log_rising: Array,
    variant: int,
    uniform: float,
    assignments: Array,
    counts: Array,
    weights: Array,
) -> None:
    """Jointly redraw the variant of all subjects assigned to `variant`, among the variants with no other subject.

    Single-subject updates rarely make this move, because the prior count of an empty variant is small.
    """
    size = counts[variant]
    max_log_weight = -math.inf
    total = 0.0
    counts[variant] = 0
    for candidate in range(len(counts)):
        weights[candidate] = -math.inf if counts[candidate] else log_rising[size - 1, candidate]
    for subject in range(len(assignments)):
        if assignments[subject] == variant:
            for candidate in range(len(counts)):
                weights[candidate] += log_likelihood[subject, candidate]
    for candidate in range(len(counts)):
        max_log_weight = max(max_log_weight, weights[candidate])
    for candidate in range(len(counts)):
        if weights[candidate] > max_log_weight - 30:
            total += math.exp(weights[candidate] - max_log_weight)
        weights[candidate] = total
    chosen = 0
    while weights[chosen] <= uniform * total and weights[chosen] < total:
        chosen += 1
    counts[chosen] = size
    for subject in range(len(assignments)):
        if assignments[subject] == variant:
            assignments[subject] = chosen
