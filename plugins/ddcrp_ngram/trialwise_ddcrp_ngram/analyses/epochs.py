"""A subject's trials grouped by epoch and trial class, for the descriptive analyses."""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from trialwise import InputError
from trialwise.extend import Array, Case, Inputs, is_excluded, starts
from trialwise.tasks.serial_rt import epoch_numbers
from trialwise_ddcrp_ngram.analyses.sequence_design import Design, assign_comparisons
from trialwise_ddcrp_ngram.analyses.triplets import Triplets, TripletSettings

# The last two are the subsets of `random` and `pattern` that the `rule` score compares.
CLASSES = ("pattern", "random-high", "random-low", "high", "low", "random", "compared-random", "compared-pattern")
PATTERN, RANDOM_HIGH, RANDOM_LOW, HIGH, LOW, RANDOM, COMPARED_RANDOM, COMPARED_PATTERN = range(len(CLASSES))
_SD_PER_MAD = 1.4826  # For a Gaussian.


class Score(NamedTuple):
    """A learning score: the average of the class `slower` minus that of the class `faster`."""

    name: str
    slower: int
    faster: int
    definition: str


SCORES = {
    Design.ALTERNATING: (
        Score("triplet", LOW, HIGH, "low minus high triplets"),
        Score("statistical", RANDOM_LOW, RANDOM_HIGH, "random-low minus random-high trials"),
        Score("sequence", RANDOM_HIGH, PATTERN, "random-high minus pattern trials"),
    ),
    Design.INTERLEAVED: (Score("rule", COMPARED_RANDOM, COMPARED_PATTERN, "random minus pattern trials"),),
    Design.BLOCKED: (Score("rule", COMPARED_RANDOM, COMPARED_PATTERN, "random minus adjacent pattern blocks"),),
    Design.RANDOM_ONLY: (),
    Design.UNLABELLED: (Score("triplet", LOW, HIGH, "other minus most frequent continuations"),),
}


class CutOffSettings(TripletSettings):
    outlier_sd: float = Field(
        default=3, ge=1, description="Trials beyond this many robust SDs of ln RT in their epoch are left out."
    )
    fastest_rt: float | None = Field(
        default=None, ge=0, description="A fixed lower limit in ms, in place of outlier_sd's."
    )
    slowest_rt: float | None = Field(
        default=None, gt=0, description="A fixed upper limit in ms, in place of outlier_sd's."
    )


class EpochSettings(CutOffSettings):
    average: Literal["median", "mean"] = Field(default="median", description="How reaction times are averaged.")


class Epochs(NamedTuple):
    design: Design
    sessions: Array
    numbers: Array
    """Each epoch's value in the `epoch` column or, without that column, its number from 1 within the session."""
    rt: list[list[Array]]
    """By epoch and class, the sorted reaction times of correct trials. The last entry is for all classes together."""
    trials: Array
    """The number of included trials, correct or not, indexed like `rt`."""
    exclusion_counts: dict[str, int]
    """The number of trials that each rule excludes from the scores, counted under the first rule that matches."""


def collect_epochs(inputs: Inputs, settings: CutOffSettings) -> list[Epochs]:
    """Return the epochs of each subject in `inputs`. Analyses with equal cut-offs share the result."""
    if settings.slowest_rt is not None and (settings.fastest_rt or 0) >= settings.slowest_rt:
        raise InputError(f"fastest_rt={settings.fastest_rt:g} must be less than slowest_rt={settings.slowest_rt:g}.")
    return inputs.each(_split_into_epochs, settings.outlier_sd, settings.fastest_rt, settings.slowest_rt)


def _split_into_epochs(case: Case, outlier_sd: float, fastest_rt: float | None, slowest_rt: float | None) -> Epochs:
    """Group the trials of `case` by epoch and class, excluding reaction times outside the cut-offs."""
    triplets = Triplets(case)
    columns = case.columns
    rt = columns["rt"]
    epoch_ids = epoch_numbers(columns)
    epoch_start = starts(columns["session"], epoch_ids)
    epoch = np.cumsum(epoch_start) - 1
    n_epochs = epoch[-1] + 1
    class_epochs = _assign_classes(triplets, epoch)
    is_member = class_epochs >= 0

    rules = {
        "excluded": is_excluded(columns),
        "start_of_block": ~triplets.has_complete_triplet,
        "no_pattern": ~is_member.any(axis=0),
        "no_rt": np.isnan(rt),
    }
    excludes_triplets = triplets.design.compares_triplets and not triplets.includes_all_triplets
    triplet_rules = {name: rows & excludes_triplets for name, rows in triplets.exclusion_masks.items()}
    rules["no_pattern"] |= triplet_rules.pop("no_pattern")
    eligible = ~np.any([*rules.values(), *triplet_rules.values()], axis=0)
    order = np.flatnonzero(eligible)
    order = order[np.argsort(rt[order])]
    z = _standardise_log_rt(rt, order, epoch, is_member.argmax(axis=0))
    rules["too_fast"] = z < -outlier_sd if fastest_rt is None else rt < fastest_rt
    rules["too_slow"] = z > outlier_sd if slowest_rt is None else rt > slowest_rt
    rules |= triplet_rules
    included = np.ones(len(rt), dtype=bool)
    exclusion_counts = {}
    for name, rows in rules.items():
        exclusion_counts[name] = int(np.sum(rows & included))
        included = included & ~rows
    is_scored = is_member[[HIGH, LOW, COMPARED_RANDOM, COMPARED_PATTERN]].any(axis=0)
    exclusion_counts["not_compared"] = int(np.sum(included & ~is_scored))

    order = order[(included & triplets.correct)[order]]
    rt_by_class = []
    trial_counts = []
    for trial_epochs in (*class_epochs, epoch):
        class_rows, edges = _sort_by_group(order[trial_epochs[order] >= 0], trial_epochs, n_epochs)
        values = rt[class_rows]
        rt_by_class.append([values[start:stop] for start, stop in pairwise(edges.tolist())])
        trial_counts.append(np.bincount(trial_epochs[included & (trial_epochs >= 0)], minlength=n_epochs))
    return Epochs(
        triplets.design,
        columns["session"][epoch_start],
        columns["epoch"][epoch_start] if "epoch" in columns else epoch_ids[epoch_start] + 1,
        [list(epoch_rt) for epoch_rt in zip(*rt_by_class, strict=True)],
        np.column_stack(trial_counts),
        exclusion_counts,
    )


def _assign_classes(triplets: Triplets, epoch: Array) -> Array:
    """Return, by class and trial, the index of the epoch in which the trial counts; -1 if it is not in the class."""
    class_epochs = np.full((len(CLASSES), len(epoch)), -1, dtype=np.int32)
    if triplets.design.compares_triplets:
        high = triplets.classified & triplets.high
        low = triplets.classified & ~triplets.high
        masks = {HIGH: high, LOW: low}
        if triplets.alternating:
            masks[PATTERN] = triplets.is_pattern & triplets.classified
            masks[RANDOM_HIGH] = triplets.is_random & high
            masks[RANDOM_LOW] = triplets.is_random & low
    else:
        masks = {PATTERN: triplets.is_pattern, RANDOM: triplets.is_random}
        comparisons = assign_comparisons(triplets.design, triplets.columns, epoch)
        class_epochs[COMPARED_RANDOM] = np.where(triplets.is_random, comparisons, -1)
        class_epochs[COMPARED_PATTERN] = np.where(triplets.is_pattern, comparisons, -1)
    for index, mask in masks.items():
        class_epochs[index] = np.where(mask, epoch, -1)
    return class_epochs


def _get_median(sorted_values: Array) -> float:
    return (sorted_values[(len(sorted_values) - 1) // 2] + sorted_values[len(sorted_values) // 2]) / 2


def _sort_by_group(rows: Array, groups: Array, group_count: int) -> tuple[Array, Array]:
    """Return `rows` stably sorted by `groups[rows]`, and the edges of the groups among them."""
    keys = groups[rows].astype(np.min_scalar_type(group_count))  # Small integers sort by radix.
    edges = np.append(0, np.cumsum(np.bincount(keys, minlength=group_count)))
    return rows[np.argsort(keys, kind="stable")], edges


def _compute_medians(values: Array, sorted_rows: Array, groups: Array) -> Array:
    """Return, for every trial, the median of `values` over the `sorted_rows` of its group; NaN if there are none."""
    rows, edges = _sort_by_group(sorted_rows, groups, groups.max() + 1)
    sorted_values = np.append(values[rows], np.nan)
    twice_middle = edges[:-1] + edges[1:]
    medians = (sorted_values[(twice_middle - 1) // 2] + sorted_values[twice_middle // 2]) / 2
    return np.where(np.diff(edges) > 0, medians, np.nan)[groups]


def _standardise_log_rt(rt: Array, sorted_rows: Array, epoch: Array, class_indices: Array) -> Array:
    """Return the ln RT of each of `sorted_rows` minus the median of its epoch and class, in robust SDs of the epoch.

    A common centre would trim the rarer class more, and so reduce the score. The result is 0 for other rows, and where
    the SD is 0. `sorted_rows` are in order of `rt`.
    """
    deviations = np.log(rt)
    deviations -= _compute_medians(deviations, sorted_rows, epoch * len(CLASSES) + class_indices)
    distances = np.abs(deviations)
    sds = _SD_PER_MAD * _compute_medians(distances, sorted_rows[np.argsort(distances[sorted_rows])], epoch)
    rows = sorted_rows[sds[sorted_rows] > 0]
    z = np.zeros(len(rt))
    z[rows] = deviations[rows] / sds[rows]
    return z


def compute_epoch_averages(epochs: Epochs, average: str) -> dict[str, Array]:
    """Return `rt` (the `average` of correct trials) and `accuracy`, each indexed by epoch and class."""

    def compute_average_rt(rt: Array) -> float:
        if not len(rt):
            return np.nan
        return rt.mean() if average == "mean" else _get_median(rt)

    correct = np.array([[len(rt) for rt in epoch] for epoch in epochs.rt])
    return {
        "rt": np.array([[compute_average_rt(rt) for rt in epoch] for epoch in epochs.rt]),
        "accuracy": correct / np.where(epochs.trials > 0, epochs.trials, np.nan),
    }
