"""Descriptive analyses of one-choice tasks, computed on the data and on simulations from each fit."""

from abc import abstractmethod
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from trialwise import NotApplicable, Subject
from trialwise.extend import (
    MEASURED,
    QUICK,
    Array,
    ByGroup,
    Case,
    Columns,
    Inputs,
    SimulatedSettings,
    check_events,
    group_means,
    group_tests,
    lagged,
    simulated,
    stack,
    starts,
    take,
    with_groups,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PANELS = 12
_BIN_COUNT = 10
_EVENT_COLUMNS = ("session", "choice", "better", "cue", "cue_type")
_TRIALS_BEFORE_REVERSAL = 5
_TRIALS_AFTER_REVERSAL = 10


class _ProportionAnalysis(ByGroup):
    """The proportion of trials on which an event occurs, by subject, session and the columns in `by`."""

    task = "one-choice"
    values = ("value",)
    settings: SimulatedSettings = SimulatedSettings()
    headline = QUICK
    descriptive = True

    @abstractmethod
    def extract_events(self, subject: Subject, trials: Columns, inputs: Inputs) -> Columns:
        """Return a row per observation, with `trial_index`, `target`, any `is_complement`, and the columns in `by`.

        The event is the choice of the option `target` or, with `is_complement`, of any other.
        `trials` has the subject's `_EVENT_COLUMNS` sorted by reset and cue. Its `index` is the original trial index,
        and `first` marks the first trial of each cue after a reset.
        """

    def run(self, inputs: Inputs) -> pd.DataFrame:
        if all(case.subject.trials.n_options < 2 for case in inputs.cases):
            raise NotApplicable("the study has no choices")
        parts = []
        for case, runs in zip(inputs.cases, inputs.each(simulated, self.settings.simulations), strict=True):
            for source, tables in {MEASURED: [case.columns], **runs}.items():
                events = stack(self._collect_scored_events(columns, case.subject, inputs) for columns in tables)
                cells = _average_cells(events, ["session", *self.by[1:]])
                labels = {"source": source, "subject": case.subject.id}
                parts.append(
                    {name: np.full(len(cells["value"]), label, object) for name, label in labels.items()} | cells
                )
        table = pd.DataFrame(stack(parts))
        if not len(table):
            raise NotApplicable("no scored trial meets the conditions of the analysis")
        return with_groups(table, inputs)

    def _collect_scored_events(self, columns: Columns, measured_subject: Subject, inputs: Inputs) -> Columns:
        """Return the events in `columns` (measured or simulated) on the trials that `measured_subject` has scored."""
        subject = inputs.dataset.task.subject(measured_subject.id, columns, np.arange(len(columns["choice"])))
        segment_ids = np.cumsum(subject.trials.reset) * subject.trials.n_cues + subject.trials.cue
        order = np.argsort(segment_ids, kind="stable")
        labels = {name: columns[name] for name in _EVENT_COLUMNS if name in columns}
        trials = take(labels, subject.rows[order]) | {"index": order, "first": starts(segment_ids[order])}
        events = self.extract_events(subject, trials, inputs)
        index = events["trial_index"]
        events |= {
            "trial_index": order[index],
            "session": trials["session"][index],
            "value": (trials["choice"][index] == events["target"]) != events.get("is_complement", False),
        }
        return take(events, measured_subject.scored[0][order][index])

    def _find_events(self, case: Case, inputs: Inputs) -> Columns:
        """Return the measured events of `case` for `check_events`."""
        events = self._collect_scored_events(case.columns, case.subject, inputs)
        labels = [
            events[name] if name == "measure" else np.char.add(f"{name} ", events[name].astype(str))
            for name in self.by[1:]
        ]
        measures = [", ".join(label for label in row if label != "cue all") for row in zip(*labels, strict=True)]
        return events | {"measure": np.array(measures), "trial": events["trial_index"], "option": events["target"]}

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Return group means that weight subjects equally, and tests of each subject's mean over trials."""
        by = [*self.by, "group"] if "group" in table else list(self.by)
        pooled = table.groupby([*by, "subject"], sort=False)["value"].mean().reset_index()
        tables = {"group": group_means(pooled.sort_values(by[1:], kind="stable"), by, self.values, self.values)}
        tables |= check_events(inputs, partial(self._find_events, inputs=inputs), self.settings.simulations)
        tests = group_tests(table, [name for name in self.by if name != "trial"], self.values)
        tests = tests[tests["term"] != "mean"] if len(tests) else tests
        return tables | {"tests": tests.reset_index(drop=True)} if len(tests) else tables


def _average_cells(events: Columns, keys: list[str]) -> Columns:
    """Return the mean `value` and the `n_trials` of each combination of `keys`, in order of first occurrence."""
    cell_ids = np.zeros(len(events["value"]), dtype=np.int64)
    for key in keys:
        codes, levels = pd.factorize(events[key])
        cell_ids = pd.factorize(cell_ids * len(levels) + codes)[0]
    _, first_rows, counts = np.unique(cell_ids, return_index=True, return_counts=True)
    means = np.bincount(cell_ids, events["value"]) / counts
    return {key: events[key][first_rows] for key in keys} | {"value": means, "n_trials": counts}


def _get_cue_labels(columns: Columns) -> Array:
    """Return the `cue_type` column, or else `cue`, or an empty array if `columns` has neither."""
    return np.asarray(columns.get("cue_type", columns.get("cue", ())))


def _count_rows_since(start_mask: Array) -> Array:
    """Return each row's distance from the latest row at which `start_mask` is true."""
    position = np.arange(len(start_mask))
    return position - np.maximum.accumulate(np.where(start_mask, position, 0))


class ChoiceCurve(_ProportionAnalysis):
    """How often an option is chosen when it is on offer, by the trials since learning about that cue began.

    Trials are pooled in about ten bins, each at its middle. Where the data name the better option, it is that one.
    """

    name = "choice-curve"
    title = "Learning curves"
    by = ("source", "cue", "option", "trial")
    _bin_width: int
    _max_length: int
    _split_by_cue: bool

    def run(self, inputs: Inputs) -> pd.DataFrame:
        return _ProportionAnalysis.run(self._with_bins(inputs), inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        return _ProportionAnalysis.further(self._with_bins(inputs), table, inputs)

    def _with_bins(self, inputs: Inputs) -> ChoiceCurve:
        subject_trials = [case.subject.trials for case in inputs.cases]
        lengths = [np.bincount(np.cumsum(t.reset) * t.n_cues + t.cue).max() for t in subject_trials]
        n_cues = len(set(_get_cue_labels(inputs.dataset.columns)))
        analysis = self.configured({})  # A copy, so that the registered analysis keeps no state.
        analysis._bin_width = max(round(np.median(lengths) / _BIN_COUNT), 1)
        analysis._split_by_cue = 1 < n_cues <= _MAX_PANELS
        analysis._max_length = int(max(lengths))
        return analysis

    def extract_events(self, subject: Subject, trials: Columns, inputs: Inputs) -> Columns:
        width = self._bin_width
        names = np.array(inputs.dataset.task.settings.options or range(1, 65), dtype=str)
        if "better" in trials:
            trial_index = np.flatnonzero(trials["better"] >= 0)
            option = trials["better"][trial_index]
            label = np.full(len(trial_index), "better")
        else:
            first = int(subject.trials.n_options == 2)  # With two options, the first one's curve is redundant.
            trial_index, option = np.nonzero(subject.trials.offered[trials["index"], first:])
            option = option + first
            label = names[option]
        cue = _get_cue_labels(trials)[trial_index] if self._split_by_cue else np.full(len(trial_index), "all")
        bin_start = _count_rows_since(trials["first"])[trial_index] // width * width
        bin_centre = (bin_start + 1 + np.minimum(bin_start + width, self._max_length)) / 2
        return {
            "trial_index": trial_index,
            "cue": cue,
            "option": label,
            "trial": bin_centre,
            "target": option,
        }

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        parts = list(group.groupby(["cue", "option"], sort=False))[:_MAX_PANELS]
        figure, axes = figures.panels(len(parts), height=2.9 if len(parts) < 3 else 2.2, sharey=True)
        for axis, ((cue, option), rows) in zip(axes, parts, strict=True):
            figures.intervals(axis, rows[rows["n"] >= rows["n"].max() / 3], "trial")
            axis.set(xlabel="Trial", ylabel=figures.plain(f"P({option})", 24))
            axis.set_title("" if cue == "all" else figures.plain(f"Cue {cue}", 40), fontsize=10)
        return figures.legend(figure)


class WinStay(_ProportionAnalysis):
    """How often a choice is repeated after a win, and changed after a loss, the next time that its cue comes.

    A win is an outcome above `initial_value`. Trials count if the earlier choice is on offer again.
    """

    name = "win-stay"
    title = "Win-stay and lose-shift"
    by = ("source", "measure")

    def extract_events(self, subject: Subject, trials: Columns, inputs: Inputs) -> Columns:
        subject_trials = subject.trials
        index = trials["index"]
        previous_choice = lagged(trials["choice"])
        outcome = lagged(subject_trials.reward[index])
        trial_index = np.flatnonzero(
            ~trials["first"] & ~np.isnan(outcome) & (subject_trials.offered[index, previous_choice] == 1)
        )
        won = outcome[trial_index] > subject_trials.initial_value
        return {
            "trial_index": trial_index,
            "measure": np.where(won, "win-stay", "lose-shift"),
            "target": previous_choice[trial_index],
            "is_complement": ~won,
        }

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, [axis] = figures.panels()
        figures.intervals(axis, group, "measure")
        axis.set_ylabel("Probability")
        return figures.legend(figure)


class Reversal(_ProportionAnalysis):
    """How often the option that is better after a reversal is chosen, on the trials around it.

    Trial 0 is the first under the new rule, before any outcome could show it. Trials beyond another reversal are left
    out.
    """

    name = "reversal"
    title = "Choices around a reversal"
    by = ("source", "trial")

    def run(self, inputs: Inputs) -> pd.DataFrame:
        if "better" not in inputs.dataset.columns:
            raise NotApplicable("the analysis requires the column 'better', with the better option of each trial")
        return super().run(inputs)

    def extract_events(self, subject: Subject, trials: Columns, inputs: Inputs) -> Columns:
        better = trials["better"]
        offered = subject.trials.offered[trials["index"]]
        phase = np.cumsum(trials["first"] | starts(better))
        same_offer = (offered == np.roll(offered, 1, axis=0)).all(axis=1)
        reversals = np.flatnonzero(
            starts(better) & ~trials["first"] & same_offer & (better >= 0) & (lagged(better) >= 0)
        )
        reversal_index, lag = (
            grid.ravel()
            for grid in np.meshgrid(
                reversals, np.arange(-_TRIALS_BEFORE_REVERSAL, _TRIALS_AFTER_REVERSAL + 1), indexing="ij"
            )
        )
        trial_index = np.clip(reversal_index + lag, 0, len(better) - 1)
        rows = {
            "trial_index": trial_index,
            "trial": lag,
            "target": better[reversal_index],
        }
        return take(
            rows, (trial_index == reversal_index + lag) & (phase[trial_index] == phase[reversal_index] - (lag < 0))
        )

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, [axis] = figures.panels()
        figures.intervals(axis, group, "trial")
        axis.axvline(-0.5, color="#bbbbbb", linewidth=0.8, zorder=0)
        axis.set(xlabel="Trials since the reversal", ylabel="P(newly better option)")
        return figures.legend(figure)
