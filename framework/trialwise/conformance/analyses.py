"""Conformance checks for analyses, on subjects simulated from one of the task's models."""

import copy
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import Analysis, Case, Estimates, Inputs, NotApplicable
from trialwise.conformance.assertions import (
    ConformanceError,
    is_close,
    require,
    require_simulation,
    run_checks,
    simulate_subject,
)
from trialwise.conformance.models import ModelFixture
from trialwise.core.dataset import Dataset
from trialwise.core.fitter import parameter_rows, unit_rows
from trialwise.core.model import Model
from trialwise.core.parameters import default_prior
from trialwise.parallel.executor import JobExecutor
from trialwise.tasks.task import Task
from trialwise.util.arrays import stack

_SUBJECT_COUNT = 3


@dataclass(frozen=True)
class AnalysisFixture:
    analysis: Analysis
    inputs: Inputs

    def run_analysis(self) -> pd.DataFrame:
        return self.analysis.run(replace(self.inputs, _shared={}))


def _simulate_inputs(task: Task, model: Model) -> Inputs:
    """Simulate a small study of `task` from `model`, with the true parameters as its estimates."""
    model = ModelFixture.from_simulation(model, task).model
    z = 0.3 * np.random.default_rng(0).standard_normal((_SUBJECT_COUNT, 1, len(model.parameters)))
    vectors = [default_prior(model.parameters)(subject_z) for subject_z in z]
    tables = []
    for number, vector in enumerate(vectors):
        subject_columns = simulate_subject(task, model, vector, None, number)
        n_trials = len(next(iter(subject_columns.values())))
        keys = {"subject": str(number + 1), "session": "1"}
        tables.append({name: np.full(n_trials, key, dtype=object) for name, key in keys.items()} | subject_columns)
    columns = stack(tables)
    dataset = Dataset(task, columns | {"row": np.arange(len(columns["subject"]))})
    cases = []
    rows = []
    for subject, vector in zip(dataset.subjects, vectors, strict=True):
        units = {name: np.array(values) for name, values in unit_rows(model, subject, vector, 0).items()}
        cases.append(Case(task, subject, dataset.columns_of(subject.id), [Estimates(model, vector, units)], 0))
        rows.append(parameter_rows(model, subject, vector, np.stack([vector, vector], axis=1)))
    parameters = pd.DataFrame(stack(rows)).assign(model=model.name)
    return Inputs(dataset, cases, [model], parameters, None, JobExecutor(1, progress=False))


def check_table_suits_its_declaration(fixture: AnalysisFixture) -> None:
    table = fixture.run_analysis()
    analysis = fixture.analysis
    require(isinstance(table, pd.DataFrame) and len(table), "`run` must return rows, or raise NotApplicable")
    if type(analysis).further is Analysis.further:
        missing_columns = [name for name in (*analysis.by, *analysis.values) if name not in table]
        require(
            not missing_columns, f"`by` and `values` name columns that the table lacks: {', '.join(missing_columns)}"
        )
    further = analysis.further(table, fixture.inputs)
    require(
        all(isinstance(extra_table, pd.DataFrame) for extra_table in further.values()),
        "`further` must return DataFrames",
    )


def check_runs_without_a_fit(fixture: AnalysisFixture) -> None:
    inputs = fixture.inputs
    cases = [replace(case, fits=[]) for case in inputs.cases]
    unfitted = replace(inputs, cases=cases, models=[], parameters=pd.DataFrame({"model": []}), _shared={})
    try:
        fixture.analysis.run(unfitted)
    except NotApplicable:
        return
    except IndexError, KeyError, StopIteration:
        raise ConformanceError(
            "`run` fails on data with no fit: return the measured values, or raise NotApplicable"
        ) from None


def check_deterministic(fixture: AnalysisFixture) -> None:
    if not fixture.analysis.repeatable:
        raise NotApplicable("the analysis sets repeatable=False")
    require(
        is_close(fixture.run_analysis(), fixture.run_analysis()),
        "two identical calls differ: draw random numbers from `case.seed`",
    )


def check_inputs_unchanged(fixture: AnalysisFixture) -> None:
    def list_input_data() -> list:
        return [part for case in fixture.inputs.cases for part in (case.columns, case.subject.trials._asdict())]

    before = copy.deepcopy(list_input_data())
    fixture.run_analysis()
    require(
        all(map(is_close, before, list_input_data(), strict=True)),
        "the analysis writes to a subject's trials: work on a copy",
    )


def check_draws_a_figure(fixture: AnalysisFixture) -> None:
    from matplotlib.figure import Figure

    from trialwise.figures import render

    table = fixture.run_analysis()
    name = fixture.analysis.name
    further = fixture.analysis.further(table, fixture.inputs)
    figure = fixture.analysis.draw(
        {name: table} | {f"{name}-{suffix}": extra_table for suffix, extra_table in further.items()}
    )
    require(isinstance(figure, Figure), "`figure` must return the matplotlib Figure, not its axes")
    render(figure, "svg")


CHECKS = (
    check_table_suits_its_declaration,
    check_runs_without_a_fit,
    check_deterministic,
    check_inputs_unchanged,
    check_draws_a_figure,
)


def check_analysis(analysis: Analysis, task: Task, model: Model) -> dict[str, str | None]:
    @cache
    def get_inputs() -> Inputs:
        require_simulation(task)
        return _simulate_inputs(task, model)

    def build_fixture() -> AnalysisFixture:
        cases = [
            replace(case, subject=copy.deepcopy(case.subject), columns=copy.deepcopy(case.columns))
            for case in get_inputs().cases
        ]
        return AnalysisFixture(analysis, replace(get_inputs(), cases=cases))

    return run_checks(CHECKS, build_fixture)
