"""`power`: statistical power by number of subjects and trials."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field

from trialwise.commands.argument_validation import validate_command
from trialwise.core.model import require_known_parameters
from trialwise.core.settings import Settings, reject_unknown_settings
from trialwise.discovery.registry import Plugins, Registry, to_model_name
from trialwise.inference.unit_design import SESSION
from trialwise.ingestion.sheet import Source
from trialwise.parallel.executor import JobExecutor
from trialwise.storage.derived_files import write_outputs
from trialwise.storage.job_cache import JobCache, compute_cache_key
from trialwise.storage.locking import lock_study_directory
from trialwise.util import limits
from trialwise.util.errors import InputError, format_count, unknown
from trialwise.util.hashing import compute_digest
from trialwise.util.logger import log
from trialwise.workflows.fitting import merge_design_settings, require_design_support
from trialwise.workflows.population import Population
from trialwise.workflows.power_simulation import EffectSpec, PowerSimulation, SubjectTemplate
from trialwise.workflows.power_summary import summarise_power
from trialwise.workflows.results import Results, load, log_old_format
from trialwise.workflows.subject_fits import build_cases, build_simulation_task, select_models_with_parameters


class PowerSettings(Settings):
    reliability: float | None = Field(
        default=None, ge=0, le=1, description="Every parameter's correlation between levels. By default, as fitted."
    )


@validate_command
def power(
    study: str | os.PathLike[str] | Results | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    effect: str | Sequence[str],
    subjects: int | Sequence[int],
    trials: int | Sequence[int] = (),
    repeats: int = 100,
    model: Any = None,
    params: Source | None = None,
    formula: str | Sequence[str] = (),
    within: str | Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: Plugins = (),
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> pd.DataFrame:
    """Simulate studies of each size with an effect, refit them, and count how often it is detected at p < 0.05.

    Args:
        study: A result directory, or the `Results` of `fit`. It gives the group, the design and the formula.
        out: A directory for the table and the curve. The same call resumes it.
        effect: As in `"w:group=0.5"`, on the unconstrained scale; or several such. A column that the fit lacks
            divides the subjects into halves.
        subjects: The sample sizes to try, over all groups.
        trials: The numbers of trials to try, for each level. By default, the study's own designs are used.
        repeats: Simulated studies of each size.
        model: By default, the best one. With no `study`, it is needed.
        params: A table with the columns `parameter, mean, sd`, on the unconstrained scale, to replace the fitted ones.
        formula: In place of the fit's.
        within: A name for two conditions within each subject, if the fit has none; or several, which are crossed. It
            needs the setting `reliability`.
        settings: `reliability`, and settings of the task's simulation and of the fitter.
        plugins: Python files that define the model.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.
        scheduler: The address of a Dask scheduler, to run on a cluster.

    Returns:
        A row for each design and effect: the `power` with its 95% interval, the `bias` and the `coverage`.
        From a `study`, the power is averaged over the uncertainty of its group values, which the interval includes.
    """
    registry = Registry(plugins, model or ())
    executor = JobExecutor(jobs, scheduler)
    subject_counts = sorted(set(np.atleast_1d(subjects).tolist()))
    trial_counts = sorted(set(np.atleast_1d(trials).tolist()))
    _validate_sizes(subject_counts, trial_counts, repeats)
    settings = merge_design_settings(settings or {}, formula, within)
    plan = _plan_simulation(registry, study, model and to_model_name(model), params, settings, seed)
    effect_texts = [effect] if isinstance(effect, str) else effect
    has_sessions = plan.fitter.questions.by_unit  # Then the terms depend on the number of trials.
    example_trial_count = min(trial_counts, default=None) if has_sessions else 10
    plan = _with_effects(plan, [EffectSpec.parse(text) for text in effect_texts], example_trial_count)
    designs = {}  # The number of trials to report, by (subject_count, trial_count).
    for subject_count, trial_count in product(subject_counts, trial_counts or [None]):
        planned_subjects = plan.plan_subjects(subject_count, trial_count, np.random.default_rng(0))
        blank_subjects = [planned.blank for planned in planned_subjects]
        plan.fitter.check(plan.model, blank_subjects)
        lengths = [record.n_trials for subject in blank_subjects for record in subject.records.values() or [subject]]
        designs[subject_count, trial_count] = trial_count or int(np.median(lengths))
    formulas = "; ".join(plan.fitter.questions.formulas)
    log.info(
        "Simulating %s of %s, and fitting %s.",
        format_count(len(designs) * repeats, "sample"),
        plan.model.name,
        formulas,
    )
    identity = _build_identity(plan)
    template_data = [
        (template.covariates, compute_digest(*map(list, (template.columns or {}).values())))
        for template in plan.templates
    ]
    study_key = compute_cache_key([plan.templates[0].task, plan.fitter, plan.model], identity, template_data)
    specs = [(*design, repeat) for design in reversed(designs) for repeat in range(repeats)]
    job_specs = {compute_digest(study_key, *spec): spec for spec in specs}
    simulation_jobs = {key: partial(plan.simulate_and_fit, *spec) for key, spec in job_specs.items()}
    directory = None if out is None else Path(out)
    with lock_study_directory(directory, "power", identity):
        studies, failures = JobCache(directory).collect_results(simulation_jobs, executor, "Simulating")
        if not studies:
            raise InputError(f"No simulated study could be fitted: {next(iter(failures.values()))}")
        for cause in set(failures.values()):
            log.warning("Some fits failed, and count as not detecting the effect: %s", cause)
        rows = []
        for key, (subject_count, trial_count, repeat) in job_specs.items():
            labels = {"subjects": subject_count, "trials": designs[subject_count, trial_count], "repeat": repeat + 1}
            effect_estimates = studies.get(key, [{}] * len(plan.effects))
            for true_effect, estimate in zip(plan.effects, effect_estimates, strict=True):
                rows.append(labels | true_effect._asdict() | estimate)
        estimates = pd.DataFrame(rows).sort_values(["subjects", "trials", "repeat"], ignore_index=True)
        group_values = [plan.sample_population(repeat).list_uncertain_values() for repeat in range(repeats)]
        table = summarise_power(estimates, np.array(group_values))
        if directory:
            _save_tables(directory, table, estimates)
    return table


def _validate_sizes(subject_counts: Sequence[int], trial_counts: Sequence[int], repeats: int) -> None:
    if not subject_counts or not all(4 <= count <= limits.MAX_SUBJECTS for count in subject_counts):
        raise InputError(f"--subjects takes whole numbers from 4 to {limits.MAX_SUBJECTS:,}.")
    max_trials = min(limits.MAX_TRIALS_PER_SUBJECT, limits.MAX_TRIALS // max(subject_counts))
    if not all(1 <= count <= max_trials for count in trial_counts):
        raise InputError(f"--trials takes whole numbers from 1 to {max_trials:,}.")
    if not 1 <= repeats <= limits.MAX_REPEATS:
        raise InputError(f"--repeats must be from 1 to {limits.MAX_REPEATS:,}, not {repeats}.")


def _plan_simulation(
    registry: Registry,
    study: Any,
    model_name: str | None,
    params: Source | None,
    settings: Mapping[str, Any],
    seed: int,
) -> PowerSimulation:
    """Return a simulation with no effects yet, based on the fitted `study`, or else on `model_name` and `params`."""
    if study is not None:
        results = load(study)
        dataset = results.dataset(registry)
        model_names = select_models_with_parameters(results, [model_name] if model_name else ())
        [model] = results.model_objects(model_names[:1], registry, dataset)
        fitter = results.fitter(registry)
        log_old_format(results.path, results.manifest.fitted_in_format)
        population = Population.from_results(results, model.name)
        if population.means and not population.sd_intervals:
            log.warning(
                "The fit of %s has no intervals for its SDs, so the power's interval takes them as known.", model.name
            )
        task = build_simulation_task(dataset, {})
        declared_settings = [task.simulation]
        task = task.for_simulation(settings)
        templates = []
        for case in build_cases(dataset, task, results, [model], seed):
            units = case.fits[0].units
            subject_task = task.calibrated(units) if units else task
            templates.append(SubjectTemplate(subject_task, case.columns, case.subject.covariates))
    elif model_name:
        model = registry.model(model_name).configured(settings)
        task = registry.get("tasks", model.task).for_simulation(settings)
        fitter = registry.get_default_fitter(model.task)
        declared_settings = [task.settings, task.simulation, *model.list_settings()]
        require_known_parameters([model])
        task = task.scoring(model.outcomes)
        model = model.prepared(task, task.blank_subject("", None, np.random.default_rng(0))[1])
        templates = [SubjectTemplate(task)]
        population = Population()
    else:
        raise InputError("Give a result directory, or else a model with --model and its group values with --params.")
    fitted_within = fitter.questions.within
    fitter = fitter.configured(settings)
    require_design_support(registry, fitter, ["formula", *settings])
    example_subject = templates[0].task.blank_subject("", None, np.random.default_rng(0))[1] if study is None else None
    model = fitter.extend_model(model, [example_subject] * 2 if example_subject else dataset.subjects)
    reject_unknown_settings(settings, [*declared_settings, fitter.settings, PowerSettings()])
    if params is not None:
        population = population.with_overrides(params, model)
    population.require_all_parameters(model)
    reliability = PowerSettings.pick(settings).reliability
    new_levels = fitter.questions.within != fitted_within
    if new_levels and fitted_within:
        raise InputError(f"This fit has the levels of {fitted_within} already, so --within cannot name others.")
    if new_levels and reliability is None:
        raise InputError("Power within subjects depends on the reliability. Give it, as in --set reliability=0.7.")
    return PowerSimulation(templates, model, fitter, population, reliability, seed, new_levels=new_levels)


def _with_effects(plan: PowerSimulation, effects: Sequence[EffectSpec], trial_count: int | None) -> PowerSimulation:
    """Return `plan` with `effects`. A term that the formulas lack is added to them, for all parameters."""
    if not effects:
        raise InputError("Name an effect to simulate, as in --effect w:group=0.5.")
    parameter_names = [parameter.name for parameter in plan.model.parameters]
    resolved_effects = []
    for effect in effects:
        if effect.parameter not in parameter_names:
            raise unknown("parameter", effect.parameter, parameter_names)
        if not effect.resolve_term(_build_design(_with_new_factors(plan), trial_count)):
            formulas = [*plan.fitter.questions.formulas, f"all ~ {effect.term.replace(':', ' * ')}"]
            plan = replace(plan, fitter=plan.fitter.configured({"formula": formulas}))
        plan = _with_new_factors(plan)
        design = _build_design(plan, trial_count)
        resolved = effect.resolve_term(design)
        if not resolved:
            raise InputError(f"{effect.parameter} does not vary with {effect.term} in this design.")
        resolved_effects.append(resolved)
        if interactions := resolved.find_interactions(design):
            log.info(
                "Because the formula has %s, %s is the effect where the other term is zero or at its reference level.",
                interactions[0],
                resolved.term,
            )
    for name in plan.new_factors:
        log.info("%s is a new factor, which divides the subjects into halves.", name)
    return replace(plan, effects=tuple(resolved_effects))


def _with_new_factors(plan: PowerSimulation) -> PowerSimulation:
    """Return `plan` with `new_factors` set to the columns that its formulas use and its subjects lack."""
    questions = plan.fitter.questions
    existing = {name.casefold() for name in (*plan.templates[0].covariates, *questions.factors)}
    existing |= {SESSION} if questions.by_unit else set()
    return replace(plan, new_factors=tuple(name for name in questions.columns if name.casefold() not in existing))


def _build_design(plan: PowerSimulation, trial_count: int | None) -> Any:
    """Return the design of a small study that has every template and every combination of the new factors."""
    subject_count = max(len(plan.templates), 2 ** min(len(plan.new_factors), 8), 4)
    return plan.build_group_design(plan.plan_subjects(subject_count, trial_count, np.random.default_rng(0)))


def _build_identity(plan: PowerSimulation) -> dict[str, Any]:
    """Return the JSON values that distinguish `plan` from a different power study in the same directory."""
    population = {
        name: [[*key, value] for key, value in values.items()] for name, values in vars(plan.population).items()
    }
    identity = {
        "model": plan.model.name,
        "effects": plan.effects,
        "formulas": plan.fitter.questions.formulas,
        "seed": plan.seed,
        "within": plan.fitter.questions.within,
        "reliability": plan.reliability,
        "simulation": dict(plan.templates[0].task.simulation),
        "population": population,
    }
    return json.loads(json.dumps(identity))


def _save_tables(directory: Path, power_table: pd.DataFrame, estimates: pd.DataFrame) -> None:
    from trialwise.figures import render
    from trialwise.reporting.plots import plot_power_curve

    curve = render(plot_power_curve(power_table), "svg")
    write_outputs(directory, {"power": power_table, "estimates": estimates}, {"power": curve})
