"""The conversion of a user's table to tidy `serial-rt` trials."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from trialwise.ingestion import column_decoding
from trialwise.ingestion.table import Table, as_label
from trialwise.ingestion.task_decoder import Tidy
from trialwise.tasks.serial_rt import label_decoding, regressors, units
from trialwise.tasks.serial_rt.base_task import SerialBase
from trialwise.util.arrays import Array, Columns, runs, starts, take
from trialwise.util.errors import InputError, format_count, short_list

_RESERVED_NAMES = (
    "intercept",
    "surprisal",
    "rt",
    "subject",
    "session",
    "row",
    "excluded",
    "trial_type",
    "stimulus",
    "response",
)


class SerialDecoder(SerialBase):
    """The input columns of `serial-rt`, and their decoding."""

    required = ("stimulus", "response", "rt")
    optional = ("correct", "trial_type", "onset", "response_time", "timeout")
    column_roles = label_decoding.COLUMN_ROLES
    counters = ("epoch", "block", "trial")
    layouts = {  # noqa: RUF012
        "Éltető": {"stimulus": "event", "response": "choice", "rt": "measured_RT", "trial_type": "TrialType"},
        "accuracy": {"correct": "accuracy"},
    }

    def missing(self, table: Table) -> list[str]:
        is_derivable = {"response": "correct" in table, "rt": column_decoding.has_reaction_times(table)}
        return [name for name in super().missing(table) if not is_derivable.get(name)]

    def one_row_each(self, table: Table, chosen_by: Sequence[str], notes: list[str]) -> Table:
        return label_decoding.select_first_presses(table, chosen_by, self.settings.corrections, notes)

    def tidy(self, table: Table, order: Columns) -> Tidy:
        settings = self.settings
        notes: list[str] = []
        column_decoding.require_reset_column(table, settings.reset_each)
        stimuli = label_decoding.decode_stimuli(
            table, order["subject"], settings.stimuli, "distance" in self._terms, notes
        )
        response, error = label_decoding.decode_responses(table, order, stimuli, settings.missed, notes)
        if settings.corrections is None:
            label_decoding.reject_corrections(
                order["subject"], stimuli.codes, error & (response >= 0 if "response" in table else True)
            )
        answered = response >= 0 if "response" in table else np.ones(len(table), dtype=bool)
        columns = {
            "trial_type": label_decoding.decode_trial_types(table, order.get("excluded")),
            "stimulus": stimuli.codes + 1,
            "response": response + 1,
            "rt": column_decoding.read_reaction_times(table, order, answered, settings.rt_unit, settings.missed, notes),
            "error": error.astype(np.int64),
        }
        for name in settings.regressors:
            if name in _RESERVED_NAMES:
                raise InputError(
                    f"Setting regressors: {name!r} is a reserved name. Copy the column under another name."
                )
            built_in = name in (*regressors.BUILT_IN, *regressors.PRESETS)
            if not built_in or (name in regressors.BUILT_IN and name not in regressors.PAPER and name in table):
                columns[name] = table.numbers(name)
                notes.append(f"The regressor {name} is your column of that name.")
        if "key_pair" in self._terms and len(stimuli.values) > regressors.MAX_STIMULI_FOR_PAIRS:
            raise InputError(
                f"Setting regressors: key_pair supports at most {regressors.MAX_STIMULI_FOR_PAIRS} stimuli."
            )
        self._validate_split_sessions(order)
        inferred = {"stimuli": stimuli.values}
        return Tidy(columns, [*self.configured(inferred)._describe_trial_counts(order | columns), *notes], inferred)

    def repeats_a_trial(self, table: Table) -> Array:
        """Return a mask of adjacent rows with one stimulus but different responses: extra key presses or feedback."""
        stimulus = table.labels("stimulus").codes
        response = table.labels("response" if "response" in table else "correct").codes
        follows = ~starts(stimulus) & starts(response)
        return follows | np.append(follows[1:], False)

    def _validate_split_sessions(self, order: Columns) -> None:
        sessions = list(dict.fromkeys(order["session"][starts(order["session"])]))
        for session in self.settings.split_sessions:
            if as_label(session) not in sessions:
                raise InputError(
                    f"Setting split_sessions: there is no session {session}, only {short_list(sessions, 20)}."
                )
            if "epoch" not in order and "block" not in order:
                raise InputError("Setting split_sessions needs an epoch or block column. Name one with --column.")

    def _describe_trial_counts(self, columns: Columns) -> list[str]:
        """Return messages that count the scored trials in `columns`, and the unscored trials by reason."""
        counts: Counter[str] = Counter()
        unscored: Counter[str] = Counter()
        terms = list(self._build_regressors(take(columns, slice(1)), [slice(0, 1)]))
        for span in runs(columns["subject"]):
            subject_columns = take(columns, span)
            spans = self._find_unit_spans(subject_columns)
            blankable = [name for name in self._terms if name in columns]  # A built-in term is never blank.
            reasons = units.find_exclusions(subject_columns, spans, {name: subject_columns[name] for name in blankable})
            train, held_out = units.split_trials(subject_columns, spans, len(terms), reasons)
            if "key_2" in terms:
                counts["no key"] += sum(
                    regressors.has_unequal_frequencies(subject_columns["stimulus"][s], self._n_stimuli) for s in spans
                )
            for name in (name for name in regressors.SEQUENTIAL if name in terms and name not in columns):
                counts[name] += sum(
                    regressors.is_learning_contrast(name, subject_columns["stimulus"][s], self._n_stimuli)
                    for s in spans
                )
            counts.update({"units": len(spans), "train": int(train.sum()), "held out": int(held_out.sum())})
            counts["gaps"] += int(units.skipped_before(subject_columns).sum()) if "trial" in subject_columns else 0
            remaining = ~(train | held_out)
            reasons |= {"in a unit too small to fit": remaining}
            for reason, rows in reasons.items():
                unscored[reason] += int((rows & remaining).sum())
                remaining = remaining & ~rows
        notes = [
            f"Trials: {counts['train']} to train on and {counts['held out']} held out, in {counts['units']} units.",
            f"Learned from but not scored: {'; '.join(f'{n} {reason}' for reason, n in unscored.items() if n)}.",
        ]
        if counts["gaps"]:
            notes.append(f"Trial numbers skip in {counts['gaps']} places. Models cannot learn from trials with no row.")
        if counts["no key"]:
            notes.append(
                f"The term key is left out of {format_count(counts['no key'], 'unit')}, where it would absorb "
                "the learning of which stimuli are more frequent."
            )
        notes += [
            f"The term {name} is left out of {format_count(counts[name], 'unit')}, where it would absorb the learning "
            "of which triplets are more frequent."
            for name in regressors.SEQUENTIAL
            if counts[name]
        ]
        return notes
