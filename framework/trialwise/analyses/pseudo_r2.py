"""How much better than chance a model predicts choices."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import MEASURED, Analysis, Case, Estimates, Inputs, NotApplicable
from trialwise.analyses.simulated_runs import QUICK, SimulatedSettings, simulated
from trialwise.core.predictions import predict_trials
from trialwise.simulation.task_simulator import TaskSimulator
from trialwise.util.arrays import Columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class PseudoR2(Analysis):
    """One minus the ratio of a model's log likelihood to that of random choice.

    Pseudo-r² is shown for the measured choices and, if the task can be simulated, for choices simulated from the fit.
    """

    name = "pseudo-r2"
    title = "Pseudo-r²"
    by = ("model", "source")
    values = ("value",)
    headline = QUICK
    settings: SimulatedSettings = SimulatedSettings()

    def suits(self, task: TaskSimulator) -> bool:
        return task.chance is not None

    def run(self, inputs: Inputs) -> pd.DataFrame:
        if not inputs.models:
            raise NotApplicable("pseudo-r² needs a fitted model")
        if inputs.dataset.task.outcomes.names:
            raise NotApplicable("pseudo-r² is defined only for models that score choices and no other outcome")
        rows: list[tuple[str, str, str, Any]] = []
        for case, runs in zip(inputs.cases, inputs.each(simulated, self.settings.simulations), strict=True):
            for fit in case.fits:
                name = fit.model.name
                rows.append((name, MEASURED, case.subject.id, _compute_pseudo_r2(case, fit, case.columns)))
                if values := [_compute_pseudo_r2(case, fit, run) for run in runs.get(name, ())]:
                    rows.append((name, "simulated", case.subject.id, np.mean(values)))
        return pd.DataFrame(rows, columns=["model", "source", "subject", "value"])

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        names = list(dict.fromkeys(group["model"]))
        figure, [axis] = figures.panels(height=0.8 + 0.4 * len(names))
        for shift, (source, rows) in zip((-0.12, 0.12), group.groupby("source"), strict=False):
            positions = rows["model"].map(names.index) + shift
            style = figures.style(source, ["simulated"])
            axis.hlines(positions, rows["lower"], rows["upper"], color=style["color"], linewidth=1)
            axis.plot(rows["mean"], positions, linewidth=0, markersize=4, label=f"{source} choices", **style)
        axis.set_yticks(range(len(names)), [figures.plain(name, 40) for name in names])
        axis.set(xlabel="Pseudo-r² (0 is chance)", ylim=(len(names) - 0.5, -0.5))
        return figures.legend(figure)


def _compute_pseudo_r2(case: Case, fit: Estimates, columns: Columns) -> float:
    """Return 1 - (log likelihood of the choices in `columns` under `fit`) / (log likelihood of random choice)."""
    subject = case.task.scored_subject(case.subject.id, columns, np.arange(len(columns["subject"])))
    log_chance = case.task.log_chance(subject)
    predictions = predict_trials(case.task, fit.model, subject, fit.vectors, case.seed)
    return float(1 - predictions["log_likelihood"].sum() / log_chance)
