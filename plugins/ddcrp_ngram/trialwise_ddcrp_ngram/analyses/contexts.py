"""The fitted model's predicted distribution of the next stimulus after each context."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise import Analysis, NotApplicable, Settings
from trialwise.extend import Array, Case, Columns, Inputs, context_ids, group_means, runs, stack
from trialwise_ddcrp_ngram.analyses.key_predictions import predict_each_key
from trialwise_ddcrp_ngram.analyses.triplets import Triplets

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_CONTEXTS = 36


class ContextSettings(Settings):
    context_length: int = Field(default=2, ge=0, le=5, description="How many previous stimuli make a context.")


class LearnedContexts(Analysis):
    """The best learner's mean predicted probability of each stimulus after each context, and its observed frequency.

    The heat maps show the first subject's last training session. The scatter plot shows that session for every subject.
    """

    name = "learned-contexts"
    task = "serial-rt"
    settings: ContextSettings = ContextSettings()

    def run(self, inputs: Inputs) -> pd.DataFrame:
        learners = [model.name for model in inputs.models if not model.is_baseline]
        if not learners:
            raise NotApplicable("the analysis requires a fitted model other than a baseline")
        parts = [
            _summarise_contexts(case, learners[0], predictions["expected"], self.settings.context_length)
            for case, predictions in zip(inputs.cases, inputs.each(predict_each_key, learners[0]), strict=True)
        ]
        return pd.DataFrame(stack(parts))

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        """Return group means by each continuation's frequency rank (from 1), because subjects' patterns differ."""
        rank = table.groupby(["subject", "session", "context"])["frequency"].rank(method="first", ascending=False)
        keys = ["source", "session", "rank"]
        values = ["expected", "frequency"]
        by_subject = table.assign(rank=rank.astype(int)).groupby([*keys, "subject"], sort=False)[values].mean()
        return {"group": group_means(by_subject.reset_index(), keys, values, values)}

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        training = table[table["training"]]
        last_session = training[training["session"] == training.groupby("subject")["session"].transform("last")]
        first_subject = last_session[last_session["subject"] == last_session["subject"].iloc[0]]
        context_counts = first_subject.groupby("context")["n_trials"].first()
        first_subject = first_subject[
            first_subject["context"].isin(context_counts.nlargest(_MAX_PLOTTED_CONTEXTS).index)
        ]
        figure, (*heat_maps, scatter_axis) = figures.panels(3, columns=3, height=3.4, width_ratios=[1, 1, 1.7])
        titles = {
            "expected": figures.plain(f"{table['source'].iloc[0]} expects", 24),
            "frequency": "Observed frequency",
        }
        for axis, (column, title) in zip(heat_maps, titles.items(), strict=True):
            cells = first_subject.pivot(index="context", columns="next", values=column)
            image = axis.imshow(cells, cmap="Blues", vmin=0, vmax=1, aspect="auto")
            axis.set_xticks(range(cells.shape[1]), [figures.plain(name, 8) for name in cells.columns])
            axis.set_yticks(range(len(cells)), [figures.plain(name, 16) for name in cells.index], fontsize=7)
            axis.set_title(title, fontsize=10)
            axis.set_xlabel("Next stimulus")
        heat_maps[0].set_ylabel("Context")
        figure.colorbar(image, ax=heat_maps[1], label="Probability")
        scatter_axis.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8)
        scatter_axis.plot(
            last_session["frequency"],
            last_session["expected"],
            ".",
            markersize=3,
            alpha=0.5,
            rasterized=len(last_session) > 500,
        )
        scatter_axis.set(xlabel="True frequency", ylabel="Expected probability")
        return figure


def _summarise_contexts(case: Case, model_name: str, expected: Array, context_length: int) -> Columns:
    """Return a row per session, context and next stimulus, with its mean `expected` probability and frequency."""
    trials = case.subject.trials
    if not np.allclose(expected.sum(axis=1), 1, atol=1e-6):
        raise NotApplicable(
            f"{model_name} learns from the responses, so its probabilities for the keys do not sum to 1"
        )
    contexts = context_ids(trials.stimulus, trials.unit_start, context_length + 1)[:, -1]
    training = Triplets(case).training
    labels = np.array(case.task.settings.stimuli or range(1, trials.n_stimuli + 1), dtype=str)
    parts = []
    for session in runs(case.columns["session"]):
        rows = session.start + np.flatnonzero(contexts[session] >= 0)
        _, first_indices, context_indices, counts = np.unique(
            contexts[rows], return_index=True, return_inverse=True, return_counts=True
        )
        probability_sums, stimulus_counts = np.zeros((2, len(counts), trials.n_stimuli))
        np.add.at(probability_sums, context_indices, expected[rows])
        np.add.at(stimulus_counts, (context_indices, trials.stimulus[rows]), 1)
        context_labels = [" ".join(labels[trials.stimulus[row - context_length : row]]) for row in rows[first_indices]]
        columns = {
            "source": model_name,
            "subject": case.subject.id,
            "session": case.columns["session"][session.start],
            "training": training[session.start],
            "context": np.array(context_labels, dtype=str).repeat(len(labels)),
            "next": np.tile(labels, len(counts)),
            "expected": (probability_sums / counts[:, None]).ravel(),
            "frequency": (stimulus_counts / counts[:, None]).ravel(),
            "n_trials": counts.repeat(len(labels)),
        }
        parts.append({key: np.broadcast_to(value, stimulus_counts.size) for key, value in columns.items()})
    return stack(parts)
