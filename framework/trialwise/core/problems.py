"""Failures, warnings and notes about a fit, as records that are formatted only for display."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

from trialwise.util.errors import short_list


@dataclass(frozen=True)
class Problem:
    """A failure, warning or note about a fit.

    Args:
        kind: A short phrase, the same wherever the problem occurs.
        severity: A `failure` leaves the model without a score. A `warning` should change what a reader concludes,
            and is shown with the ranking. A `note` is kept in the tables.
        remedy: The action that the user should take.
        subject: The subject that it concerns, if it is not the whole group.
        parameter: The parameter that it concerns, if any.
        detail: Text specific to this occurrence, such as the text of an error.
    """

    kind: str
    severity: Literal["failure", "warning", "note"] = "warning"
    remedy: str = ""
    subject: str = ""
    parameter: str = ""
    detail: str = ""

    def about(self, subject: str = "", parameter: str = "") -> Self:
        """Return a copy of the problem with `subject` and `parameter` set."""
        return replace(self, subject=subject, parameter=parameter)

    @property
    def phrase(self) -> str:
        return f"{self.kind}: {self.detail}" if self.detail else self.kind


def failure(cause: str) -> Problem:
    """Return the `Problem` that records a failed fit.

    Args:
        cause: The error message.

    Returns:
        The problem.
    """
    return Problem("failed", "failure", "Correct the cause, and run the same command again.", detail=cause)


def format_problems(problems: Iterable[Problem]) -> str:
    """Format `problems` as one line. Problems that differ only in their subject are merged."""
    subjects: dict[str, list[str]] = {}
    for problem in problems:
        phrase = f"{problem.parameter}: {problem.phrase}" if problem.parameter else problem.phrase
        subject_ids = subjects.setdefault(phrase, [])
        if problem.subject:
            subject_ids.append(problem.subject)
    return "; ".join(f"{phrase} (subjects {short_list(ids)})" if ids else phrase for phrase, ids in subjects.items())


TOO_FEW_TRIALS = Problem(
    "too few trials to tell the parameters apart", "warning", "These subjects' estimates are mostly the prior's."
)
IMPRECISE_EVIDENCE = Problem("the evidence is less precise than was asked for", "warning", "Allow it more draws.")
UNDEFINED_LIKELIHOOD = Problem(
    "the likelihood is not a number over part of the prior",
    "warning",
    "It was counted as zero there. Run `trialwise check` on the model.",
)
NOT_LEARNING = Problem(
    "the fit is not one of learning", "warning", "It owes its evidence to something else, such as drift or fatigue."
)
