"""From a fitted group prior to the tables and problems of a `Fit`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, product
from typing import Any

import numpy as np
from scipy.special import expit

from trialwise.core.fitter import Fit, parameter_rows, unit_rows
from trialwise.core.parameters import to_natural
from trialwise.core.problems import IMPRECISE_EVIDENCE, UNDEFINED_LIKELIHOOD, Problem, failure
from trialwise.core.study_cohort import StudyCohort
from trialwise.core.subject_bounds import to_median_bounds
from trialwise.inference.hierarchical.group_fit import Z95, GroupFit, TEstimates
from trialwise.inference.hierarchical.group_prior import eigh_by_block
from trialwise.inference.hierarchical.louis import Moves
from trialwise.util.arrays import Array, Columns, from_rows, stack
from trialwise.util.errors import short_list

GROUP_TABLE_TITLES = {
    "conditions": "Medians by group and condition, on each parameter's own scale",
    "effects": "Effects, on the unconstrained scale",
    "reliability": "Correlations across levels",
    "random_responders": "Proportion of random responders",
}

CONDITION_VALUES = ("natural_median", "lower", "upper")

_MIN_CORRELATION_EIGENVALUE = 0.05
_NOT_CONVERGED = Problem(
    "EM did not converge",
    "warning",
    "The evidence is that of the last prior. Lower evidence_error or, with refine=false, raise max_iterations.",
)
_FLAT_RIDGE = Problem(
    "the group's values lie on a flat ridge",
    "note",
    "The information is not positive definite, so some errors rest on the priors. Take intervals from `sample`.",
)
_ONE_SUBJECT = Problem("one subject cannot determine a group prior", "warning", "Add subjects, or use a fixed prior.")
_AT_BOUNDARY = Problem("the correlations are at a boundary", "warning", "Read their intervals, not their estimates.")
_NO_TRIAL = Problem("no usable trial", "warning", "These subjects' evidence is 0, and their estimates are the prior's.")
_NO_EFFECT = Problem("no effect", "note", "It does not change the likelihood, and still counts in the iBIC penalty.")
_BARELY_CONSTRAINED = Problem("barely constrained", "note", "No subject's data say much about it.")
_SD_MAY_BE_ZERO = Problem(
    "individual differences are not established",
    "note",
    "The data allow any SD from 0 to sd_upper. Do not correlate the subjects' estimates with anything.",
)
_RANDOM_RESPONDER = Problem(
    "probably a random responder",
    "note",
    "These subjects count little toward the group's values. Their own estimates assume that they follow the model.",
)


def build_group_fit(study: StudyCohort, fit: GroupFit, allowed_error: float, seed: int) -> Fit:
    """Tabulate a hierarchical fit.

    Args:
        study: The subjects and the model.
        fit: The fit of `study.problem`.
        allowed_error: A subject whose log evidence has a larger standard error is flagged.
        seed: The fit's seed.

    Returns:
        The fit, with a row for every subject of `study`.
    """
    design = study.design
    posteriors = fit.posteriors
    is_fitted = ~np.isin(np.arange(len(study.subjects)), list(study.failures))
    # A subject with no data has an evidence of 0 and the group prior as posterior. A failed subject has NaN.
    defaults = np.array([np.nan if study.failures.get(index) else 0.0 for index in range(len(is_fitted))])

    def expand_rows(values: Array, default: Any) -> Array:
        expanded = np.array(np.broadcast_to(default, (len(is_fitted), *values.shape[1:])), dtype=values.dtype)
        expanded[is_fitted] = values
        return expanded

    is_precise = expand_rows(posteriors.errors <= allowed_error, defaults == 0)
    evidence: Columns = {
        "subject": [subject.id for subject in study.subjects],
        "log_evidence": expand_rows(posteriors.log_evidence, defaults),
        "log_evidence_se": expand_rows(posteriors.errors, defaults),
        "ess": expand_rows(posteriors.ess, np.nan),
        "converged": is_precise,
        **{
            name: expand_rows(values, defaults == 0 if values.dtype == bool else defaults)
            for name, values in fit.evidence_columns.items()
        },
    }
    if fit.random_logits:  # Without data, a subject is random with the probability of their stratum.
        evidence["p_random"][~is_fitted] += expit(fit.random_logits.values)[design.strata[~is_fitted]]
    means = design.matrix @ fit.prior.effects + defaults[:, None]
    prior_intervals = means[:, None] + np.outer([-Z95, Z95], np.sqrt(np.diag(fit.prior.covariance)))
    estimates = to_natural(design.parameters, expand_rows(fit.estimates, means))
    intervals = to_natural(design.parameters, expand_rows(fit.intervals, prior_intervals))
    rows = [
        (subject, design.by_record(subject, estimate), design.by_record(subject, interval))
        for subject, estimate, interval in zip(study.subjects, estimates, intervals, strict=True)
    ]
    for index, by_unit in zip(np.flatnonzero(is_fitted).tolist(), fit.unit_estimates or (), strict=False):
        natural = to_natural(design.parameters, by_unit)
        rows[index] = (study.subjects[index], np.ascontiguousarray(natural[:, 0]), natural[:, 1:])
    n_sds = len(design.parameters) * (2 if fit.unit_estimates else 1)
    tables = {
        "evidence": evidence,
        "parameters": stack(parameter_rows(study.model, *row) for row in rows),
        "units": stack(
            unit_rows(study.model, s, vectors, seed) for s, vectors, _ in rows if not np.isnan(vectors[0, 0])
        ),
        "group": _build_group_table(study, fit),
        "conditions": _build_condition_table(study, fit.conditions),
        "effects": build_effects_table(study, fit.coefficients),
        **_build_correlation_tables(study, fit.correlations),
        "random_responders": _build_responder_table(design.stratum_labels, fit.random_logits),
    }
    subject_flags = {
        UNDEFINED_LIKELIHOOD: expand_rows(posteriors.is_partly_undefined, False),
        IMPRECISE_EVIDENCE: is_fitted & ~is_precise,
        _RANDOM_RESPONDER: evidence.get("p_random", defaults) > 0.5,
    }
    ids = np.array(evidence["subject"], dtype=object)
    problems = [(failure(cause) if cause else _NO_TRIAL).about(ids[index]) for index, cause in study.failures.items()]
    problems += [problem.about(id) for problem, is_flagged in subject_flags.items() for id in ids[is_flagged]]
    n_logits = len(fit.random_logits.values) if fit.random_logits else 0
    return Fit(
        {name: table for name, table in tables.items() if table},
        n_hyperparameters=len(design.terms) + n_sds + len(fit.correlations.values) + n_logits,
        converged=fit.converged,
        problems=[*problems, *study.problems, *_iter_group_problems(study, fit)],
        details={"iterations": fit.iterations},
        further_error=fit.mode_error,
        log_marginal_likelihood=fit.log_marginal_likelihood,
        log_marginal_likelihood_se=fit.log_marginal_likelihood_se,
    )


def _iter_group_problems(study: StudyCohort, fit: GroupFit) -> Iterator[Problem]:
    sds = np.sqrt(np.diag(fit.prior.covariance))
    sd_lower = fit.group_columns.get("sd_lower", sds)
    names = np.array([parameter.name for parameter in study.design.parameters])
    may_be_zero = (sd_lower == 0) & ~study.is_inert
    flags = {
        _NO_EFFECT: study.is_inert,
        _SD_MAY_BE_ZERO: may_be_zero,
        _BARELY_CONSTRAINED: fit.is_unconstrained & ~may_be_zero & ~study.is_inert,
    }
    for name, (problem, is_flagged) in product(dict.fromkeys(names.tolist()), flags.items()):
        if levels := list(compress(study.design.levels, is_flagged & (names == name))):
            detail = "" if is_flagged[names == name].all() else f"only at {short_list(levels)}"
            yield replace(problem, parameter=name, detail=detail)
    eigenvalues = eigh_by_block(fit.prior.covariance / np.outer(sds, sds), study.design.blocks)[0]
    is_full = len(set(study.design.blocks)) < len(study.model.parameters)
    if is_full and eigenvalues.min() < _MIN_CORRELATION_EIGENVALUE:
        yield _AT_BOUNDARY
    if not fit.is_concave:
        yield _FLAT_RIDGE
    if not fit.converged:
        yield _NOT_CONVERGED
    if len(study.problem.cohort) == 1:
        yield _ONE_SUBJECT


def _build_group_table(study: StudyCohort, fit: GroupFit) -> Columns:
    design = study.design
    means = fit.means
    uncertainty = {"se": means.errors, "lower": means.values - means.margins, "upper": means.values + means.margins}
    return {
        "parameter": [parameter.name for parameter in design.parameters],
        **({"level": list(design.levels)} if any(design.levels) else {}),
        "mean": means.values,
        "sd": np.sqrt(np.diag(fit.prior.covariance)),
        "natural_median": to_natural(design.parameters, means.values),
        **{
            name: np.where(study.is_inert, np.nan, values) for name, values in (uncertainty | fit.group_columns).items()
        },
    }


def _build_condition_table(study: StudyCohort, means: TEstimates) -> Columns:
    """Return each parameter's median and its interval on the natural scale, for every combination of factors."""
    conditions = study.design.conditions
    if conditions is None:
        return {}
    parameters = conditions.parameters
    natural = to_natural(parameters, means.values + np.outer([0, -1, 1], means.margins))
    table = {
        "parameter": [parameter.name for parameter in parameters],
        **dict(zip(CONDITION_VALUES, to_median_bounds(parameters, study.subjects, natural), strict=True)),
    }
    return {name + "_" * (name in ("model", *table)): labels for name, labels in conditions.labels.items()} | table


def build_effects_table(study: StudyCohort, coefficients: TEstimates) -> Columns:
    """Tabulate each term's effect on its parameter, on the unconstrained scale and per unit of the term.

    Args:
        study: The subjects and the model.
        coefficients: Of its design's terms, per unit of each.

    Returns:
        The table `effects`, which is empty if the design has none.
    """
    design = study.design
    if not design.is_effect.any():
        return {}
    values, errors = np.where(study.is_inert[design.owners], np.nan, [coefficients.values, coefficients.errors])
    effects = TEstimates(values, errors, coefficients.degrees)
    table = {
        "parameter": np.array([design.parameters[owner].name for owner in design.owners], dtype=object),
        "covariate": np.array(design.terms, dtype=object),
        "estimate": effects.values,
        "se": effects.errors,
        "lower": effects.values - effects.margins,
        "upper": effects.values + effects.margins,
        "p": effects.p_values,
    }
    return {name: values[design.is_effect] for name, values in table.items()}


def build_correlation_columns(correlations: TEstimates, is_undefined: Array) -> Columns:
    """Return `correlation, se, lower, upper, p`, with the last three from Fisher's z. All are NaN if `is_undefined`."""
    values, errors, degrees = correlations
    fisher_z = TEstimates(np.arctanh(values), errors / (1 - values**2), np.maximum(degrees - 1, 1))
    lower, upper = np.tanh(fisher_z.values + np.outer([-1, 1], fisher_z.margins))
    columns = {"correlation": values, "se": errors, "lower": lower, "upper": upper, "p": fisher_z.p_values}
    return {name: np.where(is_undefined, np.nan, column) for name, column in columns.items()}


def _build_correlation_tables(study: StudyCohort, correlations: TEstimates) -> dict[str, Columns]:
    """Return `reliability` for one parameter at two levels, and `correlations` for two parameters."""
    design = study.design
    first, second = Moves(0, design.blocks).pairs
    columns = build_correlation_columns(correlations, study.is_inert[first] | study.is_inert[second])
    del columns["p"]
    rows: dict[str, list[dict[str, Any]]] = {"reliability": [], "correlations": []}
    for pair, (i, j) in enumerate(zip(first, second, strict=True)):
        numbers = {name: column[pair] for name, column in columns.items()}
        if design.parameters[i] is design.parameters[j]:
            labels = {"parameter": design.parameters[i].name, "level": design.levels[i], "other": design.levels[j]}
            rows["reliability"].append(labels | numbers)
        else:
            rows["correlations"].append({"parameter": design.label(i), "other": design.label(j)} | numbers)
    return {name: from_rows(table_rows) for name, table_rows in rows.items() if table_rows}


def _build_responder_table(strata: tuple[str, ...], logits: TEstimates | None) -> Columns:
    if logits is None:
        return {}
    return {
        "stratum": [stratum or "all" for stratum in strata],
        "proportion": expit(logits.values),
        "lower": expit(logits.values - Z95 * logits.errors),
        "upper": expit(logits.values + Z95 * logits.errors),
    }
