"""The response model, and simulating the serial reaction time task."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import trialwise as tw

TRUTH = {"alpha": 3, "tau": 60}


def test_deterministic_sequence_contains_every_pair_once():
    stimuli = tw.simulate("Trigram", TRUTH, subjects=1, trials=120, settings={"sequence": "deterministic"})[
        "stimulus"
    ].tolist()
    assert stimuli == stimuli[:12] * 10
    assert len({tuple(stimuli[t : t + 2]) for t in range(12)}) == 12


def test_the_simulated_response_model_is_recovered(key_presses):
    units = tw.fit(key_presses, models=["Trigram"], jobs=1).units.query("model == 'Trigram'")
    assert units["b_repetition"].mean() == pytest.approx(-30, abs=10)
    assert units["b_post_error"].mean() == pytest.approx(15, abs=8)
    assert units["sd_log_rt"].mean() == pytest.approx(0.15, abs=0.01)
    assert (key_presses["response"] != key_presses["stimulus"]).mean() == pytest.approx(0.1, abs=0.02)


def test_baseline_is_least_squares_on_the_literal_terms(key_presses):
    table = key_presses.query("subject == '1' and session == '1'")
    results = tw.fit(table, models=["Baseline"], settings={"regressors": "default,history"})
    scores = tw.score(table, results)
    number = np.arange(1, 851)
    log_rt = np.log(table["rt"])
    error = table["response"] != table["stimulus"]
    stimuli = table["stimulus"].tolist()
    ages = [
        next((age for age in range(1, min(t, 20) + 1) if stimuli[t - age] == key), 20)
        for t, key in enumerate(table["response"])
    ]
    terms = [
        np.ones(850),
        (table["response"] - table["stimulus"].shift()).abs(),
        table["response"] == table["stimulus"].shift(),
        error,
        error.shift(),
        *(table["response"] == key for key in (2, 3, 4)),
        number,
        np.log(number),
        (number - 1) % 85,
        table["response"] == table["stimulus"].shift(2),
        np.log(ages),
        log_rt.shift(),
        log_rt.ewm(alpha=0.05, adjust=False).mean().shift(),
    ]
    train = (scores["split"] == "train").to_numpy()
    design = np.array(terms, dtype=float).T[train]
    predicted = design @ np.linalg.lstsq(design, table["rt"][train])[0]
    assert_allclose(scores["predicted_rt"][train], predicted)
    residuals = log_rt[train] - np.log(predicted)
    evidence = stats.norm.logpdf(residuals, scale=np.sqrt(np.mean(residuals**2))).sum()
    assert results.models["score"][0] == pytest.approx(evidence - 0.5 * len(terms) * np.log(train.sum()))


def test_key_term_is_dropped_when_stimulus_frequencies_differ(key_presses):
    uneven = key_presses.assign(stimulus=key_presses["stimulus"].where(key_presses.index % 3 > 0, 1))
    results = tw.fit(uneven.assign(response=uneven["stimulus"]), models=["Baseline"])
    assert results.units["b_key_2"].isna().all()
    assert "The term key is left out of 4 units" in str(tw.read(uneven.assign(response=uneven["stimulus"])))


def test_alternation_term_is_dropped_only_when_alternation_is_the_rule(key_presses):
    assert "left out" not in str(tw.read(key_presses))
    rng = np.random.default_rng(0)
    stimuli = [1, 2]
    while len(stimuli) < len(key_presses):
        stimuli.append(stimuli[-2] if rng.random() < 0.7 else rng.integers(1, 5))
    dataset = tw.read(key_presses.assign(stimulus=stimuli, response=stimuli).drop(columns="trial_type"))
    assert "The term alternation is left out of 4 units" in str(dataset)
    assert tw.fit(dataset, models=["Baseline"]).units["b_alternation"].isna().all()
