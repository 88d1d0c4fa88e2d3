"""Build the report template's variables from a result directory."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from trialwise.analyses.analysis import Analysis
from trialwise.analyses.predictive_checks import CHECKS
from trialwise.comparators.bms import BMS
from trialwise.comparators.fixed_effects import select_default_comparator
from trialwise.core.comparator import IBIC_COLUMNS, Comparator, Fits, get_ranking_columns, scored_models
from trialwise.core.task_spec import HeldOutMeasure
from trialwise.reporting import significance_summary
from trialwise.reporting.effect_summary import EffectSummary
from trialwise.reporting.problem_summary import format_best_model_notes, summarise_problems
from trialwise.reporting.ranking_summary import describe_convergence, summarise_ranking
from trialwise.reporting.term_labels import format_term
from trialwise.util.errors import format_count
from trialwise.workflows import posterior_sampling
from trialwise.workflows.results import Results

_HEADINGS = {
    "n_parameters": "parameters",
    "log_evidence_se": "MC error",
    "gap_se": "gap's MC error",
    "log_bayes_factor": "log Bayes factor",
    "natural_median": "median, on its own scale",
    "sd": "SD",
    "sd_lower": "SD lower",
    "sd_upper": "SD upper",
    "problems": "notes",
    "f": "F",
}
_GROUP_COLUMNS = ("parameter", "level", "mean", "se", "lower", "upper", "sd", "sd_lower", "sd_upper", "natural_median")


def build_report_context(
    results: Results,
    drawings: Mapping[str, bytes],
    analysed: Results,
    offered: Sequence[Analysis],
    held_out: HeldOutMeasure | None,
    effects: EffectSummary | None,
) -> dict[str, Any]:
    """Return the variables of the template `report.html` for `results`.

    `drawings` maps figure names to SVG bytes. `analysed` holds the analysis tables to show, and `offered` lists the
    task's analyses. `held_out` describes the task's held-out statistic, if it has one. `effects` are the main model's.
    """
    manifest = results.manifest
    models = results.models
    analyses = analysed.manifest.analyses
    tested_names = [name for name, record in analyses.items() if f"{name}-tests" in (record.tables or ())]
    scored = scored_models(models)
    tables: dict[str, pd.DataFrame] = {}
    by_family = None
    comparator = select_default_comparator(models)
    columns = get_ranking_columns(models)
    if model := results.main_model:
        fits = Fits(models, results.evidence, {name: entry.parameters for name, entry in manifest.models.items()})
        ranking = comparator.compare(fits, families=False)
        tables["models"] = ranking[
            ["model", "gap", "gap_se", columns.value, "log_evidence", "n_parameters", "converged"]
        ]
        comparator_tables = comparator.further(fits)
        tables["families"] = comparator_tables["families"][["family", "model", "gap"]].rename(
            columns={"model": "best variant"}
        )
        if scored["family"].nunique() > 1 and results.n_subjects > 1:
            by_family = BMS().compare(fits, families=True)
            frequencies = by_family[["family", "frequency", "protected_exceedance"]]
            tables["families"] = tables["families"].merge(frequencies, how="left")
        elif scored["family"].is_unique:  # It would repeat the table of models.
            del tables["families"]
        support = comparator_tables["parameters"]
        tables["support"] = support.loc[
            support["family"] == scored["family"].iloc[0], ["parameter", "log_bayes_factor", "probability"]
        ]
        tables |= _select_estimate_tables(results, model)
        if "families" in tables:  # The long names go last, where a phone can scroll to them.
            tables["families"] = tables["families"][[*tables["families"].columns.drop("best variant"), "best variant"]]
    problems = summarise_problems(results)
    tables["attention"] = problems.loc[:, problems.ne("").any()]
    extra_tables = results.select_further_tables(model) if model else {}
    if effects and len(effects.effects):
        extra_tables["effects"] = effects.build_table()
        if len(conditions := effects.conditions):  # Other parameters are equal across conditions by assumption.
            extra_tables["conditions"] = conditions[conditions["parameter"].isin(effects.effects["parameter"])]
    paragraphs, references = _build_methods_section(results, [comparator] if by_family is None else [comparator, BMS()])
    return {
        "manifest": manifest,
        "size": f"{format_count(len(models), 'model')}, {format_count(results.n_subjects, 'subject')}",
        "best": scored.iloc[0] if len(scored) else None,
        "ranks_by_ibic": columns == IBIC_COLUMNS,
        "main_model": model,
        "paragraphs": list(filter(None, [effects and effects.describe(), summarise_ranking(results, by_family)])),
        "findings": _describe_findings(results, analysed, offered),
        "tables": {name: table.rename(columns=_format_heading) for name, table in tables.items() if len(table)},
        "further": {name: table.rename(columns=_format_heading) for name, table in extra_tables.items()},
        "notes": format_best_model_notes(results),
        "posteriors": _summarise_posteriors(results),
        "held_out": held_out,
        "units": results.units["unit"].nunique() > 1,
        "drawings": drawings,
        "analyses": analyses,
        "tests": {name: _format_test_table(analysed.analysis(f"{name}-tests")) for name in tested_names},
        "checks": {
            name: analysed.analysis(f"{name}-{CHECKS}")
            for name, record in analyses.items()
            if f"{name}-{CHECKS}" in (record.tables or ())
        },
        "methods": paragraphs,
        "references": references,
    }


def _describe_findings(results: Results, analysed: Results, analyses: Sequence[Analysis]) -> list[str]:
    """Return the sentences on predictive checks, reliability and group differences that follow the ranking."""
    sentences = []
    if model := results.main_model:
        sentences += significance_summary.describe_predictive_checks(analysed, model, analyses)
        sentences += significance_summary.describe_reliability(results, model)
    return sentences + significance_summary.describe_group_differences(analysed)


def _summarise_posteriors(results: Results) -> dict[str, tuple[str, pd.DataFrame]]:
    """Return the convergence sentence and the posterior table of each sampled model in `results`, best first."""
    if not results.manifest.posterior:
        return {}
    summaries = {}
    for model, rows in results.posterior.groupby("model", sort=False):
        rows = rows.loc[:, "parameter":"converged"].round({"ess_bulk": 0, "ess_tail": 0})
        rows = rows.assign(rhat=rows["rhat"].map("{:.3f}".format)).astype({"ess_bulk": "Int64", "ess_tail": "Int64"})
        terms = EffectSummary(results, model).terms
        rows["quantity"] = [format_term(terms[name]) if name in terms else name for name in rows["quantity"]]
        headings = {"rhat": "R-hat", "ess_bulk": "bulk ESS", "ess_tail": "tail ESS", "estimate": "mean", "sd": "SD"}
        summaries[model] = describe_convergence(results, model), rows.loc[:, rows.ne("").any()].rename(columns=headings)
    return summaries


def _format_test_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return the test results in `table` with display headings, and without constant label columns."""
    constant_columns = [name for name in table.loc[:, :"outcome"] if table[name].nunique() < 2]
    hidden_columns = [*constant_columns, "n_times", "definition"]  # The caption has the definitions.
    table = table.assign(term=table["term"].str.replace(":", " \N{MULTIPLICATION SIGN} "))
    return table.drop(columns=hidden_columns, errors="ignore").rename(columns=_format_heading)


def _format_heading(name: str) -> str:
    return _HEADINGS.get(name, name.replace("_", " "))


def _select_estimate_tables(results: Results, model: str) -> dict[str, pd.DataFrame]:
    """Return the group-level and subject-level estimates of `model`, with only the columns that the report shows."""
    group = results.rows("group", model)
    estimates = results.rows("parameters", model)
    problem_columns = ["problems"] if "problems" in group and group["problems"].any() else []
    group = group.filter([*_GROUP_COLUMNS, *problem_columns])
    unused = ["problems"] if estimates["unit"].nunique() > 1 else ["problems", "unit"]
    return {"group": group, "estimates": estimates.drop(columns=unused, errors="ignore")}


def _build_methods_section(results: Results, comparators: Sequence[Comparator]) -> tuple[list[str], list[str]]:
    """Return the methods paragraphs and sorted references for `results` and the `comparators` used."""
    manifest = results.manifest
    software = f"All of this used trialwise {manifest.versions['trialwise']} with the seed {manifest.seed}."
    if not manifest.models:
        return [software], []
    families = Counter(entry.family for entry in manifest.models.values())
    family_list = ", ".join(name if size == 1 else f"{name} ({size} variants)" for name, size in families.items())
    accounts: list[dict[str, Any]] = [
        manifest.methods.task,
        {"text": f"We fitted {format_count(len(manifest.models), 'model')}: {family_list}.", "references": []},
        *manifest.methods.models,
        *filter(None, [manifest.methods.fitter]),
        *(comparator.account() for comparator in comparators),
    ]
    if manifest.posterior:
        quantities = set(results.posterior["quantity"])
        accounts.append(posterior_sampling.describe_method(next(iter(manifest.posterior.values())), quantities))
    text = [account["text"] for account in accounts if account["text"]]
    return [*text, software], sorted({reference for account in accounts for reference in account["references"]})
