"""The base class of analyses that have a value for each subject and unit."""

import pandas as pd

from trialwise.extend import ByGroup, Inputs, aligned
from trialwise.tasks.serial_rt import serial


def list_units(inputs: Inputs) -> pd.DataFrame:
    """Return a table with the subject, unit number (from 1) and session of every unit."""
    rows = [
        (case.subject.id, number, session)
        for case in inputs.cases
        for number, session in enumerate(serial(case.subject).sessions, 1)
    ]
    return pd.DataFrame(rows, columns=["subject", "unit", "session"])


def align_units(table: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
    """Return `table` sorted by unit, with units aligned by session in case a subject missed an earlier session."""
    return aligned(table, list_units(inputs)).sort_values("unit", kind="stable")


class UnitAnalysis(ByGroup):
    task = "serial-rt"

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        return super().further(align_units(table, inputs), inputs)
