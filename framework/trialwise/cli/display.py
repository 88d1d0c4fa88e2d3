"""Printing results in a terminal."""

from pathlib import Path
from typing import Any

import click

from trialwise.util.errors import short_list

_MAX_PROBLEM_LINES = 10


def print_table(table: Any, max_rows: int = 20) -> None:
    """Print the first `max_rows` rows of `table`, and the number of rows omitted."""
    from trialwise.storage.results import format_table

    click.echo(format_table(table[:max_rows].drop(columns="problems", errors="ignore")))
    if len(table) > max_rows:
        click.echo(f"... and {len(table) - max_rows} more rows")


def print_results(*studies: Any) -> None:
    """Print the ranking and problems of each `Results` in `studies`. Exit with status 1 if any fit failed."""
    from trialwise.reporting.problem_summary import format_problem_lines
    from trialwise.reporting.ranking_summary import describe_baseline_comparison, describe_group_leads

    for results in studies:
        click.echo(f"\n{results}")
        lines = describe_baseline_comparison(results) + describe_group_leads(results) + format_problem_lines(results)
        for line in lines[:_MAX_PROBLEM_LINES]:
            click.echo(line)
        if len(lines) > _MAX_PROBLEM_LINES:
            click.echo(f"... and {len(lines) - _MAX_PROBLEM_LINES} more in problems.csv")
        if model := results.main_model:
            label = results.format_model_name(model).removeprefix("the ")
            extra_tables = results.further_tables(model)
            print_tables({f"{title} ({label})": table for title, table in extra_tables.items()}, max_rows=60)
        if results.path:
            click.echo(f"Results are in {results.path}")
    raise_if_failed([model for results in studies for model in results.failed["model"]])


def print_analysis_paths(tables: Any, output_directory: str) -> None:
    """Print the path of each analysis table in `tables`. Exit with status 1 if any analysis failed."""
    for name in tables:
        click.echo(Path(output_directory, "analyses", f"{name}.csv"))
    raise_if_failed(tables.failed)


def print_tables(tables: Any, max_rows: int) -> None:
    """Print up to `max_rows` rows of each table in `tables`, with its key as the heading."""
    for title, table in tables.items():
        click.echo(f"\n{title[0].upper()}{title[1:]}:")
        print_table(table, max_rows)


def raise_if_failed(failed_names: Any) -> None:
    """Raise `ClickException` (exit status 1) if `failed_names` is not empty."""
    if failed_names:
        raise click.ClickException(f"These failed: {short_list(failed_names, 20)}. All the rest is saved.")
