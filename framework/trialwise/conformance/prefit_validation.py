"""Checks before a fit, which reject a model whose defect would give it a plausible but wrong score."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from trialwise.conformance import models as model_checks
from trialwise.conformance.assertions import ConformanceError
from trialwise.conformance.response_models import find_ranking_faults
from trialwise.core.dataset import Dataset
from trialwise.core.model import Model
from trialwise.core.parameters import default_prior
from trialwise.core.subject import Subject
from trialwise.util.code_digest import is_outside_package
from trialwise.util.errors import InputError
from trialwise.util.logger import log


def validate_models_before_fit(models: Sequence[Model], dataset: Dataset) -> None:
    """Raise `InputError` if one of `models` that is not vetted fails a check that affects its rank.

    The checks use synthetic subjects like those of `dataset` or, if its task cannot be simulated, the subject with the
    most observations.
    """
    response_model = dataset.task.response_models.get(dict(dataset.task.settings).get("response_model"))
    if response_model and is_outside_package(type(response_model)) and (faults := find_ranking_faults(response_model)):
        raise InputError(f"The response model {response_model.name} cannot be used, as {faults[0]}.")
    for model in model_checks.select_representative_variants(m for m in models if not m.ignores_responses):
        _require_task_accepts(model, dataset)
    if all(model.vetted for model in models):
        return
    task = dataset.task.like(dataset.columns)
    subjects = dataset.subjects
    largest_subject = max(subjects, key=lambda subject: subject.n_observations)
    for model in model_checks.select_representative_variants(model for model in models if not model.vetted):
        interpreted_model = model.for_few_runs()
        if interpreted_model is not model:
            with suppress(Exception):  # Runs the user's loop, to warn once, not per worker, if it cannot be batched.
                model.likelihood(largest_subject)
        fixture = model_checks.ModelFixture(
            interpreted_model.with_columns(dict(largest_subject.columns)), task, largest_subject
        )
        if not fixture.continuous:  # Synthetic continuous outcomes might lie outside the model's support.
            with suppress(Exception):  # The user's task or model may not support simulation.
                fixture = model_checks.ModelFixture.from_simulation(fixture.model, task)
        checks = [model_checks.check_no_look_at_the_future, model_checks.check_probabilities_sum_to_one]
        if not fixture.real_subject and any(
            _has_missing_values(subject, fixture, name) for subject in subjects for name in task.events
        ):
            checks.append(model_checks.check_missing_is_not_a_value)
        if not (task.events and task.observed):
            log.warning(
                "%s is checked only for a look at later trials, as %s does not declare `events` and `observed`.",
                model.name,
                task.name,
            )
        bound_checks = [partial(check, fixture) for check in checks]
        if subjects_with_resets := [subject for subject in subjects if np.sum(getattr(subject.trials, "reset", 0)) > 1]:
            bound_checks.append(
                partial(
                    model_checks.check_forgets_at_a_reset,
                    model_checks.ModelFixture(interpreted_model, task, subjects_with_resets[0]),
                )
            )
        for check in bound_checks:
            try:
                check()
            except ConformanceError as error:
                raise InputError(
                    f"{model.name} cannot be ranked fairly, as {error}. Correct it; `trialwise check` lists every "
                    "fault. If this is intended, define the model with vetted=True."
                ) from None
            except Exception:  # Raised by the user's model. If the real data raise it too, the fit is flagged.
                continue


def _require_task_accepts(model: Model, dataset: Dataset) -> None:
    """Raise the `InputError` of a task whose own parameters cannot be added to `model`, such as those of its keys."""
    subject = max(dataset.subjects, key=lambda subject: subject.n_observations)
    extended_model = subject.extend_model(model, with_coefficients=False)
    if extended_model is not model:
        vectors = default_prior(extended_model.parameters)(np.zeros((1, len(extended_model.parameters))))
        try:
            extended_model.predict(subject, vectors, 0)
        except InputError:
            raise
        except Exception:  # Raised by the user's model. The fit is then flagged.
            return


def _has_missing_values(subject: Subject, fixture: model_checks.ModelFixture, name: str) -> bool:
    """Return whether the event `name` of `subject` has a code that the task uses only on incomplete trials."""
    values = getattr(subject.trials, name)
    if (values >= 0).all():
        return False
    complete = getattr(fixture.complete_subject.trials, name)
    if np.isnan(values).any() and not np.isnan(complete).any():
        return True
    incomplete = getattr(fixture.incomplete_subject.trials, name)
    return bool((values < 0).any() and (incomplete < 0).any() and not (complete < 0).any())


def require_exclusions_honoured(models: Sequence[Model], dataset: Dataset) -> None:
    """Raise `InputError` if the likelihood of one of `models` ignores the trial exclusions in `dataset`."""
    if "excluded" not in dataset.columns:
        return
    for subject in dataset.subjects:
        columns = dataset.columns_of(subject.id)
        del columns["excluded"]
        unfiltered_subject = dataset.task.scored_subject(subject.id, columns, np.arange(len(columns["row"])))
        if unfiltered_subject.n_observations > subject.n_observations > 0:
            for model in model_checks.select_representative_variants(models):
                vector = default_prior(model.parameters)(np.zeros((1, len(model.parameters))))
                if model.likelihood(subject)(vector)[0] == model.likelihood(unfiltered_subject)(vector)[0]:
                    raise InputError(
                        f"{model.name} scores the trials that are excluded. Its likelihood must sum only over "
                        "`subject.scored`, as `subject.log_likelihood` does."
                    )
            return
