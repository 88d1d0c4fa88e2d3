"""Command output against independently computed reference values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import CASES


def test_all_536_two_stage_variants_match_reference_values(cli):
    answers = CASES / "two_stage_log_likelihoods.csv"
    cli(
        "score",
        CASES / "two_stage_trials.csv",
        "--params",
        answers,
        "--set",
        "common_probability=0.8",
        "--out",
        "s.csv",
    )
    scores = pd.read_csv("s.csv")
    expected = pd.read_csv(answers).set_index("model")["log_likelihood"]
    assert len(scores) == 536 * 80
    assert_allclose(scores.groupby("model")["log_likelihood"].sum()[expected.index], expected, rtol=0, atol=1e-8)
    trials = pd.read_csv(CASES / "two_stage_probabilities.csv").merge(scores, on=["model", "trial"])
    assert len(trials) == 7 * 80
    for stage in ("p_action1", "p_action2"):
        assert_allclose(trials[f"{stage}_y"], trials[f"{stage}_x"], rtol=0, atol=1e-8)


def test_ngram_predictors_match_reference_probabilities(cli):
    data = CASES / "sequence_trials.csv"
    params = CASES / "sequence_parameters.csv"
    cli("score", data, "--params", params, "--set", "samples=3000", "--out", "s.csv")
    scores = dict(list(pd.read_csv("s.csv").groupby("model")["p_response"]))
    expected = pd.read_csv(CASES / "sequence_probabilities.csv")
    for name in ("Trigram", "UCRP", "SCRP"):
        assert_allclose(scores[name], expected[name], rtol=0, atol=1e-9)
    errors = expected["HCRP_sd"] * np.sqrt(1 / 1500 + 1 / 3000) + 1e-9
    z = (scores["HCRP"].to_numpy() - expected["HCRP_mean"]) / errors
    assert z.abs().max() < 4.5
    assert z.std() < 1.3


def test_log_likelihoods_match_published_daw_fits(reference):
    published = pd.read_csv(reference / "cases/daw_published.csv")
    scores = tw.score(reference / "cases/daw_trials.csv", published, settings={"initial_value": 0})
    totals = scores.groupby("subject")["log_likelihood"].sum()[published["subject"]]
    assert_allclose(totals, published["log_likelihood"], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("refine", [False, True])
def test_participant_101_units_match_reference_values(reference, p101, refine):
    results = tw.fit(p101, models=["HCRP"], settings={"refine": refine, "prior": "paper"})
    hcrp_units = results.units[results.units["model"] == "HCRP"]
    units = hcrp_units[hcrp_units["session"].astype(int).between(2, 8)]
    measured = pd.read_csv(reference / "cases/p101_measured.csv")
    assert len(hcrp_units) == 21
    assert units[["n_train", "n_test"]].to_numpy().tolist() == measured[["n_train", "n_test"]].to_numpy().tolist()
    assert_allclose(units["r2_test_baseline"], measured["r2_test_baseline"], atol=1e-3)
    assert units["r2_test"].mean() > 0.21


@pytest.mark.long
@pytest.mark.parametrize(
    ("regressors", "min_r2", "baseline"), [("basic", 0.25, 0.220), ("basic,history,key_pair", 0.295, 0.262)]
)
def test_participant_101_r2_with_extended_regressors(reference, regressors, min_r2, baseline):
    settings = {"split_sessions": "1,9,10", "regressors": regressors}
    units = tw.fit(reference / "data/serial_rt/elteto2022_p101.csv", models=["HCRP"], settings=settings).units
    means = units[units["session"].astype(int).between(2, 8)].groupby("model")["r2_test"].mean()
    assert means["HCRP"] > min_r2
    assert means["Baseline"] == pytest.approx(baseline, abs=0.002)
