"""The conversion of a user's table to tidy `one-choice` trials."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from trialwise.ingestion import column_decoding
from trialwise.ingestion.table import IGNORED, Labels, Table
from trialwise.ingestion.task_decoder import Tidy
from trialwise.tasks.one_choice import label_decoding, outcome_scaling, role_validation
from trialwise.tasks.one_choice.base_task import NO_CHOICE, OneChoiceBase
from trialwise.tasks.one_choice.trials import split_option_columns
from trialwise.util.arrays import Array, Columns, starts
from trialwise.util.errors import InputError, short_list
from trialwise.util.text import get_natural_sort_key

_NUMBERED_COLUMNS = tuple(f"{stem}{number}" for stem in ("option", "reward") for number in range(1, 9))


class OneChoiceDecoder(OneChoiceBase):
    """The input columns of `one-choice`, and their decoding."""

    required: tuple[str, ...] = ("choice", "reward")
    optional = (
        "cue",
        "cue_type",
        "loss",
        "rt",
        "onset",
        "response_time",
        "better",
        "correct",
        "timeout",
        "reward_other",
        "offer",
        *_NUMBERED_COLUMNS,
    )
    counters = ("block", "trial")
    layouts = {"hBayesDM": {"reward": "feedback", "cue": "cond"}}  # noqa: RUF012
    column_roles = role_validation.COLUMN_ROLES

    def missing(self, table: Table) -> list[str]:
        return [name for name in super().missing(table) if not (name == "reward" and "reward2" in table)]

    def without_choices(self) -> Self:
        task = copy.copy(self)
        task.required = ("reward",)
        return task

    def tidy(self, table: Table, order: Columns) -> Tidy:
        settings = self.settings
        notes: list[str] = []
        if settings.reset_each == "block":
            column_decoding.require_reset_column(table, "block")
        if "choice" in table:
            chosen, displayed_options = label_decoding.decode_choices(table, order["subject"], settings, notes)
        else:
            chosen = Labels(np.zeros(len(table), dtype=np.int64), [NO_CHOICE])
            displayed_options = None
        columns = {"choice": chosen.codes} | label_decoding.decode_outcomes(
            table, order, chosen, displayed_options, settings, notes
        )
        columns |= self._decode_label_columns(table, chosen)
        if "better" in columns:
            is_comparable = (chosen.codes >= 0) & (columns["better"] >= 0)
            column_decoding.validate_correct_column(
                table, order, chosen.codes == columns["better"], is_comparable, notes
            )
        segment_ids = np.cumsum(column_decoding.mark_resets(order, settings.reset_each) | starts(order["subject"]))
        if "cue" in columns:
            _require_recurring_cues(table, segment_ids, columns["cue"], notes)
        columns |= self._decode_offered_options(chosen, displayed_options, order | columns, notes)
        if column_decoding.has_reaction_times(table):
            rt_ms = column_decoding.read_reaction_times(
                table, order, chosen.codes >= 0, settings.rt_unit, settings.missed, notes
            )
            rt = rt_ms / 1000
            columns["rt"] = np.where(rt >= settings.least_rt, rt, np.nan)
        if settings.reward_scale is None:
            label_decoding.reject_mixed_units(order["subject"], columns)
        inferred = outcome_scaling.infer_reward_scales(columns, segment_ids, settings, notes)
        inferred["outlier_rt_range"] = outcome_scaling.infer_outlier_rt_range(columns, settings)
        counts = {
            "are complete": ~np.isnan(columns["reward"]),
            "have no choice and are left out": chosen.codes < 0,
            "lack the outcome, so nothing is learned from them": (chosen.codes >= 0) & np.isnan(columns["reward"]),
        }
        count_text = "; ".join(f"{rows.sum()} {description}" for description, rows in counts.items() if rows.any())
        summary = [
            f"Trials: {count_text}.",
            f"{len(chosen.values)} options, in order: {short_list(chosen.as_typed, 12)}."
            if "choice" in table
            else "There is no choice column, so only models of other outcomes can be fitted.",
        ]
        if "cue" in columns and len(chosen.values) == 2:
            summary.append(f"If this is a go/no-go task, {chosen.as_typed[1]} is go. --set options= changes the order.")
        if "block" in order or len(set(order["session"][starts(order["session"])])) > 1:
            reset_each = settings.reset_each
            when = "never resets" if reset_each == "never" else f"resets in each {reset_each}"
            notes.append(f"Learning {when} (reset_each).")
        return Tidy(columns, summary + notes, inferred | {"options": chosen.values})

    def check_unused_columns(self, table: Table, columns: Columns, titles: Sequence[str]) -> None:
        if "choice" in table and "offered_0" not in columns and IGNORED not in map(table.title, ("offer", "option1")):
            role_validation.reject_unused_offers(table, titles)

    def _decode_label_columns(self, table: Table, chosen: Labels) -> Columns:
        columns = {name: table.labels(name).text() for name in ("cue", "cue_type") if name in table}
        for name, labels in columns.items():
            table.require(name, (labels != "") | (chosen.codes < 0))
        if "better" in table:
            better = table.labels("better")
            if unknown_labels := better.without(*chosen.values).values:
                raise table.error(
                    better.first(unknown_labels[0]),
                    f"{unknown_labels[0]!r} in the column {table.title('better')!r} is not one of the options "
                    f"({short_list(chosen.values)}). Correct it, or ignore the column with --column better=",
                )
            columns["better"] = better.recode(chosen.values).codes
        return columns

    def _decode_offered_options(
        self, chosen: Labels, displayed_options: Array | None, columns: Columns, notes: list[str]
    ) -> Columns:
        if displayed_options is None:
            keys = ["cue", "block", "session", "subject"]
            contexts = {key: column_decoding.factorize_keys(columns[key]) for key in keys if key in columns}
            offered = label_decoding.infer_offers_by_context(chosen, contexts, notes)
        else:
            offered = (displayed_options[:, :, None] == np.arange(len(chosen.values))).any(axis=1).astype(np.int8)
        return {} if offered is None else split_option_columns("offered", offered)


def _require_recurring_cues(table: Table, segment_ids: Array, cue: Array, notes: list[str]) -> None:
    cue_count = column_decoding.factorize_keys(segment_ids, cue).max() + 1
    if 2 * cue_count > len(cue) > 20:
        raise InputError(
            f"Cue column {table.title('cue')!r} has {cue_count} distinct values in {len(cue)} rows, counted separately "
            f"for each subject and after each reset; at most {len(cue) // 2} are allowed. Select another column with "
            "--column cue=NAME, or ignore it with --column cue="
        )
    cues = sorted(set(cue) - {""}, key=get_natural_sort_key)
    notes.append(f"Each of the {len(cues)} cues has values of its own: {short_list(cues)}.")
