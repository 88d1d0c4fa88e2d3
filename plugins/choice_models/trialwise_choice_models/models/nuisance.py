"""The terms that `Bias` and `RW` share, which do not depend on outcomes: option biases and a choice trace."""

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.one_choice import OneChoiceTrials

BIAS_NAMES = ("bias", *(f"bias{number}" for number in range(2, 8)))
BIASES = tuple(tw.Parameter(name, sd=1, off=0) for name in BIAS_NAMES)
TRACE_NAMES = ("trace_weight", "trace_rate")
TRACE = (tw.Parameter("trace_weight", sd=1.5, off=0), tw.Parameter("trace_rate", 0, 1, mean=-0.5, sd=1.5, off=0.5))


def list_nuisance_terms(trials: OneChoiceTrials) -> list[tuple[str, ...]]:
    """Return the biases of all options but the last, which is their reference, and the trace."""
    return [BIAS_NAMES[: max(trials.n_options - 1, 1)], TRACE_NAMES]


def add_biases(logits: Array, biases: tuple[float, ...]) -> None:
    """Add to each of `logits` its entry of `biases`, if it has one."""
    for option in range(min(len(logits), len(biases))):
        logits[option] += biases[option]
