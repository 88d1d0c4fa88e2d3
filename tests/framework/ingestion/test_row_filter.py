"""Models learn from excluded rows without scoring them. Dropped rows are removed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import helpers
import trialwise as tw
from helpers import HABIT, ROOT, VEKONY

DAW = "Daw:beta1+eta1+lambda+w+k1", {"beta1": 4, "eta1": 0.5, "lambda": 0.6, "w": 0.4, "k1": 0.3}
NGRAM = "UCRP", {"alpha": 3, "tau": 60}


def add_flag_column(table):
    return table.assign(odd=np.where(np.arange(len(table)) % 7 == 3, "yes", "no"))


@pytest.mark.parametrize(("name", "params"), [HABIT, DAW, NGRAM])
def test_excluded_choices_update_model_but_are_not_scored(choices, name, params):
    table = add_flag_column(choices)
    unfiltered = tw.score(table, params, model=name)
    expected = unfiltered["log_likelihood"].where(table["odd"] == "no", 0)
    for row_filter in ({"exclude": {"odd": "yes"}}, {"keep": {"odd": "no"}}):
        scores = tw.score(table, params, model=name, **row_filter)
        assert_allclose(scores["log_likelihood"], expected)
        assert_allclose(scores["p_action1"], unfiltered["p_action1"])
    dataset = tw.read(table, exclude={"odd": "yes"})
    model = helpers.model(name, "two-stage")
    vector = np.array([[params[parameter.name] for parameter in model.parameters]], dtype=float)
    assert model.likelihood(dataset.subjects[0])(vector)[0] == pytest.approx(expected[:150].sum())


@pytest.mark.slow
def test_exclusions_apply_to_plugin_loop_models(choices):
    table = add_flag_column(choices)
    plugins = [ROOT / "examples/win_stay.py"]
    results = tw.fit(table, models=["WinStay"], plugins=plugins, exclude={"odd": "yes"})
    assert results.models["n_observations"][0] == 2 * (table["odd"] == "no").sum()
    scores = tw.score(table, results, model="WinStay:win", plugins=plugins, exclude={"odd": "yes"})
    assert ((scores["log_likelihood"] == 0) == (table["odd"] == "yes")).all()


def test_keep_filter_retains_trills_in_stimulus_sequence(key_presses):
    table = key_presses.assign(trill=key_presses["stimulus"] == key_presses["stimulus"].shift(2))
    unfiltered, filtered = (tw.score(table, NGRAM[1], model="UCRP", keep=keep) for keep in ({}, {"trill": False}))
    assert_allclose(filtered["p_response"], unfiltered["p_response"])
    assert (filtered["split"][table["trill"]] == "unscored").all()
    assert "learn from them but are not scored" in str(tw.read(table, keep={"trill": False}))
    assert len(tw.read(table, drop={"trill": True}).table) == (~table["trill"]).sum()
    assert len(tw.read(table, keep={"session": 2}).table) == len(table) / 2


def test_keep_filter_drops_second_key_presses(reference):
    directory = reference / "data/serial_rt/vekony"
    first_press_filter = {"is_first_response": 1}
    assert len(tw.read(directory, columns=VEKONY, keep=first_press_filter).table) == 4 * 2400
    assert (
        len(tw.read(directory, columns=VEKONY, keep=first_press_filter | {"triplet_type": ["H", "L"]}).table)
        == 4 * 2400
    )
