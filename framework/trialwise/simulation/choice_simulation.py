"""Simulating choices from a model that only returns the probabilities of given choices."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from trialwise.util.arrays import Array, Columns
from trialwise.util.errors import InputError
from trialwise.util.logger import log

_SHORT_RUN_TRIALS = 50


class InvalidRunError(InputError):
    """The model gave NaN, which declares a simulated run invalid."""


def require_valid_run(probabilities: Array) -> None:
    """Raise `InvalidRunError` for NaN in `probabilities`, and `InputError` for another value outside 0 to 1."""
    if (undefined := np.isnan(probabilities)).any():
        raise InvalidRunError(f"The model gave a probability of NaN on trial {np.nonzero(undefined)[-1].min() + 1}.")
    if not ((probabilities >= 0) & (probabilities <= 1 + 1e-9)).all():
        raise InputError("The model cannot be simulated: it gave probabilities outside 0 to 1.")


@cache
def _warn_of_quadratic_time(model_name: str) -> None:
    log.warning(
        "%s cannot be run one trial at a time, so simulating it takes time quadratic in the trials.", model_name
    )


@runtime_checkable
class ChoosesInTurn(Protocol):
    """A model that can run one trial at a time, and restore its state to the start of a trial."""

    def choose_in_turn(self, subject: Any, vectors: Array, alternatives: Alternatives) -> Array | None:
        """Return the choices that `choose` would draw using `predict`, or None if the model cannot run stepwise."""


class Alternatives(NamedTuple):
    """The consequence of each available choice on each trial."""

    fields: Columns
    """Fields of the task's trials, such as the choice and its reward, each of shape (alternatives, trials)."""
    counts: Array
    """The number of available alternatives on each trial. A count of 1 is a forced choice."""
    uniforms: Array
    """A uniform random number for each trial."""

    def taken(self, choices: Array) -> Columns:
        """Return the value of each of `fields` on each trial, given the alternative indices `choices`."""
        return {name: values[choices, np.arange(len(choices))] for name, values in self.fields.items()}


def choose(model: Any, subject: Any, vectors: Array, name: str, alternatives: Alternatives, seed: int = 0) -> Columns:
    """Draw one choice on each trial, among any number of options, and return the resulting fields.

    A model that implements `ChoosesInTurn` takes time linear in the trials. With over two options, any other model
    is rerun for each trial, with a warning.

    Args:
        model: The model to simulate from.
        subject: A subject with the right design, and any behaviour.
        vectors: The model's parameters.
        name: The name of the model output that holds the probability of the choice.
        alternatives: The consequence of each choice.
        seed: For a model whose predictions are random.

    Returns:
        For each of the alternatives' fields, its value on each trial.
    """

    free_mask = alternatives.counts > 1

    def compute_probabilities(choices: Array) -> Array:
        trials = subject.trials._replace(**alternatives.taken(choices))
        predictions = model.predict(replace(subject, trials=trials), vectors, seed)
        return np.where(free_mask, predictions[name], 0)

    choices = model.choose_in_turn(subject, vectors, alternatives) if isinstance(model, ChoosesInTurn) else None
    if choices is None and alternatives.counts.max(initial=0) <= 2:
        choices = _draw_by_fixed_point(compute_probabilities, alternatives.uniforms, free_mask)
    elif choices is None:
        if len(free_mask) > _SHORT_RUN_TRIALS and vectors.size:  # The checks' random chooser has no parameters.
            _warn_of_quadratic_time(model.name)
        choices = _draw_sequentially(compute_probabilities, alternatives.uniforms, alternatives.counts)
    return alternatives.taken(choices)


def settle(probabilities: Callable[[Array], Array], uniforms: Array, n_options: int = 2) -> Array:
    """Draw a sequence of choices, given a function that returns the probability of each.

    The result is exactly that of simulating the trials in turn, as a probability depends only on what came before it.
    With over two options the time grows with the square of the trials, which `choose` avoids.

    Args:
        probabilities: Maps an array of choices, numbered from 0, to the probability of each of them.
        uniforms: A uniform random number for each choice. The last axis runs over trials.
        n_options: How many values a choice can take.

    Returns:
        The choices, in the shape of `uniforms`.
    """
    if n_options == 2:
        return _draw_by_fixed_point(probabilities, uniforms)
    return _draw_sequentially(probabilities, uniforms, np.full(uniforms.shape[-1], n_options))


def tried_in_turn(n_options: int, uniform: float, probability: Callable[[], float]) -> Iterator[int]:
    """Yield options in descending order until their cumulative probability exceeds `uniform`.

    The last option yielded is the sampled choice.

    Args:
        n_options: The number of options.
        uniform: The random number.
        probability: Gives the probability of the option that was yielded last.

    Returns:
        An iterator over the options that are tried.
    """
    total = 0.0
    for option in reversed(range(n_options)):
        yield option
        if option == 0:
            return
        total += probability()
        if uniform < total:
            return


def _draw_sequentially(probabilities: Callable[[Array], Array], uniforms: Array, counts: Array) -> Array:
    """Draw choices trial by trial, calling `probabilities` for each option tried. `counts` gives options per trial."""
    choices = np.zeros(uniforms.shape, dtype=np.int64)

    def compute_probability() -> float:
        return probabilities(choices)[index]

    for trial, *stage in np.ndindex(uniforms.shape[-1], *uniforms.shape[:-1]):
        index = (*stage, trial)
        for option in tried_in_turn(int(counts[trial]), uniforms[index], compute_probability):
            choices[index] = option
    require_valid_run(probabilities(choices))
    return choices


def _draw_by_fixed_point(
    probabilities: Callable[[Array], Array], uniforms: Array, free_mask: Array | bool = True
) -> Array:
    """Draw binary choices by fixed-point iteration. Choices outside `free_mask` are 0.

    Each pass redraws all choices from the same `uniforms`, and makes at least one more choice final.
    """
    choices = (free_mask & (uniforms < 0.5)).astype(np.int64)
    for _ in range(choices.size + 1):
        chosen_probabilities = probabilities(choices)
        option_1_probabilities = np.where(choices == 1, chosen_probabilities, 1 - chosen_probabilities)
        redrawn = (free_mask & (uniforms < option_1_probabilities)).astype(np.int64)
        redrawn = np.where(np.isnan(chosen_probabilities), choices, redrawn)  # A later pass may make it valid.
        if np.array_equal(redrawn, choices):
            require_valid_run(chosen_probabilities)
            return choices
        choices = redrawn
    require_valid_run(chosen_probabilities)
    raise InputError(
        "The model cannot be simulated: its probabilities depend on later trials, or do not sum to one. "
        "Run `trialwise check` to find the cause."
    )
