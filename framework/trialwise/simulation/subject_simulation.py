"""Simulating one subject, with support for within-subject levels, extra columns and non-choice outcomes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from trialwise.core.episodes import bind_vectors
from trialwise.core.extra_columns import EXTRA_COLUMN_PREFIX
from trialwise.core.model import Model
from trialwise.core.outcomes import OutcomeSpec
from trialwise.core.task_spec import WITHIN, drop_levels
from trialwise.simulation.choice_simulation import InvalidRunError
from trialwise.simulation.task_simulator import TaskSimulator
from trialwise.util.arrays import Array, Columns, count_rows, stack, take
from trialwise.util.errors import InputError, format_count
from trialwise.util.logger import log

_MAX_ATTEMPTS = 5000
_invalid_run_counts: Counter[str] = Counter()


def take_invalid_run_counts() -> Counter[str]:
    """Return by model how many invalid runs this process has drawn again, and reset the counts."""
    counts = _invalid_run_counts.copy()
    _invalid_run_counts.clear()
    return counts


def log_invalid_run_counts(counts: Counter[str]) -> None:
    for name, count in counts.items():
        log.warning("%s gave NaN in %s. Each was drawn again.", name, format_count(count, "simulated run"))


@contextmanager
def report_invalid_runs() -> Iterator[None]:
    """Log on exit how many invalid runs this process has drawn again."""
    yield
    log_invalid_run_counts(take_invalid_run_counts())


def can_simulate(task: TaskSimulator, model: Model) -> bool:
    """Return whether `model` can be simulated in `task` under a real subject's design."""
    drawn_outcomes = set(model.outcomes.names) - set(task.observed)
    return (model.draws_outcomes or not drawn_outcomes) and (
        type(task).simulate is not TaskSimulator.simulate or not _can_generate_choices(task, model)
    )


def simulate_subject(
    task: TaskSimulator, model: Model, vectors: Array, design: Columns, rng: np.random.Generator
) -> Columns:
    """Return the tidy columns of one subject simulated from `model` under `design`.

    This extends `Task.simulate` to models with extra columns or non-choice outcomes. If `design` has within-subject
    levels, `vectors` has a row for each, in order of first occurrence.
    """
    if WITHIN in design:
        episodes = task.scored_subject("", design, np.arange(count_rows(design))).episodes
        simulated = stack(
            simulate_subject(
                task, *bind_vectors(model, episode, vectors), take(drop_levels(design), episode.row_indices), rng
            )
            for episode in episodes
        )
        return design | take(simulated, np.argsort(np.concatenate([episode.row_indices for episode in episodes])))
    drawn_outcomes = [name for name in model.outcomes.names if name not in task.observed]
    if not drawn_outcomes:
        return _simulate_choices(task, model, vectors, design, rng)
    if not model.draws_outcomes:
        raise InputError(f"{model.name} cannot be simulated, as it defines no draw= for {drawn_outcomes[0]}.")
    rows = np.arange(count_rows(design))
    seed = rng.integers(2**62)
    keys = {name: EXTRA_COLUMN_PREFIX + name if name in model.columns else name for name in drawn_outcomes}
    if not (_can_generate_choices(task, model) or design.keys() >= set(keys.values())):
        raise InputError(f"{model.name} makes no choices, so it is simulated only from a fit, with no --trials.")
    design = design | {key: design.get(key, np.ones(len(rows))).astype(float) for key in keys.values()}
    # Fixed-point iteration: with one seed, each pass makes at least one more trial final. Two usually suffice.
    for _ in range(len(rows) + 2):
        rng = np.random.default_rng(seed)
        columns = (
            _simulate_choices(task, model, vectors, design, rng) if _can_generate_choices(task, model) else dict(design)
        )
        subject = task.scored_subject("", columns, rows)
        for name, values in model.draw(subject, vectors, rng).items():
            key = keys[name]
            missing_mask = np.isnan(design[key][subject.rows])
            columns[key] = np.full(len(rows), np.nan)
            columns[key][subject.rows] = np.where(missing_mask, np.nan, values)
        if all(np.allclose(columns[key], design[key], rtol=1e-12, atol=0, equal_nan=True) for key in keys.values()):
            return columns
        design = design | {key: columns[key] for key in keys.values()}
    raise InputError(f"{model.name} cannot be simulated: its draw of {drawn_outcomes[0]} depends on the drawn value.")


def _can_generate_choices(task: TaskSimulator, model: Model) -> bool:
    """Return whether `model` scores all of the task's `observed` fields, and so can generate them."""
    return not model.outcomes.names or bool(task.observed and set(task.observed) <= set(model.outcomes.names))


def _simulate_choices(
    task: TaskSimulator, model: Model, vectors: Array, design: Columns, rng: np.random.Generator
) -> Columns:
    """Return `design` with choices simulated from `model`, which reads its extra columns from `design`."""
    if not _can_generate_choices(task, model):
        raise InputError(f"{model.name} cannot be simulated, as it scores only some of the choices.")
    if model.columns and model.given_columns is None:
        extra_columns = task.scoring(OutcomeSpec()).scored_subject("", design, np.arange(count_rows(design))).columns
        if missing := [name for name in model.columns if name not in extra_columns]:
            raise InputError(
                f"{model.name} needs the column {missing[0]!r}, which a new design lacks. Simulate from a "
                "result directory, with no --trials, or use `recover`."
            )
        model = model.with_columns(dict(extra_columns))
    for _ in range(_MAX_ATTEMPTS):
        try:
            return design | task.simulate(model, vectors, design, rng)
        except InvalidRunError as error:
            _invalid_run_counts[model.name] += 1
            reason = str(error)
    del _invalid_run_counts[model.name]
    subject = f" for subject {design['subject'][0]}" if "subject" in design else ""
    values = ", ".join(f"{p.name}={value:.4g}" for p, value in zip(model.parameters, vectors[0], strict=True))
    raise InputError(
        f"{model.name} cannot be simulated{subject} at {values}: {_MAX_ATTEMPTS} runs were invalid. {reason}"
    )
