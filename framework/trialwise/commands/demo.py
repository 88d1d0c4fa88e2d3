"""`demo`: simulate a small study of each task, and fit it."""

import logging
import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise.commands.argument_validation import validate_command
from trialwise.commands.fit import fit
from trialwise.commands.report import report
from trialwise.commands.simulate import simulate
from trialwise.core.model import Model
from trialwise.core.parameters import to_natural
from trialwise.discovery.registry import Registry
from trialwise.parallel.executor import JobExecutor
from trialwise.util.logger import log
from trialwise.workflows.results import Results


@validate_command
def demo(out: str | os.PathLike[str] | None = None, *, seed: int = 0, jobs: int | None = None) -> dict[str, Results]:
    """Simulate and fit each plugin's example study. Return the results by the name of the simulated model.

    With a directory to write to, each also gets a report.

    Args:
        out: A directory to write to.
        seed: Determines every random number.
        jobs: The number of cores to use. By default, all.

    Returns:
        Results by model.
    """
    models = [model for model in Registry().all("models") if model.example]
    sizes = {model.name: model.example.subjects * model.example.trials for model in models if model.example}
    models.sort(key=lambda model: sizes[model.name], reverse=True)  # The largest start first, to balance the workers.
    log.info("Simulating and fitting a study of each task. The first run also compiles the models.")
    studies = JobExecutor(jobs).map([partial(_run_example, model, out, seed) for model in models], "Studies")
    results = {model.name: study for model, study in zip(models, studies, strict=True)}
    return {name: results[name] for name in sizes}


def _run_example(model: Model, out: str | os.PathLike[str] | None, seed: int) -> Results:
    """Simulate and fit `model.example`. Only warnings are logged, because parallel jobs' messages would interleave."""
    assert model.example
    values, subject_count, trial_count, settings, rival_names = model.example
    means = [parameter.real(np.array(values[parameter.name])) for parameter in model.parameters]
    points = means + 0.2 * np.random.default_rng(seed).standard_normal((subject_count, len(means)))
    parameter_names = [parameter.name for parameter in model.parameters]
    params = pd.DataFrame(to_natural(model.parameters, points), columns=parameter_names)
    params["subject"] = params.index + 1
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        data = simulate(model.name, params, task=model.task, trials=trial_count, settings=settings, seed=seed, jobs=1)
        directory = None if out is None else Path(out, model.task)
        model_names = (model.name, *rival_names) if rival_names else ()
        results = fit(data, directory, models=model_names, task=model.task, seed=seed, jobs=1)
        if directory:
            report(results, jobs=1)
    finally:
        log.setLevel(level)
    return results
