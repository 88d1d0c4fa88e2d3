"""Stay probabilities: the effect of the previous trial's outcome on repeating a choice."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise import NotApplicable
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
    is_excluded,
    simulated,
    skips,
    starts,
    with_groups,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Over the cells (rewarded, yes), (rewarded, no), (unrewarded, yes), (unrewarded, no).
_CONTRASTS = np.array([[0.5, 0.5, -0.5, -0.5], [0.5, -0.5, 0.5, -0.5], [1, -1, -1, 1]])


class StaySettings(SimulatedSettings):
    correct_only: bool = Field(
        default=False, description="Keep only pairs whose first trial was a correct discrimination: L in S1, R in S2."
    )


class _StayAnalysis(ByGroup):
    task = "two-stage"
    by = ("source", "measure")
    values = ("value",)
    settings: StaySettings = StaySettings()
    headline = QUICK
    descriptive = True
    factor: str
    levels: tuple[str, str]
    label: str
    observation: int
    """The index of the stage whose choice is repeated."""

    @property
    def _cell_names(self) -> list[str]:
        return [f"{reward}, {level}" for reward in ("rewarded", "unrewarded") for level in self.levels]

    @property
    def _contrast_names(self) -> list[str]:
        return ["reward", self.factor, "interaction"]

    @abstractmethod
    def classify_pairs(self, previous: Columns, current: Columns) -> tuple[Array, Array, Array]:
        """Return three masks over consecutive trial pairs: usable, factor at `levels[0]`, and choice repeated."""

    def run(self, inputs: Inputs) -> pd.DataFrame:
        measures = [*self._cell_names, *self._contrast_names]
        rows = []
        for case, runs in zip(inputs.cases, inputs.each(simulated, self.settings.simulations), strict=True):
            for source, tables in {MEASURED: [case.columns], **runs}.items():
                stays, counts = self._count_stays(tables)
                probabilities = stays / np.where(counts > 0, counts, np.nan)
                values = [*probabilities, *_CONTRASTS @ probabilities]
                pair_counts = [*counts, *[counts.sum()] * len(_CONTRASTS)]
                entries = zip(measures, values, pair_counts, strict=True)
                rows += [(source, case.subject.id, *entry) for entry in entries]
        table = pd.DataFrame(rows, columns=["source", "subject", "measure", "value", "n_pairs"])
        if not table["n_pairs"].any():
            raise NotApplicable("no two complete trials are adjacent")
        return with_groups(table, inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Return the group tables, with the intervals of the four probabilities (not the contrasts) clipped to 0..1."""
        tables = super().further(table, inputs)
        group = tables["group"]
        limits = ["lower", "upper"]
        cells = group["measure"].str.contains(",")
        group.loc[cells, limits] = group.loc[cells, limits].clip(0, 1)
        contrasts = {
            name: dict(zip(self._cell_names, coefficients, strict=True))
            for name, coefficients in zip(self._contrast_names, _CONTRASTS, strict=True)
        }
        return tables | check_events(inputs, self._find_events, self.settings.simulations, self.observation, contrasts)

    def _find_events(self, case: Case) -> Columns:
        """Return the measured stays of `case` for `check_events`."""
        rows, cells, _ = self._select_pairs(case.columns)
        return {
            "measure": np.array(self._cell_names)[cells],
            "trial": np.cumsum(case.columns["action1"] >= 0)[rows] - 1,
            "option": case.columns[case.task.observed[self.observation]][rows - 1],
        }

    def _select_pairs(self, columns: Columns) -> tuple[Array, Array, Array]:
        """Return, for each usable pair of trials: the row of the second, the cell, and whether the choice repeats."""
        events = ("action1", "state", "action2", "reward")
        previous = {name: columns[name][:-1] for name in events}
        current = {name: columns[name][1:] for name in events}
        usable, first_level, stay = self.classify_pairs(previous, current)
        both_complete = (previous["reward"] >= 0) & (current["reward"] >= 0)
        usable = usable & both_complete & _mark_adjacent_trials(columns) & ~is_excluded(columns)[1:]
        if self.settings.correct_only:
            usable &= previous["state"] == previous["action2"]
        cells = 2 * (previous["reward"] <= 0.5) + ~first_level
        return np.flatnonzero(usable) + 1, cells[usable], stay[usable]

    def _count_stays(self, tables: Sequence[Columns]) -> tuple[Array, Array]:
        """Return the number of stays and of usable trial pairs in each of the four cells, summed over `tables`."""
        stays = np.zeros(4)
        counts = np.zeros(4, dtype=int)
        for columns in tables:
            _, cells, stay = self._select_pairs(columns)
            stays += np.bincount(cells, stay, 4)
            counts += np.bincount(cells, minlength=4)
        return stays, counts

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, (cells, contrasts) = figures.panels(2, width_ratios=[5, 3])
        is_cell = group["measure"].str.contains(",")
        figures.intervals(cells, group[is_cell], "measure")
        figures.intervals(contrasts, group[~is_cell], "measure")
        figures.zero_line(contrasts)
        for axis in (cells, contrasts):
            axis.tick_params("x", labelsize=8)
        cells.set_ylabel(self.label)
        contrasts.set_ylabel("Difference in probability")
        return figures.legend(figure)


def _mark_adjacent_trials(columns: Columns) -> Array:
    """Return whether each trial after the first directly follows the previous row. Files may omit missed trials."""
    new_session = starts(columns["session"])
    follows_gap = new_session
    if "trial" in columns:
        follows_gap = new_session | skips(columns["trial"], new_session)
    return ~follows_gap[1:]


class FirstStageStay(_StayAnalysis):
    """How often the first action is repeated, by the previous reward and transition.

    An effect of reward indicates model-free learning, and the interaction indicates planning.
    """

    name = "stage1-stay"
    title = "Staying at stage 1"
    factor = "transition"
    levels = ("common", "rare")
    label = "P(same first action)"
    observation = 0

    def classify_pairs(self, previous: Columns, current: Columns) -> tuple[Array, Array, Array]:
        return (
            np.ones(len(current["state"]), dtype=bool),
            previous["state"] != previous["action1"],
            current["action1"] == previous["action1"],
        )


class SecondStageStay(_StayAnalysis):
    """How often the second action is repeated in a different state, by the previous reward and the first action.

    The interaction indicates action sequences.
    """

    name = "stage2-stay"
    title = "Staying at stage 2"
    factor = "stay"
    levels = ("stayed", "switched")
    label = "P(same second action)"
    observation = 1

    def classify_pairs(self, previous: Columns, current: Columns) -> tuple[Array, Array, Array]:
        return (
            current["state"] != previous["state"],
            current["action1"] == previous["action1"],
            current["action2"] == previous["action2"],
        )
