"""The conventions of BIDS, jsPsych, PsychoPy and hBayesDM."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from trialwise.ingestion.sources import BIDS_TRIAL_FILE, read_sheets
from trialwise.ingestion.table import IGNORED, Table, as_label

ACQUISITION_TIME = "(acq_time)"  # The column that holds each session's time from a BIDS sessions file.
JSPSYCH_COLUMNS = ("stimulus", "response", "rt", "trial_type", "trial_index")  # Written on every screen of any task.
_JSPSYCH_PLUGIN = re.compile(
    "(html|image|audio|video|canvas|survey|serial-reaction)-.*|instructions|fullscreen|preload"
)
_FIRST_LIST_ITEM = re.compile(r"""\[\s*(?:u?(['"])(.*?)\1|([^,\s\]]+)).*\]""")


def is_jspsych(table: Table) -> bool:
    table = table.untracked.renamed({"trial_type": "trial_type"})
    return all(_has_title(table, title) for title in ("trial_type", "trial_index")) and (
        "time_elapsed" in table or any(map(_JSPSYCH_PLUGIN.fullmatch, table.labels("trial_type").values))
    )


def is_bids_events(table: Table) -> bool:
    return _has_title(table, "onset") and (
        _has_title(table, "duration") or all(sheet.name.endswith("_events.tsv") for sheet in table.sheets)
    )


def _has_title(table: Table, title: str) -> bool:
    return all(table.position(sheet, title) is not None for sheet in table.sheets)


def apply_conventions(table: Table, columns: Mapping[str, str], notes: list[str]) -> Table:
    """Return `table` recoded as the standard of its format specifies. The user's `columns` override its aliases."""
    if is_jspsych(table):
        has_keys_only = "choice" not in table and "response" in table and ("reward" in table or "outcome" in table)
        table = table.renamed({"trial_type": IGNORED} | ({"choice": "response"} if has_keys_only else {}))
    if is_bids_events(table):
        table = _apply_bids_events(table, notes)
    if any(times := [_read_acquisition_time(sheet.path) for sheet in table.sheets]) and all(times):
        table = table.with_sheet_columns(ACQUISITION_TIME, times)
    if "subjID" in table and "choice" in table and not {"choice", "reward", "option1"} & set(columns):
        table = _apply_hbayesdm(table, columns, notes)
    return table


def _apply_bids_events(table: Table, notes: list[str]) -> Table:
    """Sort each file by `onset`. `response_time` is measured from it, and is negative for a pre-emptive response."""
    onsets = table.numbers("onset", strict=False)
    if all(sheet.path and BIDS_TRIAL_FILE.match(sheet.path.name) for sheet in table.sheets):
        table = table.take(np.lexsort([onsets, table.sheet_numbers]))
        notes.append("The rows of each BIDS file are ordered by onset.")
    if _has_title(table, "response_time"):
        is_preemptive = table.untracked.numbers("response_time", strict=False) <= 0
        table = table.with_column("response_time", np.where(is_preemptive, "", table.untracked.cells("response_time")))
    return table


def _read_acquisition_time(path: Path | None) -> str:
    """Return the `acq_time` of the session of the BIDS file `path`, or "" if it is not recorded."""
    if not path or not (match := re.match(r"(sub-[^_]+)_(ses-[^_]+)_", path.name)):
        return ""
    for file in (parent / f"{match[1]}_sessions.tsv" for parent in path.absolute().parents[:3]):
        if file.is_file() and "acq_time" in (sessions := Table.of(read_sheets(file, {"sessionid", "acqtime"}))):
            return as_label(
                dict(zip(sessions.cells("session_id"), sessions.cells("acq_time"), strict=True)).get(match[2])
            )
    return ""


def _apply_hbayesdm(table: Table, columns: Mapping[str, str], notes: list[str]) -> Table:
    if "bluePunish" in table and "outcome" in table:
        notes.append("In hBayesDM's alt layout, an outcome of 1 is a punishment, and is read as -1.")
        return table.with_column("outcome", 0 - table.numbers("outcome"))
    pairs = table.untracked.labels("type").values if "type" in table and columns.get("offer", "type") == "type" else []
    has_pairs = pairs and all(re.fullmatch(r"([1-9])(?!\1)[1-9]", pair) for pair in pairs)
    if has_pairs and table.labels("choice").values == ["0", "1"]:
        notes.append("In hBayesDM's pst layout, type holds both options, and a choice of 1 is the left one.")
        sides = np.array(["right", "left", None])[table.labels("choice").codes]
        return table.with_column("choice", sides).renamed({"offer": "type"})
    return table


def unwrap_lists(table: Table, names: Collection[str], notes: list[str]) -> Table:
    """Replace each of PsychoPy's lists of keys or times in the columns `names` with its first item."""
    for name in (name for name in names if _has_title(table, name)):
        if any(str(cell).startswith("[") for cell in table.untracked.take(np.arange(len(table))[:5000]).cells(name)):
            cells = table.untracked.names(name)
            items = [_FIRST_LIST_ITEM.sub(r"\2\3", value) for value in cells.values]
            table = table.with_column(table.title(name), np.array([*items, None], dtype=object)[cells.codes])
            notes.append(f"{table.title(name)} holds lists, of which the first item is read.")
    return table
