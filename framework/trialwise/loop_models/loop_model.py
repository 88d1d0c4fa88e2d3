"""A model from an ordinary loop over trials, written for one parameter vector."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trialwise.core.model import TaskInfo, VariantModel
from trialwise.core.outcomes import OutcomeSpec
from trialwise.core.parameters import Parameter
from trialwise.core.subject import Subject
from trialwise.core.variants import Variant
from trialwise.loop_models.level_switching import LEVEL_FIELD
from trialwise.simulation.choice_simulation import Alternatives, require_valid_run
from trialwise.util.arrays import Array, Columns, Likelihood
from trialwise.util.code_digest import compute_code_digest
from trialwise.util.errors import InputError
from trialwise.util.hashing import compute_digest

if TYPE_CHECKING:
    from trialwise.loop_models.runner import Evaluator, LoopRunner

_MAX_CHUNK_VALUES = 500_000  # A batch is evaluated in chunks of at most this many probabilities.


def list_argument_names(function: Callable[..., Any], parameters: Sequence[str]) -> list[str]:
    """Return the argument names of `function` after the first, with `lambda_` read as `lambda`."""
    _, *names = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    return [name if name in parameters else name.removesuffix("_") for name in names]


class LoopModel(VariantModel):
    """A model defined by a loop over trials.

    Plain Python defines the model. `LoopRunner` selects a faster path that gives the same numbers.
    """

    single_precision = switches_levels = True
    loop: LoopRunner
    observed: tuple[str, ...]
    task_reruns_models: bool
    needs: Callable[[Any], str | None] | None = None
    is_default_for: Callable[[Any], Any] | None = None
    methods_text = ""
    on_request: tuple[str, ...] = ()
    nuisance_terms: Callable[[Any], Sequence[Sequence[str]]] | None = None
    adapt: Callable[[Parameter, TaskInfo, Any], Parameter] | None = None

    def __init__(
        self,
        task: str,
        variant: Variant,
        function: Any,
        order: list[int],
        outputs: Sequence[str],
        columns: Sequence[str],
        outcomes: OutcomeSpec,
        returns_logs: bool,
        draw: Callable[..., Any] | None,
        vetted: bool,
    ) -> None:
        self.task = task
        self.name = variant.name
        self.family = variant.family
        self.vetted = self.has_thread_safe_likelihoods = vetted
        self.base_variant = variant
        self.declared_variant = variant  # Before `adapt`.
        self.function = function
        self.order = order
        self.outputs = tuple(outputs)
        self.returns_logs = returns_logs
        self.compiles = True
        self.columns = tuple(columns)
        self.outcomes = outcomes
        self._draw = draw
        self.draws_outcomes = draw is not None

    def methods(self) -> str:
        return self.methods_text

    def suits(self, subject: Subject) -> bool:
        return self.is_default_for is None or bool(self.is_default_for(subject.trials))

    def lacks(self, subject: Subject) -> str | None:
        return self.needs(subject.trials) if self.needs else None

    def list_nuisance_terms(self, subject: Subject) -> Sequence[Sequence[str]]:
        return self.nuisance_terms(subject.trials) if self.nuisance_terms else ()

    def build_variant(self, names: Collection[str]) -> LoopModel | None:
        declared_variant = self.declared_variant.with_free(names)
        base_variant = self.base_variant.with_free(names)
        if not (self.on_request and declared_variant and base_variant):
            return None
        model = self.configured({})
        model.name = declared_variant.name
        model.declared_variant = declared_variant
        model.base_variant = base_variant
        model.example = None
        return model

    def source_digest(self) -> str:
        return compute_digest(
            compute_code_digest(self.function),
            self.declared_variant,
            self.outputs,
            self.columns,
            self.outcomes,
            self.returns_logs,
        )

    def prepared(self, task: TaskInfo, subject: Subject) -> LoopModel:
        """Return a copy with a `LoopRunner` for `task`.

        The function is not called, but its source is read here, because a worker may not have the file.
        """
        from trialwise.loop_models.runner import LoopRunner

        if duplicates := set(self.columns) & set(subject.trials._fields):
            raise InputError(
                f"{self.family} lists {min(duplicates)!r} in columns=, but its task provides it. Remove it."
            )
        is_default_scoring = task.chance is not None and self.outcomes == OutcomeSpec(task.observed)
        if self.outcomes.names and is_default_scoring:
            raise InputError(f"scores= of {self.family} equals the default for its task. Remove the argument.")
        if not self.returns_logs and set(self.outcomes.names) - set(task.observed):
            raise InputError(f"{self.family} scores {self.outcomes}, so it must return logarithms, with log=True.")
        model = self.configured({})
        names = (*self.outcomes.probabilities(task.observed, task.probabilities), *self.outputs)
        if self.adapt:
            variant = self.declared_variant
            adapted = {parameter: self.adapt(parameter, task, subject.trials) for parameter in variant.declared}
            model.base_variant = Variant(self.family, tuple(adapted.values()), tuple(adapted[p] for p in variant.free))
        model.observed = task.observed
        model.task_reruns_models = task.reruns_models
        model.loop = LoopRunner.get_cached(self.function, self.returns_logs, self.order, self.family, names)
        return model

    def with_levels(self, level_indices: Array, is_varying: Array) -> Self:
        model = super().with_levels(level_indices, is_varying)
        rows = np.flatnonzero(self.variant.expand_mask(is_varying)).tolist()
        model.loop = self.loop.with_levels(rows, model.level_count, len(self.variant.declared))
        return model

    def for_few_runs(self) -> LoopModel:
        model = self.configured({})
        model.compiles = False
        return model

    def likelihood(self, subject: Subject) -> Likelihood:
        evaluator = self._select_evaluator(subject)
        subject = evaluator.subject
        sums_log_probabilities = type(subject).log_likelihood is Subject.log_likelihood
        variant = self.variant
        chunk_size = max(_MAX_CHUNK_VALUES // max(subject.n_trials, 1) // 64 * 64, 64)

        def evaluate_chunk(vectors: Array) -> Array:
            values = evaluator.compute_outputs(variant.expand(vectors.astype(float, copy=False)))
            if self.returns_logs and sums_log_probabilities:
                return values[subject.scored].sum(axis=0)
            return subject.log_likelihood(self._convert_to_probabilities(subject, values, vectors))

        def evaluate_in_chunks(vectors: Array) -> Array:
            chunks = (vectors[start : start + chunk_size] for start in range(0, len(vectors), chunk_size))
            return np.concatenate([evaluate_chunk(chunk) for chunk in chunks])

        def replay_tape(vectors: Array) -> Array:
            _, total, needs_python = evaluator.executable.replay(variant.expand(vectors))
            if needs_python.any():
                total[needs_python > 0] = evaluate_in_chunks(vectors[needs_python > 0])
            return total

        return replay_tape if evaluator.has_tape and sums_log_probabilities else evaluate_in_chunks

    def _select_evaluator(self, subject: Subject) -> Evaluator:
        from trialwise.compiled import tape

        subject = self.as_scored(subject)
        use = tape.LOG_PROBABILITY if self.returns_logs else tape.PROBABILITY
        if type(subject).log_likelihood is not Subject.log_likelihood:
            use = tape.OUTPUT
        return self.loop.select_evaluator(subject, use, self.variant, self.compiles)

    def verify_likelihood(self, subject: Subject, vectors: Array) -> bool:
        batch = self.variant.expand(vectors)
        is_verified = True
        while not self.loop.verify_outputs(self._select_evaluator(subject), batch):
            is_verified = False
        return is_verified

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        subject = self.as_scored(subject)
        batch = self.variant.expand(vectors[:1].astype(float))
        if self.compiles:
            values = self.loop.compute_predictions(subject, batch, self.task_reruns_models, self.vetted)
        else:
            values = self.loop.compute_python_outputs(subject, batch)
        n_observed = len(subject.scored)
        scores = {}
        if self.returns_logs and type(subject).log_likelihood is Subject.log_likelihood:
            scores["log_likelihood"] = np.where(subject.scored, values[:n_observed, :, 0], 0).sum(axis=0)
        values[:n_observed] = self._convert_to_probabilities(subject, values[:n_observed], vectors)
        if self.outcomes.names and not scores:
            scores = subject.trial_scores(values[:n_observed, :, 0])
        return scores | dict(zip(self.loop.program.names, values[..., 0], strict=True))

    def draw(self, subject: Subject, vectors: Array, rng: np.random.Generator) -> Columns:
        assert self._draw
        names = [parameter.name for parameter in self.base_variant.declared]
        by_level = self.variant.expand(vectors[:1]).reshape(-1, len(names))
        by_trial = by_level if self.level_indices is None else by_level[self.level_indices]
        parameter_values = dict(zip(names, by_trial.T, strict=True))
        available = self.predict(subject, vectors, 0) | parameter_values
        arguments = [
            np.resize(available[name], subject.n_trials) if name in available else self.as_scored(subject).trials
            for name in list_argument_names(self._draw, names)
        ]
        drawn = np.atleast_2d(self._draw(rng, *arguments))
        continuous_names = [name for name in self.outcomes.names if name not in self.observed]
        if drawn.shape != (len(continuous_names), subject.n_trials):
            raise InputError(
                f"The draw of {self.family} must return {', '.join(continuous_names)}, with a value for every trial."
            )
        return dict(zip(continuous_names, drawn, strict=True))

    def _run_in_turn(
        self, subject: Subject, vectors: Array, alternatives: Alternatives
    ) -> tuple[Array, Array, Array] | None:
        if not self.compiles:
            return None
        output = self.outcomes.names.index(self.observed[0]) if self.outcomes.names else 0
        batch = self.variant.expand(vectors[:1].astype(float))
        return self.loop.simulate_choices(self.as_scored(subject), batch, alternatives, output, self.vetted)

    def predict_alternatives(self, subject: Subject, vectors: Array, alternatives: Alternatives) -> Array | None:
        """Return the probability of every alternative. Infinite `uniforms` try them all, and take the first."""
        run = self._run_in_turn(subject, vectors, alternatives)
        return None if run is None else run[2]

    def choose_in_turn(self, subject: Subject, vectors: Array, alternatives: Alternatives) -> Array | None:
        run = self._run_in_turn(subject, vectors, alternatives)
        if run is None:
            return None
        choices, values, _ = run
        require_valid_run(np.where(alternatives.counts > 1, np.exp(values) if self.returns_logs else values, 0))
        return choices

    def as_scored(self, subject: Subject) -> Subject:
        from trialwise.loop_models.compilation import make_read_only

        levels = {} if self.level_indices is None else {LEVEL_FIELD: self.level_indices}
        if not {*self.columns, *levels} <= set(subject.trials._fields):
            subject = replace(subject, trials=make_read_only(subject.trials, self.own_columns(subject) | levels))
        return self.outcomes.of(subject, self.observed)

    def _convert_to_probabilities(self, subject: Subject, values: Array, vectors: Array) -> Array:
        """Convert the loop's `values` (observation, trial, vector) to probabilities, and validate their range."""
        from trialwise.compiled.tape import ROUNDING

        if self.returns_logs:
            values = np.exp(values)
            if type(subject).log_likelihood is Subject.log_likelihood:  # Densities may exceed 1.
                return values
        if np.fmin.reduce(values, None, initial=0) >= 0 and np.fmax.reduce(values, None, initial=1) <= 1 + ROUNDING:
            return values
        outside = (values < 0) | (values > 1 + ROUNDING)
        impossible = outside & np.isfinite(values) & (np.abs(values) > ROUNDING) & subject.scored[..., None]
        for vector, trial, observation in np.argwhere(impossible.T)[:1]:
            parameter_text = ", ".join(
                f"{p.name}={value:.4g}" for p, value in zip(self.parameters, vectors[vector], strict=True)
            )
            raise InputError(
                f"{self.family} gave {self.loop.program.names[observation]} = "
                f"{values[observation, trial, vector]:.6g} on "
                f"trial {trial + 1} of subject {subject.id}, at {parameter_text}. "
                "A probability lies from 0 to 1. For the density of a continuous outcome, "
                "return its logarithm, and give loop_model log=True and scores="
            )
        return np.where(outside & subject.scored[..., None], np.where(values < 0, 0, np.nan), values)
