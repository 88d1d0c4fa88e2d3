"""Models that are written as plain loops."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import ROOT

EXAMPLES = ROOT / "examples"


def test_a_plain_loop_matches_the_published_daw_fits(reference):
    published = pd.read_csv(reference / "cases/daw_published.csv")
    params = published.assign(model=published["model"].str.replace("Daw", "Hybrid"))
    scores = tw.score(reference / "cases/daw_trials.csv", params, plugins=[EXAMPLES / "daw_hybrid.py"])
    totals = scores.groupby("subject")["log_likelihood"].sum()[published["subject"]]
    assert_allclose(totals, published["log_likelihood"], rtol=0, atol=1e-3)
    assert scores["reward_error"].notna().any()


@pytest.mark.slow
def test_uncompilable_loop_runs_as_python_with_warning(cli, bias, choices):
    choices.to_csv("data.csv", index=False)
    cli("fit", "data.csv", "--models", "Bias", "--plugin", bias, "--out", "compiled", "--jobs", 1)
    Path("bias_helper.py").write_text("from scipy.stats import logistic\ndef squash(x):\n    return logistic._cdf(x)\n")
    assert "runs as plain Python" in cli(
        "fit", "data.csv", "--models", "Bias", "--plugin", bias, "--out", "python", "--jobs", 2
    )
    python, compiled = (tw.load(name).models for name in ("python", "compiled"))
    assert ((python["score"] - compiled["score"]).abs() < 3 * compiled["log_evidence_se"]).all()
    scores = tw.score(choices, {"bias": 0.3}, model="Bias:bias", plugins=[bias])
    assert_allclose(scores["p_action1"], 1 / (1 + np.exp(np.where(choices["action1"] == "R", -0.3, 0.3))))


def test_parameters_are_matched_to_arguments_by_name(choices):
    @tw.loop_model("two-stage", tw.Parameter("second", 0, 1), tw.Parameter("first", 0, 1))
    def Swapped(trials, first, second):
        return np.full(len(trials.state), first), np.full(len(trials.state), second)

    tw.register(Swapped)
    assert tw.score(choices, {"first": 0.1, "second": 0.2}, model="Swapped").loc[
        0, ["p_action1", "p_action2"]
    ].tolist() == [0.1, 0.2]
    with pytest.raises(ValueError, match="must take trials and then a"):
        tw.loop_model("two-stage", tw.Parameter("a"))(lambda trials, b: b)


@pytest.mark.slow
@pytest.mark.parametrize(("body", "expected_message"), [
    ("return np.ones(3), np.ones(3)", "a value for every trial"),
    ("return 2.0 + trials.state, 2.0 + trials.state", "A probability lies from 0 to 1"),
    ("return np.ones(9)[trials.state + 9], np.ones(9)", "index out of bounds"),
    ("trials.state[0] = 1", "read-only"),
])  # fmt: skip
def test_invalid_loop_fails_with_reason_while_other_models_fit(cli, choices, body, expected_message):
    head = "import numpy as np, trialwise as tw\n@tw.loop_model('two-stage', tw.Parameter('x'), vetted=True)\n"
    head += "def Faulty(trials, x):\n    "
    Path("faulty.py").write_text(head + body)
    results = tw.fit(choices, models=["Faulty", "MB:beta1+eta1"], plugins=["faulty.py"], jobs=1)
    assert results.failed["model"].tolist() == ["Faulty"]
    assert expected_message in results.failed["problems"].item()


ANNOTATED = """
from typing import TYPE_CHECKING

import numpy as np
import trialwise as tw

if TYPE_CHECKING:
    from trialwise.tasks.two_stage import TwoStageTrials

@tw.loop_model("two-stage", tw.Parameter("bias"), tw.Parameter("bias2", tied_to="bias"))
def Typed(trials: TwoStageTrials, bias: float, bias2: float):
    return 1 / (1 + np.exp(bias * (1 - 2 * trials.action1))), 1 / (1 + np.exp(bias2 * (1 - 2 * trials.action2)))
"""


@pytest.mark.slow
def test_annotations_may_use_type_checking_imports(tmp_path, choices):
    (tmp_path / "typed.py").write_text(ANNOTATED)
    results = tw.fit(choices, models=["Typed"], plugins=[tmp_path / "typed.py"], jobs=2)
    assert np.isfinite(results.models["score"]).sum() == 2
