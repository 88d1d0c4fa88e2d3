"""Parameters with a per-subject upper bound. A fitter uses the declared range, which is rescaled for each subject."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trialwise.core.model import Model
from trialwise.core.parameters import Parameter
from trialwise.core.subject import Subject
from trialwise.util.arrays import Array, Columns, Likelihood
from trialwise.util.errors import InputError


def _compute_scale_factor(parameter: Parameter, subject: Subject) -> float:
    """Return the ratio of the subject's range of `parameter` to its declared range, or 1 without a subject bound."""
    upper = getattr(subject.trials, parameter.upper_from) if parameter.upper_from else np.nan
    return 1.0 if np.isnan(upper) else (upper - parameter.lower) / (parameter.upper - parameter.lower)


def _rescale_values(parameters: Sequence[Parameter], values: Array, factors: Any) -> Array:
    """Multiply the distance of `values` from each parameter's lower bound by `factors`."""
    lower = np.array([parameter.lower if parameter.upper_from else 0.0 for parameter in parameters])
    return lower + (values - lower) * factors


def _compute_scale_factors(
    parameters: Sequence[Parameter], subject: Subject, levels: Sequence[str] | None
) -> list[float]:
    """Return each parameter's scale factor, from the subject's record at the matching entry of `levels`."""
    records = [subject.records.get(level, subject) for level in levels or [""] * len(parameters)]
    return [_compute_scale_factor(parameter, record) for parameter, record in zip(parameters, records, strict=True)]


def to_subject_bounds(
    parameters: Sequence[Parameter], subject: Subject, values: Array, levels: Sequence[str] | None = None
) -> Array:
    """Rescale `values` from the declared ranges to the ranges of `subject`.

    The last axis of `values` runs over `parameters`. `levels` gives each parameter's within-subject level.
    """
    return _rescale_values(parameters, values, _compute_scale_factors(parameters, subject, levels))


def to_declared_bounds(parameters: Sequence[Parameter], subject: Subject, values: Array) -> Array:
    """Rescale `values` from the ranges of `subject` to the declared ranges."""
    return _rescale_values(parameters, values, np.reciprocal(_compute_scale_factors(parameters, subject, None)))


def to_median_bounds(parameters: Sequence[Parameter], subjects: Sequence[Subject], values: Array) -> Array:
    """Rescale group-level `values` from the declared ranges to the median ranges of `subjects`."""
    factors = [_compute_scale_factors(parameters, subject, None) for subject in subjects]
    return _rescale_values(parameters, values, np.median(factors, axis=0))


def require_nonempty_bounds(model: Model, subjects: Sequence[Subject]) -> None:
    """Raise `InputError` if a subject's upper bound for a parameter does not exceed its lower bound."""
    for parameter in (parameter for parameter in model.parameters if parameter.upper_from):
        for subject in (subject for subject in subjects if _compute_scale_factor(parameter, subject) <= 0):
            raise InputError(
                f"{model.name} needs {parameter.name} to lie between {parameter.lower:g} and {parameter.upper_from}, "
                f"which is {getattr(subject.trials, str(parameter.upper_from)):g} for subject {subject.id}. Exclude "
                "such values; `trialwise list --settings` shows any setting that does."
            )


def wrap_for_fitting(model: Model) -> Model:
    """Return a model that accepts vectors in the declared ranges, and rescales them for each subject."""
    return _RescaledBoundsModel(model) if any(parameter.upper_from for parameter in model.parameters) else model


def restore_subject_bounds(model: Model, subjects: Sequence[Subject], tables: dict[str, Columns]) -> None:
    """Rescale the `tables` of a fit of `wrap_for_fitting(model)` to each subject's ranges, in place."""
    if not any(parameter.upper_from for parameter in model.parameters):
        return
    by_name = {parameter.name: parameter for parameter in model.parameters}
    by_id = {subject.id: subject for subject in subjects}
    if rows := tables.get("parameters"):
        parameters = [by_name[name] for name in rows["parameter"]]
        levels = rows.get("level", [""] * len(rows["subject"]))
        records = [by_id[id].records.get(level, by_id[id]) for id, level in zip(rows["subject"], levels, strict=True)]
        factors = list(map(_compute_scale_factor, parameters, records, strict=True))
        rows |= {name: _rescale_values(parameters, rows[name], factors) for name in ("estimate", "lower", "upper")}
    if "natural_median" in (group := tables.get("group", {})):
        parameters = [by_name[name] for name in group["parameter"]]
        group["natural_median"] = to_median_bounds(parameters, subjects, group["natural_median"])


class _RescaledBoundsModel(Model):
    def __init__(self, model: Model) -> None:
        self.model = model
        self.name = model.name
        self.family = model.family
        self.task = model.task
        self.thread_safe = model.thread_safe

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.model.parameters

    def likelihood(self, subject: Subject) -> Likelihood:
        likelihood = self.model.likelihood(subject)
        factors = _compute_scale_factors(self.parameters, subject, None)
        return lambda vectors: likelihood(_rescale_values(self.parameters, vectors, factors))

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        return self.model.predict(subject, to_subject_bounds(self.parameters, subject, vectors), seed)

    def build_record_likelihood(self, subject: Subject, is_varying: Array) -> Likelihood:
        is_bounded = np.array([bool(parameter.upper_from) for parameter in self.parameters])
        likelihood = self.model.build_record_likelihood(subject, is_varying | is_bounded)
        parameters = self.parameters * len(subject.records)
        factors = _compute_scale_factors(parameters, subject, [k for k in subject.records for _ in self.parameters])
        return lambda vectors: likelihood(_rescale_values(parameters, vectors, factors))

    def predict_records(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        records = subject.records.values() or [subject]
        factors = [_compute_scale_factors(self.parameters, record, None) for record in records]
        return self.model.predict_records(subject, _rescale_values(self.parameters, vectors, factors), seed)
