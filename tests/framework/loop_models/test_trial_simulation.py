"""Single-pass simulation of a four-option loop gives the same choices as rerunning the loop for each option."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import trialwise as tw
from trialwise.simulation.choice_simulation import Alternatives, choose

N = 130
ETA = tw.Parameter("eta", 0, 1)
TASK = SimpleNamespace(name="arms", observed=("arm",), probabilities=("p_arm",), reruns_models=True, chance=None)


class Trials(NamedTuple):
    arm: np.ndarray
    pay: np.ndarray


@tw.loop_model("arms", ETA)
def Arrays(trials, eta):
    p = np.empty(len(trials.arm))
    q = np.zeros(4)
    for t in range(len(p)):
        p[t] = np.exp(3 * q[trials.arm[t]]) / np.exp(3 * q).sum()
        if trials.pay[t] < -1:
            continue
        q[trials.arm[t]] += eta * (trials.pay[t] - q[trials.arm[t]])
    return p


@tw.loop_model("arms", ETA, log=True)
def Lists(trials, eta):
    logs = []
    counts = {}
    total = 0.0
    for arm, pay in zip(trials.arm, trials.pay, strict=True):
        logs.append(np.log((counts.get(arm, 0) + 1) / (total + 4)))
        counts[arm] = counts.get(arm, 0) + eta * abs(pay)
        total += eta * abs(pay)
    return np.array(logs)


@tw.loop_model("arms", ETA)
def ReadsAhead(trials, eta):
    p = np.empty(len(trials.arm))
    repeats = trials.arm == np.append(0, trials.arm[:-1])
    for t in range(len(p)):
        p[t] = eta if repeats[t] else (1 - eta) / 3
    return p


@pytest.mark.slow
@pytest.mark.parametrize(("family", "supports_stepwise"), [(Arrays, True), (Lists, True), (ReadsAhead, False)])
def test_stepwise_choices_match_rerunning_the_loop(family, supports_stepwise):
    rng = np.random.default_rng(0)
    vectors = np.array([[0.4]])
    subject = tw.Subject("", Trials(np.zeros(N, dtype=int), np.zeros(N)), np.arange(N), np.ones((1, N), dtype=bool), ())
    model = family[0].prepared(TASK, subject)
    fields = {"arm": np.arange(4).repeat(N).reshape(4, N), "pay": rng.standard_normal((4, N))}
    alternatives = Alternatives(fields, np.where(np.arange(N) % 9, 4, 1), rng.random(N))
    expected = choose(
        SimpleNamespace(name=model.name, predict=model.for_few_runs().predict), subject, vectors, "p_arm", alternatives
    )
    assert (model.choose_in_turn(subject, vectors, alternatives) is not None) == supports_stepwise
    assert choose(model, subject, vectors, "p_arm", alternatives)["arm"].tolist() == expected["arm"].tolist()
    assert len(set(expected["arm"])) == 4 and not expected["arm"][::9].any()
