"""A model object belongs to the call that it is passed to. Only `register` is global."""

import pickle

import numpy as np
import pytest

import trialwise as tw


def define_model(name, scale=1.0):
    @tw.loop_model("two-stage", tw.Parameter("p", 0, 1), name=name)
    def compute_probabilities(trials, p):
        return np.where(trials.action1 == 1, scale * p, 1 - scale * p), np.full(len(trials.state), 0.5)

    return compute_probabilities


def list_model_names():
    return set(tw.catalogue()["models"]["model"])


@pytest.mark.slow
def test_passed_model_is_available_only_through_its_results(choices, tmp_path):
    results = tw.fit(choices, models=[define_model("Right")], jobs=1)
    assert "Right" not in list_model_names()
    assert set(tw.analyse(results, only=["pseudo-r2"], jobs=1)["pseudo-r2"]["model"]) == {"Right"}
    assert set(tw.sample(results, settings={"ess": 50, "max_draws": 50}, jobs=1)["model"]) == {"Right"}
    assert set(tw.score(choices, results)["model"]) == {"Right"}
    assert len(tw.simulate("Right", results)) == len(choices)
    assert "The posterior of" in tw.report(results, tmp_path / "report.html", jobs=1).read_text(encoding="utf-8")
    with pytest.raises(tw.InputError, match="Right is not installed"):
        tw.analyse(pickle.loads(pickle.dumps(results)))


def test_passed_model_overrides_registered_model_for_one_call(choices):
    tw.register(define_model("Right"))
    halved = define_model("Right", scale=0.5)
    assert tw.score(choices, {"p": 0.9}, model=halved)["p_action1"].max() == pytest.approx(0.55)
    assert tw.score(choices, {"p": 0.9}, model="Right")["p_action1"].max() == pytest.approx(0.9)


@pytest.mark.parametrize("call", [tw.register, lambda model: tw.simulate(model, subjects=1)])
def test_name_clash_fails_only_the_call_that_causes_it(call):
    names = list_model_names()
    with pytest.raises(tw.InputError, match="register 'UCRP'"):
        call(define_model("UCRP"))
    assert list_model_names() == names
