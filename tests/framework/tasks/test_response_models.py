"""Response models and the model of the keys, against literal versions."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.special import log_softmax

import trialwise as tw
from helpers import model
from trialwise.discovery.registry import Registry
from trialwise.extend import default_prior

EX_GAUSSIAN = Path(__file__).parents[3] / "examples/ex_gaussian.py"
TRUTH = {"alpha": 3, "tau": 60}


@pytest.fixture(scope="module")
def session(key_presses):
    return key_presses.query("subject == '1' and session == '1'")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lognormal", "shifted-lognormal", "ex-gaussian"])
def test_response_model_conforms(name):
    table = tw.check(Registry([EX_GAUSSIAN]).get("response_models", name))
    assert len(table) == 7
    assert table["passed"].all(), table["problem"].tolist()


def test_fit_refuses_a_density_of_rt(session, tmp_path):
    path = tmp_path / "unnormalised.py"
    path.write_text(EX_GAUSSIAN.read_text().replace(" + np.log(rt)", ""))
    with pytest.raises(tw.InputError, match="density of ln RT integrates to"):
        tw.fit(session, plugins=[path], settings={"response_model": "ex-gaussian"})
    with pytest.raises(tw.InputError, match="response model 'ex-gaussian'"):
        tw.fit(session, settings={"response_model": "ex-gaussian"})


def test_given_slope_and_shift_match_literal_density(session):
    settings = {"response_model": "shifted-lognormal"}
    scores = tw.score(session, TRUTH | {"b_surprisal": 55, "rt_shift": 100}, model="Trigram", settings=settings)
    subject = tw.read(session).subjects[0]
    train = subject.scored[0]
    design = np.column_stack([np.ones(850), *subject.regressors.values()])[train]
    rt = subject.rt[train]
    learned = 55 * scores["surprisal"].to_numpy()[train]
    predicted = design @ np.linalg.lstsq(design, rt - learned)[0] + learned
    assert_allclose(scores["predicted_rt"][train], predicted)
    sd = np.sqrt(np.mean(np.log((rt - 100) / (predicted - 100)) ** 2))
    density = 0.9999 * stats.lognorm.pdf(rt, sd, 100, predicted - 100) + 1e-4 * stats.lognorm.pdf(rt, 1.5, scale=400)
    assert_allclose(scores["log_likelihood"][train], np.log(density * rt))


@pytest.mark.slow
@pytest.mark.parametrize("score_keys", [False, True])
@pytest.mark.parametrize("response_model", ["lognormal", "shifted-lognormal"])
@pytest.mark.parametrize("name", ["Baseline", "UCRP", "Delta1", "Leaky1"])
def test_batched_likelihood_matches_scores(key_presses, name, response_model, score_keys):
    dataset = tw.read(key_presses, settings={"response_model": response_model, "score_keys": score_keys})
    subject = dataset.subjects[0]
    joint = subject.extend_model(dataset.ready(model(name, "serial-rt"), {}), with_coefficients=True)
    vectors = default_prior(joint.parameters)(np.random.default_rng(0).normal(0, 0.5, (330, len(joint.parameters))))
    values = joint.likelihood(subject)(vectors)
    for row in (0, 77, 329):
        predictions = joint.predict(subject, vectors[row, None], 0)
        expected = subject.score_predictions(predictions)["log_likelihood"][subject.scored[0]].sum()
        assert values[row] == pytest.approx(expected, abs=1e-6)


def test_key_likelihood_is_close_to_refitting_every_coefficient(session):
    stimuli = session["stimulus"].to_numpy() - 1
    keys = session["response"].to_numpy() - 1
    train = tw.read(session).subjects[0].scored[0]
    log_p = np.log(
        [tw.score(session.assign(response=key + 1), TRUTH, model="Trigram")["p_response"] for key in range(4)]
    )

    def list_features(t, key):
        age = next((age for age in range(1, min(t, 20) + 1) if stimuli[t - age] == key), 20)
        distance = abs(key - stimuli[t])
        return [
            distance == 0,
            distance == 1,
            key == keys[t - 1],
            key == stimuli[t - 2],
            np.log(age),
            *np.eye(4)[key, 1:],
        ]

    features = np.array([[list_features(t, key) for t in range(850)] for key in range(4)], dtype=float)
    for b_key, tolerance in ((0, 1e-3), (0.4, 0.05)):

        def compute_log_likelihood(coefficients, b_key=b_key):
            return log_softmax(features @ coefficients + b_key * log_p, axis=0)[keys, np.arange(850)][train].sum()

        best = minimize(lambda x: x @ x / 50 - compute_log_likelihood(x), np.zeros(8)).x
        scores = tw.score(session, TRUTH | {"b_key": b_key}, model="Trigram", settings={"score_keys": True})
        assert np.log(scores["p_key"][train]).sum() == pytest.approx(compute_log_likelihood(best), abs=tolerance)


def test_score_keys_refuses_a_learner_that_learns_from_responses(session):
    @tw.loop_model("serial-rt", tw.Parameter("bias", 0, 1), vetted=True)
    def Repeats(trials, bias):
        p = np.full(len(trials.response), 0.25)
        for t in range(1, len(p)):
            p[t] = (1 - bias) / 4 + bias * (trials.response[t] == trials.response[t - 1])
        return p

    with pytest.raises(tw.InputError, match="learns from its responses"):
        tw.fit(session, models=Repeats, settings={"score_keys": True})


def predict_key_on_screen(trials, accuracy):
    p = np.empty(len(trials.response))
    for t in range(len(p)):
        p[t] = accuracy if trials.response[t] == trials.stimulus[t] else (1 - accuracy) / 3
    return p


def test_only_a_loop_that_scores_the_response_may_read_the_stimulus():
    accuracy = tw.Parameter("accuracy", 0, 1)
    [reader] = tw.loop_model("serial-rt", accuracy, scores=["response"])(predict_key_on_screen)
    table = tw.simulate(reader, {"accuracy": 0.7}, subjects=1, trials=850)
    results = tw.fit(table, models=[reader], jobs=1)
    correct = (table["response"] == table["stimulus"]).mean()
    assert correct == pytest.approx(0.7, abs=0.05)
    assert results.parameters["estimate"][0] == pytest.approx(correct, abs=0.02)
    with pytest.raises(tw.InputError, match="depends on what came later"):
        tw.fit(table, models=tw.loop_model("serial-rt", accuracy)(predict_key_on_screen))
