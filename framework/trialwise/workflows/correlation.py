"""Correlations between the parameters of several fits, under one Gaussian over all of a subject's parameters.

Each subject's likelihood on each task is first reduced to a Gaussian site, which gives the same posterior mean and
covariance under that task's own group prior. Sampling all tasks together would take far more draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from trialwise.core.group_tables import build_correlation_columns
from trialwise.core.level_sites import approximate_many_levels
from trialwise.core.study_cohort import StudyCohort
from trialwise.core.subject_bounds import wrap_for_fitting
from trialwise.discovery.registry import Registry
from trialwise.inference.design import Design
from trialwise.inference.hierarchical.cohort import Cohort
from trialwise.inference.hierarchical.estimator import HierarchicalEstimator
from trialwise.inference.hierarchical.gaussian_mode import GaussianMode, find_gaussian_mode
from trialwise.inference.hierarchical.group_fit import HierarchicalProblem
from trialwise.inference.hierarchical.hyperparameters import HyperparameterModel
from trialwise.inference.hierarchical.uncertainty import estimate_correlations
from trialwise.inference.hierarchical.unit_sites import Gaussians, Sites, fit_sites
from trialwise.inference.unit_design import build_session_design
from trialwise.parallel.executor import thread_map
from trialwise.util.arrays import Array, Likelihood
from trialwise.util.errors import InputError
from trialwise.util.hashing import derive_seed
from trialwise.util.text import normalise_id
from trialwise.workflows.results import Results

_MIN_SHARED_SUBJECTS = 5
_MIN_RANDOM_PROPORTION = 0.05
_SITE_ESS = 600
_SITE_POINTS = 1024
_MAX_DRAWS = 20_000
_NOT_CONVERGED = "a search for the posterior mode did not converge"


@dataclass(frozen=True)
class CorrelatedFit:
    """One model of one fit, with one vector for each subject who has data."""

    label: str
    study: StudyCohort
    ids: list[str]
    """Of the subjects of `study.problem`."""
    random_proportions: Array
    """For each stratum."""

    @classmethod
    def build(cls, label: str, results: Results, model_name: str, registry: Registry) -> CorrelatedFit:
        dataset = results.dataset(registry)
        subjects = dataset.subjects
        [model] = results.model_objects([model_name], registry, dataset)
        model = wrap_for_fitting(subjects[0].extend_model(model, with_coefficients=True))
        questions = results.fitter(registry).questions
        if questions.by_unit:
            design = build_session_design(questions, model.parameters, subjects, by_unit=False, is_checked=False)
        else:
            design = Design.of(questions, model.parameters, subjects)
        has_class = results.manifest.settings.get("random_responders", True)
        study = StudyCohort.build(model, subjects, design, has_class, thread_map)
        ids = [subject.id for subject in subjects if subject.n_observations]
        return cls(label, study, ids, _get_random_proportions(results, model_name, design))

    @property
    def design(self) -> Design:
        return self.study.problem.design

    def fit_sites(self, seed: int) -> tuple[Sites, bool]:
        """Return each subject's site, and whether the search for the task's own group prior converged."""
        cohort, design, log_chance = approximate_many_levels(self.study, seed).get_complete_problem()
        if log_chance is not None:
            proportions = self.random_proportions[design.strata]
            likelihoods = list(map(_add_random_class, cohort.likelihoods, log_chance, proportions, strict=True))
            cohort = Cohort(likelihoods, cohort.transform, bool(cohort.uses_single.all()), cohort.map_function)
        estimator = HierarchicalEstimator(max_draws=_MAX_DRAWS, purpose="screening")
        search = estimator.find_best_mode(HierarchicalProblem(cohort, design), seed)
        proposal = search.sampler.proposal
        cavities = Gaussians(proposal.prior_means, proposal.prior_precisions)
        draws = search.sampler.sample(_SITE_ESS, _MAX_DRAWS, None, _SITE_POINTS, _SITE_ESS / 4)
        sites = fit_sites(draws.points, draws.log_likelihoods, draws.ess, cavities)
        prior_precision = np.diag([parameter.sd**-2.0 for parameter in design.parameters])
        return sites.make_concave(cavities, prior_precision), search.converged


def _get_random_proportions(results: Results, model_name: str, design: Design) -> Array:
    """Return the proportion of random responders in each stratum of `design`.

    It has a minimum, because a fit may absorb a few of them in a wide prior, and they would then make a correlation.
    """
    fitted = {}
    if "random_responders" in results.tables:
        fitted = results.rows("random_responders", model_name).set_index("stratum")["proportion"]
    return np.maximum([fitted.get(label or "all", 0) for label in design.stratum_labels], _MIN_RANDOM_PROPORTION)


def _add_random_class(likelihood: Likelihood, log_chance: float, proportion: float) -> Likelihood:
    def compute_mixture(vectors: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return np.logaddexp(likelihood(vectors) + np.log1p(-proportion), log_chance + np.log(proportion))

    return compute_mixture


def count_shared_subjects(first: CorrelatedFit, second: CorrelatedFit) -> int:
    """Return how many subjects both fits have. Raise `InputError` if they are too few, or an id has two spellings."""
    shared = set(first.ids) & set(second.ids)
    unmatched = {normalise_id(id): id for id in first.ids if id not in shared}
    for id in second.ids:
        if id not in shared and normalise_id(id) in unmatched:
            raise InputError(
                f"A subject is {unmatched[normalise_id(id)]!r} in {first.label} and {id!r} in {second.label}. "
                "Subjects are matched by id, so use one spelling in both."
            )
    if len(shared) < _MIN_SHARED_SUBJECTS:
        raise InputError(
            f"{first.label} and {second.label} share {len(shared)} subject ids, and a correlation needs at least "
            f"{_MIN_SHARED_SUBJECTS}."
        )
    return len(shared)


def _find_joint_mode(fits: Sequence[CorrelatedFit], sites: Sequence[Sites]) -> GaussianMode:
    """Fit a group prior in which all entries correlate. A subject's rows are zero for a fit that lacks them."""
    ids = pd.Index(dict.fromkeys(id for fit in fits for id in fit.ids))

    def join_blocks(blocks: Sequence[Array]) -> Array:
        padded = [np.zeros((len(ids), *block.shape[1:])) for block in blocks]
        for fit, block, rows in zip(fits, blocks, padded, strict=True):
            rows[ids.get_indexer(fit.ids)] = block
        return block_diag(*padded)

    designs = [fit.design for fit in fits]
    offsets = np.cumsum([0, *(len(design.levels) for design in designs)])
    design = Design(
        join_blocks([design.matrix for design in designs]),
        sum((design.parameters for design in designs), ()),
        sum((design.levels for design in designs), ()),
        np.zeros(offsets[-1], dtype=np.int64),
        np.concatenate([design.owners + offset for design, offset in zip(designs, offsets[:-1], strict=True)]),
        sum((design.terms for design in designs), ()),
        block_diag(*(design.term_loadings for design in designs)),
    )
    shifts = join_blocks([part.shifts[..., None] for part in sites]).sum(axis=2)
    precisions = join_blocks([part.precisions for part in sites])
    sd_scales = np.array([parameter.sd * parameter.sd_scale for parameter in design.parameters])
    return find_gaussian_mode(HyperparameterModel(design, sd_scales, has_uniform_partials=True), shifts, precisions)


def estimate_shared_differences(fits: Sequence[CorrelatedFit], seed: int) -> pd.DataFrame:
    """Return a row for each pair of parameters of different `fits`. It has a column `problems` if there are any."""
    sites, converged = zip(*(fit.fit_sites(derive_seed(seed, index)) for index, fit in enumerate(fits)), strict=True)
    mode = _find_joint_mode(fits, sites)
    design = mode.model.design
    first, second = mode.model.moves.pairs
    fit_labels = np.array([fit.label for fit in fits for _ in fit.design.levels])
    entry_labels = np.array(list(map(design.label, range(len(design.levels)))))
    is_inert = np.concatenate([fit.study.is_inert for fit in fits])
    columns = build_correlation_columns(estimate_correlations(mode), is_inert[first] | is_inert[second])
    labels = {
        "fit": fit_labels[first],
        "parameter": entry_labels[first],
        "other_fit": fit_labels[second],
        "other": entry_labels[second],
    }
    table = pd.DataFrame(labels | columns).drop(columns="se").query("fit != other_fit").reset_index(drop=True)
    return table if mode.converged and all(converged) else table.assign(problems=_NOT_CONVERGED)
