"""Monte Carlo variability of HCRP's predictions, from sampled seatings and from the parameter search."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise import Analysis, Fitter, NotApplicable, Settings
from trialwise.extend import Case, Columns, Inputs, derive_seed, group_means
from trialwise.tasks.serial_rt import serial
from trialwise_ddcrp_ngram.analyses.context_depth import get_hcrp_fit, require_hcrp
from trialwise_ddcrp_ngram.analyses.triplets import Triplets

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SEATING_COUNTS = (1, 2, 5, 10, 20)
_RUN_COUNT = 10


class StabilitySettings(Settings):
    second_searches: int = Field(
        default=2, ge=0, description="How many searches sample-stability repeats. A subject of a pooled fit needs two."
    )


class SampleStability(Analysis):
    """The Monte Carlo variability of HCRP's predictions.

    Above: the standard error of P(response) and the time taken, by the number of seatings that are averaged. Then, for
    the first subject: the coefficient of variation across five seatings on each trial, the difference between two
    independent searches, and the five seatings' predictions on the last 200 trials of training.
    """

    name = "sample-stability"
    task = "serial-rt"
    by = ("source", "measure", "samples")
    values = ("value",)
    repeatable = False
    settings: StabilitySettings = StabilitySettings()

    def run(self, inputs: Inputs) -> pd.DataFrame:
        require_hcrp(inputs)
        if get_hcrp_fit(inputs.cases[0]).model.settings.seating == "expected":
            raise NotApplicable("the analysis requires seating=sampled, but HCRP was fitted with seating=expected")
        rows = [row for subject_rows, _ in self._measure_subjects(inputs) for row in subject_rows]
        table = pd.DataFrame(rows, columns=["subject", "unit", "session", "measure", "samples", "value"])
        return table.astype({"unit": "Int64"}).assign(source="HCRP")[["source", *table.columns]]

    def _measure_subjects(self, inputs: Inputs) -> list[tuple[list[tuple[Any, ...]], Columns]]:
        searches_per_subject = 2 if _is_pooled(inputs.cases[0]) else 1
        subject_count = math.ceil(self.settings.second_searches / searches_per_subject)
        refit_ids = tuple(case.subject.id for case in inputs.cases[:subject_count])
        subjects = inputs.dataset.subjects
        fitter = inputs.fitter if inputs.fitter and not inputs.fitter.pools(subjects[:1]) else None
        return inputs.each(_measure_stability, fitter, refit_ids, inputs.cases[0].subject.id)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        by_subject = table.groupby([*self.by, "subject"], sort=False)["value"].mean().reset_index()
        trials = pd.DataFrame(self._measure_subjects(inputs)[0][1])
        return {"group": group_means(by_subject, self.by, self.values), "trials": trials}

    def draw(self, tables: Mapping[str, pd.DataFrame]) -> Figure:
        return self.figure(tables[self.name], tables[f"{self.name}-group"], tables.get(f"{self.name}-trials"))

    def figure(self, table: pd.DataFrame, group: pd.DataFrame, trials: pd.DataFrame | None = None) -> Figure:
        from trialwise import figures

        figure, axes = figures.panels(2 if trials is None else 5, height=2.2)
        for axis, measure, label in zip(
            axes, ("standard error", "seconds"), ("SE of P(response)", "Time (s)"), strict=False
        ):
            figures.intervals(axis, group[group["measure"] == measure], "samples")
            axis.set(xlabel="Seatings", ylabel=label, ylim=(0, None))
        if trials is not None:
            variation_axis, difference_axis, trace_axis = axes[2:]
            variation_axis.hist(100 * trials["cv"], bins=40, color=figures.COLOURS[0])
            variation_axis.set(xlabel="CV across five seatings (%)", ylabel="Trials")
            difference_axis.hist(trials["search_difference"].dropna(), bins=40, color=figures.COLOURS[0])
            difference_axis.set(xlabel="Difference in P between two searches", ylabel="Trials")
            trace_axis.set_subplotspec(trace_axis.get_gridspec()[2, :])
            last = trials[trials["training"]].tail(200)
            trace_axis.plot(last["trial"], last.filter(like="seating"), linewidth=0.6)
            trace_axis.set(xlabel="Trial", ylabel="P(response)")
        return figure


def _is_pooled(case: Case) -> bool:
    return any(parameter.name == "b_surprisal" for parameter in get_hcrp_fit(case).complete.model.parameters)


def _measure_stability(
    case: Case, fitter: Fitter | None, refit_ids: tuple[str, ...], example_id: str
) -> tuple[list[tuple[Any, ...]], Columns]:
    """Return the stability measures of each unit and, if the subject is `example_id`, columns for each scored trial.

    Subjects in `refit_ids` are also timed, and searched a second time with `fitter`; twice if the fit was pooled.
    """
    fit = get_hcrp_fit(case)
    subject = case.subject

    def predict_responses(vectors: Any, samples: int, run: int) -> Any:
        model = fit.model.configured({"samples": samples})
        return model.predict(subject, vectors, derive_seed(case.seed, "stability", subject.id, run))["p_response"]

    single_seatings = np.array([predict_responses(fit.vectors, 1, run) for run in range(_RUN_COUNT)])
    sd = single_seatings.std(axis=0, ddof=1)
    variation = single_seatings[:5].std(axis=0, ddof=1) / single_seatings[:5].mean(axis=0)
    measures: list[tuple[Any, ...]] = [
        ("standard error", count, sd / np.sqrt(count), np.mean) for count in _SEATING_COUNTS
    ]
    measures += [("median CV", 5, variation, np.median), ("highest CV", 5, variation, np.max)]
    rows: list[tuple[Any, ...]] = []
    difference = np.full(subject.n_trials, np.nan)
    if subject.id in refit_ids:
        for count in _SEATING_COUNTS:
            start = time.perf_counter()
            predict_responses(fit.vectors, count, 0)
            rows.append((subject.id, None, "", "seconds", count, time.perf_counter() - start))
    if subject.id in refit_ids and fitter and fit.model.parameters:
        samples = fit.model.settings.samples

        def search_alone(label: str) -> Any:
            table = fitter.fit(fitter.extend_model(fit.model, [subject]), [subject], derive_seed(case.seed, label))
            estimates = table.tables["parameters"]["estimate"].reshape(len(fit.vectors), -1)
            return estimates[:, : fit.vectors.shape[1]]

        first_vectors = search_alone("first search") if _is_pooled(case) else fit.vectors
        second_vectors = search_alone("second search")
        difference = predict_responses(first_vectors, samples, 0) - predict_responses(second_vectors, samples, 1)
        measures.append(("median difference between searches", samples, np.abs(difference), np.median))
    for number, unit in enumerate(subject.units):
        scored = subject.scored[0, unit]
        session = case.columns["session"][unit.start]
        if not scored.any():
            continue
        for name, count, values, summary in measures:
            rows.append((subject.id, number + 1, session, name, count, summary(values[unit][scored])))
    if subject.id != example_id:
        return rows, {}
    trials = {
        "subject": case.columns["subject"],
        "session": case.columns["session"],
        "trial": np.arange(1, subject.n_trials + 1),
        "training": Triplets(case).training,
        **{f"seating{number}": values for number, values in enumerate(single_seatings[:5], 1)},
        "cv": variation,
        "search_difference": difference,
    }
    return rows, {name: values[subject.scored[0] | serial(subject).held_out] for name, values in trials.items()}
