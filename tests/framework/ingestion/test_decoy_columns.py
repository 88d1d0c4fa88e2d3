"""An unrelated column with a usual name leaves the likelihood unchanged, or raises `InputError`."""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw

MODELS = {
    "RW:eta+beta": {"eta": 0.4, "beta": 3},
    "MB:beta1+eta1+k1": {"beta1": 4, "eta1": 0.5, "k1": 0.5},
    "Trigram": {"alpha": 3, "tau": 60},
}
# The meanings that each usual name can have in a file, other than that of its role.
DECOYS = {
    ("animal", "id", "person", "mouse"): ("label", "row number", "constant"),
    ("day", "SES", "visit", "timepoint", "session"): ("trial number", "trait", "label", "constant", "noise"),
    ("blk", "block_id", "block_no"): ("label", "noise", "trial number"),
    ("trial_count", "n_trial", "trial_index"): ("constant", "label", "screen number", "total"),
    ("stim", "stimulus", "pair"): ("picture", "chosen", "label", "row number", "constant"),
    ("miss", "missed", "too_slow", "no_response", "timeout"): ("failure", "chosen flag", "constant", "noise"),
    ("points", "gain", "outcome", "payoff"): ("total", "picture", "noise"),
    ("loss",): ("failure", "total"),
    ("forced_choice", "is_forced"): ("label", "chosen", "noise"),
    ("correct_choice", "best_option"): ("picture", "noise"),
    ("response_time", "reaction_time", "onset", "time"): ("clock", "constant"),
    ("condition", "phase", "task"): ("practice group", "label"),
    ("deck", "choice1", "final_state", "type"): ("label", "noise", "picture"),
}


def build_decoy(meaning, table, rng):
    size = len(table)
    choices = table[next(name for name in ("choice", "action1", "response") if name in table)].astype(str)
    is_success = table["reward"] > 0 if "reward" in table else table["response"] == table["stimulus"]
    subjects = table["subject"].astype(int)
    return {
        "label": rng.choice(["cat", "dog", "owl", "fox"][: rng.integers(2, 5)], size),
        "noise": rng.gamma(3, 100, size).round(1),
        "constant": 3000,
        "trait": subjects.map({1: 3, 2: None, 3: 5, 4: 3}),
        "row number": np.arange(size),
        "trial number": table.groupby("subject").cumcount(),
        "screen number": pd.Series(rng.integers(2, 5, size)).groupby(subjects).cumsum(),
        "clock": pd.Series(rng.uniform(2, 4, size)).groupby(subjects).cumsum().round(3),
        "total": is_success.groupby(subjects).cumsum(),
        "picture": np.where(is_success, "coin.png", "cross.png"),
        "failure": 1 - is_success,
        "chosen": "picture_" + choices,
        "chosen flag": (choices == choices[0]) * 1,
        "practice group": np.where(subjects == 2, "practice", "sleep"),
    }[meaning]


def compute_log_likelihood(table, model):
    return tw.score(table, MODELS[model], model=model)["log_likelihood"].sum()


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_decoy_columns_give_clean_likelihood_or_error(model, case_count=100, seed=0):
    study = tw.simulate(model, MODELS[model], subjects=4, trials=170, seed=seed)
    study = study.filter(regex="^(?!true_|epoch|session|better)")
    studies = [study, study.drop(columns="trial")]
    expected = [compute_log_likelihood(table, model) for table in studies]
    digests = [tw.read(table).digest for table in studies]
    decoys = [(name, meaning) for names, meanings in DECOYS.items() for name in names for meaning in meanings]
    decoys = [(name, meaning) for name, meaning in decoys if name not in study]
    rng = np.random.default_rng(seed)
    error_count = 0
    for case in range(case_count):
        selected = dict(decoys[index] for index in rng.choice(len(decoys), 2))
        table = studies[case % 2].assign(**{name: build_decoy(kind, study, rng) for name, kind in selected.items()})
        try:
            if (dataset := tw.read(table)).digest != digests[case % 2]:
                assert compute_log_likelihood(dataset, model) == pytest.approx(expected[case % 2]), selected
        except tw.InputError as error:
            assert any(repr(name) in str(error) for name in selected), selected
            error_count += 1
    assert error_count < case_count / 5
