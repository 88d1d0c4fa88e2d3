"""`InputError`, and the formatting of error messages."""

import textwrap
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import PurePath
from typing import SupportsIndex


class InputError(ValueError):
    """Bad data, names or settings. The command line prints the message and exits with status 2."""


def unknown(kind: str, name: str, valid: Iterable[str], remedy: str = "") -> InputError:
    """Build the error for an unknown `name`, with the closest match and the valid choices.

    Args:
        kind: The category of the name, such as "setting".
        name: The name that was given.
        valid: The names that exist.
        remedy: Text that replaces the list of valid names.

    Returns:
        The error, to raise.
    """
    choices = {choice.casefold(): choice for choice in valid}
    nearest = get_close_matches(name.casefold(), choices, n=1)
    hint = f" Did you mean {choices[nearest[0]]!r}?" if nearest else ""
    remedy = remedy or f"Choose from: {', '.join(choices.values()) or '(none)'}."
    return InputError(f"Unknown {kind} {name!r}.{hint} {remedy}")


def short_list(items: Iterable[object], most: int = 6) -> str:
    """Join `items` with commas, and replace those after the first `most` with their count.

    Args:
        items: The values to list.
        most: The maximum number of items to show.

    Returns:
        The text.
    """
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def format_count(number: SupportsIndex, noun: str) -> str:
    """Return `number` and `noun`, pluralised with "s" unless `number` is 1."""
    return f"{int(number):,} {noun}{'' if number == 1 else 's'}"


def describe_error(error: BaseException) -> str:
    """Format `error` as one line, with the file and line where it was raised.

    Args:
        error: The exception.

    Returns:
        The line.
    """
    if isinstance(error, InputError):
        return str(error)
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    location = f" ({PurePath(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 300)}{location}"
