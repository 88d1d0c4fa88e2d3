"""Tests of measured behaviour against a model's one-step-ahead predictions on the subjects' own trials.

If the model holds, an event less its predicted probability has a mean of 0 on any trials that are selected by what
came before. So these tests need no model of the schedule of outcomes.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import Case, Inputs
from trialwise.simulation.option_probabilities import predict_options
from trialwise.util.arrays import Array, Columns

CHECKS = "checks"
"""The suffix of an analysis's table of these tests, from which the report says whether a model fits."""
MIN_SUBJECTS = 4
SUM_COLUMNS = ["n_trials", "measured", "predicted", "variance"]


def check_events(
    inputs: Inputs,
    find_events: Callable[[Case], Columns],
    draw_count: int,
    observation: int = 0,
    contrasts: Mapping[str, Mapping[str, float]] | None = None,
) -> dict[str, pd.DataFrame]:
    """Test how often some choices are made against each model's one-step-ahead predictions.

    Args:
        inputs: The dataset, and each subject with their estimates.
        find_events: Returns a row for each event of a subject: its `measure`, the index of its `trial` among the
            subject's trials, and the `option` whose choice is the event, or with `is_complement`, whose rejection is.
            They must depend only on what came before that choice.
        draw_count: The number of posterior draws to average the predictions over.
        observation: The index of the choice within a trial.
        contrasts: Further measures, each as the coefficients of some measures of the events.

    Returns:
        The table `checks`, with `model, measure, measured, predicted, n, p`, or nothing if no model predicts choices.
    """
    task = inputs.dataset.task
    parts = []
    for case, predictions in zip(inputs.cases, inputs.each(_predict_case, draw_count), strict=True):
        if not predictions:
            continue
        events = find_events(case)
        trial = events["trial"]
        choices = getattr(case.subject.trials, task.observed[observation])
        is_complement = events.get("is_complement", False)
        measures, labels = pd.factorize(events["measure"])
        measured = (choices[trial] == events["option"]) != is_complement
        for name, probabilities in predictions.items():
            probability = probabilities[observation, trial, events["option"]]
            predicted = np.where(is_complement, 1 - probability, probability)
            values = (np.ones(len(trial)), measured, predicted, predicted * (1 - predicted))
            is_used = ~np.isnan(predicted)
            sums = [np.bincount(measures[is_used], column[is_used], len(labels)) for column in values]
            labels_by_name = {"model": name, "subject": case.subject.id, "measure": labels}
            parts.append(pd.DataFrame(labels_by_name | dict(zip(SUM_COLUMNS, sums, strict=True))))
    return {CHECKS: build_check_table(pd.concat(parts), contrasts or {})} if parts else {}


def _predict_case(case: Case, draw_count: int) -> dict[str, Array]:
    """Return, for each model that scores choices, the mean of `predict_options` over draws. It is NaN if unscored."""
    task = case.task
    predictions = {}
    for fit in case.fits:
        names = fit.model.outcomes.names or task.observed
        if not set(task.observed) <= set(names):
            continue
        draws = [fit.get_draw(index) for index in range(1 if fit.draws is None else draw_count)]
        mean = predict_options(task, fit.model, case.subject, draws, case.seed)
        is_scored = case.subject.scored[[names.index(name) for name in task.observed]]
        predictions[fit.model.name] = np.where(is_scored[..., None], mean, np.nan)
    return predictions


def build_check_table(
    sums: pd.DataFrame, contrasts: Mapping[str, Mapping[str, float]], tolerance: float = 0.0
) -> pd.DataFrame:
    """Return a t test over subjects for each model and measure, given each subject's `SUM_COLUMNS` of it.

    Trials have equal weights, as a subject's proportion is biased by their number of trials. The error is at least
    that of the model, which matters for rare events. A difference is tested against `tolerance`.
    """
    from scipy.special import stdtr

    sums = sums[sums["n_trials"] > 0]
    totals = sums.groupby(["model", "measure"])["n_trials"].transform("sum").to_numpy()
    shares = sums.assign(
        measured=sums["measured"] / totals, predicted=sums["predicted"] / totals, variance=sums["variance"] / totals**2
    )
    parts = [shares]
    for name, coefficients in contrasts.items():
        if set(coefficients) <= set(shares["measure"]):
            rows = shares[shares["measure"].isin(list(coefficients))]
            weights = rows["measure"].map(coefficients).to_numpy()
            scaled = {column: rows[column] * weights for column in ("measured", "predicted")}
            parts.append(rows.assign(measure=name, variance=rows["variance"] * weights**2, **scaled))
    by_subject = pd.concat(parts).groupby(["model", "measure", "subject"], sort=False)[SUM_COLUMNS].sum()
    by_subject["residual"] = by_subject["measured"] - by_subject["predicted"]
    groups = by_subject.groupby(["model", "measure"], sort=False)
    table = groups.sum()
    counts = groups.size()
    errors = np.sqrt(np.maximum(groups["residual"].var() * counts, table["variance"])).clip(lower=1e-9)
    t_statistics = (table["residual"].abs() - tolerance).clip(lower=0) / errors
    p = 2 * stdtr(counts.where(counts >= MIN_SUBJECTS) - 1, -t_statistics)
    return table[["measured", "predicted"]].assign(n=counts, p=p).reset_index()
