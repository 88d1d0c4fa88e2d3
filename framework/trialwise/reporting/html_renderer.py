"""Render the HTML pages from Jinja templates, with all text escaped."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from trialwise.reporting.effect_summary import EffectSummary
from trialwise.reporting.ranking_summary import summarise_ranking
from trialwise.reporting.significance_summary import describe_correlations
from trialwise.reporting.study_table import build_study_tables
from trialwise.reporting.table_formats import format_cell, is_numeric_column
from trialwise.workflows.results import Results


def render_template(template: str, **content: Any) -> str:
    """Return the HTML of the template named `template`, with `content` as its variables."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("trialwise"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"cell": format_cell, "embedded": lambda svg: base64.b64encode(svg).decode()}
    environment.tests["numeric"] = is_numeric_column
    return environment.get_template(template).render(**content)


def render_overview(
    fits: Mapping[str, Results], comparisons: Mapping[str, pd.DataFrame], correlations: Mapping[str, pd.DataFrame]
) -> str:
    """Return the HTML index page of a study file: a summary of each fit in `fits`, then the other steps."""
    summaries: dict[str, Sequence[str]] = {
        name: _describe_effects(results) + summarise_ranking(results) for name, results in fits.items()
    }
    summaries |= {name: describe_correlations(table) for name, table in correlations.items()}
    return render_template(
        "overview.html", answers=summaries, studies=build_study_tables(fits), comparisons=comparisons
    )


def _describe_effects(results: Results) -> list[str]:
    return EffectSummary(results, model).describe() if (model := results.main_model) else []
