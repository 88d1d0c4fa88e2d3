"""The sequence learners match known answers and their literal equations, and are recovered from simulations."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import literal
import trialwise as tw
from helpers import CASES
from trialwise_sequence_learners import trialwise_models

MODELS = {model.name: model for model in trialwise_models()}
KNOWN_CASES = pd.read_csv(CASES / "learners/parameters.csv", index_col="case")
TRUTH = {
    "Leaky2": {"prior_count": 0.5, "omega": 60},
    "PPMDecay": {"half_life": 15, "min_weight": 0.1},
    "MaxEntropy": {"beta": 0.7},
    "Successor:eta+gamma+lambda": {"eta": 0.1, "gamma": 0.6, "lambda": 0.5},
}


def build_table(stimulus, **columns):
    rt = np.random.default_rng(0).uniform(300, 500, len(stimulus))
    return pd.DataFrame({"subject": 1, "stimulus": stimulus, "response": stimulus, "rt": rt} | columns)


def predict_keys(name, parameters, table, **settings):
    """Return the probability that model `name` gives to each key, by trial and key."""
    dataset = tw.read(table, settings=settings)
    [subject] = dataset.subjects
    model = MODELS[name].prepared(dataset.task, subject).for_few_runs()
    vectors = np.array([[parameters[parameter.name] for parameter in model.parameters]])
    subjects = [
        replace(subject, trials=subject.trials._replace(response=np.full(len(table), key)))
        for key in range(subject.trials.n_stimuli)
    ]
    return np.column_stack([model.predict(key_subject, vectors, 0)["p_response"] for key_subject in subjects])


@pytest.mark.parametrize("case", KNOWN_CASES.index)
def test_predictions_match_known_answers(case):
    parameters = KNOWN_CASES.loc[case]
    name = parameters["model"].replace("Successor", "Successor:eta+gamma")
    actual = predict_keys(name, parameters, build_table(pd.read_csv(CASES / "learners/sequence.csv")["stimulus"]))
    expected = pd.read_csv(CASES / "learners/probabilities.csv").query("case == @case")
    assert len(expected) >= len(actual) - 3
    assert_allclose(actual[expected["trial"] - 1], expected[["p1", "p2", "p3", "p4"]], rtol=0, atol=1e-9)


@pytest.mark.parametrize("n_stimuli", [3, 6])
@pytest.mark.parametrize(
    ("name", "predict_literally"),
    [
        ("PPMDecay", literal.predict_ppm_decay),
        ("MaxEntropy", literal.predict_max_entropy),
        ("Successor:eta+gamma+lambda", literal.predict_successor),
    ],
)
def test_predictions_match_literal_equations(name, predict_literally, n_stimuli):
    stimuli = np.random.default_rng(1).integers(n_stimuli, size=120)
    expected = predict_literally(stimuli.tolist(), n_stimuli, *TRUTH[name].values())
    assert_allclose(predict_keys(name, TRUTH[name], build_table(stimuli + 1)), expected, rtol=0, atol=1e-12)


@pytest.fixture(scope="module")
def two_sessions():
    return build_table(np.random.default_rng(2).integers(1, 5, size=200), session=np.repeat([1, 2], 100))


def test_leaky2_equals_trigram_across_sessions(two_sessions):
    leaky = tw.score(two_sessions, TRUTH["Leaky2"], model=MODELS["Leaky2"])
    trigram = tw.score(two_sessions, {"alpha": 4 * 0.5, "tau": 60}, model="Trigram")
    assert_allclose(leaky["p_response"], trigram["p_response"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", TRUTH)
def test_learning_carries_over_unless_reset(name, two_sessions):
    alone = predict_keys(name, TRUTH[name], two_sessions[100:])
    assert_allclose(predict_keys(name, TRUTH[name], two_sessions, reset_each="session")[100:], alone, atol=1e-12)
    assert np.abs(predict_keys(name, TRUTH[name], two_sessions)[100:] - alone).max() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", TRUTH)
def test_model_conforms(name):
    tw.assert_conforms(MODELS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", TRUTH)
def test_parameters_are_recovered(name):
    design = {"sequence": "probabilistic", "regularity": 0.5, "b_surprisal": 100, "sd_log_rt": 0.005}
    table = tw.simulate(MODELS[name], TRUTH[name], subjects=1, trials=600, settings=design, seed=1)
    estimates = tw.fit(table, models=[MODELS[name]], jobs=1).parameters.set_index("parameter")["estimate"]
    assert estimates[list(TRUTH[name])].to_dict() == pytest.approx(TRUTH[name], rel=0.2)
