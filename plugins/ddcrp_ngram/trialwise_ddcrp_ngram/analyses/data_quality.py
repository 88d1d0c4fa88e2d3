"""Counts of each subject's trials, errors and misses, and of the trials excluded from the learning scores."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise import Analysis
from trialwise.extend import Inputs, with_groups
from trialwise.tasks.serial_rt import serial
from trialwise_ddcrp_ngram.analyses.epochs import CutOffSettings, collect_epochs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class QualitySettings(CutOffSettings):
    anticipation_rt: float = Field(default=100, gt=0, description="Faster responses count as anticipations, in ms.")


class DataQuality(Analysis):
    """The percentage of errors, misses, anticipations and trials outside the cut-offs. Each point is a subject."""

    name = "data-quality"
    task = "serial-rt"
    descriptive = True
    settings: QualitySettings = QualitySettings()

    def run(self, inputs: Inputs) -> pd.DataFrame:
        rows = []
        subject_epochs = collect_epochs(inputs, self.settings)
        for case, epochs in zip(inputs.cases, subject_epochs, strict=True):
            subject = serial(case.subject)
            missed = np.isnan(case.columns["rt"])
            if np.any(subject.trials.response[case.columns["error"] == 1] >= 0):  # Else only accuracy is known.
                missed |= subject.trials.response < 0
            anticipation_count = np.sum((case.columns["rt"] < self.settings.anticipation_rt) & ~missed)
            rows.append(
                {
                    "subject": subject.id,
                    "n_trials": subject.n_trials,
                    "n_errors": np.sum((case.columns["error"] == 1) & ~missed),
                    "n_misses": missed.sum(),
                    "n_anticipations": anticipation_count,
                    "anticipation_rate": anticipation_count / (np.sum(~missed) or np.nan),
                    **{f"n_{rule}": count for rule, count in epochs.exclusion_counts.items()},
                    "n_in_scores": subject.n_trials - sum(epochs.exclusion_counts.values()),
                    "n_in_fits": subject.n_observations + subject.held_out.sum(),
                    "definition": epochs.design.value,
                }
            )
        if absent_ids := sorted(set(inputs.dataset.spans) - {case.subject.id for case in inputs.cases}):
            spans = inputs.dataset.spans
            rows += [
                dict.fromkeys(rows[0], 0)
                | {"subject": subject_id, "n_trials": spans[subject_id].stop - spans[subject_id].start}
                | {"anticipation_rate": np.nan, "definition": None}
                for subject_id in absent_ids
            ]
        return with_groups(pd.DataFrame(rows), inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        return {}

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        columns = {
            "Errors": "n_errors",
            "Misses": "n_misses",
            "Anticipations": "n_anticipations",
            "Too fast": "n_too_fast",
            "Too slow": "n_too_slow",
        }
        figure, [axis] = figures.panels(height=2)
        jitter = 0.25 * np.sin(2.4 * np.arange(len(table)))
        for row, column in enumerate(columns.values()):
            axis.plot(
                100 * table[column] / table["n_trials"], row + jitter, "o", markersize=3, color=figures.COLOURS[0]
            )
        axis.set_yticks(range(len(columns)), columns)
        axis.set(xlabel="Share of a subject's trials (%)", ylim=(len(columns) - 0.5, -0.5))
        return figure
