"""Describe predictive checks, correlations and group differences in sentences."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtr

from trialwise.analyses.analysis import MEASURED, Analysis
from trialwise.analyses.predictive_checks import CHECKS, MIN_SUBJECTS
from trialwise.inference.design import Questions
from trialwise.storage.results import format_number
from trialwise.util.errors import format_count, short_list
from trialwise.workflows.results import Results

_TIME_COLUMNS = ("unit", "session", "epoch")


def apply_holm_correction(p: pd.Series) -> pd.Series:
    """Return the non-missing p values in `p` with Holm's correction, in ascending order and with their index."""
    ranked = p.dropna().sort_values()
    return (ranked * np.arange(len(ranked), 0, -1)).cummax().clip(upper=1)


def describe_predictive_checks(results: Results, model: str, analyses: Sequence[Analysis]) -> list[str]:
    """State whether `model` reproduces the measured values of each headline analysis."""
    matched: list[str] = []
    untested: list[str] = []
    mismatched = []
    for name, cells in _collect_tests(results, model, analyses).items():
        record = results.manifest.analyses[name]
        title = record.title[0].lower() + record.title[1:]
        significant = cells[cells["p"] < 0.05]
        if len(significant):
            worst = significant.loc[(significant[MEASURED] - significant[model]).abs().idxmax()]
            values = f"subjects give {worst[MEASURED]:.3g} and the model {worst[model]:.3g}"
            mismatched.append(f"{title} ({worst['label']}{': ' if worst['label'] else ''}{values})")
        else:
            (matched if cells["p"].notna().any() else untested).append(title)
    name = results.format_model_name(model)
    subject = name if name == model else name.capitalize()
    sentences = [f"{subject} does not reproduce {' or '.join(mismatched)}."] if mismatched else []
    if matched:
        sentences.append(f"{subject} does not differ reliably from the subjects in {' or '.join(matched)}.")
    if untested:
        sentences.append(f"There are too few subjects to test its account of {' or '.join(untested)}: see the figures.")
    return sentences


def _collect_tests(results: Results, model: str, analyses: Sequence[Analysis]) -> dict[str, pd.DataFrame]:
    """Return the cells of each headline analysis, as `_test_cells` does.

    One-step-ahead checks are used where an analysis has them, with Holm's correction over all of those analyses.
    """
    checks = {}
    simulation_tests = {}
    for analysis in (candidate for candidate in analyses if candidate.headline is not None):
        name = analysis.name
        record = results.manifest.analyses.get(name)
        if record is None or not record.tables:
            continue
        if f"{name}-{CHECKS}" in record.tables:
            table = results.analysis(f"{name}-{CHECKS}")
            if len(rows := table[table["model"] == model]):
                checks[name] = rows.rename(columns={"measure": "label", "measured": MEASURED, "predicted": model})
        elif {MEASURED, model} <= set((table := results.analysis(name)).get("source", ())):
            simulation_tests[name] = _test_cells(table, analysis, model)
    if checks:
        pooled = pd.concat(checks)
        pooled["p"] = apply_holm_correction(pooled["p"])
        checks = {name: pooled.loc[name] for name in checks}
    return checks | simulation_tests


def _test_cells(table: pd.DataFrame, analysis: Analysis, model: str) -> pd.DataFrame:
    """Return each cell's measured mean and mean under `model`, with the Holm-corrected p of a paired t test."""
    keys = [key for key in analysis.by if key not in ("source", *_TIME_COLUMNS)]
    prefixes = {key: "" if key == "measure" else f"{key} " for key in keys if table[key].nunique() > 1}
    labels = [prefix + table[key].astype(str) for key, prefix in prefixes.items()]
    label = labels[0] if labels else ""
    if len(labels) > 1:
        label = labels[0].str.cat(labels[1:], ", ")
    means = table.assign(label=label).groupby(["label", "subject", "source"])[analysis.values[0]].mean()
    pairs = means.unstack()[[MEASURED, model]].dropna()
    residuals = (pairs[MEASURED] - pairs[model]).groupby("label")
    n = residuals.count().where(lambda sizes: sizes >= MIN_SUBJECTS)
    t_statistics = residuals.mean() / residuals.sem()
    p = 2 * stdtr(n - 1, -t_statistics.abs())
    return pairs.groupby("label").mean().assign(p=apply_holm_correction(p)).reset_index()


def describe_reliability(results: Results, model: str) -> list[str]:
    """State each parameter's correlation across the within-subject levels, averaged over all pairs of levels."""
    if (
        "reliability" not in results.tables
        or (rows := results.rows("reliability", model).dropna(subset="correlation")).empty
    ):
        return []
    phrases = []
    imprecise = []
    for name, pairs in rows.groupby("parameter", sort=False):
        values = pairs["correlation"]
        spread = f" ({values.min():.2f} to {values.max():.2f} over {len(values)} pairs)" if len(values) > 1 else ""
        if (pairs["upper"] - pairs["lower"]).median() < 1:
            phrases.append(f"{values.mean():.2f} for {name}{spread}")
        else:
            imprecise.append(name)
    estimates = short_list(phrases, 8) or "unknown"
    is_retest = Questions(within=results.manifest.settings.get("within") or "").is_retest
    return [
        f"{'Test-retest reliability' if is_retest else 'The correlation across levels'} is {estimates}."
        + (f" The data say little of it for {short_list(imprecise)}." if imprecise else "")
    ]


def describe_correlations(table: pd.DataFrame) -> list[str]:
    """State whether any correlation in the `table` of `correlate` is significant, and which."""
    rows = table.dropna(subset="p")
    template = "{0[parameter]} in {0[fit]} with {0[other]} in {0[other_fit]} ({0[correlation]:.2f}, 95% interval "
    names = rows.apply((template + "{0[lower]:.2f} to {0[upper]:.2f})").format, axis=1)
    headline = "These data do not establish that individual differences are shared between the tasks."
    if "problems" in table:
        headline = f"Do not rely on these correlations: {table['problems'].iloc[0]}."
    elif (apply_holm_correction(rows["p"]) < 0.05).any():
        headline = "Some individual differences are shared between the tasks."
    return [headline, describe_significance(names, rows["p"], "correlation", "between tasks")]


def describe_group_differences(results: Results) -> list[str]:
    """State which group differences in measured behaviour are significant, over all analyses in `results`."""
    test_tables = []
    for name, record in results.manifest.analyses.items():
        if f"{name}-tests" in (record.tables or ()):
            tests = results.analysis(f"{name}-tests")
            tests = tests[tests["term"].str.startswith("group") & (tests.get("source", MEASURED) == MEASURED)]
            keys = [key for key in tests.loc[:, :"outcome"] if tests[key].nunique() > 1]
            groups = sorted(results.analysis(name).get("group", pd.Series()).unique()) if len(tests) else []
            labels = [_format_group_test(record.title, row, keys, groups) for _, row in tests.iterrows()]
            if labels:
                test_tables.append(pd.DataFrame({"name": labels, "p": tests["p"].to_numpy()}))
    if not test_tables:
        return []
    tests = pd.concat(test_tables, ignore_index=True).dropna()
    if tests.empty:
        return []
    return [describe_significance(tests["name"], tests["p"], "difference", "between the groups' behaviour")]


def _format_group_test(title: str, test: pd.Series, keys: Sequence[str], groups: Sequence[str]) -> str:
    """Return one row of a table of tests in words. With two `groups`, its estimate is the second less the first."""
    measure = ", ".join(f"{key} {test[key]}".replace("_", " ") for key in keys)
    label = f"{title.lower()} ({measure})" if measure else title.lower()
    if time := test["term"].removeprefix("group").removeprefix(":"):
        label = (
            f"the slope over {time.removesuffix(' trend')}s of {label}"
            if time.endswith(" trend")
            else f"the change between {time}s in {label}"
        )
    if len(groups) != 2 or pd.isna(test["estimate"]):
        return label
    direction = "higher" if test["estimate"] > 0 else "lower"
    return f"{label}, {format_number(abs(test['estimate']), 'estimate')} {direction} in {groups[1]} than in {groups[0]}"


def describe_significance(names: pd.Series, p: pd.Series, noun: str, qualifier: str) -> str:
    """State which of the tests `names` have `p` < 0.05, with and without Holm's correction.

    `noun` and `qualifier` describe the tests, as in "3 effects on the parameters".
    """
    corrected = apply_holm_correction(p)
    tested = f"{format_count(len(p), noun)} {qualifier}"
    significant = list(names[corrected.index[corrected < 0.05]])
    uncorrected_only = list(names[corrected.index[(corrected >= 0.05) & (p[corrected.index] < 0.05)]])
    if not (significant or uncorrected_only):
        return f"Of {tested}, none is significant, which does not show that there are none."
    if not significant:
        return (
            f"Of {tested}, none is significant after Holm's correction. "
            f"Without it, these are: {_join_tests(uncorrected_only, 3)}."
        )
    remark = f" Without the correction, {len(uncorrected_only)} more would be." if uncorrected_only else ""
    return f"Of {tested}, these are significant after Holm's correction: {_join_tests(significant, 4)}.{remark}"


def _join_tests(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names`, which may contain commas."""
    return "; ".join(names[:max_count]) + (f"; and {len(names) - max_count} more" if len(names) > max_count else "")
