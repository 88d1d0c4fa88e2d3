"""Conformance checks for comparators, on synthetic fits with a clear best model."""

import numpy as np
import pandas as pd

from trialwise.conformance.assertions import is_close, require, run_checks
from trialwise.core.comparator import Comparator, Fits

# Each model's log evidence per subject, below that of the best model. NaN is a failed fit.
_EVIDENCE_DEFICITS = {"A:x": 12.0, "B:x": 5.0, "B:x+y": 0.0, "C:x": 20.0, "C:x+y": np.nan}
_SUBJECTS = [str(number) for number in range(12)]


def _build_fits(order: slice = slice(None)) -> Fits:
    noise = np.random.default_rng(0).normal(0, 0.3, (len(_EVIDENCE_DEFICITS), len(_SUBJECTS)))
    rows = [
        (name, subject, -100 - deficit + error)
        for (name, deficit), errors in zip(_EVIDENCE_DEFICITS.items(), noise, strict=True)
        for subject, error in zip(_SUBJECTS, errors, strict=True)
    ]
    evidence = pd.DataFrame(rows[order], columns=["model", "subject", "log_evidence"]).assign(log_evidence_se=0.05)
    parameters = {name: name.partition(":")[2].split("+") for name in _EVIDENCE_DEFICITS}
    models = evidence.groupby("model", sort=False)["log_evidence"].sum(min_count=1).reset_index()
    parameter_counts = models["model"].map(lambda name: len(parameters[name]))
    is_fitted = models["log_evidence"].notna()
    models = models.assign(
        family=models["model"].str[0],
        n_parameters=parameter_counts,
        log_evidence_se=0.2,
        score=models["log_evidence"] - 7 * parameter_counts,
        converged=is_fitted,
        n_hyperparameters=2 * parameter_counts,
        n_observations=1100,
        problems=np.where(is_fitted, "", "failed: on purpose"),
    )
    held_out = evidence.rename(columns={"log_evidence": "log_likelihood"}).assign(unit=1)
    held_out = held_out.assign(fold=1, training_score=held_out["model"].map(models.set_index("model")["score"]))
    return Fits(models, evidence, parameters, 0, held_out.drop(columns="log_evidence_se"))


def check_best_comes_first(comparator: Comparator) -> None:
    first = comparator.compare(_build_fits(), False)["model"].iloc[0]
    require(first == "B:x+y", f"every subject favours B:x+y by far, but the first row is {first}")


def check_every_model_is_listed(comparator: Comparator) -> None:
    listed = sorted(comparator.compare(_build_fits(), False)["model"])
    require(listed == sorted(_EVIDENCE_DEFICITS), "every model needs one row, even one that failed and so has no score")


def check_a_row_for_each_family(comparator: Comparator) -> None:
    table = comparator.compare(_build_fits(), True)
    require(
        "family" in table and sorted(table["family"]) == ["A", "B", "C"] and table["family"].iloc[0] == "B",
        "with `families`, the table needs a column family and one row for each, best first",
    )


def check_deterministic(comparator: Comparator) -> None:
    require(
        is_close(comparator.compare(_build_fits(), False), comparator.compare(_build_fits(), False)),
        "two identical calls differ: draw random numbers only from `fits.seed`",
    )


def check_order_has_no_effect(comparator: Comparator) -> None:
    forward, backward = (
        comparator.compare(_build_fits(order), False) for order in (slice(None), slice(None, None, -1))
    )
    require(
        is_close(forward.sort_values("model"), backward.sort_values("model")),
        "the result depends on the order of the models or subjects: match rows by name",
    )


def check_inputs_unchanged(comparator: Comparator) -> None:
    fits = _build_fits()
    comparator.compare(fits, False)
    comparator.further(fits)
    require(
        is_close(fits.models, _build_fits().models) and is_close(fits.evidence, _build_fits().evidence),
        "the comparator writes to the tables in `fits`: work on a copy",
    )


CHECKS = (
    check_best_comes_first,
    check_every_model_is_listed,
    check_a_row_for_each_family,
    check_deterministic,
    check_order_has_no_effect,
    check_inputs_unchanged,
)


def check_comparator(comparator: Comparator) -> dict[str, str | None]:
    return run_checks(CHECKS, lambda: comparator)
