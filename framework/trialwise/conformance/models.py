"""Conformance checks for models."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from trialwise.analyses.analysis import NotApplicable
from trialwise.conformance.assertions import (
    ConformanceError,
    RandomChoiceModel,
    is_close,
    require,
    require_same_in_a_worker,
    run_checks,
    simulate_subject,
)
from trialwise.core.model import Model, UnitModel
from trialwise.core.parameters import default_prior
from trialwise.core.subject import Subject
from trialwise.tasks.task import Task
from trialwise.util.arrays import Array, Likelihood

_TRIAL_COUNT = 170
_MAX_OUTSIDE_SUPPORT = 0.05
_SHORT_TRIAL_COUNT = 24


def _replace_fields(subject: Subject, **fields: Array) -> Subject:
    return replace(subject, trials=subject.trials._replace(**fields))


def _slice_first_trials(subject: Subject, n: int) -> Subject:
    fields = {k: v[:n] for k, v in subject.trials._asdict().items() if np.shape(v)[:1] == (subject.n_trials,)}
    return replace(_replace_fields(subject, **fields), rows=subject.rows[:n], scored=subject.scored[:, :n])


@dataclass(frozen=True)
class ModelFixture:
    """A model with subjects and parameter vectors to check it on.

    Subjects are synthetic unless `real_subject` is set.
    """

    model: Model
    task: Task
    real_subject: Subject | None = None

    @classmethod
    def from_simulation(cls, model: Model, task: Task) -> ModelFixture:
        if model.columns and model.given_columns is None:
            rng = np.random.default_rng(0)
            synthetic_columns: dict[str, Array] = {name: rng.integers(2, size=_TRIAL_COUNT) for name in model.columns}
            synthetic_columns |= {
                name: rng.lognormal(0, 0.3, _TRIAL_COUNT) for name in model.outcomes.names if name in synthetic_columns
            }
            model = model.with_columns(synthetic_columns)
        blank = simulate_subject(task, RandomChoiceModel(task), np.empty((1, 0)), _SHORT_TRIAL_COUNT, 0)
        return cls(model.prepared(task, task.subject("check", blank, np.arange(_SHORT_TRIAL_COUNT))), task)

    def build_subject(
        self, seed: int = 0, source: Model | None = None, n_trials: int = _TRIAL_COUNT, misses: bool = False
    ) -> Subject:
        if self.real_subject:
            subject = self.model.as_scored(self.real_subject)
            shifted = self._list_events(subject)
        else:
            columns = simulate_subject(
                self.task, source or RandomChoiceModel(self.task), self.draw_vectors(1), n_trials, seed
            )
            columns = self.task.with_misses(columns) if misses else columns
            subject = self.task.subject("check", columns, np.arange(n_trials))
            times = 1 + np.random.default_rng(0).lognormal(-1, 0.5, subject.n_trials)
            subject = _replace_fields(
                subject, **{name: times for name in self.continuous if name in subject.trials._fields}
            )
            subject = self.model.as_scored(subject)
            shifted = self.continuous
        # Fields that cannot be simulated for another seed are rotated instead.
        order = np.roll(np.arange(subject.n_trials), seed * (subject.n_trials // 3 + 1))
        return _replace_fields(subject, **{name: getattr(subject.trials, name)[order] for name in shifted})

    @cached_property
    def complete_subject(self) -> Subject:
        return self.build_subject()

    @cached_property
    def incomplete_subject(self) -> Subject:
        return self.build_subject(misses=True)

    @property
    def observed(self) -> tuple[str, ...]:
        """The names of the outcomes that the model scores."""
        return self.model.outcomes.names or self.task.observed

    @property
    def continuous(self) -> tuple[str, ...]:
        return tuple(name for name in self.observed if name not in self.task.observed)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the model's probability outputs."""
        return self.model.outcomes.probabilities(self.task.observed, self.task.probabilities)

    @property
    def events(self) -> tuple[str, ...]:
        return (
            self._list_events(self.model.as_scored(self.real_subject)) if self.real_subject else self._list_events(None)
        )

    def _list_events(self, subject: Subject | None) -> tuple[str, ...]:
        """Return the task's events or, if it declares none, every per-trial field of `subject`.

        A continuous outcome comes before the next choice that the model lists, or else last.
        """
        events = list(self.task.scoring(self.model.outcomes).events)
        if subject and not events:
            events = [n for n, values in subject.trials._asdict().items() if np.shape(values) == (subject.n_trials,)]
        insert_index = len(events)
        for name in reversed(self.observed):
            if name in events:
                insert_index = events.index(name)
            else:
                events.insert(insert_index, name)
        return tuple(events)

    def draw_vectors(self, count: int, spread: float = 0.5) -> Array:
        z = spread * np.random.default_rng(1).standard_normal((count, len(self.model.parameters)))
        return default_prior(self.model.parameters)(z).copy()

    def predict_probabilities(self, subject: Subject, seed: int = 0) -> Array:
        predicted = self.model.predict(subject, self.draw_vectors(1), seed)
        return np.stack([predicted[name] for name in self.names])

    def predict_option_probability(self, subject: Subject, observation: int, trial: int, option: float) -> float:
        """Return the model's probability of `option` for `observation` on `trial`, given the same history."""
        name = self.observed[observation]
        values = np.where(np.arange(subject.n_trials) == trial, option, getattr(subject.trials, name))
        return self.predict_probabilities(_replace_fields(subject, **{name: values}))[observation, trial]

    def iter_likelihoods(self, subject: Subject) -> Iterator[Likelihood]:
        yield self.model.likelihood(subject)
        if isinstance(self.model, UnitModel):
            yield self.model.unit_likelihood(subject, 0, None, 0)


def check_batch_equals_one_at_a_time(fixture: ModelFixture) -> None:
    vectors = fixture.draw_vectors(37)
    for likelihood in fixture.iter_likelihoods(fixture.build_subject()):
        unbatched = np.concatenate([likelihood(vector[None].copy()) for vector in vectors])
        require(
            is_close(likelihood(vectors.copy()), unbatched), "a vector's likelihood depends on the others in its batch"
        )


def check_deterministic(fixture: ModelFixture) -> None:
    def compute_results() -> list[Array]:
        return [
            fixture.model.likelihood(fixture.build_subject())(fixture.draw_vectors(3)),
            fixture.predict_probabilities(fixture.build_subject()),
        ]

    require(
        all(map(is_close, compute_results(), compute_results(), strict=True)),
        "two identical calls differ: look for random numbers not drawn from the seed, or state that outlives a call",
    )


def check_finite_over_the_prior(fixture: ModelFixture) -> None:
    vectors = fixture.draw_vectors(200, spread=1)
    values = fixture.model.likelihood(fixture.build_subject())(vectors.copy())
    is_valid = np.isfinite(values)
    # A density's support may depend on a parameter, as an RT must exceed the non-decision time.
    if fixture.continuous and np.isneginf(values).mean() <= _MAX_OUTSIDE_SUPPORT:
        is_valid |= np.isneginf(values)
    if not is_valid.all():
        row = is_valid.argmin()
        parameter_text = ", ".join(
            f"{p.name}={value:.4g}" for p, value in zip(fixture.model.parameters, vectors[row], strict=True)
        )
        raise ConformanceError(
            f"the likelihood is not finite at {parameter_text}: look for exp overflowing, or 1 - p rounding to 0"
        )


def check_probabilities_sum_to_one(fixture: ModelFixture) -> None:
    subject = fixture.build_subject(n_trials=2 * _SHORT_TRIAL_COUNT)
    for index, name in enumerate(fixture.observed):
        scored = np.flatnonzero(subject.scored[index])
        if name in fixture.continuous:
            _require_normalised_density(fixture, subject, index, scored[:1])
            continue
        for trial in np.append(scored[:2], scored[7 :: len(scored) // 3 + 1]).tolist():
            total = sum(
                fixture.predict_option_probability(subject, index, trial, k)
                for k in fixture.task.options(subject, trial)
            )
            require(abs(total - 1) < 1e-6, f"on trial {trial + 1}, the probabilities of {name} sum to {total:.6g}")


def _require_normalised_density(fixture: ModelFixture, subject: Subject, index: int, trials: Array) -> None:
    """Require the density of outcome `index` to integrate to 1 on `trials`, where the quadrature is accurate.

    An outcome with at most 12 distinct values may have probabilities instead.
    """
    name = fixture.observed[index]
    values = np.unique(getattr(subject.trials, name)[subject.scored[index]])
    for trial in trials.tolist():
        density = partial(fixture.predict_option_probability, _slice_first_trials(subject, trial + 1), index, trial)
        if len(values) <= 12 and sum(map(density, values)) < 1 + 1e-6:
            continue
        step = 0.04
        sizes = np.abs(values).max() * np.exp(np.arange(-14, 8, step))
        terms = step * sizes * np.nan_to_num([[density(x) for x in sign * sizes] for sign in (1, -1)], posinf=0)
        quadrature_errors = np.abs(terms[:, ::2].sum(axis=1) - terms[:, 1::2].sum(axis=1)) + terms[:, 0] + terms[:, -1]
        sides = 1 if values[0] > 0 else 2  # For a positive outcome, the density below zero may be undefined.
        total = terms[:sides].sum()
        quadrature_error = quadrature_errors[:sides].sum()
        require(
            min(abs(total - 1), abs(terms.sum() - 1)) < 0.02 or not quadrature_error < 1e-3 * total,
            f"on trial {trial + 1}, the density of {name} integrates to {total:.4g}: keep every constant, and for a "
            f"density of ln {name}, subtract ln {name}",
        )


def check_no_look_at_the_future(fixture: ModelFixture) -> None:
    """Require predictions not to depend on later events: at each early trial, and at a sample of later ones."""
    splice_points = [(_TRIAL_COUNT, range(3, _TRIAL_COUNT, 7))]
    if not fixture.real_subject:
        splice_points = [
            (_SHORT_TRIAL_COUNT, range(2, _SHORT_TRIAL_COUNT - 2)),
            (_TRIAL_COUNT, range(60, _TRIAL_COUNT, 50)),
        ]
    for n_trials, trials in splice_points:
        subject = fixture.build_subject(n_trials=n_trials)
        other = fixture.build_subject(seed=1, n_trials=n_trials)
        _require_causal_predictions(fixture, subject, other, [trial for trial in trials if trial < subject.n_trials])


def _require_causal_predictions(fixture: ModelFixture, subject: Subject, other: Subject, trials: list[int]) -> None:
    events = fixture.events
    original = fixture.predict_probabilities(copy.deepcopy(subject))
    for index, name in enumerate(fixture.observed or fixture.names):
        last_known = events.index(name) if name in events else len(events)
        for trial in trials:
            spliced = {}
            for position, field in enumerate(events):
                is_past = np.arange(subject.n_trials) < trial + (position <= last_known)
                spliced[field] = np.where(is_past, getattr(subject.trials, field).T, getattr(other.trials, field).T).T
            changed = fixture.predict_probabilities(_replace_fields(subject, **spliced))
            counted = np.flatnonzero(subject.scored[index, : trial + 1]) if fixture.real_subject else slice(trial + 1)
            require(
                is_close(changed[index, counted], original[index, counted]),
                f"the probability of {name} by trial {trial + 1} depends on what came later: predict first, then learn",
            )


def check_forgets_at_a_reset(fixture: ModelFixture) -> None:
    """Require predictions after a real subject's last reset not to depend on the trials before it."""
    subject = fixture.build_subject()
    other = fixture.build_subject(seed=1)
    later = np.arange(subject.n_trials) >= np.flatnonzero(subject.trials.reset)[-1]
    spliced = {f: np.where(later, getattr(subject.trials, f).T, getattr(other.trials, f).T).T for f in fixture.events}
    first, second = (
        fixture.predict_probabilities(candidate)[subject.scored & later]
        for candidate in (subject, _replace_fields(subject, **spliced))
    )
    require(
        is_close(first, second), "the model remembers what came before a reset: clear its state where trials.reset is 1"
    )


def check_missing_is_not_a_value(fixture: ModelFixture) -> None:
    subject = fixture.incomplete_subject
    complete_subject = fixture.complete_subject
    # Recode only the codes that `with_misses` inserted: on some tasks a negative value is a loss.
    fields = {name: getattr(subject.trials, name) for name in fixture.task.events}
    nonnegative_fields = {
        name: values for name, values in fields.items() if (getattr(complete_subject.trials, name) >= 0).all()
    }
    recoded = subject.trials._replace(
        **{name: np.where(values < 0, -2, values) for name, values in nonnegative_fields.items()}
    )
    first, second = (
        fixture.predict_probabilities(candidate)[subject.scored]
        for candidate in (replace(subject, trials=recoded), subject)
    )
    require(np.isfinite(second).all(), "a trial with a missing value leads to probabilities that are not finite")
    require(
        is_close(first, second),
        "the model uses the -1 of a missing value as a number or an index: test with >= 0 or < 0, not with == -1",
    )


def check_inputs_unchanged(fixture: ModelFixture) -> None:
    subject = fixture.build_subject()
    vectors = fixture.draw_vectors(3)
    fixture.model.likelihood(subject)(vectors)
    fixture.model.predict(subject, vectors[:1], 0)
    require(
        np.array_equal(vectors, fixture.draw_vectors(3)), "the model writes to the parameter vectors: work on a copy"
    )
    require(
        all(map(is_close, subject.trials, fixture.build_subject().trials, strict=True)),
        "the model writes to the trials: work on a copy",
    )


def _evaluate_likelihood(fixture: ModelFixture) -> Array:
    return fixture.model.likelihood(fixture.build_subject())(fixture.draw_vectors(3))


def check_survives_a_worker(fixture: ModelFixture) -> None:
    require_same_in_a_worker(partial(_evaluate_likelihood, fixture))


def check_simulation_matches_likelihood(fixture: ModelFixture) -> None:
    if fixture.real_subject or fixture.continuous:
        raise NotApplicable("the check needs discrete choices and a task that can be simulated")
    subject = fixture.build_subject(source=fixture.model, n_trials=3 * _TRIAL_COUNT)
    runs = np.stack([fixture.predict_probabilities(subject, seed) for seed in range(8)], axis=-1)
    implied = subject.log_likelihood(runs)
    stated = fixture.model.likelihood(subject)(fixture.draw_vectors(1))[0]
    require(
        abs(implied.mean() - stated) <= 1e-6 + 4 * implied.std(),  # The SD is nonzero only for a stochastic model.
        f"`likelihood` gives {stated:.4f}, but the probabilities from `predict` give {implied.mean():.4f}",
    )
    if fixture.task.chance is not None:  # Then the observations are choices, drawn with these probabilities.
        _require_draws_follow_probabilities(fixture, subject, runs[..., 0])


def _require_draws_follow_probabilities(fixture: ModelFixture, subject: Subject, chosen: Array) -> None:
    """Require the mean of `chosen` probabilities to match its expectation, the sum of squared option probabilities."""
    excess = 0.0
    variance = 0.0
    for index, name in enumerate(fixture.observed):
        for trial in np.flatnonzero(subject.scored[index]).tolist():
            chosen_option = getattr(subject.trials, name)[trial]
            other_options = [option for option in fixture.task.options(subject, trial) if option != chosen_option]
            known_probabilities = [
                chosen[index, trial],
                *(fixture.predict_option_probability(subject, index, trial, k) for k in other_options[1:]),
            ]
            options = np.array([*known_probabilities, 1 - sum(known_probabilities)])
            excess += chosen[index, trial] - options @ options
            variance += np.sum(options**3) - (options @ options) ** 2
    require(abs(excess) <= 5 * abs(variance) ** 0.5 + 1e-6, "simulated choices do not follow the model's probabilities")


def check_batch_equals_plain_python(fixture: ModelFixture) -> None:
    interpreted_model = fixture.model.for_few_runs()
    if interpreted_model is fixture.model:
        raise NotApplicable("the model is not a loop_model")
    subject = fixture.build_subject(misses=True)
    vectors = fixture.draw_vectors(20, spread=1)
    runs = [interpreted_model.predict(subject, vector[None], 0) for vector in vectors]
    probabilities = np.array([[run[name] for run in runs] for name in fixture.names]).transpose(0, 2, 1)
    expected = subject.log_likelihood(probabilities)
    if "log_likelihood" in runs[0]:
        expected = np.array([run["log_likelihood"].sum() for run in runs])
    actual = fixture.model.likelihood(subject)(vectors)
    finite = np.isfinite(expected)
    require(is_close(actual[finite], expected[finite]), "the batched likelihood differs from that of plain Python")


CHECKS: tuple[Callable[[ModelFixture], None], ...] = (
    check_batch_equals_one_at_a_time,
    check_batch_equals_plain_python,
    check_deterministic,
    check_finite_over_the_prior,
    check_probabilities_sum_to_one,
    check_no_look_at_the_future,
    check_missing_is_not_a_value,
    check_inputs_unchanged,
    check_survives_a_worker,
    check_simulation_matches_likelihood,
)


def check_model(model: Model, task: Task) -> dict[str, str | None]:
    def build_fixture() -> ModelFixture:
        require(task.observed and task.events, f"the task {task.name} must declare `events` and `observed`")
        return ModelFixture.from_simulation(model, task)

    return run_checks(CHECKS, build_fixture)


def select_representative_variants(models: Iterable[Model]) -> list[Model]:
    """Return the variants in `models` with the fewest and the most parameters in each family."""
    families: dict[tuple[str, str], list[Model]] = {}
    for model in models:
        families.setdefault((model.task, model.family), []).append(model)
    ranked = (sorted(members, key=lambda model: len(model.parameters)) for members in families.values())
    return [model for members in ranked for model in dict.fromkeys((members[0], members[-1]))]
