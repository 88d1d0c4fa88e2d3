"""Models of a task without a simulator are checked on the real data, and can be analysed."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import trialwise as tw


class Trials(NamedTuple):
    door: np.ndarray
    prize: np.ndarray


class Doors(tw.Task):
    name = "doors"
    required = events = ("door", "prize")
    observed = ("door",)
    probabilities = ("p_door",)
    chance = 1 / 3

    def tidy(self, table, order):
        return tw.Tidy({name: table.numbers(name).astype(int) for name in self.events})

    def subject(self, id, columns, rows):
        trials = Trials(columns["door"], columns["prize"])
        return tw.Subject(id, trials, rows, np.ones((1, len(rows)), dtype=bool), (slice(0, len(rows)),))


class Undeclared(Doors):
    events = observed = ()

    def tidy(self, table, order):
        return Doors().tidy(table, order)


def fit_learner(task, lead=0, bonus=0.0):
    @tw.loop_model("doors", tw.Parameter("beta", sd=1))
    def Learner(trials, beta):
        p = np.empty(len(trials.door))
        q = np.zeros(3)
        for t in range(len(p)):
            seen = min(t - 1 + lead, len(p) - 1)
            if seen >= 0:
                q[trials.door[seen]] = trials.prize[seen]
            p[t] = (np.exp(beta * q[trials.door[t]]) + bonus) / (np.exp(beta * q).sum() + bonus)
        return p

    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"subject": np.arange(300) // 100, "door": rng.integers(3, size=300), "prize": rng.integers(2, size=300)}
    )
    tw.register(task)
    tw.register(Learner)
    return tw.fit(data, models=["Learner"], jobs=1)


@pytest.mark.parametrize(("task", "fault", "expected_message"), [
    (Doors(), {"lead": 1}, "depends on what came later"),
    (Doors(), {"bonus": 0.1}, "sum to"),
    (Undeclared(), {"lead": 2}, "depends on what came later"),
])  # fmt: skip
def test_fit_rejects_unnormalised_or_noncausal_model(task, fault, expected_message):
    with pytest.raises(tw.InputError, match=expected_message):
        fit_learner(task, **fault)


def test_valid_model_is_fitted_and_analysed():
    tables = tw.analyse(fit_learner(Doors()))
    assert not tables.failed
    assert set(tables["pseudo-r2"]["source"]) == {"measured"}
    assert tables["pseudo-r2"]["value"].abs().max() < 0.03
