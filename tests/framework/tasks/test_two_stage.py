"""Simulating the two-stage task."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import literal
import trialwise as tw
from helpers import HABIT, PLANNER, RAT, STICKY
from trialwise.tasks.two_stage.environments import draw_human_rewards


@pytest.mark.parametrize("environment", ["rat", "human"])
@pytest.mark.parametrize(
    "name", ["H-MB-MF:beta1+beta2+eta1+eta2+alpha1+lambda+w+k1+k2+phi+interrupt", "H:beta1+eta1", STICKY]
)
def test_simulate_choices_matches_generic_simulation(monkeypatch, name, environment):
    specialised = tw.simulate(name, subjects=5, settings={"environment": environment})
    monkeypatch.setattr("trialwise.tasks.two_stage.task.SimulatesChoices", type(None))
    pd.testing.assert_frame_equal(specialised, tw.simulate(name, subjects=5, settings={"environment": environment}))


def test_simulated_choices_have_the_literal_models_probabilities():
    table = tw.simulate(*HABIT, subjects=1, trials=3000, settings=RAT)
    events = table[["action1", "state", "action2", "reward"]].itertuples(index=False)
    p = np.exp(literal.two_stage("H-MB", HABIT[1], events, 0.8))
    surprise = p - (p**2 + (1 - p) ** 2)  # Zero on average only if the choices were drawn with these probabilities.
    assert (np.abs(surprise.mean(axis=0) / stats.sem(surprise)) < 3).all()


def test_environments_have_documented_reward_statistics():
    rats = tw.simulate(*PLANNER, subjects=60, settings=RAT)
    rewarded = rats[rats["reward"] == 1]
    assert len(rats) == 60 * 135
    assert set(rewarded["state"] + rewarded["action2"]) == {"S1L", "S2R"}
    assert ((rats["action1"] == "R") == (rats["state"] == "S1")).mean() == pytest.approx(0.8, abs=0.015)
    following = rewarded.groupby("subject")["state"].shift(-1).dropna()
    assert (following != rewarded["state"][following.index]).mean() == pytest.approx(0.14, abs=0.02)
    rates = draw_human_rewards(200_000, np.random.default_rng(0))[0][:, 0, 0, 0].reshape(-1, 20).mean(axis=1)
    assert rates.mean() == pytest.approx(0.5, abs=0.02)
    assert rates.var() == pytest.approx(0.5**2 / 12 + 0.23 / 20, abs=0.005)


@pytest.mark.parametrize(("fastest", "n_misses"), [(200, 3), (1, 0)])
def test_zero_rt_is_a_miss_unless_near_zero_rts_are_common(choices, fastest, n_misses):
    rt = np.linspace(fastest, 900, len(choices))
    rt[[50, 250, 450]] = 0
    subjects = tw.read(choices.assign(rt1=rt), settings={"common_probability": 0.7}).subjects
    assert sum(subject.n_trials for subject in subjects) == len(choices) - n_misses
