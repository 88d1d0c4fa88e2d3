"""Effects on the reaction times of correct trials. `rt` has a row per trial and a column per source."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise import NotApplicable
from trialwise.extend import Array, Inputs, stack, with_groups
from trialwise_ddcrp_ngram.analyses.learning_tests import build_group_means, build_learning_tests
from trialwise_ddcrp_ngram.analyses.sequence_design import Design
from trialwise_ddcrp_ngram.analyses.triplets import TrialSubset, Triplets, TripletSettings, iter_reaction_times
from trialwise_ddcrp_ngram.analyses.unit_analysis import UnitAnalysis, align_units

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNIT_KEYS = ("source", "unit", "session", "trials")


def compute_row_mean(values: Array, rows: Array) -> Array:
    """Return the mean of `values[rows]` for each column, or NaN if `rows` is empty."""
    return values[rows].mean(axis=0) if len(rows) else np.full(values.shape[1], np.nan)


def compute_trigram_effect(triplets: Triplets, rows: Array, rt: Array) -> Array:
    """Return, for each column of `rt`, the mean at low triplets minus the mean at high triplets, within `rows`."""
    eligible = triplets.correct & triplets.standard
    if triplets.alternating:
        eligible &= triplets.is_random
    rows = rows[eligible[rows]]
    high = triplets.high[rows]
    return compute_row_mean(rt, rows[~high]) - compute_row_mean(rt, rows[high])


def compute_smoothing_effect(triplets: Triplets, rows: Array, rt: Array) -> Array:
    """Return the slope of each column of `rt` on `triplets.bigram_lag`, controlling for class and low-level effects."""
    rows = rows[triplets.correct[rows] & ~np.isnan(triplets.bigram_lag[rows])]
    controls = [triplets.high, *(triplets.effects[name] for name in ("distance", "repetition", "post_error"))]
    design = np.column_stack([np.ones(len(rows)), *(values[rows] for values in controls)])
    lag = triplets.bigram_lag[rows]
    if len(rows) > design.shape[1] + 1:
        residual_lag = lag - design @ np.linalg.lstsq(design, lag)[0]
        if residual_lag @ residual_lag > 1e-9 * (lag @ lag):
            return residual_lag @ rt[rows] / (residual_lag @ residual_lag)
    return np.full(rt.shape[1], np.nan)


def build_subset_rows(subject: str, subset: TrialSubset, sources: list[str], **columns: Any) -> dict[str, Array]:
    """Return a row for each source, with the subject, the keys of `subset`, and `columns` broadcast to match."""
    keys: dict[str, Any] = {
        "subject": subject,
        "unit": subset.unit,
        "session": subset.session,
        "trials": subset.trials,
    }
    broadcast = {name: np.broadcast_to(value, len(sources)) for name, value in (keys | columns).items()}
    return {"source": np.array(sources), **broadcast}


class EffectAnalysis(UnitAnalysis):
    """An analysis with a value for each source, subject, unit and trial subset."""

    by: tuple[str, ...] = UNIT_KEYS
    label: str
    tested: tuple[str, ...] = ("effect",)
    """The columns to test. The first is in ms, and the column `relative` is its ratio to the mean reaction time."""
    skip_reason = "no unit has trials of both classes that the effect compares"

    @abstractmethod
    def compute_effects(self, triplets: Triplets, rows: Array, rt: Array) -> list[dict[str, Any]]:
        """Return the table rows for the trials at `rows`. Each has an `effect` with a value per column of `rt`."""

    def get_definition(self, triplets: Triplets) -> str:
        return (Design.ALTERNATING if triplets.alternating else Design.UNLABELLED).value

    def run(self, inputs: Inputs) -> pd.DataFrame:
        parts = []
        for triplets, sources, rt in iter_reaction_times(inputs):
            for subset in triplets.iter_subsets():
                mean_rt = compute_row_mean(rt, subset.rows[triplets.correct[subset.rows]])
                for row in self.compute_effects(triplets, subset.rows, rt):
                    row["relative"] = row[self.tested[0]] / mean_rt
                    row["definition"] = self.get_definition(triplets)
                    parts.append(build_subset_rows(triplets.subject.id, subset, sources, **row))
        table = pd.DataFrame(stack(parts))
        if not len(table) or table["effect"].isna().all():
            raise NotApplicable(self.skip_reason)
        return with_groups(table, inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        table = align_units(table, inputs)
        return {"group": build_group_means(self, table)} | build_learning_tests(self, table, self.tested)

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        keys = [key for key in (*self.by, "group") if key in group and key not in UNIT_KEYS[:3]]
        parts = list(group.groupby(keys, sort=False))
        if "group" in group:  # Put the groups of one trial subset in adjacent panels.
            parts.sort(key=lambda part: part[0])
        figure, axes = figures.panels(len(parts), sharey=True)
        for axis, (values, rows) in zip(axes, parts, strict=True):
            figures.intervals(axis, rows, "unit")
            figures.zero_line(axis)
            figures.session_axis(axis, rows)
            words = [value if key == "group" else f"{value} {key}" for key, value in zip(keys, values, strict=True)]
            axis.set_title(figures.plain(", ".join([words[0].capitalize(), *words[1:]]), 44), fontsize=10)
            axis.set_ylabel(self.label)
            axis.label_outer()
        return figures.legend(figure)


class TrigramEffect(EffectAnalysis):
    """How much slower responses are at low triplets than at high ones; in the ASRT, on random trials only."""

    name = "trigram-effect"
    label = "Low minus high (ms)"
    settings: TripletSettings = TripletSettings()
    headline: Mapping[str, Any] | None = {}

    def compute_effects(self, triplets: Triplets, rows: Array, rt: Array) -> list[dict[str, Any]]:
        return [{"effect": compute_trigram_effect(triplets, rows, rt)}]


class SmoothingEffect(EffectAnalysis):
    """How much slower responses are for each trial since the same two stimuli last ended a different triplet."""

    name = "smoothing-effect"
    label = "Slope (ms per trial)"
    headline: Mapping[str, Any] | None = {}
    skip_reason = "no unit has a pair of stimuli that ends different triplets at varying lags"

    def compute_effects(self, triplets: Triplets, rows: Array, rt: Array) -> list[dict[str, Any]]:
        return [{"effect": compute_smoothing_effect(triplets, rows, rt)}]


class HigherOrderEffect(EffectAnalysis):
    """How much slower high triplets are on random trials than on pattern trials, which requires a longer context."""

    name = "higher-order-effect"
    label = "Random high minus pattern (SD)"
    tested = ("difference",)  # `effect` is divided by the SD, so it differs between groups that differ only in noise.
    skip_reason = "the analysis requires a trial_type column in which pattern and random trials alternate"

    def compute_effects(self, triplets: Triplets, rows: Array, rt: Array) -> list[dict[str, Any]]:
        if not triplets.alternating:
            return []
        rows = rows[triplets.correct[rows] & (triplets.is_pattern | triplets.is_random)[rows]]
        pattern = triplets.is_pattern[rows]
        squared_deviations = (rt[rows] - compute_row_mean(rt, rows)) ** 2
        sd = np.sqrt(compute_row_mean(squared_deviations, np.arange(len(rows))))
        difference = compute_row_mean(rt, rows[~pattern & triplets.high[rows]]) - compute_row_mean(rt, rows[pattern])
        return [{"effect": difference / np.where(sd > 0, sd, np.nan), "difference": difference}]


class Interference(EffectAnalysis):
    """After a pattern change, the speed-up on random trials that are high under only the old or the new pattern."""

    name = "interference"
    label = "Low in both minus high in one (ms)"
    by = (*UNIT_KEYS, "pattern")
    settings: TripletSettings = TripletSettings()
    skip_reason = "the analysis requires an alternating task whose pattern changes"

    def compute_effects(self, triplets: Triplets, rows: Array, rt: Array) -> list[dict[str, Any]]:
        if not triplets.alternating:
            return []
        patterns = triplets.patterns
        is_complete = (patterns >= 0).all(axis=1)
        old_pattern = patterns[is_complete.argmax()]
        # For each block, the index of the latest block whose pattern differs from the first; -1 before any change.
        changed = is_complete & (patterns != old_pattern).any(axis=1)
        latest_changed = np.maximum.accumulate(np.where(changed, np.arange(len(patterns)), -1))
        rows = rows[latest_changed[triplets.blocks[rows]] >= 0]
        if not len(rows):
            return []
        rows = rows[(triplets.correct & triplets.standard & triplets.is_random)[rows]]
        first = triplets.first[rows]
        stimulus = triplets.stimulus[rows]
        in_old = old_pattern[first] == stimulus
        in_new = patterns[latest_changed[triplets.blocks[rows]], first] == stimulus
        low_in_both_rt = compute_row_mean(rt, rows[~in_old & ~in_new])
        exclusive_masks = {"old": in_old & ~in_new, "new": in_new & ~in_old}
        return [
            {"pattern": name, "effect": low_in_both_rt - compute_row_mean(rt, rows[mask])}
            for name, mask in exclusive_masks.items()
        ]
