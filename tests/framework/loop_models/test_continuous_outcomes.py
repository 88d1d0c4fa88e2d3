"""Loops that score reaction times."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from helpers import ROOT

EXAMPLE = ROOT / "examples/slowing.py"
TRUTH = {"beta": 4, "eta": 0.4, "base": -0.3, "slowing": 0.5, "sigma": 0.1}


@pytest.fixture(scope="module")
def rt_table():
    table = tw.simulate("Slowing", TRUTH, subjects=4, trials=150, plugins=[EXAMPLE]).filter(regex="^(?!true_)")
    table.loc[::17, "rt"] = np.nan
    return table


def build_autoregressive_model(jacobian=1, lead=0):
    """Return a model in which ln RT is autoregressive. `jacobian=0` or a nonzero `lead` makes it invalid."""

    def draw_rt(rng, mean, sigma):
        return np.exp(rng.normal(mean, sigma))

    spread = tw.Parameter("sigma", lower=0, mean=-1, sd=1)
    options = {"columns": ["rt"], "scores": ["rt"], "outputs": ["mean"], "log": True, "draw": draw_rt}

    @tw.loop_model("two-stage", tw.Parameter("carry", -1, 1), spread, **options)
    def Lagging(trials, carry, sigma):
        x = np.nan_to_num(np.log(trials.rt))
        mean = carry * np.append(0, x[:-1]) + lead * np.append(x[1:], 0)
        return -0.5 * ((x - mean) / sigma) ** 2 - np.log(sigma * np.sqrt(2 * np.pi)) - jacobian * x, mean

    return Lagging


@pytest.mark.slow
def test_rt_model_is_recovered_and_not_ranked_with_choice_models(rt_table, cli):
    rt_table.to_csv("timed.csv", index=False)
    cli("fit", "timed.csv", "--plugin", EXAMPLE, "--out", "timed", "--jobs", 1)
    results = tw.load("timed")
    assert results.models["model"].tolist() == ["Slowing"]
    assert results.models["n_observations"][0] == 2 * len(rt_table) + rt_table["rt"].count()
    assert results.group.set_index("parameter")["natural_median"]["sigma"] == pytest.approx(0.1, abs=0.01)
    cli("fit", "timed.csv", "--models", "MB:beta1+eta1", "--out", "choices")
    assert "action1 and action2 and rt" in cli("compare", "timed", "choices", status=2)
    both = ("fit", "timed.csv", "--plugin", EXAMPLE, "--models", "MB:beta1+eta1")
    assert "cannot be ranked together" in cli(*both, "--models", "Slowing", "--out", "both", status=2)
    assert "different study" in cli(*both, "--out", "timed", status=2)
    cli("report", "timed", "--plugin", EXAMPLE, "--jobs", 1)
    assert "Staying at stage 1" in Path("timed/report.html").read_text(encoding="utf-8")


def test_scores_match_scipy_lognormal(rt_table):
    scores = tw.score(rt_table, TRUTH, model="Slowing", plugins=[EXAMPLE])
    density = stats.lognorm.logpdf(rt_table["rt"], 0.1, scale=np.exp(scores["mean_log_rt"]))
    expected = np.log(scores["p_action1"] * scores["p_action2"]) + np.nan_to_num(density)
    np.testing.assert_allclose(scores["log_likelihood"], expected, atol=1e-9)


@pytest.mark.slow
def test_simulated_rt_depends_on_earlier_simulated_rt(rt_table):
    model = build_autoregressive_model()
    results = tw.fit(rt_table, models=model, jobs=1)
    simulated = tw.simulate(model, results)
    pd.testing.assert_series_equal(simulated["rt"].isna(), rt_table["rt"].isna())
    assert (simulated["action1"] == rt_table["action1"]).all()
    x = np.log(simulated["rt"]).fillna(0)
    residuals = (x - simulated["true_carry"] * x.groupby(simulated["subject"]).shift(fill_value=0)) / simulated[
        "true_sigma"
    ]
    assert stats.kstest(residuals[simulated["rt"].notna()], "norm").pvalue > 0.01


@pytest.mark.parametrize(
    ("fault", "expected_message"), [({"jacobian": 0}, "subtract ln rt"), ({"lead": 0.5}, "came later")]
)
def test_fit_rejects_unnormalised_or_noncausal_density(rt_table, fault, expected_message):
    with pytest.raises(tw.InputError, match=expected_message):
        tw.fit(rt_table, models=build_autoregressive_model(**fault), jobs=1)


@pytest.mark.slow
def test_ratings_are_fitted_without_a_choice_column(tmp_path):
    data = ROOT / "tests/cases/designs/ratings.csv"
    plugins = [ROOT / "tests/cases/designs/rating.py"]
    results = tw.fit(data, models=["Rating"], plugins=plugins, out=tmp_path / "out", jobs=1)
    with_choices = pd.read_csv(data).assign(choice=lambda table: table.index % 2)
    expected = tw.fit(with_choices, models=["Rating"], plugins=plugins, jobs=1)
    assert results.models["log_evidence"].tolist() == expected.models["log_evidence"].tolist()
    assert not tw.analyse(tmp_path / "out", plugins=plugins, jobs=1).failed
    with pytest.raises(tw.InputError, match="No trial can be scored"):
        tw.fit(data, models=["RW:eta+beta"], plugins=plugins, jobs=1)
    with pytest.raises(tw.InputError, match="has no column"):
        tw.fit(data, models=["RW:eta+beta"], jobs=1)
