"""From formulas and levels to the design of a group prior.

A subject's vector has an *entry* for each parameter and, where that varies within subjects, for each level.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from trialwise.inference.covariates import SubjectCovariates, read_covariate, read_factors, split_factors
from trialwise.inference.formulas import ALL, Formula, parse_formula
from trialwise.util.arrays import Array, Likelihood
from trialwise.util.errors import InputError, short_list

_COLLINEARITY_TOLERANCE = 1e-8


class Conditions(NamedTuple):
    """A row for each parameter in each combination of the levels of a design's factors."""

    labels: dict[str, list[str]]
    """By factor."""
    parameters: list[Any]
    weights: Array
    """The map from the design's coefficients to each row's mean."""


class Questions(NamedTuple):
    """The formulas and within-subject factor of a study."""

    formulas: tuple[str, ...] = ()
    within: str = ""
    """The columns, separated by commas, whose combined levels have separate parameters within a subject."""
    varying: tuple[str, ...] = ()
    """The parameters that differ between those levels. An empty tuple stands for all."""
    full: bool = False
    """Whether different parameters correlate."""
    by_unit: bool = False
    """Whether each unit of a model has its own vector, so that formulas may use `session` without `within`."""
    separate_levels: bool = False
    """Whether each level learns apart from the others."""

    @property
    def factors(self) -> list[str]:
        """The columns in `within`."""
        return split_factors(self.within)

    @property
    def is_retest(self) -> bool:
        """Whether the levels are sessions, so that a correlation across them is a test-retest reliability."""
        return self.within.casefold() in ("session", "day", "visit", "wave", "timepoint")

    @property
    def parsed(self) -> list[Formula]:
        return [parse_formula(text) for text in self.formulas]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for formula in self.parsed for column in formula.columns))

    @property
    def parameters(self) -> list[str]:
        """The parameters that `formulas` or `varying` name."""
        return [name for formula in self.parsed for name in formula.parameters if name != ALL] + list(self.varying)


@dataclass(frozen=True)
class Design:
    """Subject i's mean is matrix[i] @ coefficients. An intercept is a grand mean.

    A parameter's columns are an orthonormal basis of its terms, so their prior does not depend on how terms are coded.
    """

    matrix: Array
    """By subject, entry and coefficient. The row of an entry that a subject lacks is zero."""
    parameters: tuple[Any, ...]
    levels: tuple[str, ...]
    """With `parameters`, for each entry. The level is empty where one value serves all."""
    blocks: Array
    """Entries with the same number correlate."""
    owners: Array
    terms: tuple[str, ...]
    """With `owners`, for each coefficient: its parameter's first entry, and its term (empty for an intercept)."""
    term_loadings: Array
    """The map from the effects of `terms`, per unit of each, to the coefficients."""
    stratum_labels: tuple[str, ...] = ("",)
    """The combinations of levels of the between-subject factors, as in `group=patient`."""
    stratum_indices: Array | None = None
    conditions: Conditions | None = None

    @classmethod
    def of(cls, questions: Questions, parameters: Sequence[Any], subjects: Sequence[SubjectCovariates]) -> Design:
        """Build the design that `questions` imply for `parameters` and `subjects`."""
        cells = [(index, level) for index, subject in enumerate(subjects) for level in subject.records or [""]]
        subject_indices = np.array([index for index, _ in cells])
        levels, factors = read_factors(questions.factors, subjects, cells)
        by_name = {name.casefold(): values for name, values in factors.items()}
        data = {
            name: by_name[name.casefold()] if name.casefold() in by_name else read_covariate(name, subjects, cells)
            for name in questions.columns
        }
        formula_terms = [(formula.parameters, formula.build_terms(data)) for formula in questions.parsed]
        entries: list[tuple[Any, str]] = []
        coefficients = []
        for parameter in parameters:
            varies = bool(levels) and parameter.name in (questions.varying or [parameter.name])
            applicable = [terms for names, terms in formula_terms if {ALL, parameter.name} & set(names)]
            coefficients.append((len(entries), "", np.ones(len(cells))))
            for term, values in {term: values for terms in applicable for term, values in terms.items()}.items():
                if varies or _is_between_subjects(values, subject_indices):
                    if values.std() < 1e-12 * (1 + abs(values[0])):
                        raise InputError(f"The term {term} is the same for every subject, so it can have no effect.")
                    coefficients.append((len(entries), term, values - values.mean()))
            entries += [(parameter, level) for level in (levels if varies else [""])]
        term_order = list(dict.fromkeys(term for _, term, _ in coefficients))
        coefficients.sort(key=lambda coefficient: term_order.index(coefficient[1]))
        matrix = np.zeros((len(subjects), len(entries), len(coefficients)))
        level_indices = np.array([levels.index(level) if level else 0 for _, level in cells])
        owners, names, columns = zip(*coefficients, strict=True)
        basis, loadings = _orthonormalise_columns(np.array(columns), np.array(owners), subject_indices)
        for index, (owner, values) in enumerate(zip(owners, basis, strict=True)):
            matrix[subject_indices, owner + level_indices * bool(entries[owner][1]), index] = values
        blocks = np.array([0 if questions.full else parameters.index(parameter) for parameter, _ in entries])
        entry_parameters, entry_levels = zip(*entries, strict=True)
        labels, indices = np.unique(_label_strata(data, subject_indices) or [""] * len(subjects), return_inverse=True)
        strata = (tuple(labels.tolist()), indices)
        design = cls(matrix, entry_parameters, entry_levels, blocks, np.array(owners), names, loadings, *strata)
        factors = {} if questions.by_unit else factors  # Sessions count only if a formula has them.
        listed = set(map(str.casefold, factors))
        factors = {name: v for name, v in data.items() if _is_factor(v) and name.casefold() not in listed} | factors
        return replace(design, conditions=design._average_conditions(factors, cells)) if factors else design

    def _average_conditions(self, factors: Mapping[str, Any], cells: list[tuple[int, str]]) -> Conditions:
        """Average the rows of `matrix` over the `cells` that share their levels of `factors`."""
        import pandas as pd

        entries = {level: self.entries_at(level) for level in dict.fromkeys(level for _, level in cells)}
        rows = np.array([self.matrix[index, entries[level]] for index, level in cells])
        table = pd.DataFrame(factors)
        groups = [group.index for _, group in table.groupby(list(factors))]
        weights = np.concatenate([rows[indices].mean(axis=0)[:, None] for indices in groups], axis=1)
        first_rows = table.iloc[[indices[0] for indices in groups]]
        return Conditions(
            {name: list(map(str, values)) * rows.shape[1] for name, values in first_rows.items()},
            [self.parameters[entry] for entry in entries[cells[0][1]] for _ in groups],
            weights.reshape(-1, len(self.terms)),
        )

    @property
    def condition_weights(self) -> Array:
        """The `weights` of `conditions`, with no rows if the design has no factor."""
        return self.conditions.weights if self.conditions else np.empty((0, len(self.terms)))

    def take(self, subjects: Sequence[int] | Array) -> Design:
        """Return the design of the subjects with these indices."""
        return replace(self, matrix=self.matrix[subjects], stratum_indices=self.strata[subjects])

    @cached_property
    def strata(self) -> Array:
        """Each subject's index into `stratum_labels`."""
        return np.zeros(len(self.matrix), dtype=np.int64) if self.stratum_indices is None else self.stratum_indices

    @cached_property
    def is_effect(self) -> Array:
        return np.array([bool(term) for term in self.terms])

    @cached_property
    def term_weights(self) -> Array:
        """The map from the coefficients to the effects of `terms`."""
        return np.linalg.inv(self.term_loadings)

    @cached_property
    def average(self) -> Array:
        """By entry and coefficient: the map from coefficients to the mean of the subjects who have that entry."""
        return self.matrix.sum(axis=0) / np.maximum(self.matrix.any(axis=2).sum(axis=0), 1)[:, None]

    @cached_property
    def prior(self) -> tuple[Array, Array]:
        """Each coefficient's mean and SD: its parameter's default prior, which for an effect is centred on zero."""
        means, sds = np.array([(self.parameters[i].mean, self.parameters[i].sd) for i in self.owners], dtype=float).T
        return np.where(self.is_effect, 0, means), sds

    @property
    def n_terms(self) -> int:
        """The largest number of coefficients of one parameter."""
        return int(np.bincount(self.owners).max())

    def label(self, entry: int) -> str:
        """Return the name of `entry`, as in `w` or `w[drug]`."""
        name = self.parameters[entry].name
        return f"{name}[{self.levels[entry]}]" if self.levels[entry] else name

    def entries_at(self, level: str) -> Array:
        """Return the indices of the parameters of `level` in a subject's vector."""
        return np.array([index for index, entry_level in enumerate(self.levels) if entry_level in ("", level)])

    def by_record(self, subject: SubjectCovariates, values: Array) -> Array:
        """Rearrange `values`, with entries on the last axis, into a row of parameters for each record of `subject`."""
        return np.stack([values[..., self.entries_at(level)] for level in subject.records or [""]])

    def likelihood(self, model: Any, subject: SubjectCovariates) -> Likelihood:
        """Return the log likelihood of whole vectors of `subject`, on the natural scale."""
        if not subject.records:
            return model.likelihood(subject)
        entries = self.by_record(subject, np.arange(len(self.levels)))
        likelihood = model.build_record_likelihood(subject, np.array(self.levels)[entries[0]] != "")
        return lambda vectors: likelihood(vectors.T[entries.ravel()].T)

    def require_estimable(self, subjects: Sequence[SubjectCovariates]) -> None:
        """Raise `InputError` unless the records with data identify every term, with a subject to spare."""
        counts = [{level: part.n_observations for level, part in {"": s, **s.records}.items()} for s in subjects]
        has_data = np.array([[by_level.get(level, 0) > 0 for level in self.levels] for by_level in counts])
        for owner in np.unique(self.owners[self.is_effect]).tolist():
            is_owned = self.owners == owner
            is_used = has_data & self.matrix[:, :, is_owned].any(axis=2)
            rows = self.matrix[is_used][:, is_owned]
            subject_indices = np.nonzero(is_used)[0]
            n_between = sum(_is_between_subjects(column, subject_indices) for column in rows.T)
            n_subjects = len(set(subject_indices))
            rank = np.linalg.matrix_rank(rows, rtol=_COLLINEARITY_TOLERANCE)
            if n_subjects <= n_between or len(rows) <= is_owned.sum() or rank < is_owned.sum():
                terms = np.array(self.terms)[is_owned & self.is_effect]
                raise InputError(
                    f"The effects of {short_list(terms)} cannot be told apart among {n_subjects} subjects with data. "
                    "Use fewer terms."
                )


def _orthonormalise_columns(columns: Array, owners: Array, subject_indices: Array) -> tuple[Array, Array]:
    """Return a basis with mean squares of 1, and loadings such that `columns` is loadings.T @ basis.

    Gram-Schmidt runs over each owner's between-subject columns first, so that those stay constant within subjects.
    A collinear column is only scaled, and `require_estimable` rejects it.
    """
    basis = np.zeros(columns.shape)
    loadings = np.zeros((len(columns), len(columns)))
    is_within = [not _is_between_subjects(column, subject_indices) for column in columns]
    for index in np.argsort(is_within, kind="stable"):
        residual = columns[index]
        for earlier in np.flatnonzero((owners == owners[index]) & (np.diag(loadings) > 0)):
            loadings[earlier, index] = np.mean(residual * basis[earlier])
            residual = residual - loadings[earlier, index] * basis[earlier]
        if np.linalg.norm(residual) < _COLLINEARITY_TOLERANCE * np.linalg.norm(columns[index]):
            loadings[:, index] = 0
            residual = columns[index]
        loadings[index, index] = np.sqrt(np.mean(residual**2))
        basis[index] = residual / loadings[index, index]
    return basis, loadings


def _is_between_subjects(values: Array, subject_indices: Array) -> bool:
    return not np.any((values[1:] != values[:-1])[np.diff(subject_indices) == 0])


def _is_factor(values: Any) -> bool:
    """Return whether the covariate `values` is categorical or two-valued."""
    return not isinstance(values, list) or len(set(values)) == 2


def _label_strata(data: Mapping[str, Any], subject_indices: Array) -> tuple[str, ...]:
    """Label each subject by the covariates that are constant within subjects, and categorical or two-valued."""
    first_cells = np.unique(subject_indices, return_index=True)[1]
    factors = [
        [f"{name}={value}" for value in np.asarray(values)[first_cells]]
        for name, values in data.items()
        if _is_factor(values) and _is_between_subjects(np.asarray(values), subject_indices)
    ]
    return tuple(", ".join(labels) for labels in zip(*factors, strict=True))
