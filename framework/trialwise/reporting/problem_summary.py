"""Summarise a fit's `problems` table for the terminal and the report."""

import pandas as pd

from trialwise.util.errors import short_list
from trialwise.workflows.results import Results


def summarise_problems(results: Results) -> pd.DataFrame:
    """Return one row per distinct failure or warning in `results`, with the affected fits and the remedy.

    Failures come first. Within a severity, rows follow the ranking of the models.
    """
    problems = results.problems[results.problems["severity"] != "note"].sort_values("severity", kind="stable")
    rows = []
    for (kind, detail, remedy), occurrences in problems.groupby(["kind", "detail", "remedy"], sort=False):
        models = occurrences["model"].unique()
        rows.append(
            {
                "problem": f"{kind}: {detail}" if detail else kind,
                "models": "all models" if len(models) == len(results.models) > 1 else short_list(models, 3),
                "subjects": short_list(filter(None, occurrences["subject"].unique())),
                "parameters": short_list(filter(None, occurrences["parameter"].unique())),
                "remedy": remedy,
            }
        )
    return pd.DataFrame(rows, columns=["problem", "models", "subjects", "parameters", "remedy"])


def format_problem_lines(results: Results) -> list[str]:
    """Return one line per failure or warning in `results`, followed by the notes on the best model's parameters."""
    lines = []
    for row in summarise_problems(results).itertuples():
        scope = "".join(f", {name} {getattr(row, name)}" for name in ("subjects", "parameters") if getattr(row, name))
        lines.append(f"Attention ({row.models}{scope}): {row.problem}. {row.remedy}".rstrip())
    return lines + format_best_model_notes(results)


def format_best_model_notes(results: Results) -> list[str]:
    """Return one sentence per kind of note on the main model, or on its parameters, in `results`."""
    if (model := results.main_model) is None:
        return []
    problems = results.rows("problems", model)
    notes = problems[(problems["severity"] == "note") & ((problems["parameter"] != "") | (problems["subject"] == ""))]
    name = results.format_model_name(model)
    has_detail = (notes["parameter"] != "") & (notes["detail"] != "")
    notes = notes.assign(
        parameter=notes["parameter"].mask(has_detail, notes["parameter"] + " (" + notes["detail"] + ")")
    )
    return [
        f"In {name}, {short_list(filter(None, occurrences['parameter'].unique()))}".removesuffix(", ")
        + f": {kind}. {remedy}".rstrip()
        for (kind, remedy), occurrences in notes.groupby(["kind", "remedy"], sort=False)
    ]
