"""Conditions within subjects, the posterior and power, as a user meets them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from helpers import ROOT
from trialwise.workflows import posterior_sampling

BIASED = """
import numpy as np
import trialwise as tw

@tw.loop_model("two-stage", tw.Parameter("first"), tw.Parameter("second"))
def Biased(trials, first, second):
    return 1 / (1 + np.exp(first * (1 - 2 * trials.action1))), 1 / (1 + np.exp(second * (1 - 2 * trials.action2)))
"""
OPTIONS = "--plugin", "biased.py", "--models", "Biased", "--jobs", 1
PLUGIN = {"plugins": ["biased.py"], "jobs": 1}


@pytest.fixture
def truth(cli):
    """30 people in a crossover, of whom two miss the drug. It raises `first`, whose reliability is high."""
    Path("biased.py").write_text(BIASED)
    rng = np.random.default_rng(1)
    sessions = []
    values = 0.6 * (rng.normal(size=(30, 2)) * [0.9, 0] + rng.normal(size=(2, 30, 2)) * [0.44, 1]) + [
        [[0, 0]],
        [[0.5, 0]],
    ]
    for k, drug in enumerate(["Placebo", "Verum"]):
        people = pd.DataFrame(values[k], columns=["first", "second"]).assign(subject=range(30))[2 * k :]
        trials = tw.simulate("Biased", people, trials=150, seed=k, **PLUGIN).filter(regex="^(?!true_)")
        sessions.append(trials.assign(drug=drug, session=1 + (trials["subject"].astype(int) + k) % 2))
    pd.concat(sessions).to_csv("trials.csv", index=False)
    return values


@pytest.mark.slow
def test_crossover_design_works_in_every_command(cli, truth):
    assert "Correlations across levels" in cli("fit", "trials.csv", "--within", "drug", *OPTIONS, "--out", "run")
    results = tw.load("run")
    effects = results.effects.set_index("parameter")
    reliability = results.reliability.set_index("parameter")
    assert set(effects["covariate"]) == {"drug[T.Verum]"}
    assert effects["estimate"].to_numpy() == pytest.approx((truth[1] - truth[0])[2:].mean(axis=0), abs=0.1)
    assert effects["p"]["first"] < 0.001
    assert reliability["lower"]["first"] > max(reliability["correlation"]["second"], 0.3)
    estimates = results.parameters.query("parameter == 'first' and level == 'Verum'")
    assert np.corrcoef(estimates["estimate"], truth[1, estimates["subject"].astype(int), 0])[0, 1] > 0.9

    scores = tw.score("trials.csv", "run", **PLUGIN).join(pd.read_csv("trials.csv")[["drug", "action1"]])
    probabilities = scores.query("subject == '5' and drug == 'Verum' and action1 == 'R'")["p_action1"]
    assert probabilities.to_numpy() == pytest.approx(1 / (1 + np.exp(-estimates.set_index("subject")["estimate"]["5"])))
    assert set(tw.simulate("Biased", "run", **PLUGIN)["drug"]) == {"Placebo", "Verum"}
    assert (tw.recover("run", repeats=1, **PLUGIN)["recovery"]["correlation"] > 0.85).all()

    assert "converged, with" in cli("sample", "run", *OPTIONS, "--set", "ess=200")
    sampled = tw.load("run").posterior.query("quantity == 'drug[T.Verum]'").set_index("parameter")
    assert sampled["estimate"].to_numpy() == pytest.approx(effects["estimate"].to_numpy(), abs=0.03)
    assert sampled["sd"].to_numpy() == pytest.approx(effects["se"].to_numpy(), rel=0.2)
    assert "The posterior of" in tw.report("run", **PLUGIN).read_text()


@pytest.mark.slow
def test_models_with_different_formulas_are_ranked(cli, truth):
    for name, formula in (("right", "first ~ drug"), ("wrong", "second ~ drug")):
        cli("fit", "trials.csv", "--within", "drug", "--formula", formula, *OPTIONS, "--out", name)
    ranking = tw.compare("wrong", "right")
    assert "right" in ranking["model"][0]
    assert ranking["gap"][1] > 5


@pytest.mark.slow
def test_only_the_varying_parameters_differ_between_levels(truth):
    results = tw.fit("trials.csv", models=["Biased"], within="drug", settings={"varying": "first"}, **PLUGIN)
    distinct = results.parameters.groupby(["parameter", "subject"])["estimate"].nunique()
    assert (distinct["second"].max(), distinct["first"].max()) == (1, 2)
    assert list(results.effects["parameter"]) == list(results.reliability["parameter"]) == ["first"]


@pytest.mark.slow
def test_unconverged_chains_are_reported(cli, truth):
    cli("fit", "trials.csv", *OPTIONS, "--out", "run")
    assert "did NOT converge" in cli("sample", "run", *OPTIONS, "--set", "max_draws=50", status=1)
    assert "did NOT converge" in tw.report("run", **PLUGIN).read_text()


@pytest.mark.long
def test_a_study_file_samples_once(cli, truth, monkeypatch):
    arviz = pytest.importorskip("arviz")
    section = 'name = "a"\ndata = "trials.csv"\nmodels = "Biased"\nanalyses = false\nsample = true'
    Path("study.toml").write_text(f'plugins = "biased.py"\n[[fit]]\n{section}')
    first = tw.run("study.toml", jobs=1).fits["a"].posterior
    Path("results/a/posterior.csv").unlink()
    monkeypatch.setattr(
        posterior_sampling, "sample_posterior", lambda *_: pytest.fail("the cached draws were not used")
    )
    results = tw.run("study.toml", jobs=1).fits["a"]
    pd.testing.assert_frame_equal(results.posterior, first)
    summary = arviz.summary(results.to_arviz("Biased"), round_to="none")
    assert list(summary["mean"][:4]) == pytest.approx(list(first["estimate"]))
    assert len(summary) == 4 + 2 * 30


@pytest.mark.slow
def test_formula_in_manifest_cannot_execute_code(cli, truth):
    cli("fit", "trials.csv", "--within", "drug", "--formula", "first ~ drug", *OPTIONS, "--out", "run")
    record = Path("run/run.json")
    record.write_text(record.read_text().replace("first ~ drug", "first ~ I(open('made', 'w'))"))
    assert "may not use" in cli("sample", "run", *OPTIONS, status=2)
    assert not Path("made").exists()


@pytest.mark.long
def test_power_matches_t_test_for_bias_model(cli):
    Path("biased.py").write_text(BIASED)
    Path("group.csv").write_text("parameter,mean,sd\nfirst,0,0.5\nsecond,0,0.5\n")
    given = "--model", "Biased", "--params", "group.csv", "--plugin", "biased.py", "--jobs", 1, "--out", "planned"
    cli("power", "--effect", "first:group=0.5", "--subjects", 8, 20, "--trials", 60, "--repeats", 80, *given)
    for row in pd.read_csv("planned/power.csv").itertuples():
        shift = 0.5 / np.sqrt((0.25 + 4.3 / 60) * 4 / row.subjects)
        degrees = row.subjects - 2
        assert row.lower - 0.03 < stats.nct.sf(stats.t.ppf(0.975, degrees), degrees, shift) < row.upper + 0.03
        assert abs(row.bias) < 0.12
        assert row.coverage > 0.87


@pytest.mark.long
def test_power_uses_fitted_design(cli, truth):
    results = tw.fit("trials.csv", models=["Biased"], within="drug", **PLUGIN)
    table = tw.power(results, effect=["first:drug=0.4", "second:drug=0"], subjects=24, repeats=8, **PLUGIN)
    assert list(table["term"]) == ["drug[T.Verum]"] * 2
    assert table["power"][0] > 0.8 > 0.3 > table["power"][1]


@pytest.mark.slow
def test_ts_par7_posterior_matches_nuts(hbayesdm, reference):
    plugins = [ROOT / "examples/ts_par7.py"]
    result = tw.sample(tw.fit(hbayesdm, models=["ts_par7"], plugins=plugins), plugins=plugins, settings={"ess": 1000})
    expected = pd.read_csv(reference / "cases/ts_par7_posterior.csv")
    means, sds = (np.append(expected[f"mean_{what}"], expected[f"sd_{what}"]) for what in ("estimate", "sd"))
    assert (result["estimate"].to_numpy() - means) / sds == pytest.approx(0, abs=0.2)
    assert result["sd"].to_numpy() == pytest.approx(sds, rel=0.15)


def test_power_finds_a_column_inside_a_contrast(people):
    data = tw.simulate("MB:beta1+eta1+k1", people[:12], trials=60, settings={"common_probability": 0.7})
    table = people[["subject", "group"]].assign(site=[1, 1, 2, 2] * 10)
    formula = 'k1 ~ C(group, Treatment("patient"))'
    pilot = tw.fit(data, models=["MB:beta1+eta1+k1"], subjects_table=table, formula=f"{formula} + C(site)", jobs=1)
    assert pilot.effects["covariate"].tolist() == ["C(group, Treatment('patient'))[T.Control]", "C(site)[T.2]"]
    result = tw.power(pilot, effect=["k1:group=1", "k1:site[T.2]=1"], subjects=12, repeats=1, jobs=1)
    assert sorted(result["term"]) == pilot.effects["covariate"].tolist()
    with pytest.raises(tw.InputError, match="model of this fit"):
        pilot.rows("group", "MB")
