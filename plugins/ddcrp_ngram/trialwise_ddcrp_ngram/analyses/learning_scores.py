"""Learning curves and learning scores, which need no model."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise import Analysis, NotApplicable
from trialwise.extend import MEASURED, Array, Inputs, log, session_order, short_list, stack, with_groups
from trialwise_ddcrp_ngram.analyses.epochs import (
    CLASSES,
    HIGH,
    LOW,
    PATTERN,
    RANDOM,
    RANDOM_HIGH,
    RANDOM_LOW,
    SCORES,
    Epochs,
    EpochSettings,
    collect_epochs,
    compute_epoch_averages,
)
from trialwise_ddcrp_ngram.analyses.learning_tests import build_group_means, build_learning_tests
from trialwise_ddcrp_ngram.analyses.sequence_design import Design

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_SCORES = "no subject has trials of both classes that a learning score compares"
_CURVE_CLASSES = {
    Design.ALTERNATING: (PATTERN, RANDOM_HIGH, RANDOM_LOW),
    Design.INTERLEAVED: (PATTERN, RANDOM),
    Design.BLOCKED: (PATTERN, RANDOM),
    Design.RANDOM_ONLY: (RANDOM,),
    Design.UNLABELLED: (HIGH, LOW),
}


class _EpochAnalysis(Analysis):
    task = "serial-rt"
    descriptive = True
    settings: EpochSettings = EpochSettings()

    @abstractmethod
    def build_rows(self, epochs: Epochs, averages: dict[str, Array]) -> list[dict[str, Any]]:
        """Return groups of columns made from `averages`. A column is a scalar or has a value for each epoch."""

    def run(self, inputs: Inputs) -> pd.DataFrame:
        parts = []
        subject_epochs = collect_epochs(inputs, self.settings)
        for case, epochs in zip(inputs.cases, subject_epochs, strict=True):
            keys: dict[str, Any] = {
                "source": MEASURED,
                "subject": case.subject.id,
                "session": epochs.sessions,
                "epoch": epochs.numbers,
            }
            for row in self.build_rows(epochs, compute_epoch_averages(epochs, self.settings.average)):
                parts.append({name: np.broadcast_to(value, len(epochs.rt)) for name, value in (keys | row).items()})
        table = pd.DataFrame(stack(parts))
        if not len(table) or table[self.values[0]].isna().all():
            raise NotApplicable(NO_SCORES)
        return with_groups(table, inputs)


def _add_epoch_position(table: pd.DataFrame, group: pd.DataFrame) -> pd.DataFrame:
    """Return `group` with a `position` column that numbers the epochs from 1 across the sessions of `table`."""
    sessions = pd.Index(session_order(table.groupby("subject", sort=False)["session"].unique()))
    session_indices = sessions.get_indexer(group["session"])
    return group.assign(position=group.groupby([session_indices, "epoch"]).ngroup() + 1)


class LearningCurve(_EpochAnalysis):
    """The reaction time of correct trials, and accuracy, for each class of trial by epoch."""

    name = "learning-curve"
    by = ("source", "trial_class", "session", "epoch")
    values = ("rt", "accuracy")
    probabilities = ("accuracy",)

    def build_rows(self, epochs: Epochs, averages: dict[str, Array]) -> list[dict[str, Any]]:
        return [
            {
                "trial_class": CLASSES[index],
                **{name: averages[name][:, index] for name in self.values},
                "n_trials": epochs.trials[:, index],
                "definition": epochs.design.value,
            }
            for index in _CURVE_CLASSES[epochs.design]
        ]

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        tests = build_learning_tests(self, table.assign(relative=np.log(table["rt"])), self.values)
        return {"group": build_group_means(self, table)} | tests

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, axes = figures.panels(2, columns=1, height=2.3)
        rows = _add_epoch_position(table, group)
        for axis, prefix, label in zip(axes, ("", "accuracy_"), ("RT (ms)", "Accuracy"), strict=True):
            figures.intervals(axis, rows, "position", "trial_class", prefix)
            figures.session_axis(axis, rows, "position")
            axis.set_ylabel(label)
        return figures.legend(figure)


class LearningScores(_EpochAnalysis):
    """The difference between unpredictable and predictable trials, by epoch.

    Learning makes a score positive in reaction time, and negative in accuracy. A test with `group` is significant only
    if it is so both for the score and for the score relative to the epoch's average.
    """

    name = "learning-scores"
    by = ("source", "measure", "score", "session", "epoch")
    values = ("effect", "relative")

    def build_rows(self, epochs: Epochs, averages: dict[str, Array]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for measure, values in averages.items():
            overall = np.where(values[:, -1] > 0, values[:, -1], np.nan)
            for score in SCORES[epochs.design]:
                if epochs.trials[:, score.slower].any() and epochs.trials[:, score.faster].any():
                    effect = values[:, score.slower] - values[:, score.faster]
                    rows.append(
                        {
                            "measure": measure,
                            "score": score.name,
                            "effect": effect,
                            "relative": effect / overall,
                            "definition": score.definition,
                        }
                    )
        return rows

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        scored_ids = set(table["subject"].unique())
        if unscored_ids := [case.subject.id for case in inputs.cases if case.subject.id not in scored_ids]:
            log.info(
                "%s: subjects %s have no score, as they lack one of the two classes. learning-curve includes them.",
                self.name,
                short_list(unscored_ids),
            )
        return {"group": build_group_means(self, table)} | build_learning_tests(self, table, ["effect"])

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, axes = figures.panels(2, columns=1, height=2.3)
        positioned = _add_epoch_position(table, group)
        for axis, measure, label in zip(
            axes, ("rt", "accuracy"), ("Score in RT (ms)", "Score in accuracy"), strict=True
        ):
            figures.intervals(axis, positioned[positioned["measure"] == measure], "position", "score")
            figures.session_axis(axis, positioned, "position")
            figures.zero_line(axis)
            axis.set_ylabel(label)
        return figures.legend(figure)
