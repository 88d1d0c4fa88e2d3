"""The subject of each row, and the subject, session and run that file paths imply."""

import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise.ingestion.roles import COMMON_ROLES, RUN, SESSION_IN_PATH
from trialwise.ingestion.sheet import UNNAMED_INDEX, Sheet, normalise_column_name
from trialwise.ingestion.sources import COMPRESSION_SUFFIX
from trialwise.ingestion.table import Labels, Table, as_label
from trialwise.util import arrays, limits
from trialwise.util.errors import InputError, short_list

_POSSIBLE_SUBJECT = re.compile(
    r"(?!block|blk)(\(index\)|unnamed:0|.*(subj|particip|user|worker|initials).*|.*id|code|name|)"
)
_RUN_IN_PATH = re.compile(r"(?<![a-z])(?:run|block)[ _-]?([0-9]+)", re.I)
_DATE_OR_TIME = re.compile(
    r"[0-9]{4}[-_.]?([0-9]{2}|[a-z]{3})[-_.]?[0-9]{2}([-_ t][0-9h.:_-]+)?|[0-9]{2}-[0-9]{2}-[0-9]{4}", re.I
)


def add_template_columns(table: Table, template: str) -> Table:
    """Add a column for each `{name}` in `template`, which must match the end of every path."""
    parts = re.split(r"\{([A-Za-z_][A-Za-z0-9_]*)\}", template)
    if len(parts) < 3 or len(set(parts[1::2])) < len(parts[1::2]) or len(parts) + 2 * template.count("*") > 13:
        raise InputError(f"Setting path={template}: give distinct names in braces, as in {{subject}}_{{session}}.csv.")
    pattern = "".join(
        f"(?P<{part}>[^/]+?)" if i % 2 else re.escape(part).replace(r"\*", "[^/]*") for i, part in enumerate(parts)
    )
    matches = []
    for sheet in table.sheets:
        path = sheet.path.absolute().as_posix() if sheet.path else ""
        if not (match := re.search(f"/{pattern}$", f"{path}/{sheet.part}" if sheet.part else path)):
            raise InputError(f"{sheet.name} does not fit the setting path={template}.")
        matches.append(match)
    for name in parts[1::2]:
        table = table.with_sheet_columns(name, [match[name] for match in matches])
    return table


def merge_usual_titles(table: Table, names: Collection[str], notes: list[str]) -> Table:
    """Copy each of the common roles in `names` to its canonical name, if the sheets have different titles for it."""
    for name in (name for name in COMMON_ROLES if name in names):
        titles = [
            [name] if name in sheet.keys else COMMON_ROLES[name].select_titles(sheet.header) for sheet in table.sheets
        ]
        if all(titles) and not set.intersection(*({*map(normalise_column_name, options)} for options in titles)):
            indices = [
                table.position(sheet, options[0]) or 0 for sheet, options in zip(table.sheets, titles, strict=True)
            ]
            table = table.with_sheet_columns(name, [s.columns[i] for s, i in zip(table.sheets, indices, strict=True)])
            table.read_keys.update(normalise_column_name(options[0]) for options in titles)
            notes.append(f"{short_list(sorted({options[0] for options in titles} - {name}))} is {name}.")
    return table


def _list_relative_names(sheets: Sequence[Sheet]) -> list[str]:
    """Return each sheet's path relative to the common directory, without its suffix."""
    paths = [
        Path(COMPRESSION_SUFFIX.sub("", str(sheet.path or number))).absolute().with_suffix("")
        for number, sheet in enumerate(sheets, 1)
    ]
    root = os.path.commonpath([path.parent for path in paths])
    files = [path.relative_to(root).as_posix() for path in paths]
    return [
        sheet.part if sheet.part and len(set(files)) == 1 else f"{file}/{sheet.part}".rstrip("/")
        for file, sheet in zip(files, sheets, strict=True)
    ]


def add_subject_column(table: Table, is_one_per_file: bool, notes: list[str]) -> Table:
    """Return `table` with a subject for every sheet, which is taken from the path where no column gives it."""
    names = _list_relative_names(table.sheets)
    unnamed = [sheet for sheet in table.sheets if table.position(sheet, "subject") is None]
    if len(tasks := {task for name in names for task in re.findall("_task-([A-Za-z0-9+]+)", name)}) > 1:
        raise InputError(
            f"The files are of several tasks ({short_list(sorted(tasks))}). Select one: '**/*task-{min(tasks)}_*'."
        )
    id_count = len(pd.unique(table.cells("subject", lambda sheet: sheet.name)))
    limits.check_limit("subjects", id_count, limits.MAX_SUBJECTS, "Check the subject column, or split them.")
    if not unnamed:
        return table
    for sheet in [] if is_one_per_file else unnamed:
        _reject_unnamed_subjects(sheet)
    ids = [name.rpartition("/")[2] for name in names]
    ids = ids if len(set(ids)) == len(ids) else names
    if not is_one_per_file and "subject" not in table and all(sheet.path for sheet in table.sheets):
        ids = _infer_subjects_from_paths(names, "session" in table) or ids
    notes.append(
        f"Subject ids are from the file names, as there is no subject column in "
        f"{short_list((s.name for s in unnamed), 2)}."
    )
    indices = [table.position(sheet, "subject") for sheet in table.sheets]
    columns = [id if i is None else sheet.columns[i] for id, i, sheet in zip(ids, indices, table.sheets, strict=True)]
    return table.with_sheet_columns("subject", columns)


def add_path_counters(table: Table, names: Collection[str], notes: list[str]) -> Table:
    """Add the session and run from paths such as `day2/s01` and `sub-01_run-2`. `names` are the roles to fill."""
    paths = _list_relative_names(table.sheets)
    sessions = ["_".join(dict.fromkeys(match[0] for match in SESSION_IN_PATH.finditer(path))) for path in paths]
    runs = [(_RUN_IN_PATH.findall(path) or [""])[-1] for path in paths]
    for name, values in (("session", sessions), ("block", runs), (RUN, runs)):
        if name in (*names, RUN) and name not in table and all(values) and len(set(values)) > 1:
            notes.append(f"The {name.strip('()')} is taken from each file's path: {short_list(dict.fromkeys(values))}.")
            table = table.with_sheet_columns(name, values)
    return table


def _reject_unnamed_subjects(sheet: Sheet) -> None:
    """Raise `InputError` if a column of `sheet` appears to identify several subjects."""
    for title, cells in zip(sheet.header, sheet.columns, strict=True):
        if _POSSIBLE_SUBJECT.fullmatch(normalise_column_name(title)):
            codes, ids = pd.factorize(np.asarray(cells).astype(str))
            has_long_runs = len(ids) == arrays.starts(codes).sum() <= len(sheet) / 10
            if len(ids) > 1 and (has_long_runs or title == UNNAMED_INDEX):
                raise InputError(
                    f"{sheet.name} has no column 'subject', but "
                    f"{'its index' if title == UNNAMED_INDEX else repr(title)} "
                    f"appears to hold several ({short_list(ids)}). Name the column with --column "
                    f"'subject={title or 'NAME'}', or read the table as one subject with --column subject="
                )


def _infer_subjects_from_paths(names: Sequence[str], has_session_column: bool) -> list[str] | None:
    """Return the subject of each of the paths `names`, or None if each file is a separate subject."""
    if all(bids_ids := [re.findall("(?<![A-Za-z])sub-[A-Za-z0-9+]+", name) for name in names]):
        return [matches[0] for matches in bids_ids]
    stems = [_DATE_OR_TIME.sub("", _RUN_IN_PATH.sub("", SESSION_IN_PATH.sub("", name))) for name in names]
    ids = [re.sub("[ _.-]*/[ _./-]*", "/", re.sub("([ _.-])[ _.-]+", r"\1", stem)).strip(" _./-") for stem in stems]
    has_sessions = has_session_column or any(all(map(part.search, names)) for part in (SESSION_IN_PATH, _RUN_IN_PATH))
    # Distinct ids with the same numbers, such as s1_drug and s1_placebo, may be one subject's.
    numbers = {id: " ".join(re.findall("[a-z]*[0-9]+", id.casefold())) or id for id in ids}
    number_counts = Counter(numbers.values())
    file_counts = Counter(ids)
    conflicts = [
        (numbers[id], name)
        for name, id in zip(names, ids, strict=True)
        if (file_counts[id] > 1 and not (has_sessions and id))
        or (number_counts[numbers[id]] > 1 and len(number_counts) > 1)
    ]
    if conflicts:
        raise InputError(
            "There is no subject column, and the files "
            f"{' and '.join(name for _, name in sorted(conflicts)[:2])} could be "
            "one subject's or two. If one is a copy, remove it. Describe the names, as in --set "
            "'path={subject}_{session}.csv', or read each file as a separate subject with --column subject="
        )
    return ids if len(file_counts) < len(ids) else None


def read_subject_ids(table: Table, notes: list[str]) -> Labels:
    """Return the subject of each row, after checking that none is blank or spelt in two ways."""
    subjects = table.names("subject")
    counts = subjects.counts
    limits.check_limit(
        "trials for one subject", counts.max(initial=0), limits.MAX_TRIALS_PER_SUBJECT, "Check the subject column."
    )
    table.require("subject", subjects.codes >= 0)
    by_spelling: dict[str, str] = {}
    by_number: dict[str, str] = {}
    remedy = "Spell them alike, or make them clearly different."
    for id, row_count in zip(subjects.values, counts, strict=True):
        if row_count < 40 and not as_label(id):  # With a complete record, NA is a person's initials.
            raise table.error(subjects.first(id), f"the subject is {id!r}. Fill it in, or remove the row.")
        if (other := by_spelling.setdefault(id.casefold().removesuffix(".0"), id)) != id:
            problem = f"the subjects {other!r} and {id!r} differ only in letter case or a decimal point."
            raise table.error(subjects.first(id), f"{problem} {remedy}")
        if (other := by_number.setdefault(id.lstrip("0"), id)) != id:  # A spreadsheet drops leading zeros on saving.
            if "session" in table and set.isdisjoint(
                *({*table.labels("session").codes[subjects.recode([name]).codes == 0]} for name in (id, other))
            ):
                problem = f"the subjects {other!r} and {id!r} share no session, and seem to be one person."
                raise table.error(subjects.first(id), f"{problem} {remedy}")
            notes.append(f"The subjects {other} and {id} are taken to be different people.")
    return subjects
