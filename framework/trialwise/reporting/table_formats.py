"""Format tables for display, and as LaTeX or Markdown in which users' text stays text."""

import numbers
import re
from typing import Any

import pandas as pd

from trialwise.storage.results import format_number

_LATEX_SYMBOLS = str.maketrans(
    {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
)
_MARKDOWN_SYMBOL = re.compile(r"[\\`*_\[\]<>|$&~]")


def format_cell(value: Any, column: str) -> str:
    """Format `value` for display in the table column named `column`."""
    if pd.isna(value):
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return format_number(value, column)
    return str(value)


def is_numeric_column(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and column.dtype != bool


def _format_rows(table: pd.DataFrame) -> list[list[str]]:
    return [list(map(format_cell, row, table.columns, strict=True)) for row in table.itertuples(index=False)]


def format_latex(table: pd.DataFrame) -> str:
    """Return `table` as a `tabular` environment, which needs the package booktabs."""
    alignment = "".join("r" if is_numeric_column(column) else "l" for _, column in table.items())
    cells = pd.DataFrame(_format_rows(table), columns=table.columns)
    return cells.to_latex(index=False, escape=True, column_format=alignment).translate(_LATEX_SYMBOLS)


def format_markdown(table: pd.DataFrame) -> str:
    """Return `table` as a pipe table."""
    rows = [
        [_MARKDOWN_SYMBOL.sub(r"\\\g<0>", " ".join(cell.split())) for cell in row]
        for row in (table.columns, *_format_rows(table))
    ]
    rows.insert(1, ["---:" if is_numeric_column(column) else "---" for _, column in table.items()])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


TABLE_FORMATS = {"latex": (".tex", format_latex), "markdown": (".md", format_markdown)}
"""The file name suffix and the formatter of each format."""
