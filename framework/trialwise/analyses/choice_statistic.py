"""A base class that turns a few lines into an analysis with a figure, group tests and a predictive check."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import MEASURED, Case, Inputs, NotApplicable
from trialwise.analyses.grouped_analysis import ByGroup, with_groups
from trialwise.analyses.predictive_checks import check_events
from trialwise.analyses.simulated_runs import QUICK, SimulatedSettings, simulated
from trialwise.core.task_spec import is_excluded
from trialwise.util.arrays import Array, Columns, stack

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ChoiceStatistic(ByGroup):
    """How often an option is chosen on some trials."""

    by = ("source", "measure")
    values = probabilities = ("value",)
    headline = QUICK
    settings: SimulatedSettings = SimulatedSettings()
    observation: int = 0
    """The index of the choice within a trial, such as 1 for the second stage."""

    @abstractmethod
    def select_choices(self, trials: Any) -> Mapping[str, tuple[Array, Array | int]]:
        """Define the measures. A trial's entries must depend only on what came before its choice.

        Args:
            trials: One subject's trials, measured or simulated, as a model receives them.

        Returns:
            By measure: a mask of the trials that count, and the option on each trial whose choice is counted.
        """

    def _find_events(self, case: Case, columns: Columns) -> Columns:
        subject = case.task.subject(case.subject.id, columns, np.arange(len(case.columns["subject"])))
        choices = getattr(subject.trials, case.task.observed[self.observation])
        is_scored = (choices >= 0) & ~is_excluded(case.columns)[subject.rows]
        parts = []
        for measure, (mask, options) in self.select_choices(subject.trials).items():
            options = np.broadcast_to(options, choices.shape)
            trial = np.flatnonzero(mask & is_scored & (options >= 0))
            events = {"trial": trial, "option": options[trial], "value": (choices == options)[trial]}
            parts.append({"measure": np.full(len(trial), measure, dtype=object), **events})
        return stack(parts)

    def run(self, inputs: Inputs) -> pd.DataFrame:
        parts = []
        for case, runs in zip(inputs.cases, inputs.each(simulated, self.settings.simulations), strict=True):
            for source, tables in {MEASURED: [case.columns], **runs}.items():
                events = pd.DataFrame(stack(self._find_events(case, columns) for columns in tables))
                cells = events.groupby("measure", sort=False)["value"].agg(value="mean", n_trials="size")
                parts.append(cells.reset_index().assign(source=source, subject=case.subject.id))
        table = pd.concat(parts, ignore_index=True)
        if not len(table):
            raise NotApplicable("no scored trial meets the conditions of the analysis")
        return with_groups(table[["source", "subject", "measure", "value", "n_trials"]], inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        checks = check_events(
            inputs, lambda case: self._find_events(case, case.columns), self.settings.simulations, self.observation
        )
        return super().further(table, inputs) | checks

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, [axis] = figures.panels()
        figures.intervals(axis, group, "measure")
        axis.set_ylabel("Probability")
        return figures.legend(figure)
