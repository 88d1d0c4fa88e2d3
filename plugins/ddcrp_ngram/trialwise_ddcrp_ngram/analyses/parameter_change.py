"""Tests of parameter differences between sessions or groups, from a pooled fit with a mean for each combination.

A unit's own estimate is shrunk toward its prior, more so where its data say less, so estimates cannot be tested. A
subject's value here is their cell's fitted mean plus their influence on it times the cell's size. Such values average
to that mean, and their scatter gives its error.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from trialwise import Model, NotApplicable, Subject, UnitModel
from trialwise.extend import Array, ByGroup, Columns, Inputs, derive_seed, session_order, stack, with_groups
from trialwise.inference import UnitDesign
from trialwise_ddcrp_ngram.random_search.pooling import PooledStudy
from trialwise_ddcrp_ngram.random_search.settings import SearchSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ParameterChange(ByGroup):
    """The best learner's parameters by session, without shrinkage toward the prior, on the unconstrained scale.

    For alpha, tau and b_surprisal that scale is the logarithm, or close to it. The tests use these values.
    """

    name = "parameter-change"
    task = "serial-rt"
    by = ("source", "parameter", "session")
    values = ("value",)

    def run(self, inputs: Inputs) -> pd.DataFrame:
        model = next((model for model in inputs.models if model.parameters), None)
        if model is None:
            raise NotApplicable("the analysis requires a fitted model with free parameters")
        if len(inputs.cases) < 4:
            raise NotApplicable("the analysis requires at least four subjects")
        groups = inputs.dataset.groups
        subjects = [replace(case.subject, covariates={"group": groups.get(case.subject.id)}) for case in inputs.cases]
        if any(subject.records for subject in subjects):
            raise NotApplicable("the fit has --within, so its effects.csv has these tests")
        has_sessions = isinstance(model, UnitModel) and any(len(set(s.unit_sessions)) > 1 for s in subjects)
        has_groups = len({subject.covariates["group"] for subject in subjects}) > 1
        if not (has_groups or has_sessions):
            raise NotApplicable("the analysis requires several sessions, or a subjects table with groups")
        formula = f"all ~ {' * '.join(['group'] * has_groups + ['session'] * has_sessions)}"
        seed = derive_seed(inputs.cases[0].seed, "change", model.name)
        [values] = inputs.engine.map([partial(_compute_unshrunk_values, model, subjects, formula, seed)], "Analysing")
        if values is None:
            raise NotApplicable(f"the pooled fit of {model.name} with {formula} did not converge")
        return with_groups(pd.DataFrame({"source": model.name, **values}), inputs)

    def further(self, table: pd.DataFrame, inputs: Inputs) -> dict[str, pd.DataFrame]:
        tables = super().further(table, inputs)
        if "tests" in tables:  # A mean of zero on the unconstrained scale is not a meaningful null hypothesis.
            tables["tests"] = tables["tests"][tables["tests"]["term"] != "mean"].reset_index(drop=True)
        return tables

    def figure(self, table: pd.DataFrame, group: pd.DataFrame) -> Figure:
        from trialwise import figures

        sessions = pd.Index(session_order(table.groupby("subject", sort=False)["session"].unique()))
        best = group[group["source"] == table["source"].iloc[0]].assign(
            unit=lambda t: sessions.get_indexer(t["session"])
        )
        parts = list(best.groupby("parameter", sort=False))
        figure, axes = figures.panels(len(parts), columns=4 if len(parts) > 4 else 2, height=1.9)
        for axis, (name, rows) in zip(axes, parts, strict=True):
            figures.intervals(axis, rows, "unit")
            figures.session_axis(axis, rows)
            axis.set_ylabel(figures.plain(name))
        return figures.legend(figure)


def _widen_influences(influences: Array, covariance: Array) -> Array:
    """Return `influences`, by subject and coefficient, scaled so that their scatter is nowhere below `covariance`.

    As in effects.csv, each contrast then has the larger of the model's and the sandwich error.
    """
    root = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(root, (influences - influences.mean(axis=0)).T)
    left, singular_values, right = np.linalg.svd(whitened, full_matrices=False)
    return (root @ left * np.maximum(singular_values, 1) @ right).T


def _compute_unshrunk_values(model: Model, subjects: list[Subject], formula: str, seed: int) -> Columns | None:
    """Return the value of each parameter of `model` by subject and session, or None if the fit does not converge."""
    model = subjects[0].extend_model(model, with_coefficients=True)
    pooled = PooledStudy.build(model, subjects, SearchSettings(formula=(formula,)))
    design = pooled.study.get_complete_problem().design
    search = pooled.estimator.find_best_mode(pooled.problem, seed)
    if not search.converged:
        return None
    size = len(design.terms)
    influences = search.mode.scores @ search.mode.covariance[:, :size]
    for owner in np.unique(design.owners):
        block = np.flatnonzero(design.owners == owner)
        influences[:, block] = _widen_influences(influences[:, block], search.mode.covariance[np.ix_(block, block)])
    unit_matrices = design.unit_matrices if isinstance(design, UnitDesign) else design.matrix[:, None]
    cells: dict[tuple[str, str], dict[int, np.ndarray]] = {}
    for index, (subject, matrices) in enumerate(zip(subjects, unit_matrices, strict=True)):
        for session, unit, matrix in zip(subject.unit_sessions, subject.units, matrices, strict=False):
            if len(matrices) == 1 or subject.scored[:, unit].any():
                cells.setdefault((session, subject.covariates["group"]), {})[index] = matrix
    names = [parameter.name for parameter in model.parameters]
    parts = []
    for (session, _), members in cells.items():
        member_influences = influences[list(members)]
        coefficients = search.mode.vector[:size] + len(members) * (member_influences - member_influences.mean(axis=0))
        parts.append(
            {
                "subject": [subjects[index].id for index in members for _ in names],
                "session": [session] * len(members) * len(names),
                "parameter": names * len(members),
                "value": np.matvec(np.array(list(members.values())), coefficients).ravel(),
            }
        )
    return stack(parts)
