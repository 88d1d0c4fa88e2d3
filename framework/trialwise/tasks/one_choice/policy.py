"""From logits to the probability of a choice. A loop that calls these is batched as if they were its own."""

import numpy as np

from trialwise.util.arrays import Array
from trialwise.util.code_digest import mark_loop_helper


@mark_loop_helper
def softmax(logits: Array, offered: Array, choice: int, lapse: float = 0.0) -> float:
    """The probability of a choice.

    Args:
        logits: One for each option.
        offered: For each option, 1 if it is on offer.
        choice: The option that was chosen.
        lapse: The share of choices that are made at random.

    Returns:
        A number from 0 to 1.
    """
    total, n_offered = 1.0, 1
    for option in range(len(logits)):
        if option != choice and offered[option]:
            total = total + np.exp(logits[option] - logits[choice])
            n_offered += 1
    return (1 - lapse) / total + lapse / n_offered


@mark_loop_helper
def log_softmax(logits: Array, offered: Array, choice: int) -> float:
    """The logarithm of `softmax`. It is slower, and stays finite for logits that lie hundreds apart.

    Args:
        logits: One for each option.
        offered: For each option, 1 if it is on offer.
        choice: The option that was chosen.

    Returns:
        The log probability of the choice.
    """
    top, total = logits[choice], 0.0
    for option in range(len(logits)):
        if offered[option]:
            top = max(top, logits[option])
    for option in range(len(logits)):
        if offered[option]:
            total = total + np.exp(logits[option] - top)
    return logits[choice] - top - np.log(total)
