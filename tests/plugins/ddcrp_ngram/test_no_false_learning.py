"""Practice effects must not be reported as learning, nor prior shrinkage as a parameter change."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialwise as tw

TRUTH = {"alpha": 3, "tau": 200}


def simulate_with_practice_effect(b_surprisal, subjects=6):
    table = tw.simulate("Trigram", TRUTH, subjects=subjects, trials=2125, settings={"b_surprisal": b_surprisal})
    practice = 250 * (table.groupby("subject").cumcount() + 5) ** -0.3
    return table.assign(rt=table["rt"] + practice + 12 * table["response"]).filter(regex="^(?!true_)")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("b_surprisal", "sentence"), [(0, "No learner beats Baseline"), (40, "A learner beats Baseline")]
)
def test_summary_states_whether_a_learner_beats_baseline(cli, tmp_path, b_surprisal, sentence):
    simulate_with_practice_effect(b_surprisal).to_csv("trials.csv", index=False)
    assert sentence in cli("fit", "trials.csv", "--models", "Trigram", "--models", "UCRP", "--out", "run")
    assert (tw.load("run").models["model"][0] == "Baseline") == (b_surprisal == 0)
    cli("report", "run")
    assert sentence in (tmp_path / "run/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_negative_surprisal_coefficient_is_flagged(cli):
    simulate_with_practice_effect(-40, subjects=3).to_csv("trials.csv", index=False)
    assert "No learner beats Baseline" in cli("fit", "trials.csv", "--models", "Trigram", "--out", "pooled")
    output = cli("fit", "trials.csv", "--models", "Trigram", "--set", "pool=false", "--out", "run")
    assert "its fit is not one of learning" in output
    assert tw.load("run").units.query("model == 'Trigram'")["problems"].str.contains("negative").all()


@pytest.mark.slow
@pytest.mark.parametrize("taus", [(200, 200, 200), (40, 130, 400)])
def test_tau_change_is_significant_only_when_simulated(taus):
    truth = pd.DataFrame({"unit": [1, 2, 3], "alpha": 3, "tau": taus})
    results = tw.fit(
        tw.simulate("Trigram", truth, subjects=16, trials=6375), models=["Trigram"], formula="all ~ session"
    )
    first = results.parameters.query("parameter == 'tau' and unit == 1")
    assert ((first["lower"] < taus[0]) & (taus[0] < first["upper"])).mean() > 0.8
    tests = tw.analyse(results, only=["parameter-change"])["parameter-change-tests"].set_index(["parameter", "term"])
    assert (tests.loc[("tau", "session"), "p"] < 0.05) == (taus[0] != taus[2])


def test_fixed_and_ranges_settings_constrain_parameters(key_presses):
    results = tw.fit(key_presses, models=["Trigram"], settings={"fixed": "alpha=3", "ranges": "tau=100:120"})
    assert set(results.parameters["parameter"]) == {"tau", "b_surprisal"}
    assert results.parameters.query("parameter == 'tau'")[["lower", "upper"]].stack().between(100, 120).all()
    estimates = results.parameters.pivot(
        index=["subject", "unit"], columns="parameter", values="estimate"
    ).reset_index()
    expected = tw.score(key_presses, pd.DataFrame(estimates.to_dict()).assign(alpha=3), model="Trigram")
    np.testing.assert_allclose(tw.score(key_presses, results, model="Trigram")["p_response"], expected["p_response"])
    for invalid_settings in ({"fixed": "beta=3"}, {"ranges": "tau=9:2"}, {"fixed": "tau7=3"}):
        with pytest.raises(tw.InputError, match=next(iter(invalid_settings.values()))):
            tw.fit(key_presses, models=["HCRP"], settings=invalid_settings)


@pytest.mark.slow
def test_fixed_benefit_of_alternation_is_not_learning():
    path = Path(__file__).parents[2] / "cases/designs/alternation.csv"
    assert tw.fit(path, models=["UCRP"]).models["model"][0] == "Baseline"
    assert tw.fit(path, models=["UCRP"], settings={"regressors": "basic"}).models["model"][0] == "UCRP"
