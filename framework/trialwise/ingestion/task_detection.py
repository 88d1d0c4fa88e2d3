"""Detection of a table's task from its column names."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from trialwise.ingestion.formats import JSPSYCH_COLUMNS, is_jspsych
from trialwise.ingestion.roles import COMMON_ROLES, Role
from trialwise.ingestion.sheet import normalise_column_name
from trialwise.ingestion.table import IGNORED, Table
from trialwise.ingestion.task_decoder import TaskDecoder
from trialwise.util.errors import InputError, short_list, unknown


class TaskCandidates(NamedTuple):
    """The tasks that a table may belong to."""

    tasks: Sequence[TaskDecoder]
    built_in_tasks: Sequence[TaskDecoder]  # A plugin's task takes precedence over these.
    model_columns: Collection[str]  # The extra columns that registered models declare.
    # Lists for each registered model that scores no choice: its task's name, and the columns that it scores.
    list_choiceless_outcomes: Callable[[], Collection[tuple[str, tuple[str, ...]]]]


class TaskMatch(NamedTuple):
    """A `table` in which each role of `task` has a provisional alias, chosen by name from that role's `titles`."""

    task: TaskDecoder
    table: Table
    layout: str
    titles: dict[str, list[str]]


def get_roles(task: TaskDecoder) -> dict[str, Role]:
    """Return the role of every column that `task` reads, by canonical name."""
    names = ["subject", "session", *task.counters, "forced", *task.required, *task.optional, *task.usual_names]
    declared = {
        name: Role([re.escape(normalise_column_name(title)) for title in titles])
        for name, titles in task.usual_names.items()
    }
    return {name: (COMMON_ROLES | declared | dict(task.column_roles)).get(name, Role()) for name in names}


def list_header_names(task: TaskDecoder) -> list[str]:
    """Return the names by which a header row of `task` is recognised."""
    roles = get_roles(task)
    layout_titles = [title for layout in task.layouts.values() for title in layout.values()]
    return [*roles, *(name for role in roles.values() for name in role.names), *layout_titles]


def _match_task(task: TaskDecoder, table: Table, columns: Mapping[str, str]) -> TaskMatch:
    table = table.renamed({name: title or IGNORED for name, title in columns.items()})
    reserved = {*map(normalise_column_name, columns.values()), "trialindex" if is_jspsych(table) else ""}
    available = [title for title in table.shared_titles if normalise_column_name(title) not in reserved]
    titles = {
        name: [name] if name in table else role.select_titles(available)
        for name, role in get_roles(task).items()
        if table.title(name) == name and name not in columns
    }
    layout_name = ""
    for name, layout in task.layouts.items():
        aliases = {key: title for key, title in layout.items() if key in titles and key not in table and title in table}
        named = table.renamed({key: candidates[0] for key, candidates in titles.items() if candidates})
        if len(task.missing(named.renamed(aliases))) < len(task.missing(named)):
            titles |= {key: [title] for key, title in aliases.items()}
            layout_name = f" in the {name} layout"
    for name in (name for name in task.required if titles.get(name, [])[1:]):
        titles[name].sort(key=lambda title: (table.untracked.labels(title).codes < 0).sum())
    titles = {name: candidates for name, candidates in titles.items() if candidates}
    return TaskMatch(task, table.renamed({name: titles[name][0] for name in titles}), layout_name, titles)


def detect_task(candidates: TaskCandidates, table: Table, columns: Mapping[str, str]) -> TaskMatch:
    """Return the task whose columns `table` has. Plugins precede built-in tasks, and canonical names usual ones."""
    matches = [_match_task(task, table, columns) for task in candidates.tasks]
    if all(match.task.missing(match.table) for match in matches):
        for task_name, outcomes in candidates.list_choiceless_outcomes():
            matches = [
                match._replace(task=match.task.without_choices())
                if match.task.name == task_name and all(name in match.table for name in outcomes)
                else match
                for match in matches
            ]
    generic_names = JSPSYCH_COLUMNS if is_jspsych(table) else ()

    def rank_match(match: TaskMatch) -> tuple[int, ...]:
        required = match.task.required
        is_built_in = match.task in candidates.built_in_tasks
        has_unknown_names = bool(set(columns) - {*get_roles(match.task), *candidates.model_columns})
        if match.task.missing(match.table):
            return True, has_unknown_names, -sum(name in match.table for name in required), -len(required)
        is_generic = all(match.table.title(name) in generic_names for name in required)
        guess_count = sum(match.table.title(name) != name and name not in columns for name in required)
        size = len(required) if is_built_in and not guess_count else 0
        return False, has_unknown_names, is_built_in, is_generic, guess_count, -size

    task, table, _, _ = best = min(matches, key=rank_match)
    missing = task.missing(table)
    if not missing and len(tied := [match.task.name for match in matches if rank_match(match) == rank_match(best)]) > 1:
        raise InputError(f"The columns suit several tasks ({short_list(tied)}). Choose with --task.")
    sheet = table.sheets[0]
    is_recognised = any(name in table for name in task.required)
    listing = f"Its columns: {short_list(sheet.header, 40)}."
    for name, title in columns.items():
        if is_recognised and name not in (*get_roles(task), *candidates.model_columns):
            raise unknown(f"{task.name} column", name, get_roles(task))
        if title and name not in table:
            raise unknown(f"column of {sheet.name}:", title, sheet.header, listing)
    if missing:
        tasks = [task] if is_recognised else candidates.tasks
        needs = "; ".join(f"{other.name} needs {short_list(other.required)}" for other in tasks)
        problem = f"has no column {short_list(map(repr, missing))}" if is_recognised else "suits no task"
        example = missing[0] if is_recognised else "OURS"
        raise InputError(f"{sheet.name} {problem} ({needs}). {listing} Name yours with --column {example}=THEIRS.")
    return best
