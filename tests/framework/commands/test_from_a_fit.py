"""`score` and `simulate` use the settings of the fit that their parameters came from."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import ROOT, STICKY

SETTINGS = {"initial_value": 0, "reset_each": "session", "common_probability": 0.75, "check_transitions": False}


@pytest.fixture
def data(choices):
    return choices.assign(session=1 + (choices["trial"] > 70))


@pytest.fixture
def results(cli, data):
    return tw.fit(data, "run", models=[STICKY], settings=SETTINGS)


@pytest.mark.parametrize("params", [
    lambda results: "run",
    lambda results: "run/parameters.csv",
    lambda results: results,
    lambda results: results.parameters.query("model == @STICKY"),
    lambda results: tw.load("run").parameters,
])  # fmt: skip
def test_score_uses_the_fits_settings(data, results, params):
    bare = pd.read_csv("run/parameters.csv", dtype=str)
    expected = tw.score(data, bare, settings=SETTINGS)
    pd.testing.assert_frame_equal(tw.score(data, params(results)), expected)
    assert abs(tw.score(data, bare)["log_likelihood"].sum() - expected["log_likelihood"].sum()) > 1


def test_score_warns_of_differences_from_fit(cli, data, results):
    data.to_csv("data.csv", index=False)
    line = ["score", "data.csv", "--out", "scores.csv", "--params"]
    assert "fitted" not in cli(*line, "run")
    assert "fitted with initial_value=0.0, and are used with 1.0" in cli(*line, "run", "--set", "initial_value=1")
    assert "subjects 1, 2, 3, 4 are not those" in cli(*line, "run", "--keep", "session=1")
    assert "outside its result directory" in cli(*line, shutil.copy("run/parameters.csv", "copy.csv"))
    assert "one of the inputs" in cli("score", "data.csv", "--params", "run", "--out", "run/models.csv", status=2)
    with pytest.raises(tw.InputError, match="reset_each=session"):
        tw.score(tw.read(data), results)
    assert len(tw.score(tw.read(data, settings={k: SETTINGS[k] for k in list(SETTINGS)[1:]}), results)) == len(data)


def test_simulate_uses_the_fits_settings_and_design(data, results):
    simulated = tw.simulate(STICKY, "run")
    assert_allclose(
        simulated[["subject", "session", "trial"]].astype(float), data[["subject", "session", "trial"]].astype(float)
    )
    bare = pd.read_csv("run/parameters.csv", dtype=str)
    expected = tw.simulate(STICKY, bare, trials=300, settings=SETTINGS | {"environment": "human"})
    pd.testing.assert_frame_equal(tw.simulate(STICKY, "run/parameters.csv", trials=300), expected)
    assert not tw.simulate(STICKY, bare, trials=300).equals(expected)


def test_a_fit_of_reaction_times_is_reproduced_and_simulated(cli, key_presses):
    settings = {"refine": False, "draws": 50, "levels": 5, "split_sessions": 1}
    results = tw.fit(key_presses.assign(rt=key_presses["rt"] + 300), "run", models=["HCRP"], settings=settings, seed=4)
    scores = tw.score(key_presses.assign(rt=key_presses["rt"] + 300), "run")
    assert scores.query("split == 'held-out'")["log_likelihood"].sum() == pytest.approx(
        results.units.query("model == 'HCRP'")["log_likelihood_test"].sum()
    )
    simulated = tw.simulate("HCRP", "run")
    assert simulated["stimulus"].tolist() == key_presses["stimulus"].tolist()
    assert simulated["rt"].median() == pytest.approx(key_presses["rt"].median() + 300, rel=0.03)


@pytest.mark.slow
def test_score_and_simulate_reject_edited_plugin(cli, bias, choices):
    choices.to_csv("data.csv", index=False)
    cli("fit", "data.csv", "--models", "Bias:bias", "--plugin", bias, "--out", "run")
    given = ["--params", "run/parameters.csv", "--model", "Bias:bias", "--plugin", bias]
    for status in (0, 2):
        for command in (["score", "data.csv"], ["simulate"]):
            output = cli(*command, *given, "--out", f"{command[0]}.csv", status=status)
            assert ("has changed since it was fitted" in output) == bool(status)
        Path("bias_helper.py").write_text(Path("bias_helper.py").read_text().replace("-1.0", "-2.0"))


def test_a_version_1_fit_is_scored_under_its_settings(choices):
    old = tw.load(ROOT / "tests/result_directories/version-1/two-stage")
    data = choices[choices["subject"] != "4"]
    expected = tw.score(data, pd.read_csv(old.path / "parameters.csv"), settings={"common_probability": 0.7})
    assert_allclose(tw.score(data, old.path)["log_likelihood"], expected["log_likelihood"])
