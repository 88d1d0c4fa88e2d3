"""The pooled fit: recovery of group values, and the commands that build on it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw

pytestmark = pytest.mark.slow
TRUTH = {"alpha": 3, "tau": 200}
PEOPLE = pd.DataFrame({"subject": range(12), "group": ["a", "b"] * 6})
INTERACTION = "group[T.b]:C(session)[T.2]"


def simulate_trials(name, params, **options):
    return tw.simulate(name, params, **options).filter(regex="^(?!true_)")


def require_covers(row, value):
    assert row["lower"] < value < row["upper"]


@pytest.fixture(scope="module")
def study():
    """Twelve subjects in two sessions. The second group's b_surprisal doubles in the second session."""
    truth = PEOPLE.merge(pd.DataFrame({"unit": [1, 2]}), how="cross").assign(**TRUTH)
    truth["b_surprisal"] = np.where((truth["group"] == "b") & (truth["unit"] == 2), 80, 40)
    return simulate_trials("Trigram", truth, trials=1700, settings={"blocks_per_session": 10})


@pytest.fixture(scope="module")
def results(study):
    return tw.fit(study, models=["Trigram"], subjects_table=PEOPLE, formula="all ~ group * C(session)", jobs=1)


def test_group_by_session_effect_is_recovered(results):
    effects = results.effects.set_index(["parameter", "covariate"])
    require_covers(effects.loc["b_surprisal", INTERACTION], np.log(2))
    assert effects.loc[("b_surprisal", INTERACTION), "p"] < 0.05
    require_covers(effects.loc["tau", INTERACTION], 0)
    require_covers(results.group.set_index("parameter").loc["alpha"], np.log(3))
    assert results.models["converged"].all()


def test_score_reproduces_the_units_table(study, results):
    slopes = results.parameters.query("parameter == 'b_surprisal'")["estimate"]
    units = results.units.query("model == 'Trigram'")
    assert_allclose(units["b_surprisal"], slopes)
    scores = tw.score(study, results, model="Trigram").query("split == 'train'")
    assert scores["log_likelihood"].sum() == pytest.approx(units["log_likelihood_train"].sum())


@pytest.mark.long
def test_posterior_agrees_with_the_fit(results):
    posterior = tw.sample(results, jobs=1).set_index(["parameter", "quantity"])
    assert posterior["converged"].all()
    assert {"sd", "unit_sd", "stratum_unit_sd"} <= set(posterior.loc["tau"].index)
    effect = results.effects.set_index(["parameter", "covariate"]).loc["b_surprisal", INTERACTION]
    assert posterior.loc[("b_surprisal", INTERACTION), "estimate"] == pytest.approx(effect["estimate"], abs=0.05)


def test_power_detects_a_large_effect_of_session(results):
    table = tw.power(results, effect="b_surprisal:session=-0.9", subjects=8, repeats=2, jobs=1)
    assert table["power"][0] == 1
    assert abs(table["bias"][0]) < 0.4


def test_formula_is_refused_without_pooling(study):
    with pytest.raises(tw.InputError, match="takes a formula only"):
        tw.fit(study, models=["Trigram"], formula="all ~ session", settings={"pool": False})
    with pytest.raises(tw.InputError, match="Put session in --formula"):
        tw.fit(study, models=["Trigram"], within="session")


def test_alpha_has_no_upper_bound_under_a_group_prior():
    trials = simulate_trials(
        "Trigram", {"alpha": 400, "tau": 1000, "b_surprisal": 300}, subjects=6, settings={"sd_log_rt": 0.01}
    )
    group = tw.fit(trials, models=["Trigram"], jobs=1).group.set_index("parameter")
    assert np.exp(group.loc["alpha", "lower"]) > 50


def test_lead_over_baseline_is_reported_for_each_group(cli):
    truth = PEOPLE.assign(**TRUTH, b_surprisal=np.where(PEOPLE["group"] == "a", 30, 0))
    simulate_trials("Trigram", truth, trials=850).to_csv("trials.csv", index=False)
    PEOPLE.to_csv("people.csv", index=False)
    output = cli("fit", "trials.csv", "--models", "Trigram", "--subjects-table", "people.csv", "--out", "run")
    sentence = " ".join(output.split()).partition("By group, the lead of Trigram over Baseline is: a, ")[2]
    assert float(sentence.split()[0]) > 30
    assert float(sentence.partition("; b, ")[2].split()[0]) < 0


@pytest.mark.parametrize("b_key", [0, 0.8])
def test_b_key_is_recovered(b_key):
    settings = {"score_keys": True}
    trials = simulate_trials("Trigram", TRUTH | {"b_key": b_key}, subjects=8, trials=850, settings=settings)
    row = tw.fit(trials, models=["Trigram"], settings=settings, jobs=1).group.set_index("parameter").loc["b_key"]
    require_covers(row, b_key)
    assert row["upper"] - row["lower"] < 0.6


def test_response_model_of_the_simulation_wins():
    plugins = [Path(__file__).parents[4] / "examples/ex_gaussian.py"]
    truth = TRUTH | {"rt_sigma": 20, "rt_tail": 60}
    settings = {"response_model": "ex-gaussian"}
    trials = simulate_trials("Trigram", truth, subjects=3, trials=510, settings=settings, plugins=plugins)
    fitted = tw.fit(trials, models=["Trigram"], settings=settings, plugins=plugins, jobs=1)
    require_covers(fitted.group.set_index(["model", "parameter"]).loc["Trigram", "rt_tail"], np.log(60))
    lognormal = tw.fit(trials, models=["Trigram"], jobs=1)
    assert fitted.models["log_marginal_likelihood"][0] > lognormal.models["log_marginal_likelihood"][0] + 10
