"""`simulate`: behaviour from a model, as a table that `fit` reads."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from trialwise.analyses.analysis import Case
from trialwise.commands.argument_validation import validate_command
from trialwise.core.extra_columns import EXTRA_COLUMN_PREFIX
from trialwise.core.model import Model, require_known_parameters
from trialwise.core.parameters import default_prior
from trialwise.core.settings import reject_unknown_settings
from trialwise.core.subject import Subject
from trialwise.core.task_spec import WITHIN, drop_levels
from trialwise.discovery.registry import Plugins, Registry, to_model_name
from trialwise.inference.covariates import split_factors, split_level
from trialwise.parallel.executor import JobExecutor
from trialwise.simulation.subject_simulation import report_invalid_runs, simulate_subject
from trialwise.storage.writers import write_result
from trialwise.tasks.task import Task
from trialwise.util import limits
from trialwise.util.arrays import Array, Columns, count_rows, stack
from trialwise.util.errors import InputError
from trialwise.util.hashing import derive_seed
from trialwise.util.logger import log
from trialwise.workflows.parameter_input import ParameterInput, Params
from trialwise.workflows.results import Results
from trialwise.workflows.saved_settings import resolve_settings
from trialwise.workflows.subject_fits import build_cases, map_subjects


@validate_command
def simulate(
    model: Any,
    params: Params | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    subjects: int | None = None,
    trials: int | None = None,
    task: str | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Plugins = (),
    seed: int = 0,
    jobs: int | None = None,
) -> pd.DataFrame:
    """Simulate subjects. The table ends with a `true_` column for each parameter.

    Args:
        model: The model, or its full name.
        params: Parameters as for `score`. Without them, each subject's are drawn from the default prior. From a result
            directory, each subject keeps their design unless `trials` or a setting of the task is given.
        out: A CSV file to write the table to.
        subjects: The number of subjects. It may be left out when `params` names them.
        trials: The number of trials for each subject. By default, the task's usual number.
        task: Needed only for a name that models of two tasks share.
        settings: Settings of the task, its simulation and the model.
        plugins: Python files or project directories that define models, tasks or other components.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.

    Returns:
        A row for each trial, as `fit` reads them.
    """
    registry = Registry(plugins, model)
    model_name = to_model_name(model)
    settings = settings or {}
    if task:
        registry.get("tasks", task)
    parameter_input = None if params is None else ParameterInput(registry, params)
    table = parameter_input.table if parameter_input else None
    provenance = parameter_input.provenance if parameter_input else None
    results = parameter_input.results if parameter_input else None
    listed_as, agent = _resolve_model(registry, parameter_input, model_name, task)
    simulator = registry.get("tasks", agent.task)
    if provenance:
        resolve_settings(agent, provenance, settings)
        simulator = simulator.configured(resolve_settings(simulator, provenance, settings))
    fitted_cases = {}
    if results:
        fitted_cases = _build_fitted_cases(registry, results, agent, simulator, settings, trials)
        simulator = simulator.like(results.dataset(registry).columns)
    simulator = simulator.for_simulation(settings)
    agent = agent.configured(settings)
    reject_unknown_settings(settings, [simulator.settings, simulator.simulation, *agent.list_settings()])
    if not provenance:  # A fit's constraints may name the parameters of its other models.
        require_known_parameters([agent])
    if fitted_cases:
        example_subject = next(iter(fitted_cases.values())).subject
    else:
        _, example_subject = simulator.blank_subject("", 10, np.random.default_rng(0))
    agent = agent.prepared(simulator, example_subject)
    learner_size = len(agent.parameters)
    if table:
        agent = table.extend_model(agent, listed_as, example_subject)
    listed_ids = table.list_subject_ids(listed_as) if table else []
    if fitted_cases:
        listed_ids = [subject_id for subject_id in listed_ids if subject_id in fitted_cases]
    ids = _select_subject_ids(listed_ids, subjects)
    if trials is not None and not 1 <= trials <= min(limits.MAX_TRIALS_PER_SUBJECT, limits.MAX_TRIALS / len(ids)):
        raise InputError(
            f"--trials must be from 1 to {limits.MAX_TRIALS_PER_SUBJECT:,} ({limits.MAX_TRIALS:,} in all)."
        )

    def simulate_rows(subject_id: str) -> Columns:
        rng = np.random.default_rng(derive_seed(seed, "simulate", subject_id))
        if fitted_cases:
            case = fitted_cases[subject_id]
            design = case.columns
            subject = case.subject
            subject_task = simulator.calibrated(case.fits[0].units)
        else:
            design, subject = simulator.blank_subject(subject_id, trials, rng)
            subject_task = simulator
        if table:
            vectors = table.get_vectors(agent, listed_as, subject)
            for index, parameter in enumerate(agent.parameters):  # A task's coefficient may also be a setting.
                if parameter.name in settings.keys() & dict(simulator.simulation).keys() and index >= learner_size:
                    vectors[:, index] = getattr(simulator.simulation, parameter.name)
        else:
            vectors = default_prior(agent.parameters)(rng.standard_normal((1, len(agent.parameters))))
        simulated = subject_task.readable(simulate_subject(subject_task, agent, vectors, design, rng))
        simulated = {name.removeprefix(EXTRA_COLUMN_PREFIX): values for name, values in simulated.items()}
        simulated.pop("row", None)
        if WITHIN in simulated and provenance:
            factors = split_factors(provenance.settings["within"])
            levels = np.array([split_level(level, len(factors)) for level in simulated[WITHIN]], dtype=object)
            simulated = drop_levels(simulated) | dict(zip(factors, levels.T, strict=True))
        id_column = np.full(count_rows(design), subject_id, dtype=object)
        return {"subject": id_column, **simulated, **_build_true_columns(agent, vectors, subject, design)}

    with report_invalid_runs():
        [subject_rows] = JobExecutor(jobs).map([lambda: map_subjects(agent, simulate_rows, ids)], "Simulating")
    result = pd.DataFrame(stack(subject_rows), copy=False).infer_objects()
    described_task = simulator.calibrated(fitted_cases[ids[0]].fits[0].units) if fitted_cases else simulator
    overridden = {parameter.name for parameter in agent.parameters[learner_size:]} - settings.keys()
    used = [part for part in described_task.describe_simulation().split(", ") if part.split("=")[0] not in overridden]
    log.info("Simulated %d subjects of %s on %s: %s.", len(ids), agent.name, agent.task, ", ".join(used))
    write_result(out, result, r"subject,.*,true_[^,]+\n", parameter_input.files if parameter_input else ())
    return result


def _resolve_model(
    registry: Registry, parameter_input: ParameterInput | None, pattern: str, task: str | None
) -> tuple[str, Model]:
    """Return the one model that matches `pattern`, preceded by its name in the parameter table."""
    if parameter_input is None:
        return "", registry.model(pattern, task)
    models = parameter_input.resolve_models(pattern, parameter_input.resolve_task_name(task))
    if len(models) > 1:
        raise InputError(f"{pattern!r} matches {len(models)} models. Name one, such as {next(iter(models))}.")
    return next(iter(models.items()))


def _build_fitted_cases(
    registry: Registry, results: Results, model: Model, task: Task, settings: Mapping[str, Any], trials: int | None
) -> dict[str, Case]:
    """Return the fitted subjects by id, or an empty dict if `trials` or `settings` specify another design."""
    if trials is not None or settings.keys() & {*dict(task.settings), *dict(task.simulation)}:
        return {}
    return {case.subject.id: case for case in build_cases(results.dataset(registry), task, results, [model], 0)}


def _select_subject_ids(listed_ids: list[str], count: int | None) -> list[str]:
    """Return the first `count` of `listed_ids`, or the ids "1" to `count` if that list is empty."""
    if count is None and not listed_ids:
        raise InputError("Give the number of subjects to simulate with --subjects N.")
    if count is not None and not 1 <= count <= (len(listed_ids) or limits.MAX_SUBJECTS):
        limit = f"the {len(listed_ids)} that the parameters name" if listed_ids else f"{limits.MAX_SUBJECTS:,}"
        raise InputError(f"--subjects must be from 1 to {limit}, not {count}.")
    return listed_ids[:count] or [str(number + 1) for number in range(count or 0)]


def _build_true_columns(model: Model, vectors: Array, subject: Subject, design: Columns) -> Columns:
    """Return a `true_NAME` column for each parameter, with its value in `vectors` on each trial of `design`."""
    if len(vectors) == 1:
        by_trial = np.repeat(vectors, count_rows(design), axis=0)
    elif subject.records:
        by_trial = vectors[pd.factorize(design[WITHIN])[0]]
    else:
        by_trial = np.repeat(vectors, [unit.stop - unit.start for unit in subject.units], axis=0)
    return {f"true_{parameter.name}": by_trial[:, column] for column, parameter in enumerate(model.parameters)}
