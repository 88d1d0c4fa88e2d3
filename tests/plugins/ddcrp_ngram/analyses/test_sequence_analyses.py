"""The analyses of the serial reaction time task."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import VEKONY

TRUTH = {"alpha": 3, "tau": 60}
ANALYSES_WITH_FIGURES = {
    "trigram-effect",
    "smoothing-effect",
    "effect-grid",
    "sample-stability",
    "errors",
    "higher-order-effect",
    "interference",
    "context-depth",
    "parameter-course",
    "learning-curve",
    "learning-scores",
    "data-quality",
    "residuals",
    "learned-contexts",
    "b-surprisal",
}
SKIPPED_IN_SMALL_STUDIES = {
    "parameter-course",
    "parameter-change",
    "score-reliability",
}  # Skipped without more sessions or subjects.
QUICK = {"refine": False, "draws": 64}


def analyse_measured_rt(table, name, **keys):
    rows = tw.analyse(tw.read(table), only=[name])[name].query("trials == 'all'")
    return rows.loc[(rows[list(keys)] == pd.Series(keys)).all(axis=1)]


@pytest.fixture(scope="module")
def asrt():
    """One subject with three sessions, a new pattern in the second, and triplet classes computed in pandas."""
    design = {"blocks_per_session": 10, "new_pattern_session": 2}
    table = tw.simulate("Trigram", TRUTH, subjects=1, trials=2550, settings=design).filter(regex="^(?!true_)")
    steps = table[table["trial_type"] == "pattern"]
    old, new = (dict(pairwise(s[:5])) for s in (steps["stimulus"][steps["session"] == k].tolist() for k in "12"))
    first = table["stimulus"].shift(2)
    now_new = (table["session"] == "2") | ((table["session"] == "3") & (table["epoch"] == 2))
    table = table.assign(old=first.map(old) == table["stimulus"], new=first.map(new) == table["stimulus"])
    return table.assign(
        high=table["new"].where(now_new, table["old"]), successor=first.map(new).where(now_new, first.map(old))
    )


def test_participant_101_effects_match_reference_values(reference, p101):
    tables = tw.analyse(p101, only=["trigram-effect", "higher-order-effect", "smoothing-effect"])
    expected = pd.read_csv(reference / "cases/p101_measured.csv")
    for name, trials, column in [
        ("trigram-effect", "all", "trigram_all"),
        ("trigram-effect", "held-out", "trigram_held_out"),
        ("higher-order-effect", "held-out", "higher_order_held_out"),
        ("smoothing-effect", "all", "smoothing_all"),
    ]:
        table = tables[name]
        assert_allclose(
            table[(table["trials"] == trials) & table["unit"].between(6, 12)]["effect"], expected[column], atol=1e-3
        )


def test_simulated_effects_are_recovered(asrt):
    is_random = asrt["trial_type"] == "random"
    assert_allclose(analyse_measured_rt(asrt.assign(rt=400 - 25 * asrt["high"]), "trigram-effect")["effect"], 25)
    both = asrt.assign(rt=400 - 14 * asrt["old"] - 8 * asrt["new"])
    assert_allclose(analyse_measured_rt(both, "interference", pattern="old")["effect"], [14, 14])
    assert_allclose(analyse_measured_rt(both, "interference", pattern="new")["effect"], [8, 8])
    # Half the trials are 30 ms slower, so the SD is close to 15.
    assert_allclose(
        analyse_measured_rt(asrt.assign(rt=400 + 30 * is_random), "higher-order-effect")["effect"], 2, atol=0.01
    )


def test_pattern_change_within_epoch_requires_block_column(asrt):
    shifted = asrt[170:].assign(session=1, block=np.arange(len(asrt) - 170) // 85).drop(columns=["epoch", "trial"])
    assert_allclose(analyse_measured_rt(shifted.assign(rt=400 - 25 * shifted["high"]), "trigram-effect")["effect"], 25)
    both = shifted.assign(rt=400 - 14 * shifted["old"] - 8 * shifted["new"])
    assert_allclose(analyse_measured_rt(both, "interference")["effect"], [14, 8])
    assert "do not follow one cycle" in tw.analyse(tw.read(shifted.drop(columns="block"))).skipped["trigram-effect"]


def test_group_means_are_by_session_when_a_subject_missed_one(asrt):
    with_effect = asrt.assign(rt=400 - 10 * asrt["session"].astype(int) * asrt["high"])
    study = pd.concat([with_effect[with_effect["session"] != missed].assign(subject=missed) for missed in "123"])
    group = tw.analyse(tw.read(study), only=["trigram-effect"])["trigram-effect-group"].query("trials == 'all'")
    assert group[["unit", "session", "n"]].to_numpy().tolist() == [[1, "1", 2], [2, "2", 2], [3, "3", 2]]
    assert_allclose(group["mean"], [10, 20, 30])


def test_simulated_smoothing_slope_is_recovered(asrt):
    stimuli = asrt["stimulus"].tolist()
    lags = []
    for t in range(len(stimuli)):
        earlier = range(t - 1, t // 850 * 850 + 1, -1)
        same = (
            u for u in earlier if stimuli[u - 1 : u + 1] == stimuli[t - 1 : t + 1] and stimuli[u - 2] != stimuli[t - 2]
        )
        lags.append(t - next(same, t))
    assert_allclose(
        analyse_measured_rt(asrt.assign(rt=400 + 0.3 * np.array(lags) - 20 * asrt["high"]), "smoothing-effect")[
            "effect"
        ],
        0.3,
    )


def test_error_types_match_python_loop(asrt):
    last = {}
    error_types = []
    for t, trial in enumerate(asrt.itertuples()):
        context = tuple(asrt["stimulus"][max(t - 2, 0) : t])
        if trial.response == trial.successor:
            error_types.append("pattern")
        elif last.get(context) == trial.response:
            error_types.append("recency")
        else:
            error_types.append("other")
        last[context] = trial.response
    table = asrt.assign(kind=error_types, rt=lambda t: t["kind"].map({"pattern": 372, "recency": 389, "other": 400}))
    actual = analyse_measured_rt(table, "errors", unit=1).set_index("error_type")
    counted = table[:850].query("response != stimulus and not high and (trial - 1) % 85 >= 7")["kind"]
    assert_allclose(actual["effect"], [-28, -11, 0])
    assert_allclose(actual["share"], counted.value_counts(normalize=True)[actual.index])


def test_without_trial_types_high_means_the_most_frequent_continuation():
    table = tw.simulate("Trigram", TRUTH, subjects=1, settings={"sequence": "probabilistic", "n_stimuli": 5})
    pairs = [table["stimulus"].shift(lag, fill_value=0) for lag in (1, 2)]
    is_most_frequent = table["stimulus"] == table.groupby(pairs)["stimulus"].transform(lambda s: s.mode()[0])
    assert is_most_frequent.mean() == pytest.approx(0.85, abs=0.03)
    assert_allclose(analyse_measured_rt(table.assign(rt=400 - 30 * is_most_frequent), "trigram-effect")["effect"], 30)


@pytest.mark.slow
def test_every_analysis_comparator_and_recovery_runs_on_the_four_predictors(cli, asrt, tmp_path):
    results = tw.fit(asrt, "run", settings=QUICK | {"regressors": "basic"}, jobs=1)
    tables = tw.analyse("run")
    assert {path.stem for path in tmp_path.glob("run/figures/*.svg")} == ANALYSES_WITH_FIGURES
    assert set(tables["trigram-effect"]["source"]) == {"measured", "Baseline", "HCRP", "Trigram", "UCRP", "SCRP"}
    assert not {"p", "session_p"} & set(tables["errors-regression"])
    depth = tables["context-depth"]
    assert depth.groupby(["unit", "trials"])["share"].sum().between(0, 1).all()
    assert (depth["kl"] > 0).tolist() == (depth["level"] < 3).tolist()
    for by in ("ibic", "bms", "held-out"):
        assert tw.compare(results, by=by)["model"][0] == "Trigram"
    assert tw.recover(results, models=["Trigram", "UCRP"], jobs=1)["confusion"]["studies_won"][0] == 1


def test_effect_grid_matches_score_at_one_grid_point(asrt):
    grid = tw.analyse(tw.fit(asrt, models=["UCRP"], settings=QUICK), only=["effect-grid"])["effect-grid"]
    scores = tw.score(asrt, {"alpha": 7, "tau": 200}, model="UCRP")
    standard = ((asrt["trial"] - 1) % 85 >= 7) & (asrt["stimulus"] != asrt["stimulus"].shift(2))
    used = asrt[(scores["split"] != "unscored") & standard].assign(predicted=scores["predicted_rt"])
    means = (
        used.query("trial_type == 'random' and response == stimulus").groupby(["high", "session"])["predicted"].mean()
    )
    assert_allclose(
        grid.query("alpha == 7 and tau == 200 and trials == 'all'")["trigram_effect"], means[False] - means[True]
    )


@pytest.mark.slow
def test_minimal_table_fits_custom_regressor_and_skips_inapplicable_analyses():
    table = tw.simulate(
        "Trigram",
        TRUTH,
        subjects=2,
        trials=700,
        settings={"n_stimuli": 7, "sequence": "probabilistic", "sd_log_rt": 0.02},
    )
    load = np.random.default_rng(0).integers(2, size=len(table))
    bare = table[["subject", "stimulus"]].assign(
        correct=table["response"] == table["stimulus"], load=load, rt=table["rt"] + 50 * load
    )
    results = tw.fit(bare, models=["HCRP"], settings=QUICK | {"levels": 5, "regressors": "distance,error,load"}, jobs=1)
    assert len(results.parameters) == 2 * 10
    assert_allclose(results.units["b_load"], 50, atol=3)
    assert results.units["b_error"].isna().all()
    tables = tw.analyse(results)
    assert set(tables.skipped) == {"errors", "higher-order-effect", "interference", *SKIPPED_IN_SMALL_STUDIES}
    assert not tables.failed


REAL_STUDIES = {
    "barth_second_order.csv": (
        {
            "subject": "Vp.Nr",
            "block": "Block.Nr",
            "trial": "Trial.Nr",
            "stimulus": "Position",
            "response": "Reaktion",
            "rt": "Reaktionszeit",
        },
        {"Vp.Nr": [1, 2, 3]},
        {"higher-order-effect", "interference", *SKIPPED_IN_SMALL_STUDIES},
    ),
    "vekony": (
        VEKONY,
        {"is_first_response": 1},
        {"interference", "parameter-course", "parameter-change"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_STUDIES)
def test_analyses_run_on_real_studies(reference, name):
    columns, keep, skipped = REAL_STUDIES[name]
    tables = tw.analyse(tw.fit(reference / "data/serial_rt" / name, columns=columns, keep=keep, settings=QUICK))
    assert (set(tables.skipped), tables.failed) == (skipped, {})


def test_trigram_effect_ignores_missing_rows_and_epochs_without_pattern(asrt):
    with_effect = asrt.assign(rt=400 - 25 * asrt["high"] - 9 * (asrt["trial_type"] == "pattern"))
    assert_allclose(analyse_measured_rt(with_effect.drop(index=range(40, 2550, 97)), "trigram-effect")["effect"], 25)
    with_effect.loc[:424, ["trial_type", "rt"]] = "random", 480
    assert_allclose(analyse_measured_rt(with_effect, "trigram-effect")["effect"], 25)


def test_trills_and_repetitions_are_included_only_with_triplets_all(asrt):
    returns = asrt["stimulus"] == asrt["stimulus"].shift(2)
    with_effect = asrt.assign(rt=400 - 25 * asrt["high"] + 30 * returns)
    assert_allclose(analyse_measured_rt(with_effect, "trigram-effect")["effect"], 25)
    unfiltered = tw.analyse(tw.read(with_effect), only=["trigram-effect"], settings={"triplets": "all"})[
        "trigram-effect"
    ]
    assert_allclose(unfiltered.query("trials == 'all'")["effect"], 25 + 30 / 3, atol=2.5)


def test_residuals_show_omitted_key_effect(asrt):
    slow = asrt.assign(rt=asrt["rt"] * np.exp(0.1 * (asrt["response"] == 2)))
    actual = {}
    for terms in ("paper", "default"):
        results = tw.fit(slow, models=["Trigram"], settings=QUICK | {"regressors": terms})
        table = tw.analyse(results, only=["residuals"])["residuals"].query("source == 'Trigram' and against == 'key'")
        actual[terms] = table["value"].to_numpy()
    assert_allclose(actual["paper"], [-0.025, 0.075, -0.025, -0.025], atol=0.02)
    assert_allclose(actual["default"], 0, atol=0.01)


def test_learned_contexts_average_the_scored_probabilities(asrt):
    correct = asrt[:850].assign(response=asrt["stimulus"])
    results = tw.fit(correct, models=["Trigram"], settings=QUICK)
    table = tw.analyse(results, only=["learned-contexts"])["learned-contexts"].set_index(["context", "next"])
    stimulus = correct["stimulus"].astype(str)
    contexts = stimulus.shift(2) + " " + stimulus.shift(1)
    assert_allclose(table["frequency"], pd.crosstab(contexts, stimulus, normalize="index").stack()[table.index])
    scored = tw.score(correct.assign(response=2), results, model="Trigram")["p_response"].groupby(contexts).mean()
    assert_allclose(table["expected"].xs("2", level="next")[scored.index], scored)
    assert_allclose(table["expected"].groupby("context").sum(), 1)
