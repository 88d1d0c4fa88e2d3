"""Split-half reliability of the learning scores."""

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise import Analysis, NotApplicable
from trialwise.extend import Array, Inputs, derive_seed
from trialwise_ddcrp_ngram.analyses.epochs import CLASSES, SCORES, Epochs, EpochSettings, collect_epochs
from trialwise_ddcrp_ngram.analyses.learning_scores import NO_SCORES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_SUBJECTS = 4
_MASK_COUNT = 128  # Cells of equal size sample from this many random splits, which is faster than shuffling each cell.


class ReliabilitySettings(EpochSettings):
    splits: int = Field(default=100, ge=1, le=10_000, description="How many random splits are averaged.")


class ScoreReliability(Analysis):
    """The split-half reliability of each subject's mean score over epochs, with a 95% interval.

    The trials of each epoch and class are halved at random. The correlation between halves is averaged over many
    splits, and corrected to the full length by the Spearman-Brown formula.
    """

    name = "score-reliability"
    task = "serial-rt"
    descriptive = True
    settings: ReliabilitySettings = ReliabilitySettings()

    def run(self, inputs: Inputs) -> pd.DataFrame:
        if len(inputs.cases) < _MIN_SUBJECTS:
            raise NotApplicable(f"the analysis requires at least {_MIN_SUBJECTS} subjects")
        subjects = collect_epochs(inputs, self.settings)
        rng = np.random.default_rng(derive_seed(inputs.cases[0].seed, "splits"))
        rows = []
        subject_starts = np.cumsum([0, *(len(epochs.rt) for epochs in subjects)])[:-1]
        epoch_designs = np.array([epochs.design for epochs in subjects for _ in epochs.rt])
        scores = [(design, score) for design in dict.fromkeys(epoch_designs) for score in SCORES[design]]
        for measure, halves in (
            ("rt", self._split_rt(subjects, rng)),
            ("accuracy", self._split_accuracy(subjects, rng)),
        ):
            for design, score in scores:
                by_epoch = halves[:, score.slower] - halves[:, score.faster]
                by_epoch[epoch_designs != design] = np.nan
                valid_mask = ~np.isnan(by_epoch[:, 0, 0])
                counts = np.add.reduceat(1 * valid_mask, subject_starts)
                totals = np.add.reduceat(np.nan_to_num(by_epoch, copy=False), subject_starts)
                means = totals[counts > 0].astype(float) / counts[counts > 0, None, None]
                if len(means) >= _MIN_SUBJECTS:
                    estimates = _estimate_reliability(means[:, 0], means[:, 1])
                    rows.append((measure, score.name, *estimates, len(means), score.definition))
        if not rows:
            raise NotApplicable(NO_SCORES)
        return pd.DataFrame(rows, columns=["measure", "score", "reliability", "lower", "upper", "n", "definition"])

    def _split_rt(self, subjects: list[Epochs], rng: np.random.Generator) -> Array:
        """Return the average RT of each random half, indexed by epoch (of all subjects), class, half and split."""
        cells = [rt for epochs in subjects for epoch in epochs.rt for rt in epoch[: len(CLASSES)]]
        halves = np.full((len(cells), 2, self.settings.splits), np.nan, np.float32)
        by_size = defaultdict(list)
        for index, rt in enumerate(cells):
            by_size[len(rt)].append(index)
        for size, cell_indices in by_size.items():
            if size < 2:
                continue
            values = np.array([cells[index] for index in cell_indices])
            in_first = rng.permuted(np.tile(np.arange(size) < size // 2, (_MASK_COUNT, 1)), axis=1)
            mask_averages = np.array([self._compute_masked_averages(values, mask) for mask in (in_first, ~in_first)])
            chosen = rng.integers(
                2 * _MASK_COUNT, size=(len(cell_indices), self.settings.splits)
            )  # Either half may come first.
            for half in range(2):
                halves[cell_indices, half] = mask_averages[
                    chosen % 2 ^ half, np.arange(len(cell_indices))[:, None], chosen // 2
                ]
        return halves.reshape(-1, len(CLASSES), *halves.shape[1:])

    def _compute_masked_averages(self, sorted_values: Array, masks: Array) -> Array:
        """Average each row of `sorted_values` under each of `masks`, which select equally many entries."""
        size = masks[0].sum()
        if self.settings.average == "mean":
            return sorted_values @ masks.T / size
        ranks = np.nonzero(masks)[1].reshape(len(masks), size)
        return (sorted_values[:, ranks[:, (size - 1) // 2]] + sorted_values[:, ranks[:, size // 2]]) / 2

    def _split_accuracy(self, subjects: list[Epochs], rng: np.random.Generator) -> Array:
        """Return the accuracy of each random half, indexed by epoch (of all subjects), class, half and split."""
        trials = np.concatenate([epochs.trials for epochs in subjects])[:, : len(CLASSES), None]
        correct = np.array([[len(rt) for rt in epoch[: len(CLASSES)]] for epochs in subjects for epoch in epochs.rt])
        correct = correct[..., None]
        # The number of correct trials in a random half is hypergeometric.
        correct_in_first = rng.hypergeometric(
            correct, trials - correct, trials // 2, (*trials.shape[:2], self.settings.splits)
        )
        halves = np.stack([correct_in_first, correct - correct_in_first], axis=2, dtype=np.float32)
        halves /= np.where(trials > 1, np.dstack([trials // 2, trials - trials // 2]), np.nan)[..., None]
        return halves

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        return {}

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        figure, [axis] = figures.panels(height=2.2)
        figures.intervals(axis, table.rename(columns={"reliability": "mean"}), "score", "measure")
        figures.zero_line(axis)
        axis.set(ylabel="Reliability", ylim=(-1.05, 1.05))
        return figures.legend(figure)


def _estimate_reliability(first_half: Array, second_half: Array) -> Array:
    """Return the Spearman-Brown reliability and 95% limits (Fisher's z), from halves of shape (subjects, splits)."""
    first_half = first_half - first_half.mean(axis=0)
    second_half = second_half - second_half.mean(axis=0)
    scales = np.sqrt(np.sum(first_half**2, axis=0) * np.sum(second_half**2, axis=0))
    if not scales.any():
        return np.full(3, np.nan)
    correlations = np.sum(first_half * second_half, axis=0)[scales > 0] / scales[scales > 0]
    correlation = np.clip(np.mean(correlations), -0.999999, 0.999999)
    estimate_and_limits = np.tanh(np.arctanh(correlation) + np.array([0, -1.96, 1.96]) / np.sqrt(len(first_half) - 3))
    return np.maximum(2 * estimate_and_limits / (1 + estimate_and_limits), -1)
