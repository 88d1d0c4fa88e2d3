"""N-gram predictors of choices, and Delta on reaction times."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import literal
import trialwise as tw
from helpers import CASES, model


@pytest.mark.parametrize("context", ["actions", "all"])
@pytest.mark.parametrize("name", ["HCRP", "HCRP:alpha+tau", "Trigram", "UCRP", "SCRP"])
def test_two_stage_predictors_match_reference_implementation(name, context):
    dataset = tw.read(CASES / "two_stage_trials.csv", settings={"common_probability": 0.8})
    predictor = model(name, "two-stage", context=context)
    [subject] = dataset.subjects
    half = len(predictor.parameters) // 2
    vector = np.r_[[0.7, 3, 0.2, 1.5][:half], [9, 2, 40, 300][:half]]
    alphas, taus = np.broadcast_to(vector.reshape(2, -1), (2, 4))
    history = []
    events = []
    for time, (action1, state, action2, reward) in enumerate(zip(*subject.trials[:4], strict=True)):
        for stage, action, following in ((1, action1, state), (2, action2, reward)):
            if action >= 0:
                events.append((time, stage, history[-4:], action, action, alphas, taus, None))
            history += [action, following] if context == "all" else [action]
    expected = literal.predict_restaurant_events(predictor.family, events, 2)
    predicted = predictor.predict(subject, vector[None], 0)
    assert_allclose(np.c_[predicted["p_action1"], predicted["p_action2"]][subject.scored.T], expected, rtol=1e-10)
    assert predictor.likelihood(subject)(vector[None])[0] == pytest.approx(np.log(expected).sum())
    assert len(expected) == subject.n_observations


@pytest.mark.parametrize("order", range(4))
def test_delta_matches_python_loop_across_units(key_presses, order):
    subject = tw.read(key_presses).subjects[0]
    delta = model(f"Delta{order}", "serial-rt")
    tables = {}
    expected = []
    etas = np.array([[0.05], [0.3]])
    for unit, [eta] in zip(subject.units, etas, strict=True):
        stimuli = subject.trials.stimulus[unit].tolist()
        for t, response in enumerate(subject.trials.response[unit]):
            p = tables.setdefault(tuple(stimuli[t - order : t]), np.full(4, 0.25)) if t >= order else np.full(4, 0.25)
            expected.append(p[response])
            p += eta * (np.eye(4)[stimuli[t]] - p)
    assert_allclose(delta.predict(subject, etas, 0)["p_response"], expected, rtol=1e-10)
    second = subject.units[1]
    regressors = [values[second] for values in subject.regressors.values()]
    score = literal.compute_response_log_likelihood(
        subject.rt[second], regressors, np.array(expected)[second], subject.scored[0, second]
    )
    likelihood = delta.unit_likelihood(subject, 1, delta.carry(subject, 0, None, etas[0], None), None)
    assert likelihood(etas)[1] == pytest.approx(score)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "truth"), [("MB:beta1+eta1", {"beta1": 5, "eta1": 0.5}), ("HCRP:alpha+tau", {"alpha": 1, "tau": 15})]
)
def test_generating_model_ranks_first_on_choices(name, truth):
    data = tw.simulate(name, truth, task="two-stage", subjects=8)
    assert tw.fit(data, models=["MB", "HCRP", "UCRP"]).models["model"][0] == name


@pytest.mark.slow
@pytest.mark.parametrize("fitter", ["random-search", "laplace-em"])
@pytest.mark.parametrize(("name", "truth"), [("Delta2", {"eta": 0.3}), ("Trigram", {"alpha": 1, "tau": 200})])
def test_generating_model_ranks_first_on_reaction_times(name, truth, fitter):
    data = tw.simulate(name, truth, subjects=3, trials=1275, settings={"b_surprisal": 80})
    results = tw.fit(data, models=["Delta", "Trigram"], fitter=fitter, jobs=1)
    assert results.models["model"][0] == tw.compare(results, by="held-out")["model"][0] == name
