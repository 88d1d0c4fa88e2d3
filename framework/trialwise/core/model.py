"""The Model interface."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np

from trialwise.core.episodes import map_episodes, sum_episode_likelihoods
from trialwise.core.outcomes import OutcomeSpec
from trialwise.core.parameter_constraints import (
    ParameterConstraints,
    constrain_variant,
    list_accepted_names,
    require_known_names,
)
from trialwise.core.parameters import Parameter, Prior, default_prior
from trialwise.core.settings import Component, Settings
from trialwise.core.subject import Subject
from trialwise.core.variants import Variant, repeat_variant
from trialwise.util.arrays import Array, Columns, Likelihood
from trialwise.util.errors import InputError


class TaskInfo(Protocol):
    """The attributes of a task that a model may read."""

    name: str
    settings: Any
    probabilities: tuple[str, ...]
    observed: tuple[str, ...]
    reruns_models: bool
    chance: float | None


class Example(NamedTuple):
    """A small study for `trialwise demo` to simulate from a model."""

    parameters: dict[str, float]
    subjects: int
    trials: int
    settings: dict[str, Any]
    rivals: tuple[str, ...] = ()
    """Name patterns of the models to compare with. If empty, the task's default models are used."""


class Model(Component, ABC):
    """Declares parameters, and gives the log likelihood of a batch of parameter vectors for one subject."""

    task: str
    family: str
    default: bool = False
    """Whether the model is fitted when the user names no model."""
    needs_full_name: bool = False
    """Whether a fit leaves this variant out when only its family is named."""
    is_baseline: bool = False
    """Whether this is the task's no-learning baseline, which every fit includes."""
    needs_nuisance_terms: bool = False
    """Whether this baseline consists of nuisance terms, so that `nuisance_terms=false` does not add it to a fit."""
    ns_per_trial: float = math.inf
    """The approximate nanoseconds per trial and vector, or inf if unknown. A short fit starts no worker processes."""
    vetted: bool = False
    """Set by an author whose own tests run the conformance checks. `fit` otherwise runs the main ones first."""
    thread_safe: bool = False
    """Whether the likelihood is compiled code without shared state, so that threads may evaluate it concurrently."""
    has_thread_safe_likelihoods: bool = False
    """Whether threads may evaluate the likelihoods of different subjects concurrently, even without `thread_safe`."""
    single_precision: bool = False
    """Whether its likelihood accepts `float32` vectors, and is then faster. A fit verifies that against `float64`."""
    ignores_responses: bool = False
    """Whether predictions depend only on the stimuli, so that simulation needs only one pass."""
    example: Example | None = None
    columns: tuple[str, ...] = ()
    """The extra input columns that the model requires. `own_columns` returns their values."""
    given_columns: Columns | None = None
    outcomes: OutcomeSpec = OutcomeSpec()
    """The outcomes that the model scores. The default is the task's `observed` fields."""
    draws_outcomes: bool = False
    """Whether the model implements `draw`."""
    constraints: ParameterConstraints = ParameterConstraints()
    """The settings `fixed`, `ranges` and `parameter_priors`. `configured` applies them to `parameters`."""
    switches_levels: bool = False
    """Whether the model supports `with_levels`, so that its parameters can change while it keeps what it learned."""
    level_indices: Array | None = None
    """Set by `with_levels`: for each trial, which of the consecutive parameter vectors in a row applies."""

    @property
    @abstractmethod
    def parameters(self) -> tuple[Parameter, ...]:
        """The free parameters, in the order of a vector's entries."""

    @abstractmethod
    def likelihood(self, subject: Subject) -> Likelihood:
        """Return the deterministic log likelihood function of `subject`. Each vector applies to all units.

        Args:
            subject: One subject's trials.

        Returns:
            A function from a batch of vectors, one in each row, to the log likelihood of each.
        """

    @abstractmethod
    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        """Return per-trial outputs: the task's probabilities of the observations, then any latent variables.

        `vectors` has one row, or for a `UnitModel` one row per unit. A trial's probabilities depend on
        no later event, which lets the task simulate from this method alone.

        Args:
            subject: One subject's trials.
            vectors: Parameter vectors on the natural scale, one in each row.
            seed: For a model whose predictions are random.

        Returns:
            An array over the trials for each output.
        """

    def configured(self, values: Mapping[str, Any]) -> Self:
        """Return a copy whose settings and `constraints` are updated from `values`.

        Args:
            values: Values of settings, by name. Undeclared names are ignored.

        Returns:
            The copy, or a wrapper around it if `constraints` change its parameters.
        """
        model = super().configured(values)
        model.constraints = ParameterConstraints.pick({**dict(self.constraints), **values})
        return cast(Self, _apply_constraints(model))

    def list_settings(self) -> list[Settings]:
        """Return the model's own settings, and its `constraints`."""
        return [self.settings, self.constraints]

    def account(self) -> dict[str, Any]:
        """Return the `methods` text, followed by any `constraints`, and the `references`."""
        account = super().account()
        return account | {"text": f"{account['text']} {self.constraints.describe()}".strip()}

    @property
    def level_count(self) -> int:
        """The number of parameter vectors in one row, which is 1 except after `with_levels`."""
        return 1 if self.level_indices is None else int(self.level_indices.max()) + 1

    def with_levels(self, level_indices: Array, is_varying: Array) -> Self:
        """Return a copy for one subject, in whose `likelihood` and `predict` a row holds a vector for each level.

        Args:
            level_indices: For each trial, the index of its vector. The first trial has 0.
            is_varying: For each parameter, whether it differs between those vectors.

        Returns:
            The copy. It raises `InputError` unless the model `switches_levels`.
        """
        if not self.switches_levels:
            raise InputError(
                f"{self.name} cannot change its parameters while it keeps what it has learned. Restart learning where "
                "the level changes, with the setting reset_each or separate_levels=true, or write the model as a loop."
            )
        model = copy.copy(self)
        model.level_indices = level_indices
        return model

    def build_record_likelihood(self, subject: Subject, is_varying: Array) -> Likelihood:
        """Return the log likelihood function of a subject who has `records`.

        Args:
            subject: One subject's trials.
            is_varying: For each parameter, whether it differs between the records.

        Returns:
            A function of rows that hold a vector for each record, end to end.
        """
        return sum_episode_likelihoods(self, subject, is_varying)

    def predict_records(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        """Call `predict` on each of `subject.episodes`, or on `subject` if it has none.

        Args:
            subject: One subject's trials.
            vectors: Parameter vectors on the natural scale. If the subject has `records`, one row for each.
            seed: The random seed.

        Returns:
            An array over all of the subject's trials for each output.
        """
        return map_episodes(lambda model, part, row: model.predict(part, row, seed), self, subject, vectors)

    def suits(self, subject: Subject) -> bool:
        """Return whether this `default` model applies to `subject`. It is fitted if it applies to any subject.

        Args:
            subject: One subject's trials.

        Returns:
            True if it should be fitted by default.
        """
        return True

    def lacks(self, subject: Subject) -> str | None:
        """Describe a requirement that `subject` does not meet, such as "two options". A fit then raises `InputError`.

        Args:
            subject: One subject's trials.

        Returns:
            A noun phrase, or None if every requirement is met.
        """
        return None

    def prepared(self, task: TaskInfo, subject: Subject) -> Model:
        """Return the model specialised for the structure of `subject`. Called once, before any job is dispatched.

        Args:
            task: The task, with its settings.
            subject: One subject's trials.

        Returns:
            This model, or a copy.
        """
        return self

    def draw(self, subject: Subject, vectors: Array, rng: np.random.Generator) -> Columns:
        """Sample each non-choice outcome on every trial, conditional on the preceding trials.

        Args:
            subject: One subject's trials.
            vectors: Parameter vectors on the natural scale, one in each row.
            rng: The random number generator.

        Returns:
            An array over the trials for each of those outcomes.
        """
        raise NotImplementedError

    def as_scored(self, subject: Subject) -> Subject:
        """Return `subject` with the model's `columns` added to its trials, scored on the model's `outcomes`.

        Args:
            subject: One subject's trials.

        Returns:
            This subject, or a copy.
        """
        return subject

    def own_columns(self, subject: Subject) -> Columns:
        """Return the values of the model's extra `columns`. For a simulated subject they come from the design.

        Args:
            subject: One subject's trials.

        Returns:
            An array over the trials for each column.
        """
        source = subject.columns if self.given_columns is None else self.given_columns
        return {name: np.resize(source[name], subject.n_trials) for name in self.columns}

    def with_columns(self, columns: Columns) -> Model:
        """Return a copy of the model that reads its extra columns from `columns`, for every subject.

        Args:
            columns: An array over the trials for each name in `Model.columns`.

        Returns:
            The copy.
        """
        model = copy.copy(self)
        model.given_columns = columns
        return model

    def verify_likelihood(self, subject: Subject, vectors: Array) -> bool:
        """Compare an optimised `likelihood` with the model's definition. If they differ, stop using the optimisation.

        Args:
            subject: One subject's trials.
            vectors: Parameter vectors on the natural scale, one in each row.

        Returns:
            False if they differed, in which case earlier likelihoods must be computed again.
        """
        return True

    def for_few_runs(self) -> Model:
        """Return a version of the model that is fastest for a few dozen evaluations, which may skip compilation."""
        return self


class UnitModel(Model):
    """A model that can also be scored one unit at a time, given the state after the preceding units.

    `carried` is None for the first unit. With a `seed` of None, any sampling is replaced by its expectation.
    """

    @abstractmethod
    def unit_likelihood(self, subject: Subject, unit: int, carried: Any, seed: int | None) -> Likelihood:
        """Return the log likelihood function of one unit.

        Args:
            subject: One subject's trials.
            unit: The unit, indexed from 0.
            carried: What `carry` returned for the unit before, or None for the first.
            seed: For any sampling, or None for its expectation.

        Returns:
            A function from a batch of vectors to the log likelihood of each.
        """

    @abstractmethod
    def carry(self, subject: Subject, unit: int, carried: Any, vector: Array, seed: int | None) -> Any:
        """Return the model's state after running `unit` with `vector`.

        Args:
            subject: One subject's trials.
            unit: The unit, indexed from 0.
            carried: What `carry` returned for the unit before, or None for the first.
            vector: The unit's parameters.
            seed: For any sampling, or None for its expectation.

        Returns:
            Any object. It is passed on as `carried`.
        """

    def unit_prior(self, subject: Subject, unit: int, previous: Array | None) -> Prior:
        """Return the prior of `unit`, given the previous unit's estimate.

        Args:
            subject: One subject's trials.
            unit: The unit, indexed from 0.
            previous: The previous unit's estimate, or None for the first unit.

        Returns:
            A map from standard normal vectors to natural ones.
        """
        return default_prior(self.parameters)


class VariantModel(Model):
    """A model that expands its vectors with `variant`, and so needs no wrapper for its `constraints`."""

    base_variant: Variant
    """The variant before `constraints` are applied."""
    has_levels: bool = False
    """Whether parameters are numbered by level, so that a constraint on `tau` applies to `tau0`, `tau1` and so on."""

    @property
    def variant(self) -> Variant:
        """All declared parameters, and those that are free under `constraints`."""
        variant = self.base_variant
        if any(vars(self.constraints).values()):
            variant = constrain_variant(variant, self.constraints, self.has_levels)
        return variant if self.level_indices is None else repeat_variant(variant, self.level_count)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.variant.free

    def list_nuisance_terms(self, subject: Subject) -> Sequence[Sequence[str]]:
        """Return the terms that a fit of the whole family tries on its leader, through `build_variant`.

        Args:
            subject: One subject's trials.

        Returns:
            For each term, the names of its parameters.
        """
        return ()

    def build_variant(self, names: Collection[str]) -> VariantModel | None:
        """Return the family's variant that frees exactly `names`. It need not be registered.

        Args:
            names: The names of the free parameters.

        Returns:
            A copy of this model with its settings, or None if the family has no such variant.
        """
        return None


def extend_with_known(model: Model, subject: Subject, is_known: Callable[[str], bool]) -> Model:
    """Return `model` with the parameters that the task adds, including its coefficients if all are known by name."""
    complete = subject.extend_model(model, with_coefficients=True)
    if all(is_known(parameter.name) for parameter in complete.parameters[len(model.parameters) :]):
        return complete
    return subject.extend_model(model, with_coefficients=False)


def require_known_parameters(models: Sequence[Model]) -> None:
    """Raise `InputError` if the `constraints` that `models` share name a parameter that none of them has."""
    names = []
    for model in models:
        if isinstance(model, VariantModel):
            names += list_accepted_names(model.base_variant.free, model.has_levels)
        else:
            names += list_accepted_names(model.parameters, has_levels=False)
    for constraints in {model.constraints for model in models}:
        require_known_names(constraints, names)


def _apply_constraints(model: Model) -> Model:
    """Return `model`, or a wrapper if it is no `VariantModel` and its `constraints` change a parameter."""
    if isinstance(model, VariantModel) or not any(vars(model.constraints).values()):
        return model
    wrapper = _ConstrainedUnitModel(model) if isinstance(model, UnitModel) else _ConstrainedModel(model)
    return model if wrapper.variant == wrapper.base_variant else wrapper


class _ConstrainedModel(VariantModel):
    def __init__(self, model: Any) -> None:
        declared = (*Component.__annotations__, *Model.__annotations__)
        vars(self).update((name, getattr(model, name)) for name in declared)
        self.model = model
        self.base_variant = Variant(model.family, tuple(model.parameters), tuple(model.parameters))

    def _expand_vectors(self, vectors: Array) -> Array:
        return np.ascontiguousarray(self.variant.expand(vectors).T)

    def likelihood(self, subject: Subject) -> Likelihood:
        likelihood = self.model.likelihood(subject)
        return lambda vectors: likelihood(self._expand_vectors(vectors))

    def verify_likelihood(self, subject: Subject, vectors: Array) -> bool:
        return self.model.verify_likelihood(subject, self._expand_vectors(vectors))

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        return self.model.predict(subject, self._expand_vectors(vectors), seed)

    def draw(self, subject: Subject, vectors: Array, rng: np.random.Generator) -> Columns:
        return self.model.draw(subject, self._expand_vectors(vectors), rng)

    def configured(self, values: Mapping[str, Any]) -> Self:
        return self.model.configured(values)

    def prepared(self, task: TaskInfo, subject: Subject) -> Model:
        return _apply_constraints(self.model.prepared(task, subject))

    def with_columns(self, columns: Columns) -> Model:
        wrapper = cast(Self, super().with_columns(columns))
        wrapper.model = self.model.with_columns(columns)
        return wrapper

    def with_levels(self, level_indices: Array, is_varying: Array) -> Self:
        wrapper = super().with_levels(level_indices, is_varying)
        wrapper.model = self.model.with_levels(level_indices, self.variant.expand_mask(is_varying))
        return wrapper

    def as_scored(self, subject: Subject) -> Subject:
        return self.model.as_scored(subject)

    def lacks(self, subject: Subject) -> str | None:
        return self.model.lacks(subject)

    def methods(self) -> str:
        return self.model.methods()

    def source_digest(self) -> str:
        return self.model.source_digest()


class _ConstrainedUnitModel(_ConstrainedModel, UnitModel):
    def unit_likelihood(self, subject: Subject, unit: int, carried: Any, seed: int | None) -> Likelihood:
        likelihood = self.model.unit_likelihood(subject, unit, carried, seed)
        return lambda vectors: likelihood(self._expand_vectors(vectors))

    def carry(self, subject: Subject, unit: int, carried: Any, vector: Array, seed: int | None) -> Any:
        return self.model.carry(subject, unit, carried, self._expand_vectors(vector[None])[0], seed)
