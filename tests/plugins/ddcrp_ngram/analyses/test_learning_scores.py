"""Descriptive analyses of the serial reaction time task."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import trialwise as tw
from helpers import VEKONY

TRUTH = {"alpha": 3, "tau": 60}


@pytest.mark.slow
@pytest.mark.parametrize(("average", "limits"), [("median", {"fastest_rt": 100, "slowest_rt": 1000}), ("mean", {})])
def test_vekony_learning_scores_match_pandas_on_published_labels(reference, average, limits):
    directory = reference / "data/serial_rt/vekony"
    tables = tw.describe(
        directory, columns=VEKONY, keep={"is_first_response": 1}, settings={"average": average} | limits
    )
    actual = tables["learning-scores"].set_index(["measure", "score", "subject", "epoch"])

    raw = pd.concat(pd.read_csv(path, dtype={"participant": str}) for path in sorted(directory.glob("*.csv")))
    raw = raw.reset_index(drop=True)
    raw = raw.query("is_first_response == 1").assign(rt=lambda t: 1000 * t["rt_non_cumulative_s"])
    has_pattern = raw["trial_type"].eq("P").groupby([raw["participant"], raw["block_number"]]).transform("any")
    raw = raw[has_pattern & (raw["trial_in_block_num"] > 2)].query("triplet_type in ['H', 'L']")
    log_rt = np.log(raw["rt"])
    epoch_keys = [raw["participant"], raw["epoch"]]
    deviations = log_rt - log_rt.groupby([*epoch_keys, raw["triplet_type"], raw["trial_type"]]).transform("median")
    sd = 1.4826 * deviations.abs().groupby(epoch_keys).transform("median")
    raw = raw[raw["rt"].between(100, 1000) if limits else deviations.abs() <= 3 * sd]
    raw = raw.assign(accuracy=raw["correct_response"], rt=raw["rt"].where(raw["correct_response"]))
    classes = {
        "triplet": ("triplet_type == 'L'", "triplet_type == 'H'"),
        "statistical": ("triplet_type == 'L'", "triplet_type == 'H' and trial_type == 'R'"),
        "sequence": ("triplet_type == 'H' and trial_type == 'R'", "trial_type == 'P'"),
    }
    for measure, aggregation in (("rt", average), ("accuracy", "mean")):
        for score, pair in classes.items():
            first, second, both = (
                raw.query(rows).groupby(["participant", "epoch"])[measure].agg(aggregation)
                for rows in (*pair, "epoch > 0")
            )
            score_rows = actual.sort_index().loc[measure, score].dropna()
            assert len(score_rows) == len(both) > 15
            assert_allclose(score_rows["effect"], first - second, atol=1e-9)
            assert_allclose(score_rows["relative"], (first - second) / both, atol=1e-9)

    quality = tables["data-quality"].set_index("subject")
    assert quality["n_in_scores"].tolist() == raw.groupby("participant").size().tolist()
    rules = quality.loc[:, "n_excluded":"n_in_scores"]
    assert rules.sum(axis=1).tolist() == quality["n_trials"].tolist()


@pytest.fixture(scope="module")
def study():
    """Sixty subjects with two sessions, and a `high` column that marks high triplets."""
    design = {"blocks_per_session": 10, "b_surprisal": 0, "b_distance": 0, "b_repetition": 0}
    table = tw.simulate("Trigram", TRUTH, subjects=60, trials=1700, settings=design).filter(regex="^(?!true_)")
    keys = [table["subject"], table["stimulus"].shift(2), table["stimulus"]]
    return table.assign(high=table["trial_type"].eq("pattern").groupby(keys).transform("sum") > 20)


@pytest.mark.slow
@pytest.mark.parametrize("sd", [0, 6, 30])
def test_reliability_interval_contains_true_variance_proportion(study, sd):
    effects = sd * stats.norm.ppf((np.arange(60) + 0.5) / 60)
    with_effect = study.assign(rt=study["rt"] - effects.repeat(1700) * study["high"])
    tables = tw.describe(with_effect, settings={"average": "mean"})
    scores = tables["learning-scores"].query("measure == 'rt' and score == 'triplet'").groupby("subject")["effect"]
    actual = tables["score-reliability"].set_index(["measure", "score"]).loc["rt", "triplet"]
    observed = scores.mean()[study["subject"].unique()]
    assert actual["lower"] < 1 - (observed - effects).var() / observed.var() < actual["upper"]
    assert actual["upper"] - actual["lower"] < {0: 1.3, 6: 0.4, 30: 0.05}[sd]


@pytest.mark.slow
def test_group_by_session_test_matches_welch_test(cli, study, tmp_path):
    subjects = pd.DataFrame({"subject": study["subject"].unique(), "diagnosis": ["control", "=patient"] * 30})
    gain = 20 * (study["subject"].astype(int) % 2 == 1) * (study["session"] == "2")
    study.assign(rt=study["rt"] - gain * study["high"]).to_csv("trials.csv", index=False)
    subjects.to_csv("people.csv", index=False)
    cli("describe", "trials.csv", "--subjects-table", "people.csv", "--out", "out")
    results = tw.load("out")
    row_filter = "measure == 'rt' and score == 'triplet'"
    tests = results.analysis("learning-scores-tests").query(f"{row_filter} and outcome == 'effect'").set_index("term")
    means = results.analysis("learning-scores").query(row_filter).pivot_table("effect", ["group", "subject"], "session")
    change = means["2"] - means["1"]
    welch = stats.ttest_ind(change["control"], change["=patient"], equal_var=False)
    assert tests.loc["group:session", "p_absolute"] == pytest.approx(welch.pvalue, rel=1e-6)
    assert tests.loc["group:session", "estimate"] == pytest.approx(20, abs=6)
    assert "=patient" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_describe_matches_analyse_and_does_not_overwrite_a_fit(cli, choices):
    choices.to_csv("trials.csv", index=False)
    cli("describe", "trials.csv", "--out", "out")
    cli("fit", "trials.csv", "--models", "MB:beta1+eta1", "--out", "run")
    fitted = tw.analyse("run", only=["stage1-stay"])["stage1-stay"].query("source == 'measured'")
    described = tw.load("out").analysis("stage1-stay")
    assert_allclose(described.select_dtypes("number"), fitted.select_dtypes("number"))
    assert "holds a fit" in cli("describe", "trials.csv", "--out", "run", status=2)
