"""Sampling one fitted model's posterior, and the tables that summarise the draws."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise.core.episodes import iter_episodes
from trialwise.core.model import Model
from trialwise.core.parameters import to_natural
from trialwise.core.settings import Settings
from trialwise.core.subject import Subject
from trialwise.core.subject_bounds import to_median_bounds, to_subject_bounds, wrap_for_fitting
from trialwise.inference.design import Design
from trialwise.inference.diagnostics import MAX_RHAT, Diagnostics
from trialwise.inference.unit_design import UnitDesign
from trialwise.parallel.executor import thread_map
from trialwise.storage.manifest import PosteriorRecord
from trialwise.storage.posterior_draws import ModelDraws
from trialwise.util.arrays import Array
from trialwise.util.hashing import derive_seed

_CHAIN_BLOCK = 16
_MAX_CHAINS = 64
_ESS_PER_CHAIN = 40  # R-hat needs long chains however many there are, so more of them pay only for a large `ess`.


class SampleSettings(Settings):
    ess: int = Field(default=400, ge=50, description="The effective draws required for every group parameter.")
    max_draws: int = Field(default=20_000, ge=50, description="Each chain stops here, and is flagged if it fell short.")
    sd_scale: float | None = Field(
        default=None, gt=0, description="A group SD is half-normal with this times its parameter's prior SD. Usually 1."
    )


def compute_log_evidence(
    model: Model, subjects: Sequence[Subject], design: Design, draws: ModelDraws, record: PosteriorRecord
) -> Array:
    """Return the log likelihood by chain, draw and subject, with the subject's own parameters integrated out."""
    from trialwise.core.level_sites import approximate_many_levels
    from trialwise.core.study_cohort import StudyCohort
    from trialwise.inference.hierarchical.estimator import HierarchicalEstimator
    from trialwise.inference.hierarchical.mcmc import ChainSampler

    has_random_class = "proportion" in draws.labels[:, 0]
    settings = SampleSettings.pick(record.settings)
    study = StudyCohort.build(wrap_for_fitting(model), subjects, design, has_random_class, thread_map)
    problem = approximate_many_levels(study, record.seed).get_complete_problem()
    estimator = HierarchicalEstimator(sd_scale=settings.sd_scale)
    [search] = estimator.find_modes(problem, derive_seed(record.seed, model.name), has_random_class)
    vectors = draws.hyperparameters
    log_evidence = ChainSampler(search, _CHAIN_BLOCK).estimate_log_evidence(vectors.reshape(-1, vectors.shape[2]))
    return log_evidence.reshape(*vectors.shape[:2], len(subjects))


def sample_posterior(
    model: Model,
    subjects: Sequence[Subject],
    design: Design,
    has_random_class: bool,
    settings: SampleSettings,
    seed: int,
) -> ModelDraws:
    """Run the chains of `model` on `subjects`, who all have data and are the rows of `design`. This is one job."""
    from trialwise.core.level_sites import approximate_many_levels
    from trialwise.core.study_cohort import StudyCohort
    from trialwise.core.unit_cohort import build_nested_problem
    from trialwise.inference.hierarchical.estimator import HierarchicalEstimator
    from trialwise.inference.hierarchical.mcmc import ChainSampler, HyperparameterChains
    from trialwise.inference.hierarchical.nested_estimator import NestedEstimator
    from trialwise.inference.hierarchical.nested_mcmc import NestedChainSampler

    study = StudyCohort.build(wrap_for_fitting(model), subjects, design, has_random_class, thread_map)
    problem = approximate_many_levels(study, seed).get_complete_problem()
    chain_count = min(_CHAIN_BLOCK * math.ceil(settings.ess / _ESS_PER_CHAIN / _CHAIN_BLOCK), _MAX_CHAINS)
    sampler: HyperparameterChains
    if isinstance(design, UnitDesign):
        nested_search = NestedEstimator(sd_scale=settings.sd_scale).find_best_mode(build_nested_problem(study), seed)
        if not nested_search.converged:
            raise ArithmeticError("expectation propagation over the units did not converge")
        sampler = NestedChainSampler(nested_search, chain_count)
    else:
        [search] = HierarchicalEstimator(sd_scale=settings.sd_scale).find_modes(problem, seed, has_random_class)
        sampler = ChainSampler(search, chain_count)
    vectors, points = sampler.run(settings.ess, settings.max_draws)
    for row, subject in enumerate(subjects):
        natural = to_natural(design.parameters, points[:, :, row].astype(float))
        natural = to_subject_bounds(design.parameters, subject, natural, design.levels)
        last_draws = iter_episodes(model, subject, design.by_record(subject, natural[-1, -1]))
        if not all(bound_model.verify_likelihood(episode, draw) for bound_model, episode, draw in last_draws):
            return sample_posterior(model, subjects, design, has_random_class, settings, seed)
        points[:, :, row] = np.where(design.matrix[row].any(axis=1), natural, np.nan)
    labels = np.array(sampler.model.list_quantities())
    return ModelDraws(
        sampler.model.compute_quantities(vectors), labels, points, np.array([s.id for s in subjects]), vectors
    )


def build_group_table(draws: ModelDraws, design: Design, subjects: Sequence[Subject], ess: float) -> pd.DataFrame:
    """Return a row for each group quantity, on the unconstrained scale. A mean is also given on the natural scale."""
    kinds, names, levels, qualifiers = draws.labels.T
    values = draws.group.reshape(-1, len(kinds))
    diagnostics = Diagnostics.compute(draws.group)
    quantiles = np.quantile(values, [0.025, 0.5, 0.975], axis=0)
    natural = np.full(quantiles.shape, np.nan)
    means = to_natural(design.parameters, quantiles[:, kinds == "mean"])
    natural[:, kinds == "mean"] = to_median_bounds(design.parameters, subjects, means)
    table = {
        "parameter": names,
        "quantity": np.where(kinds == "effect", qualifiers, kinds),
        "level": levels,
        "other": np.where(kinds == "effect", "", qualifiers),
        "estimate": values.mean(axis=0),
        "sd": values.std(axis=0, ddof=1),
        "lower": quantiles[0],
        "upper": quantiles[2],
        **diagnostics._asdict(),
        "converged": diagnostics.compute_shortfalls(ess) < 1,
        "natural_median": natural[1],
        "natural_lower": natural[0],
        "natural_upper": natural[2],
    }
    return pd.DataFrame(table)


def build_subject_table(draws: ModelDraws) -> pd.DataFrame:
    """Return each subject's posterior medians and intervals, on the natural scale."""
    lower, median, upper = np.quantile(draws.subjects, [0.025, 0.5, 0.975], axis=(0, 1))
    rows, entries = np.nonzero(~np.isnan(median))
    labels = {"subject": draws.ids[rows], "level": draws.labels[entries, 2], "parameter": draws.labels[entries, 1]}
    numbers = {"estimate": median, "lower": lower, "upper": upper}
    return pd.DataFrame(labels | {name: values[rows, entries] for name, values in numbers.items()})


def describe_method(record: PosteriorRecord, quantities: Collection[str]) -> dict[str, Any]:
    """Return the text and references of the methods paragraph for `record`, which has these `quantities`."""
    details = " Each group's ln SD differed from the common one by N(0, 0.5²)." if "stratum_sd" in quantities else ""
    if "proportion" in quantities:
        details += " A class of subjects chose at random, with a Beta(1, 9) prior on its proportion in each group."
    if sd_scale := record.settings.get("sd_scale"):
        details += f" The half-normal priors had {sd_scale:g} times their parameters' prior SDs as scales."
    text = (
        f"The joint posterior was drawn by MCMC in {record.draws[0]} chains, with each parameter's default Gaussian "
        "prior on its group mean and effects, a half-normal prior on its group SD, and uniform priors on correlation "
        f"matrices.{details} The stopping rule was an R-hat under {MAX_RHAT} and {record.settings['ess']} effective "
        "draws in bulk and tail for every group parameter (Vehtari et al. 2021)."
    )
    return {
        "text": text,
        "references": ["Vehtari, Gelman, Simpson, Carpenter & Bürkner (2021). Bayesian Analysis 16(2), 667-718."],
    }
