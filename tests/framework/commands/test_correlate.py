"""`correlate`: individual differences across tasks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import correlation_checks as studies
import trialwise as tw

COIN = """
import numpy as np
import trialwise as tw

@tw.loop_model("one-choice", tw.Parameter("bias", sd=1.5))
def Coin(trials, bias):
    return 1 / (1 + np.exp(bias * (1 - 2 * trials.choice)))
"""
STUDY = """
plugins = "coin.py"
{fits}
[[correlate]]
name = "both"
fits = ["b", "a"]
"""
FIT = """
[[fit]]
name = "{0}"
data = "{0}.csv"
models = "Coin"
analyses = false
settings.random_responders = false
"""
OPTIONS = {"models": ["Coin"], "plugins": ["coin.py"], "jobs": 1}


@pytest.fixture
def biases(cli):
    """Write two tasks of 20 biased choices for 200 subjects, of whom 20 did only one, and return the true biases."""
    Path("coin.py").write_text(COIN)
    rng = np.random.default_rng(0)
    values = rng.multivariate_normal([0.5, -0.5], [[0.5, 0.35], [0.35, 0.5]], 200)
    for name, column, subjects in (("a", 0, np.arange(190)), ("b", 1, np.arange(10, 200))):
        ids = subjects.repeat(20)
        choices = rng.random(len(ids)) < expit(values[ids, column])
        table = pd.DataFrame({"subject": ids, "choice": 1 + choices, "reward": rng.integers(2, size=len(ids))})
        table.to_csv(f"{name}.csv", index=False)
    return values


def compute_correlation_by_quadrature():
    """Return the maximum-likelihood correlation of the biases in a.csv and b.csv."""
    from scipy.optimize import minimize

    counts = pd.concat([pd.read_csv(f"{name}.csv").groupby("subject")["choice"].sum() - 20 for name in "ab"], axis=1)
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    z = np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1)

    def compute_loss(x):
        p = expit(x[:2, None] + np.array([[x[2], 0], x[3:]]) @ z)
        log_likelihoods = counts.fillna(0).to_numpy() @ np.log(p) + (20 - counts).fillna(0).to_numpy() @ np.log1p(-p)
        return -np.log(np.exp(log_likelihoods) @ np.outer(weights, weights).ravel()).sum()

    x = minimize(compute_loss, [0, 0, 1, 0, 1]).x
    return x[3] / np.hypot(x[3], x[4])


@pytest.mark.slow
def test_study_file_and_command_match_quadrature(cli, biases, monkeypatch):
    monkeypatch.setattr("trialwise.commands.run.write_report", lambda *_: None)  # Each fit's own report is slow.
    Path("study.toml").write_text(STUDY.format(fits=FIT.format("a") + FIT.format("b")))
    cli("run", "study.toml", "--jobs", 1)
    output = cli("correlate", "results/b", "results/a", "--plugin", "coin.py", "--out", "again", "--jobs", 1)
    table = pd.read_csv("again/correlations.csv")
    pd.testing.assert_frame_equal(table, pd.read_csv("results/both/correlations.csv"))
    assert list(table) == ["fit", "parameter", "other_fit", "other", "correlation", "lower", "upper", "p"]
    assert list(table.iloc[0, :4]) == ["b", "bias", "a", "bias"]
    assert table["correlation"].item() == pytest.approx(compute_correlation_by_quadrature(), abs=0.04)
    assert "share 180 subjects" in output
    for page in ("again/report.html", "results/report.html"):
        assert "Some individual differences are shared" in Path(page).read_text()


@pytest.mark.slow
def test_unmatched_fits_are_refused(biases):
    data = pd.read_csv("a.csv").query("subject < 8")
    first = tw.fit(data, **OPTIONS)
    for ids, message in (
        (data["subject"] + 100, "share 0 subject ids"),
        (data["subject"].map("{:03}".format), "'1'|'0'"),
    ):
        with pytest.raises(tw.InputError, match=message):
            tw.correlate(first, tw.fit(data.assign(subject=ids), **OPTIONS), **OPTIONS)
    with pytest.raises(tw.InputError, match="same trials"):
        tw.correlate(first, first, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"random_count": 10}, {"age_weight": 1.5}])
def test_random_responders_and_a_shared_covariate_make_no_correlation(options):
    assert studies.correlate_tasks(0, 0, subject_count=50, **options)["p"] > 0.05


@pytest.mark.slow
def test_sequence_model_correlates_with_delta_rule():
    row = studies.correlate_tasks(0, 0.9, subject_count=30, with_sequences=True)
    assert 0 < row["lower"] < 0.9 < row["upper"]
