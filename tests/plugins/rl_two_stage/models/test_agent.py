"""The two-stage kernel against the literal model."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import literal
import trialwise as tw
from trialwise_rl_two_stage.models.families import NUISANCE_PARAMETERS, build_agents, build_baseline

SETTINGS = {"common_probability": 0.75, "check_transitions": False}


def simulate_random_trials(rng, n=120):
    action1 = rng.choice(["L", "R"], n)
    state = np.where((action1 == "R") == (rng.random(n) < 0.8), "S1", "S2")
    table = pd.DataFrame({"action1": action1, "state": state, "action2": rng.choice(["L", "R"], n)})
    table = table.assign(reward=rng.integers(2, size=n)).astype(object)
    return table.where(rng.random(table.shape) > 0.04, None)


def draw_value(parameter, rng, beta):
    if parameter.name.startswith("beta"):
        return beta * rng.uniform(0.5, 1)
    return rng.choice([0, 1, *rng.random(8)]) if parameter.upper == 1 else rng.normal(0, 2)


def test_the_families_have_the_published_sizes():
    sizes = Counter(agent.family for agent in build_agents() if agent.default)
    assert sizes == {"MB": 8, "MF": 32, "MB-MF": 32, "H": 16, "H-MB": 64, "H-MF": 128, "H-MB-MF": 256}
    assert sum(agent.family == "Daw" for agent in build_agents()) == 16


@pytest.mark.parametrize("beta", [5, 100, 5000])
@pytest.mark.parametrize("family", ["MB", "MF", "MB-MF", "H", "H-MB", "H-MF", "H-MB-MF", "Daw"])
def test_batches_and_traces_match_the_literal_model(family, beta):
    rng = np.random.default_rng([beta, *family.encode()])
    members = [agent for agent in build_agents() if agent.family == family]
    names = [p.name for p in (*members[-1].parameters, *NUISANCE_PARAMETERS)]
    for agent in (members[-1], members[-1].build_variant(names), rng.choice(members)):
        table = simulate_random_trials(rng)
        [subject] = tw.read(table, settings=SETTINGS).subjects
        vectors = np.array([[draw_value(p, rng, beta) for p in agent.parameters] for _ in range(37)])
        batch = agent.likelihood(subject)(vectors)
        for row in (0, 36):
            given = {p.name: value for p, value in zip(agent.parameters, vectors[row], strict=True)}
            expected = np.array(literal.two_stage(family, given, table.itertuples(index=False), 0.75), dtype=float)
            assert_allclose(batch[row], np.nansum(expected), rtol=1e-10)
        scores = tw.score(table, given, model=agent.name, settings=SETTINGS)
        assert_allclose(scores[["p_action1", "p_action2"]], np.exp(expected), rtol=1e-8, atol=1e-300)
        assert_allclose(scores["log_likelihood"], np.nansum(expected, axis=1), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("family", "names"), [
    ("MB", ["k1", "phi", "side_bias", "side_bias2", "perseveration2"]),
    ("MB", ["k1", "trace_weight", "trace_weight2", "trace_rate"]),
    ("H", ["k2", "interrupt", "side_bias", "trace_weight", "trace_rate"]),
    ("H-MB", ["k1", "k2"]),
])  # fmt: skip
def test_baseline_matches_literal_model_with_zero_beta(family, names):
    rng = np.random.default_rng(0)
    table = simulate_random_trials(rng)
    [subject] = tw.read(table, settings=SETTINGS).subjects
    baseline = build_baseline().build_variant(names)
    given = {p.name: rng.uniform(0.2, 0.9) for p in baseline.parameters}
    expected = literal.two_stage(family, given | {"beta1": 0, "eta1": 0}, table.itertuples(index=False), 0.75)
    for dtype, tolerance in ((np.float64, 1e-10), (np.float32, 1e-5)):
        actual = baseline.likelihood(subject)(np.array([list(given.values())], dtype))
        assert_allclose(actual, np.nansum(np.array(expected, dtype=float)), rtol=tolerance)


@pytest.mark.parametrize("initial_value", [-2, 0.5, 3])
@pytest.mark.parametrize("family", ["MF", "H", "H-MB-MF", "Daw"])
def test_the_product_agrees_with_the_logs_on_both_sides_of_the_switch_between_them(family, initial_value):
    rng = np.random.default_rng(0)
    agent = [agent for agent in build_agents() if agent.family == family][-1].configured(
        {"initial_value": initial_value}
    )
    [subject] = tw.read(simulate_random_trials(rng), settings=SETTINGS).subjects
    for beta in np.geomspace(10, 1000, 60):
        vector = np.array([[draw_value(p, rng, beta) for p in agent.parameters]])
        vector[0, [p.name in ("k1", "k2", "phi") for p in agent.parameters]] *= rng.choice([1, 100])
        in_logs = agent.predict(subject, vector, 0)["log_likelihood"].sum()
        assert_allclose(agent.likelihood(subject)(vector), in_logs, rtol=1e-10)


def test_a_parameter_that_is_not_a_number_spoils_its_own_likelihood_and_no_other(choices):
    agent = max(build_agents(), key=lambda agent: len(agent.parameters))
    vectors = np.where(np.eye(12, 11), np.nan, 0.5)
    assert np.isnan(agent.likelihood(tw.read(choices).subjects[0])(vectors)).tolist() == [True] * 11 + [False]


def test_values_carry_across_sessions_unless_they_are_reset(choices):
    subject_rows = choices[choices["subject"] == "1"].assign(session=np.repeat([1, 2], 75))

    def sum_scores(table, **settings):
        given = {"beta1": 3, "eta1": 0.4, "k1": 1}
        return tw.score(table, given, model="MB:beta1+eta1+k1", settings=SETTINGS | settings)["log_likelihood"].sum()

    assert sum_scores(subject_rows) == sum_scores(subject_rows.drop(columns="session"))
    assert sum_scores(subject_rows, reset_each="session") == pytest.approx(
        sum_scores(subject_rows[:75]) + sum_scores(subject_rows[75:])
    )


def test_values_and_prediction_errors_follow_the_update_rules():
    table = pd.DataFrame(
        [("R", "S1", "L", 1), ("R", "S1", "L", 0), ("L", "S2", "R", 0)],
        columns=["action1", "state", "action2", "reward"],
    )
    given = {"beta1": 1, "eta1": 0.2, "lambda": 0.5, "w": 0.5}
    second = tw.score(table, given, model="MB-MF:beta1+eta1+lambda+w", settings=SETTINGS).iloc[1]
    assert second["value_stage2"] == pytest.approx(0.6)
    assert second["value_model_based"] == pytest.approx(0.75 * 0.6 + 0.25 * 0.5)
    assert second["value_model_free"] == pytest.approx(0.5 + 0.2 * 0.5 * 0.5)
    assert second["prediction_error1"] == pytest.approx(0.6 - 0.55)
    assert second["prediction_error2"] == pytest.approx(-0.6)


@pytest.mark.parametrize(("beta", "eta"), [(3, 0.4), (20, 0.4), (1e7, 1e-8)])
@pytest.mark.parametrize("family", ["MB", "H", "H-MB-MF", "Daw"])
def test_single_precision_matches_double_precision(family, beta, eta):
    rng = np.random.default_rng(1)
    agent = [agent for agent in build_agents() if agent.family == family][-1]
    [subject] = tw.read(simulate_random_trials(rng), settings=SETTINGS).subjects
    vectors = np.array([[draw_value(p, rng, beta) for p in agent.parameters] for _ in range(70)], np.float32)
    vectors[:, [p.name in ("eta1", "eta2", "alpha1") for p in agent.parameters]] *= eta
    likelihood = agent.likelihood(subject)
    assert_allclose(likelihood(vectors), likelihood(vectors.astype(float)), rtol=1e-5)


@pytest.mark.parametrize("family", ["MB", "H", "H-MB-MF", "Daw"])
def test_single_precision_never_understates_an_extreme_likelihood(family):
    """A fit verifies single precision at its posterior draws, so it would not notice mass that was lost."""
    rng = np.random.default_rng(2)
    agent = [agent for agent in build_agents() if agent.family == family][-1]
    [subject] = tw.read(simulate_random_trials(rng), settings=SETTINGS).subjects
    betas = np.geomspace(10, 1000, 200)
    vectors = np.array([[draw_value(p, rng, beta) for p in agent.parameters] for beta in betas], np.float32)
    likelihood = agent.likelihood(subject)
    assert (likelihood(vectors) > 1.0001 * likelihood(vectors.astype(float))).all()
