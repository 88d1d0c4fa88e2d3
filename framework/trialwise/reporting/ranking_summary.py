"""Describe a model ranking and MCMC convergence in sentences."""

import numpy as np
import pandas as pd

from trialwise.core.comparator import IBIC_COLUMNS, RankingColumns, get_ranking_columns, scored_models, subject_scores
from trialwise.core.problems import NOT_LEARNING
from trialwise.inference.diagnostics import FEW_DRAWS, MAX_RHAT
from trialwise.util.errors import format_count, short_list
from trialwise.util.text import as_text
from trialwise.workflows.results import Results

# The minimum gap in log units for each evidence label: Bayes factors of about 150, 20 and 3.
_MIN_STRONG_GAP = 3
_EVIDENCE_LABELS = ((5, "very strong"), (_MIN_STRONG_GAP, "strong"), (1, "modest"))


def summarise_ranking(results: Results, random_effects: pd.DataFrame | None = None) -> list[str]:
    """Return the report's opening sentences. If `results` has a baseline model, the comparison with it comes first."""
    if not len(results.models):
        return [f"What the data of {format_count(results.n_subjects, 'subject')} show, with no model."]
    ranking = describe_ranking(results.models, results.n_subjects, random_effects, results.evidence)
    learning = describe_baseline_comparison(results)
    has_baseline = any(entry.baseline for entry in results.manifest.models.values())
    learning += describe_group_leads(results)
    return [*learning, *ranking] if has_baseline else [*ranking, *learning]


def _describe_chance_comparison(best: pd.Series, columns: RankingColumns, log_chance: float) -> list[str]:
    """State whether the model row `best` clearly beats `log_chance`, the log likelihood of random choice."""
    gap = best[columns.value] - log_chance
    if gap < max(_MIN_STRONG_GAP, 3 * best[columns.error]):
        return ["The best model does not beat random choice clearly, so this fit gives no evidence of learning."]
    return [f"The best model beats random choice by {gap:.1f} log units."]


def describe_baseline_comparison(results: Results) -> list[str]:
    """State whether a learning model in `results` beats the baseline model or, without one, random choice.

    A model that is flagged as not learning in more than half of the subjects does not count as a learning model.
    """
    scored = scored_models(results.models)
    columns = get_ranking_columns(scored)
    is_baseline = scored["model"].map(lambda name: results.manifest.models[name].baseline).astype(bool)
    if len(scored) and not is_baseline.any() and (chance := results.manifest.data.log_chance) is not None:
        return _describe_chance_comparison(scored.iloc[0], columns, chance)
    if is_baseline.all() or not is_baseline.any():
        return []
    baseline = scored[is_baseline].iloc[0]
    candidates = scored[~is_baseline]
    flags = results.problems[results.problems["kind"] == NOT_LEARNING.kind]
    flagged_counts = flags.groupby("model")["subject"].nunique()
    non_learners = flagged_counts.index[flagged_counts > results.n_subjects / 2]
    learners = candidates[~candidates["model"].isin(non_learners)]
    baseline_label = f"{baseline['model']}, the model that does not learn"
    if len(learners):
        best = learners.iloc[0]
        gap = best[columns.value] - baseline[columns.value]
        if gap >= max(_MIN_STRONG_GAP, 3 * best[columns.error]):
            chance = results.manifest.data.log_chance
            if chance is not None and best[columns.value] - chance < _MIN_STRONG_GAP:
                return ["No learner clearly beats random choice, so this fit gives no evidence of learning."]
            return [f"A learner beats {baseline_label}: {best['model']}, by {gap:.1f} log units."]
        if gap > 0:
            return [f"No learner clearly beats {baseline_label}: {best['model']} leads it by only {gap:.1f} log units."]
    sentences = [f"No learner beats {baseline_label}, so this fit gives no evidence of learning."]
    sentences += _describe_missing_terms(results, baseline["model"], candidates["model"].iloc[0])
    if candidates[columns.value].iloc[0] > baseline[columns.value]:
        sentences.append(
            f"{candidates['model'].iloc[0]} scores higher, but in most subjects its fit is not one of learning."
        )
    return sentences


def _describe_missing_terms(results: Results, baseline: str, learner: str) -> list[str]:
    """State which nuisance terms of `baseline` were not tried on `learner`, which could lose by them alone."""
    records = results.manifest.models
    missing = [name for name in records[baseline].parameters if name not in records[learner].parameters]
    if records[learner].search or not (records[baseline].search and missing):
        return []
    return [
        f"{learner} was fitted without {short_list(missing, 8)}. A default fit also tries such terms on the learners."
    ]


def describe_group_leads(results: Results) -> list[str]:
    """State the best learner's lead over the baseline in each group, so that a group with no learning shows as one."""
    data = results.manifest.data
    scored = scored_models(results.models)
    is_baseline = scored["model"].map(lambda name: results.manifest.models[name].baseline).astype(bool)
    if not data.group or is_baseline.all() or not is_baseline.any():
        return []
    learner = scored["model"][~is_baseline].iloc[0]
    baseline = scored["model"][is_baseline].iloc[0]
    scores = subject_scores(scored, results.evidence)
    leads = scores.loc[learner] - scores.loc[baseline]
    groups = leads.groupby({id: as_text(row[data.group]) for id, row in data.covariates.items()})
    parts = [
        f"{group}, {values.sum():.1f} (ahead in {(values > 0).sum()} of {len(values)} subjects)"
        for group, values in groups
    ]
    return [f"By {data.group}, the lead of {learner} over {baseline} is: {'; '.join(parts)}."]


def describe_ranking(
    models: pd.DataFrame,
    n_subjects: int,
    random_effects: pd.DataFrame | None = None,
    evidence: pd.DataFrame | None = None,
) -> list[str]:
    """State which of `models` won, by how much and how reliably. `random_effects` is the `bms` table by family."""
    scored = scored_models(models)
    if not len(scored):
        return ["No model could be fitted."]
    columns = get_ranking_columns(scored)
    best = scored.iloc[0]
    sentences = [f"{best['model']} is the only model with a score, so there is nothing to compare it with."]
    if len(scored) > 1:
        second = scored.iloc[1]
        sentences = _describe_lead(best, second, columns, len(scored), n_subjects)
        if evidence is not None and n_subjects > 1:
            sentences += _describe_sampling_error(subject_scores(scored[:2], evidence).loc[scored["model"][:2]])
        other_families = scored[scored["family"] != best["family"]]
        if len(other_families) and second["family"] == best["family"]:
            runner_up = other_families.iloc[0]
            family_gap = best[columns.value] - runner_up[columns.value]
            sentences.append(f"The nearest other family, {runner_up['family']}, is {family_gap:.1f} log units behind.")
    if random_effects is not None:
        top_family = random_effects.iloc[0]
        conclusion = (
            "is the most common"
            if top_family["protected_exceedance"] >= 0.95
            else "leads, but is not clearly the most common"
        )
        sentences.append(
            f"If subjects may differ in their model, the family {top_family['family']} {conclusion}: an estimated "
            f"{top_family['frequency']:.0%} of subjects, with a protected exceedance probability of "
            f"{top_family['protected_exceedance']:.2f}."
        )
    if not scored["converged"][:2].all():
        sentences.append(
            f"The {'second' if best['converged'] else 'leading'} fit did not converge, so treat this with caution."
        )
    if len(scored) < len(models):
        sentences.append(f"{format_count(len(models) - len(scored), 'model')} failed and could not be ranked.")
    return sentences


def _describe_sampling_error(scores: pd.DataFrame) -> list[str]:
    """State the between-subject sampling error of the gap between the two rows of `scores` (models, subjects)."""
    leads = scores.iloc[0] - scores.iloc[1]
    if len(leads) < 2:
        return []
    error = leads.sem() * len(leads)
    caveat = ", so another sample of subjects could reverse the order" if leads.sum() < 2 * error else ""
    return [
        f"It is ahead in {(leads > 0).sum()} of {len(leads)} subjects, and the lead's sampling error is "
        f"{error:.1f}{caveat}."
    ]


def _describe_lead(
    best: pd.Series, second: pd.Series, columns: RankingColumns, n_models: int, n_subjects: int
) -> list[str]:
    """State the gap in `columns` between the model rows `best` and `second`, and its strength as evidence."""
    gap = best[columns.value] - second[columns.value]
    error = np.hypot(best[columns.error], second[columns.error])
    if any(row.get("least_ess", np.inf) < FEW_DRAWS for row in (best, second)):
        return [
            f"{best['model']} is ahead, but the ranking is provisional.",
            f"It leads {second['model']} by {gap:.1f} log units. The evidence rests on too few effective draws to "
            "be precise, and another seed may give a very different gap.",
        ]
    unit = "log units of the iBIC score" if columns == IBIC_COLUMNS else "log units"
    lead = f"by {gap:.1f} {unit}" + (f" (Monte Carlo error {error:.2f})" if np.isfinite(error) else "")
    strength = next((label for min_gap, label in _EVIDENCE_LABELS if gap >= min_gap and not gap < 3 * error), None)
    if strength is None:
        return [
            f"No single model wins: {best['model']} and {second['model']} are too close to call.",
            f"The first leads {lead}.",
        ]
    proviso = " among these models" + (", if all subjects follow the same one" if n_subjects > 1 else "")
    return [
        f"{best['model']} is the best of {n_models} models.",
        f"It leads {second['model']} {lead}, which is {strength} evidence{proviso}.",
    ]


def describe_convergence(results: Results, model: str) -> str:
    """State whether the MCMC chains of `model` in `results` converged, with their R-hat and effective sample size."""
    rows = results.posterior[results.posterior["model"] == model]
    record = results.manifest.posterior[model]
    chains, draws = record.draws
    target_ess = record.settings["ess"]
    min_ess = rows[["ess_bulk", "ess_tail"]].min(axis=None, skipna=False)
    diagnostics = (
        f"the largest R-hat is {rows['rhat'].max(skipna=False):.3f}, and the least effective size {min_ess:.0f}"
    )
    if rows["converged"].all():
        return f"The {chains} chains of {model} converged, with {draws:,} draws kept from each: {diagnostics}."
    unconverged = short_list((rows["quantity"] + " of " + rows["parameter"])[~rows["converged"]])
    return (
        f"The chains of {model} did NOT converge: {diagnostics}, where under {MAX_RHAT} and {target_ess} are needed. "
        f"Do not report this posterior. These fell short: {unconverged}. "
        "Raise max_draws, or simplify the model."
    )
