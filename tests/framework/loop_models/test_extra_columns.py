"""Loop models that read extra data columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import ROOT, STICKY

PLUGIN = ["--plugin", ROOT / "examples/stakes.py"]


@pytest.mark.long
def test_stake_weights_are_recovered_and_ranked_with_built_in_models(cli):
    design = tw.simulate(STICKY, subjects=12, trials=300).filter(regex="^(?!true_)")
    design.loc[::11, ["action1", "state", "action2", "reward"]] = None
    design.assign(Einsatz=np.random.default_rng(0).choice([1, 5], len(design))).to_csv("design.csv", index=False)
    cli("fit", "design.csv", *PLUGIN, "--column", "stake=Einsatz", "--models", "Stakes", "--out", "design", "--jobs", 1)
    table = pd.read_csv("design/parameters.csv")
    table["estimate"] = table["parameter"].map({"beta": 8, "eta": 0.5, "w_low": 0.2, "w_high": 0.8})
    table.to_csv("design/parameters.csv", index=False)
    cli("simulate", "--model", "Stakes", *PLUGIN, "--params", "design", "--out", "trials.csv")

    for models in (STICKY, "Stakes", "MF:beta1+eta1"):  # Each is added to the same result directory.
        cli("fit", "trials.csv", *PLUGIN * (models == "Stakes"), "--models", models, "--out", "run", "--jobs", 1)
    results = tw.load("run")
    assert results.models["model"].tolist()[0] == "Stakes"
    medians = results.group.query("model == 'Stakes'").set_index("parameter")["natural_median"]
    assert_allclose(medians[["w_low", "w_high"]], [0.2, 0.8], atol=0.1)
    for command in (["analyse", "run"], ["score", "trials.csv", "--params", "run", "--out", "scores.csv"]):
        cli(*command, *PLUGIN, "--jobs", 1)
    cli("recover", "run", *PLUGIN, "--models", "Stakes", "--repeats", 1, "--out", "again", "--jobs", 1)

    pd.read_csv("trials.csv").eval("stake = 6 - stake").to_csv("trials.csv", index=False)
    cli("fit", "trials.csv", *PLUGIN, "--models", "Stakes", "--out", "run", "--jobs", 1)
    assert tw.load("run").group.set_index("parameter")["natural_median"]["w_low"] > 0.7


@pytest.mark.slow
def test_missing_column_is_reported_before_fitting(cli, choices, tmp_path):
    choices.to_csv("trials.csv", index=False)
    assert "--column stake=THEIRS" in cli("fit", "trials.csv", *PLUGIN, "--out", "run", status=2)
    assert not (tmp_path / "run").exists()
    assert "a new design lacks" in cli(
        "simulate", "--model", "Stakes", *PLUGIN, "--subjects", 1, "--out", "x.csv", status=2
    )
    cli("check", PLUGIN[1])


@pytest.mark.parametrize(
    ("cells", "expected"), [(["high", "low", ""], "high"), (["0,5", "1", ""], 0.5), ([3, 1, 2], 3)]
)
def test_extra_column_stays_aligned_with_shuffled_trials(choices, cells, expected):
    @tw.loop_model("two-stage", tw.Parameter("p", 0, 1), columns=["mark"], vetted=True)
    def Marked(trials, p):
        return [p if mark == expected else 0.5 for mark in trials.mark], [0.5] * len(trials.mark)

    table = choices.assign(mark=cells * 200, action1=choices["action1"].where(choices.index % 7 > 0))
    table = table.sample(frac=1, random_state=0)
    scores = tw.score(table, {"p": 0.9}, model=Marked)
    assert (scores["p_action1"] == 0.9).tolist() == ((table["mark"] == cells[0]) & table["action1"].notna()).tolist()
