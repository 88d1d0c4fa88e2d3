"""Learning scores of designs other than the ASRT, and their tests when groups differ in speed or noise."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import CASES

GROUPS = pd.DataFrame({"subject": range(16), "group": ["a", "b"] * 8})


def build_blocked_subject(block_types, subject=0):
    """Return blocks of 24 trials (P for pattern, R for random) with linear practice and a true score of 40 ms."""
    is_pattern = np.repeat([letter == "P" for letter in block_types], 24)
    trial = np.arange(len(is_pattern))
    stimulus = np.where(is_pattern, trial % 4, np.random.default_rng(subject).integers(4, size=len(trial))) + 1
    return pd.DataFrame(
        {
            "subject": subject,
            "block": trial // 24 + 1,
            "trial_type": np.where(is_pattern, "pattern", "random"),
            "stimulus": stimulus,
            "response": stimulus,
            "rt": 600 - 10 * (trial // 24) - 40 * is_pattern,
        }
    )


def compute_rt_scores(table, **settings):
    scores = tw.analyse(tw.read(table), only=["learning-scores"], settings=settings)["learning-scores"]
    return scores.query("measure == 'rt'").dropna(subset="effect")


@pytest.mark.slow
def test_random_controls_score_zero_and_caption_states_definition(tmp_path):
    tables = tw.describe(CASES / "designs/random_controls.csv", tmp_path / "out")
    scores = tables["learning-scores"].query("measure == 'rt'").groupby("subject")["effect"].mean()
    assert scores[:2].mean() == pytest.approx(30, abs=6)
    assert scores[2:].mean() == pytest.approx(0, abs=4)
    assert len(scores) == 8
    assert all(table["definition"].notna().all() for table in tables.values())
    assert "Definitions used: random minus pattern trials." in (tmp_path / "out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("block_types", "expected"),
    [
        ("RRPPPPRPPP", {2: 40}),  # The initial random blocks are not compared.
        ("PPPPPRRRRRP", {2: 40}),  # The random blocks fill an epoch.
        ("PPPPRRPP", {1: 40}),  # They span two epochs.
        ("PPPPPR", {2: 30}),  # Practice cannot cancel with a block on one side only.
    ],
)
def test_random_blocks_are_compared_with_adjacent_pattern_blocks(block_types, expected):
    scores = compute_rt_scores(build_blocked_subject(block_types), average="mean", outlier_sd=10)
    assert scores.set_index("epoch")["effect"].to_dict() == pytest.approx(expected)
    assert set(scores["definition"]) == {"random minus adjacent pattern blocks"}


def test_subjects_with_only_random_trials_have_a_curve_but_no_score():
    study = pd.concat(build_blocked_subject("RRRRR" if index % 2 else "PPPRP", index) for index in range(16))
    tables = tw.describe(study, subjects_table=GROUPS, settings={"outlier_sd": 10})  # The RTs have no noise to trim.
    assert tables["learning-curve"]["subject"].nunique() == 16
    assert set(tables["learning-scores"]["group"]) == {"a"}
    assert_allclose(tables["learning-scores"].query("measure == 'rt'")["effect"], 40)


def test_anticipations_are_a_proportion_of_responses():
    table = build_blocked_subject("PPPRP")
    table.loc[10:15, "rt"] = 60
    table.loc[30:49, ["response", "rt"]] = np.nan
    table.loc[60, "response"] = 2
    quality = tw.describe(table)["data-quality"].iloc[0]
    assert (quality["n_anticipations"], quality["anticipation_rate"]) == (6, 0.06)


def test_reversed_fixed_limits_are_reported():
    tables = tw.describe(build_blocked_subject("PPPRP"), settings={"fastest_rt": 900, "slowest_rt": 200})
    assert "fastest_rt=900 must be less than slowest_rt=200" in tables.failed["learning-scores"]


@pytest.fixture(scope="module")
def asrt():
    """Sixteen subjects with five ASRT blocks, a `high` column, and standard normal noise in `z`."""
    table = tw.simulate("Trigram", {"alpha": 3, "tau": 60}, subjects=16, trials=425).filter(regex="^(?!true_)")
    subject = pd.factorize(table["subject"])[0]
    keys = [subject, table["stimulus"].shift(2), table["stimulus"]]
    high = table["trial_type"].eq("pattern").groupby(keys).transform("sum") > 20
    return table.assign(subject=subject, high=high, z=np.random.default_rng(0).standard_normal(len(table)))


def test_slow_subjects_keep_their_trials_and_score(asrt):
    slow = asrt.assign(rt=(1100 - 60 * asrt["high"]) * np.exp(0.1 * asrt["z"]))
    assert compute_rt_scores(slow).query("score == 'triplet'")["effect"].mean() == pytest.approx(60, abs=10)
    assert compute_rt_scores(slow, slowest_rt=1000).query("score == 'triplet'")["effect"].mean() < 20


@pytest.mark.parametrize(
    ("intercept", "effect", "differs"),
    [(1000, 60, False), (1000, 150, False), (1000, 100, False), (400, 20, True), (1000, 20, True), (1000, 300, True)],
)
def test_group_effect_is_significant_only_if_slowing_cannot_explain_it(asrt, intercept, effect, differs):
    mean_rt = np.where(asrt["subject"] % 2, intercept - effect * asrt["high"], 400 - 60 * asrt["high"])
    dataset = tw.read(asrt.assign(rt=mean_rt * np.exp(0.05 * asrt["z"])), subjects_table=GROUPS)
    tables = tw.analyse(dataset, only=["learning-scores", "trigram-effect"])
    for name, rows in (
        ("learning-scores", "measure == 'rt' and score == 'triplet'"),
        ("trigram-effect", "trials == 'all'"),
    ):
        [p] = tables[f"{name}-tests"].query(f"{rows} and term == 'group'")["p"]
        assert (p < 0.05) == differs


def test_asrt_group_is_tested_when_controls_have_no_pattern(asrt):
    table = asrt.assign(trial_type=asrt["trial_type"].mask(asrt["subject"] % 2 == 1, "random"))
    tables = tw.analyse(tw.read(table, subjects_table=GROUPS), only=["learning-scores", "trigram-effect"])
    for name in ("learning-scores", "trigram-effect"):
        assert tables[f"{name}-tests"].query("term == 'mean'")["n"].iloc[0] == 8


@pytest.mark.slow
def test_no_test_uses_model_estimates(asrt):
    results = tw.fit(asrt.query("subject < 4"), models=["HCRP"], settings={"refine": False, "draws": 64}, jobs=1)
    tables = tw.analyse(results, only=["context-depth", "trigram-effect", "smoothing-effect", "errors"], jobs=1)
    assert "context-depth-group" in tables
    assert "context-depth-tests" not in tables
    assert set(pd.concat(rows for name, rows in tables.items() if name.endswith("-tests"))["source"]) == {"measured"}
