"""The channel through which a `JointModel` gives its added parameters to the regressions that its learner calls."""

from dataclasses import dataclass, field

from trialwise.util.arrays import Array, Columns


class BatchSizeError(Exception):
    """A learner scored part of a `Batch` without saying which candidates that part holds."""


@dataclass
class Batch:
    """The candidates that a learner's likelihood is evaluating."""

    size: int = 0
    values: Columns = field(default_factory=dict)
    """Each candidate's `b_surprisal` and parameters of the response model."""
    is_recording: bool = False
    """Whether the regressions store the probabilities in `recorded` instead of scoring them."""
    recorded: dict[int, Array] = field(default_factory=dict)
    """By unit, then by candidate and trial."""
    is_used: bool = False
