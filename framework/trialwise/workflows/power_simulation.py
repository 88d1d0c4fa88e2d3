"""Simulated studies of a planned size, with known effects."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trialwise.core.fitter import Fitter, build_design
from trialwise.core.model import Model
from trialwise.core.parameters import to_natural
from trialwise.core.subject import Subject
from trialwise.core.subject_bounds import to_subject_bounds, wrap_for_fitting
from trialwise.core.task_spec import EPISODE, WITHIN, encode_labels
from trialwise.inference.covariates import LEVEL_SEPARATOR
from trialwise.inference.design import Design
from trialwise.inference.unit_design import UnitDesign
from trialwise.simulation.subject_simulation import report_invalid_runs, simulate_subject
from trialwise.tasks.task import Task
from trialwise.util.arrays import Array, Columns, count_rows, stack
from trialwise.util.errors import InputError, short_list, unknown
from trialwise.util.hashing import derive_seed
from trialwise.workflows.population import Population


class EffectSpec(NamedTuple):
    parameter: str
    term: str
    size: float

    @classmethod
    def parse(cls, text: str) -> EffectSpec:
        if not (match := re.fullmatch(r"\s*(\w+)\s*:(.+)=\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))\s*", text)):
            raise InputError(f"The effect {text!r} is not of the form PARAMETER:TERM=SIZE, as in w:group=0.5.")
        return cls(match[1], match[2].strip(), float(match[3]))

    def resolve_term(self, design: Design) -> EffectSpec | None:
        """Return a copy with the term's name in `design`, such as `group[T.patient]` for `group`, or None if absent."""
        owned_terms = zip(design.owners, design.terms, strict=True)
        terms = [term for owner, term in owned_terms if term and design.parameters[owner].name == self.parameter]
        factors = _parse_factors(self.term)
        matches = [term for term in terms if factors == _parse_factors(term)]
        if not matches:
            matches = [term for term in terms if factors == _parse_factors(re.sub(r"\[.*?]", "", term))]
        if len(matches) > 1:
            raise InputError(f"{self.term} has several terms. Name one: {short_list(matches, 12)}.")
        if not matches and "[" in self.term:
            raise unknown("term", self.term, terms)
        return self._replace(term=matches[0]) if matches else None

    def find_interactions(self, design: Design) -> list[str]:
        """Return the higher-order terms of `design` that contain this effect's term."""
        return [term for term in design.terms if _parse_factors(self.term) < _parse_factors(term)]


def _parse_factors(term: str) -> set[str]:
    """Return the case-folded factors of `term`, without any `C(...)` contrast wrapper."""
    return {re.sub(r"^C\((\w+)[,)][^\[]*", r"\1", part.strip()).casefold() for part in term.split(":")}


def _list_level_patterns(columns: Columns) -> list[Array]:
    """Return the levels by row of one episode in `columns`, for each distinct set of levels that an episode has."""
    episode_ids = encode_labels(columns[EPISODE if EPISODE in columns else WITHIN])[0]
    patterns = (columns[WITHIN][episode_ids == episode_id] for episode_id in np.unique(episode_ids))
    return list({frozenset(pattern): pattern for pattern in patterns}.values())


def _repeat_pattern(pattern: Array, size: int) -> Array:
    """Return `size` levels that follow `pattern` cyclically, skipping each level once it has its equal share."""
    codes, levels = encode_labels(pattern)
    share = -(-size // len(levels))
    cycles = np.tile(codes, -(-share // np.bincount(codes).min()))
    occurrences = pd.Series(cycles).groupby(cycles).cumcount().to_numpy()
    return np.array(levels, dtype=object)[cycles[occurrences < share][:size]]


class SubjectTemplate(NamedTuple):
    """The task of a simulated subject and, from a pilot study, a real subject's trials and covariates."""

    task: Task
    columns: Columns | None = None
    covariates: Mapping[str, Any] = {}


class PlannedSubject(NamedTuple):
    """A subject to simulate: the simulating task, the design's columns, and a `Subject` built from those columns."""

    task: Task
    design: Columns
    blank: Subject


@dataclass(frozen=True)
class PowerSimulation:
    """The specification of the simulated studies, except for their size.

    Args:
        templates: The templates that each study's subjects are sampled from.
        new_factors: Columns that the templates lack. Each divides the subjects into halves, coded 0 and 1.
        new_levels: Whether each subject gets two sessions, as levels that the templates lack.
    """

    templates: Sequence[SubjectTemplate]
    model: Model
    fitter: Fitter
    population: Population
    reliability: float | None
    seed: int
    new_factors: tuple[str, ...] = ()
    new_levels: bool = False
    effects: tuple[EffectSpec, ...] = ()

    def plan_subjects(self, n_subjects: int, n_trials: int | None, rng: np.random.Generator) -> list[PlannedSubject]:
        """Return the subjects of one study, before their choices are simulated."""
        planned_subjects = []
        for index, template in enumerate(self._sample_templates(n_subjects, rng)):
            subject_id = str(index + 1)
            design = self._build_trial_design(template, n_trials, rng)
            design = design | {"subject": np.full(count_rows(design), subject_id, dtype=object)}
            factor_values = {name: float(index >> bit & 1) for bit, name in enumerate(self.new_factors)}
            blank = self._build_subject(subject_id, design, {**template.covariates, **factor_values})
            planned_subjects.append(PlannedSubject(template.task, design, blank))
        return planned_subjects

    def _build_subject(self, subject_id: str, columns: Columns, covariates: Mapping[str, Any]) -> Subject:
        subject = self.templates[0].task.scored_subject(subject_id, columns, np.arange(count_rows(columns)))
        return replace(subject, covariates=covariates)

    def _sample_templates(self, n_subjects: int, rng: np.random.Generator) -> list[SubjectTemplate]:
        """Return a systematic sample of `templates`, sorted by covariates so that groups keep their proportions."""
        templates = [self.templates[index] for index in rng.permutation(len(self.templates))]
        templates.sort(key=lambda template: repr(list(template.covariates.values())))
        return [templates[int((index + 0.5) * len(templates) / n_subjects)] for index in range(n_subjects)]

    def _build_trial_design(self, template: SubjectTemplate, n_trials: int | None, rng: np.random.Generator) -> Columns:
        """Return one subject's design with `n_trials` per level. If that is None, use any trials of `template`."""
        columns = template.columns
        if columns and n_trials is None and not self.new_levels:
            return {name: values.copy() for name, values in columns.items()}
        if self.new_levels:
            cells = product("12", repeat=len(self.fitter.questions.factors))
            patterns = [np.array([LEVEL_SEPARATOR.join(cell)], dtype=object) for cell in cells]
        elif columns and WITHIN in columns:
            patterns = _list_level_patterns(columns)
        else:
            return template.task.design(n_trials, rng)
        designs = []
        for number, pattern in enumerate(patterns, 1):
            design = dict(columns) if columns and n_trials is None else {}
            design = design or template.task.design(n_trials and n_trials * len(set(pattern)), rng)
            design["session"] = np.array([f"{number}.{session}" for session in design["session"]], dtype=object)
            design[WITHIN] = _repeat_pattern(pattern, count_rows(design))
            design[EPISODE] = np.full(count_rows(design), number)
            designs.append(design)
        return stack(designs)

    def build_group_design(self, planned_subjects: Sequence[PlannedSubject]) -> Design:
        return build_design(self.fitter.questions, self.model, [planned.blank for planned in planned_subjects])

    def sample_population(self, repeat: int) -> Population:
        """Return the true population of the studies with index `repeat`, which is the same for every study size."""
        population = self.population.sample_group_values(np.random.default_rng(derive_seed(self.seed, "group", repeat)))
        effects = {(effect.parameter, effect.term): effect.size for effect in self.effects}
        return replace(population, effects=population.effects | effects)

    @report_invalid_runs()
    def simulate_and_fit(self, n_subjects: int, n_trials: int | None, repeat: int) -> str:
        """Simulate and fit one study. Return the fitted row of each of `effects`, as JSON."""
        seed = derive_seed(self.seed, "power", n_subjects, n_trials, repeat)
        rng = np.random.default_rng(seed)
        planned_subjects = self.plan_subjects(n_subjects, n_trials, rng)
        design = self.build_group_design(planned_subjects)
        unconstrained = self.sample_population(repeat).sample_subjects(design, self.reliability, rng)
        subjects = []
        for (task, trial_design, blank), point in zip(planned_subjects, unconstrained, strict=True):
            natural = to_subject_bounds(design.parameters, blank, to_natural(design.parameters, point), design.levels)
            vectors = natural if isinstance(design, UnitDesign) else design.by_record(blank, natural)
            columns = simulate_subject(task, self.model, vectors, trial_design, rng)
            subjects.append(self._build_subject(blank.id, columns, blank.covariates))
        self.fitter.check(self.model, subjects)
        estimates = pd.DataFrame(self.fitter.effects(wrap_for_fitting(self.model), subjects, seed))
        rows = {(row.pop("parameter"), row.pop("covariate")): row for row in estimates.to_dict("records")}
        return json.dumps([rows[effect.parameter, effect.term] for effect in self.effects])
