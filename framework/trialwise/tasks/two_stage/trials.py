"""What a model of the two-stage task is given."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialwise.core.problems import Problem
from trialwise.core.subject import Subject
from trialwise.util.arrays import Array
from trialwise.util.hashing import compute_digest

_REMEDY = "Check these subjects' data. Their estimates lean on the prior, or lie at an extreme."


class TwoStageTrials(NamedTuple):
    """The trials that have a first choice. Actions are 0 (L) or 1 (R); R commonly leads to state 0 (S1).

    On a trial that ended early `state`, `action2` and `reward` are all -1; `reward` alone can be -1 too.
    Otherwise it is 0 or 1, or if rewards are graded, anything between.
    """

    action1: Array
    state: Array
    action2: Array
    reward: Array
    reset: Array
    """1 where all that was learned is to be forgotten first, as on the first trial."""
    common_probability: float


@dataclass(frozen=True, eq=False)
class TwoStageSubject(Subject):
    @property
    def data_problems(self) -> list[Problem]:
        problems = super().data_problems
        if problems:
            return problems
        if len(set(self.trials.action1.tolist())) < 2:
            problems.append(Problem("the first choice never varies", "warning", _REMEDY))
        if not {0, 1} <= set(self.trials.state.tolist()):
            problems.append(Problem("a state is never reached", "warning", _REMEDY))
        return problems

    def digest(self) -> str:
        return compute_digest(*np.where(self.scored, [self.trials.action1, self.trials.action2], -1))
