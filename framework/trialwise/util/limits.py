"""Limits on input size. They exceed any real study, and are checked before fitting."""

from trialwise.util.errors import InputError

MAX_SUBJECTS = 100_000
MAX_TRIALS = 50_000_000
MAX_TRIALS_PER_SUBJECT = 2_000_000
MAX_REPEATS = 100_000
MAX_COLUMNS = 20_000
MAX_BYTES = 4_000_000_000


def check_limit(quantity: str, size: int, limit: int, remedy: str = "Split the data.") -> None:
    """Raise `InputError` if `size` exceeds `limit`. `quantity` names what was counted, such as "trials"."""
    if size > limit:
        raise InputError(f"The data have {size:,} {quantity}, and the limit is {limit:,}. {remedy}")
