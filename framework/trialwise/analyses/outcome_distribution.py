"""The distributions of reaction times and other continuous outcomes, measured and predicted."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise.analyses.analysis import MEASURED, Analysis, Case, Estimates, Inputs, NotApplicable
from trialwise.analyses.predictive_checks import CHECKS, SUM_COLUMNS, build_check_table
from trialwise.analyses.simulated_runs import QUICK, SimulatedSettings
from trialwise.core.episodes import map_episodes
from trialwise.core.outcomes import OutcomeSubject
from trialwise.simulation.task_simulator import TaskSimulator
from trialwise.util.arrays import Array, Columns
from trialwise.util.hashing import derive_seed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PERCENTILES = np.array([10, 30, 50, 70, 90])


class DistributionSettings(SimulatedSettings):
    tolerance: float = Field(
        default=0.02, ge=0, lt=1, description="A smaller misfit in the proportion of trials is not counted."
    )


class OutcomeDistribution(Analysis):
    """Percentiles of each continuous outcome that the models score, such as the reaction time.

    A model's values are drawn on the subject's own trials, given the choices and outcomes that occurred.
    """

    name = "outcome-distribution"
    title = "Distributions of continuous outcomes"
    by = ("source", "outcome", "percentile")
    values = ("value",)
    headline = QUICK
    settings: DistributionSettings = DistributionSettings()

    def suits(self, task: TaskSimulator) -> bool:
        return bool(set(task.outcomes.names) - set(task.observed))

    def run(self, inputs: Inputs) -> pd.DataFrame:
        rows = [
            (source, case.subject.id, outcome, percentile, value)
            for case, samples in zip(inputs.cases, inputs.each(_sample_case, self.settings.simulations), strict=True)
            for outcome, sources in samples.items()
            for source, values in sources.items()
            for percentile, value in zip(_PERCENTILES, np.percentile(values, _PERCENTILES), strict=True)
        ]
        if not rows:
            raise NotApplicable("no continuous outcome is scored")
        return pd.DataFrame(rows, columns=["source", "subject", "outcome", "percentile", "value"])

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Return the group means, and tests of the proportion of trials below each of a subject's percentiles."""
        rows = []
        for case, samples in zip(inputs.cases, inputs.each(_sample_case, self.settings.simulations), strict=True):
            for outcome, sources in samples.items():
                count = len(sources[MEASURED])
                edges = np.percentile(sources[MEASURED], _PERCENTILES, method="nearest")
                # The expected probability below the k-th of n values is k / (n + 1).
                measured = (_count_below(sources[MEASURED], edges) + 0.5) / (count + 1)
                labels = [f"{outcome}, proportion under the {percentile}th percentile" for percentile in _PERCENTILES]
                for model in (source for source in sources if source != MEASURED):
                    predicted = _count_below(sources[model], edges) / len(sources[model])
                    sums = count * np.array([np.ones(len(edges)), measured, predicted, measured * (1 - measured)])
                    rows += [(model, case.subject.id, label, *row) for label, row in zip(labels, sums.T, strict=True)]
        tables = super().further(table, inputs)
        if rows:
            sums_table = pd.DataFrame(rows, columns=["model", "subject", "measure", *SUM_COLUMNS])
            tables[CHECKS] = build_check_table(sums_table, {}, self.settings.tolerance)
        return tables

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        parts = list(group.groupby("outcome", sort=False))
        figure, axes = figures.panels(len(parts))
        for axis, (outcome, rows) in zip(axes, parts, strict=True):
            figures.intervals(axis, rows, "percentile")
            axis.set(xlabel="Percentile", ylabel=figures.plain(outcome, 24))
        return figures.legend(figure)


def _count_below(values: Array, edges: Array) -> Array:
    """Return the number of `values` under each of `edges`. A tie counts as half."""
    return (values < edges[:, None]).sum(axis=1) + (values == edges[:, None]).sum(axis=1) / 2


def _sample_case(case: Case, draw_count: int) -> dict[str, Columns]:
    """Return the values on the scored trials by outcome and source, from `draw_count` draws of each model."""
    subject = case.subject
    assert isinstance(subject, OutcomeSubject)
    fits = [fit for fit in case.fits if fit.model.draws_outcomes]
    runs = {fit.model.name: [_draw_outcomes(case, fit, repeat) for repeat in range(draw_count)] for fit in fits}
    return {
        name: {
            MEASURED: values[is_scored],
            **{model: np.concatenate([run[name][is_scored] for run in drawn]) for model, drawn in runs.items()},
        }
        for name, values, is_scored in zip(case.task.outcomes.names, subject.values, subject.scored, strict=True)
        if name not in case.task.observed and is_scored.any()
    }


def _draw_outcomes(case: Case, fit: Estimates, repeat: int) -> Columns:
    rng = np.random.default_rng(derive_seed(case.seed, "outcomes", fit.model.name, case.subject.id, repeat))
    return map_episodes(
        lambda model, *episode: model.draw(*episode, rng), fit.model, case.subject, fit.get_draw(repeat)
    )
