"""Text conversion and ordering of table cells."""

import math
import re
import unicodedata

import pandas as pd


def as_text(cell: object) -> str:
    """Return `cell` as stripped NFC text. A missing value gives "", and a whole float has no decimal point."""
    if isinstance(cell, float) and (math.isnan(cell) or cell.is_integer()):
        return "" if math.isnan(cell) else str(int(cell))
    return "" if cell is None or cell is pd.NA or cell is pd.NaT else unicodedata.normalize("NFC", str(cell).strip())


def get_natural_sort_key(text: object) -> tuple[list[tuple[str, int]], str]:
    """Return a sort key that compares digits in `text` numerically, so that `s2` precedes `s10`."""
    parts = re.findall(r"([^0-9]*)([0-9]{0,18})", str(text).casefold())
    return [(word, int(digits or -1)) for word, digits in parts], str(text)


def normalise_id(subject: str) -> str:
    """Return a subject id without case and leading zeros, which a spreadsheet may have changed."""
    return subject.casefold().lstrip("0") or subject[:1]
