"""Conformance checks for tasks."""

import copy
from functools import partial

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import NotApplicable
from trialwise.conformance.assertions import (
    RandomChoiceModel,
    is_close,
    require,
    require_same_in_a_worker,
    require_simulation,
    run_checks,
    simulate_subject,
)
from trialwise.core.subject import Subject
from trialwise.ingestion.sources import read_sheets
from trialwise.ingestion.table import Table
from trialwise.ingestion.trial_order import sort_trials
from trialwise.tasks.task import Task
from trialwise.util.arrays import Columns, count_rows

_TRIAL_COUNT = 1700  # Enough for a task to infer its settings from the data.
_NO_VECTORS = np.empty((1, 0))


def _simulate_columns(task: Task, bias: float = 0.0) -> Columns:
    require_simulation(task)
    return simulate_subject(task, RandomChoiceModel(task, bias), _NO_VECTORS, _TRIAL_COUNT, seed=0)


def _build_subject(task: Task, columns: Columns) -> Subject:
    return task.subject("check", columns, np.arange(count_rows(columns)))


def check_declarations_agree(task: Task) -> None:
    require(task.required and task.probabilities, "`required` and `probabilities` must each name something")
    require(len(task.observed) in (0, len(task.probabilities)), "`observed` must name a field for each probability")
    require(set(task.observed) <= set(task.events), "every field of `observed` must be among the `events`")


def check_subjects_are_whole(task: Task) -> None:
    columns = _simulate_columns(task)
    for subject in (_build_subject(task, columns), _build_subject(task, task.with_misses(columns))):
        shape = (len(task.probabilities), subject.n_trials)
        require(
            subject.scored.shape == shape and subject.scored.dtype == bool,
            f"`scored` must hold booleans in the shape {shape}: a row for each probability, a column for each trial",
        )
        in_units = [trial for unit in subject.units for trial in range(subject.n_trials)[unit]]
        require(in_units == list(range(subject.n_trials)), "`units` must hold every trial once, in order")
        for name in task.events:
            require(len(getattr(subject.trials, name)) == subject.n_trials, f"{name} must have a value for each trial")


def check_deterministic(task: Task) -> None:
    require(
        is_close(_simulate_columns(task), _simulate_columns(task)),
        "one seed gives two simulations: draw only from `rng`",
    )


def check_inputs_unchanged(task: Task) -> None:
    design = _simulate_columns(task)
    original = copy.deepcopy(design)
    task.simulate(RandomChoiceModel(task), _NO_VECTORS, design, np.random.default_rng(1))
    _build_subject(task, task.with_misses(design))
    require(is_close(design, original), "the task writes to its input columns: return new arrays")


def check_reads_what_it_simulates(task: Task) -> None:
    columns = _simulate_columns(task)
    frame = pd.DataFrame(task.readable(columns)).assign(subject="check")
    table = Table.of(read_sheets(frame, set()))
    require(not task.missing(table), f"a simulated table lacks the columns {', '.join(task.missing(table))}")
    table, order, _ = sort_trials(table, task.counters)
    tidy = task.tidy(table, order)
    simulated = _build_subject(task, columns)
    read = _build_subject(task.configured(tidy.settings), order | tidy.columns)
    for name in task.events:
        require(
            is_close(getattr(simulated.trials, name), getattr(read.trials, name)),
            f"{name} is not the same when a simulated table is read back: `tidy` must undo `readable`",
        )


def check_simulation_follows_the_model(task: Task) -> None:
    if task.chance is None:
        raise NotApplicable("the check requires a task whose observations are choices")
    bias = 0.6
    subject = _build_subject(task, _simulate_columns(task, bias))
    expected = bias + (1 - bias) / task.n_options(subject)
    for scored, name in zip(subject.scored, task.observed, strict=True):
        proportion = np.mean(getattr(subject.trials, name)[scored] == 0)
        require(
            abs(proportion - expected) < 5 * np.sqrt(expected * (1 - expected) / scored.sum()),
            f"a model that gives {name} = 0 a probability of {expected:.2f} chose it on {proportion:.0%} of trials",
        )


def check_survives_a_worker(task: Task) -> None:
    require_simulation(task)
    require_same_in_a_worker(partial(_simulate_columns, task))


CHECKS = (
    check_declarations_agree,
    check_subjects_are_whole,
    check_deterministic,
    check_inputs_unchanged,
    check_reads_what_it_simulates,
    check_simulation_follows_the_model,
    check_survives_a_worker,
)


def check_task(task: Task) -> dict[str, str | None]:
    return run_checks(CHECKS, lambda: task)
