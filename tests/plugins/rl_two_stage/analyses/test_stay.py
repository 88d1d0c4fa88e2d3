"""Stay probabilities, measured and simulated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import HABIT, PLANNER, RAT, STICKY


@pytest.mark.parametrize(("truth", "interaction"), [(HABIT, 0.23), (PLANNER, 0)])
def test_only_action_sequences_give_the_stage_2_interaction(truth, interaction):
    rats = tw.read(tw.simulate(*truth, subjects=100, trials=200, settings=RAT))
    group = tw.analyse(rats, only=["stage2-stay"])["stage2-stay-group"].set_index("measure")
    assert group.loc["interaction", "mean"] == pytest.approx(interaction, abs=0.06)


@pytest.mark.parametrize("correct_only", [False, True])
def test_stay_probabilities_match_python_loop(choices, correct_only):
    table = choices.assign(session=1 + (choices["trial"] > 70)).drop(index=range(5, 600, 11))
    table.loc[::13, "reward"] = None
    tables = tw.analyse(tw.read(table), only=["stage1-stay", "stage2-stay"], settings={"correct_only": correct_only})
    rows = list(table[table["subject"] == "2"].dropna().itertuples())
    cells = {}
    for previous, current in zip(rows, rows[1:], strict=False):  # noqa: RUF007
        if (current.trial, current.session) != (previous.trial + 1, previous.session):
            continue
        if correct_only and previous.state + previous.action2 not in ("S1L", "S2R"):
            continue
        reward = "rewarded" if previous.reward else "unrewarded"
        stayed = current.action1 == previous.action1
        transition = "common" if previous.action1 + previous.state in ("RS1", "LS2") else "rare"
        cells.setdefault(f"{reward}, {transition}", []).append(stayed)
        if current.state != previous.state:
            cells.setdefault(f"{reward}, {'stayed' if stayed else 'switched'}", []).append(
                current.action2 == previous.action2
            )
    both = pd.concat([tables["stage1-stay"], tables["stage2-stay"]]).query("subject == '2'").set_index("measure")
    assert_allclose(both.loc[list(cells), "value"], [np.mean(stays) for stays in cells.values()])


@pytest.mark.slow
def test_analyse_reports_simulated_and_measured_values(cli, choices):
    tw.fit(choices, "run", models=[STICKY])
    cli("analyse", "run")
    results = tw.load("run")
    stay = results.analysis("stage1-stay-group").query("measure == 'interaction'").set_index("source")["mean"]
    assert stay[STICKY] == pytest.approx(stay["measured"], abs=0.15)
    total = tw.score(choices, results.parameters).groupby("subject")["log_likelihood"].sum()
    assert_allclose(
        results.analysis("pseudo-r2").query("source == 'measured'")["value"], 1 - total / (300 * np.log(0.5))
    )
    assert "P(same first action)" in Path("run/figures/stage1-stay.svg").read_text()
    tw.fit(choices, "run", models=["MF:beta1+eta1"])
    assert not list(Path("run").glob("analyses/*")), "a refit must delete the analyses of the previous fit"
