"""Conformance checks for fitters, on a Bernoulli model whose estimates are known analytically."""

import json
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trialwise.conformance.assertions import is_close, require, require_same_in_a_worker, run_checks
from trialwise.core.fitter import Fitter, fit_as_json
from trialwise.core.model import Model
from trialwise.core.parameters import Parameter
from trialwise.core.subject import Subject
from trialwise.util.arrays import Array, Columns, Likelihood, stack

_TRIAL_COUNT = 400
_PROPORTIONS = np.array([0.5, 0.15, 0.3, 0.6, 0.75, 0.85])


class _BernoulliTrials(NamedTuple):
    heads: Array


class _BernoulliModel(Model):
    """Independent coin flips with the probability `p` of heads."""

    name = family = task = "coin"
    parameters = (Parameter("p", 0, 1),)

    def likelihood(self, subject: Subject) -> Likelihood:
        return lambda vectors: subject.log_likelihood(self._compute_probabilities(subject, vectors)[None])

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        return {"p_heads": self._compute_probabilities(subject, vectors)[:, 0]}

    def _compute_probabilities(self, subject: Subject, vectors: Array) -> Array:
        heads = subject.trials.heads[:, None]
        return heads * vectors[:, 0] + (1 - heads) * (1 - vectors[:, 0])


def _build_subjects() -> list[Subject]:
    trials = np.arange(_TRIAL_COUNT)
    scored = np.ones((1, _TRIAL_COUNT), dtype=bool)
    return [
        Subject(
            f"s{index}",
            _BernoulliTrials(1.0 * (trials < proportion * _TRIAL_COUNT)),
            trials,
            scored,
            (slice(0, _TRIAL_COUNT),),
        )
        for index, proportion in enumerate(_PROPORTIONS)
    ]


def _run_fitter(fitter: Fitter, subjects: list[Subject] | None = None) -> dict[str, Any]:
    """Fit `subjects` with `fitter` and return the tables, using the same job grouping and JSON encoding as `fit`."""
    subjects = subjects or _build_subjects()
    groups = [subjects] if fitter.pools_subjects else [[subject] for subject in subjects]
    fits = [json.loads(fit_as_json(fitter, _BernoulliModel(), group, 0))["tables"] for group in groups]
    return {name: stack(fit[name] for fit in fits) for name in fits[0]}


def check_tables_are_whole(fitter: Fitter) -> None:
    tables = _run_fitter(fitter)
    for name, table in tables.items():
        require(len({len(column) for column in table.values()}) < 2, f"the columns of {name} differ in length")
    require("log_evidence" in tables["evidence"], "`evidence` must have the column log_evidence")
    rows = tables.get("parameters", {})
    require(
        {"unit", "parameter", "estimate", "lower", "upper"} <= rows.keys()
        and list(rows["subject"]) == list(tables["evidence"]["subject"]),
        "`parameters` must have a row for each subject and parameter: build it with parameter_rows",
    )


def check_deterministic(fitter: Fitter) -> None:
    require(
        is_close(_run_fitter(fitter), _run_fitter(fitter)),
        "two identical calls differ: draw random numbers only from the seed",
    )


def check_finds_the_parameters(fitter: Fitter) -> None:
    rows = _run_fitter(fitter)["parameters"]
    worst_index = np.abs(rows["estimate"] - _PROPORTIONS).argmax()
    estimate = rows["estimate"][worst_index]
    expected = _PROPORTIONS[worst_index]
    require(
        abs(estimate - expected) < 0.05,
        f"a coin with {expected:.0%} heads in {_TRIAL_COUNT} flips gets p = {estimate:.3g}: "
        "estimates must be on the natural scale",
    )
    require(
        not ((rows["lower"] > rows["estimate"]) | (rows["upper"] < rows["estimate"])).any(),
        "an estimate lies outside its own interval",
    )


def check_evidence_is_plausible(fitter: Fitter) -> None:
    max_log_likelihood = _TRIAL_COUNT * (
        _PROPORTIONS * np.log(_PROPORTIONS) + (1 - _PROPORTIONS) * np.log(1 - _PROPORTIONS)
    )
    deficit = max_log_likelihood - _run_fitter(fitter)["evidence"]["log_evidence"]
    require(
        ((deficit > -1e-6) & (deficit < 10)).all(),
        f"log_evidence must lie a little below the highest log likelihood, and differs from it by {-deficit[0]:+.3g}",
    )


def check_failure_is_not_hidden(fitter: Fitter) -> None:
    first, *other_subjects = _build_subjects()
    try:
        tables = _run_fitter(
            fitter, [replace(first, trials=_BernoulliTrials(np.full(_TRIAL_COUNT, np.nan))), *other_subjects]
        )
    except Exception:  # The user's fitter may raise: the scheduler then records the job as failed.
        return
    require(
        not np.isfinite(np.array(tables["evidence"]["log_evidence"][0], dtype=float)),
        "a subject whose likelihood is always NaN has a finite log_evidence: return NaN, or raise",
    )


def check_survives_a_worker(fitter: Fitter) -> None:
    require_same_in_a_worker(partial(_run_fitter, fitter))


CHECKS = (
    check_tables_are_whole,
    check_deterministic,
    check_finds_the_parameters,
    check_evidence_is_plausible,
    check_failure_is_not_hidden,
    check_survives_a_worker,
)


def check_fitter(fitter: Fitter) -> dict[str, str | None]:
    return run_checks(CHECKS, lambda: fitter)
