"""One seed of each study in `benchmarks/choice_checks.py`, and the mechanisms that those studies rest on."""

import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import choice_checks as studies
import trialwise as tw
from helpers import ROOT, assert_same_tables
from trialwise.discovery.registry import Registry
from trialwise.extend import ChoiceStatistic, default_prior, lagged
from trialwise.reporting.significance_summary import describe_predictive_checks
from trialwise.simulation import option_probabilities

pytestmark = pytest.mark.usefixtures("nuisance_search")


def test_nuisance_terms_of_rw_and_bias_match_literal_loop():
    data = studies.simulate_one_choice(0, beta=3, n_options=4).query("subject == 0")
    habits = {"bias": 0.5, "bias2": -0.3, "bias3": 0.8, "trace_weight": 1.5, "trace_rate": 0.4}
    for family, learning in (("Bias", {}), ("RW", {"eta": 0.3, "beta": 2, "decay": 0.1, "q0": 0.2})):
        values = np.full(4, 0.2)
        traces = np.zeros(4)
        expected = []
        for choice, reward in zip(data["choice"] - 1, data["reward"], strict=True):
            expected.append(softmax(learning.get("beta", 0) * values + 1.5 * traces + [0.5, -0.3, 0.8, 0])[choice])
            is_chosen = np.arange(4) == choice
            values += np.where(is_chosen, 0.3 * (reward - values), 0.1 * (0.2 - values))
            traces += 0.4 * (is_chosen - traces)
        scores = tw.score(data, learning | habits, model=f"{family}:{'+'.join(learning | habits)}")
        assert_allclose(scores["p_choice"], expected)


@pytest.mark.parametrize("name", ["MB:beta1+eta1+k2+side_bias", "MB:eta1+side_bias", "Baseline:beta1", "RW:eta+q0"])
def test_invalid_variant_name_raises_input_error(name):
    with pytest.raises(tw.InputError, match="Unknown model"):
        Registry().model(name)


@pytest.mark.slow
@pytest.mark.parametrize("habit", studies.ONE_CHOICE_HABITS)
def test_one_choice_habit_is_not_called_learning(habit):
    assert not studies.fit_one_choice_habit(habit, 0, 0, [f"{studies.RW}+decay"])[0]


@pytest.mark.long
def test_learners_with_trace_get_no_second_learning_rate():
    assert studies.fit_one_choice_habit("trace", 5, 0, ["RW"]) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(("habit", "beta"), [("perseveration", 0), ("side", 0), ("side", 5)])
def test_two_stage_learning_is_claimed_only_for_learners(habit, beta):
    assert studies.fit_two_stage_habit(habit, beta, 0, ["MB"]) == (beta > 0)


@pytest.mark.slow
def test_two_stage_choice_trace_is_not_taken_for_model_free_learning():
    assert not studies.fit_two_stage_habit("trace", 0, 0, ["MF"])


@pytest.mark.slow
def test_side_biases_give_no_group_effect_on_perseveration():
    assert studies.fit_side_bias_groups(0, ["MB"]) > 0.05


@pytest.mark.slow
def test_searched_variants_resume_and_load_by_name(tmp_path):
    data = studies.simulate_two_stage(0, 5, 0.5, 1.0, n_subjects=6)
    results = tw.fit(data, tmp_path / "run", models=["MB"], jobs=1)
    best = results.models["model"][0]
    assert "side_bias" in best.split("+")
    assert_same_tables(tw.fit(data, tmp_path / "run", models=["MB"], jobs=1), results)
    extended = tw.fit(data, tmp_path / "run", models=["MF:beta1+eta1"], jobs=1)
    assert {*results.models["model"], "MF:beta1+eta1"} == set(extended.models["model"])
    assert set(tw.score(data, tmp_path / "run", model=best)["model"]) == {best}
    assert len(tw.fit(data, models=["MB"], settings=studies.NO_SEARCH, jobs=1).models) == 8


@pytest.mark.parametrize("n_options", [2, 4])
def test_prior_likelihoods_and_defaults_do_not_depend_on_outcome_coding(n_options):
    data = studies.simulate_one_choice(0, beta=3, n_options=n_options).query("subject == 0 and trial < 30")
    data = data.assign(rt=0.6 + data["trial"] % 7 / 10)
    datasets = [tw.read(data.assign(reward=np.array(pair)[data["reward"]])) for pair in ([-1, 1], [0, 1], [2, 10])]
    assert set(datasets[1].subjects[0].trials.reward) == {0, 1}
    registry = Registry()
    defaults = [[model.name for model in registry.models("one-choice", [], d.subjects)] for d in datasets]
    assert defaults[0] == defaults[1] == defaults[2]
    largest = {getattr(model, "function", None): model for model in registry.get_task_models("one-choice").values()}
    models = [model for function, model in largest.items() if function and not model.lacks(datasets[0].subjects[0])]
    assert len(models) > 7
    for model in [*models, registry.model(f"{studies.RW}+decay+q0")]:
        z = np.random.default_rng(0).standard_normal((1, len(model.parameters))) / 3
        predictions = []
        for dataset in datasets:
            prepared = dataset.ready(model, {})
            predictions.append(
                prepared.predict(dataset.subjects[0], default_prior(prepared.parameters)(z), 0)["p_choice"]
            )
        assert_allclose(predictions[1:], [predictions[0]] * 2, rtol=1e-7, err_msg=model.name)


@pytest.mark.slow
def test_both_codings_give_the_same_ranking_and_learning_rate():
    first, second = studies.fit_both_codings(0, [studies.RW, "EWA", "Sensitivity:eta+rho"], studies.NO_SEARCH)
    assert first.models["model"].tolist() == second.models["model"].tolist()
    assert_allclose(first.models["log_marginal_likelihood"], second.models["log_marginal_likelihood"], atol=0.7)
    assert_allclose(*(results.group.query("parameter == 'eta'")["mean"] for results in (first, second)), atol=0.05)


@pytest.mark.parametrize("setting", [{"initial_value": 0}, {"reward_scale": 1}, {"outcome_pair": ""}])
def test_given_scale_or_start_turns_off_midpoint(setting):
    trials = tw.read(studies.simulate_one_choice(0), settings=setting).subjects[0].trials
    assert (trials.initial_value, trials.midpoint, trials.half_range) == (0, 0, 1)


@pytest.mark.slow
def test_fitted_start_gives_interval_that_covers_learning_rate():
    assert studies.is_eta_covered(0, 0)


@pytest.mark.slow
def test_version_2_directory_is_analysed_with_the_current_built_in_models(tmp_path):
    directory = shutil.copytree(ROOT / "tests/result_directories/version-2/one-choice-within", tmp_path / "old")
    tables = tw.analyse(directory, only=["win-stay"], models=["RW"], settings={"simulations": 2}, jobs=1)
    assert tables["win-stay-checks"]["p"].notna().all()


def test_option_probabilities_match_scores_of_changed_choices(monkeypatch):
    data = studies.simulate_one_choice(0, beta=3, n_options=4).query("subject == 0 and trial < 20")
    dataset = tw.read(data, settings={"options": "1,2,3,4"})
    model = dataset.ready(Registry().model(f"{studies.RW}+perseveration+lapse"), {})
    arguments = (dataset.task, model, dataset.subjects[0], [np.array([[0.3, 3, 1, 0.1]])], 0)
    [stepwise] = option_probabilities.predict_options(*arguments)
    monkeypatch.setattr(type(model), "predict_alternatives", lambda *_: None)
    assert_allclose(stepwise, option_probabilities.predict_options(*arguments)[0])
    assert_allclose(stepwise.sum(axis=1), 1)
    assert stepwise[-1].std() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("check_model", [studies.check_one_choice_model, studies.check_two_stage_model])
@pytest.mark.parametrize("is_true", [True, False])
def test_misfit_is_claimed_only_for_wrong_model(check_model, is_true):
    assert check_model(is_true, 3) != is_true


class Returns(ChoiceStatistic):
    """How often the choice of two trials ago is made again."""

    name = "returns"
    task = "one-choice"

    def select_choices(self, trials):
        earlier = lagged(lagged(trials.choice))
        return {"after a switch": (earlier != lagged(trials.choice), earlier)}


@pytest.mark.slow
def test_plugin_statistic_is_measured_and_checked():
    tw.register(Returns())
    data = studies.simulate_one_choice(0, 5, trace_weight=4, n_options=4)
    results = tw.fit(data, models=[studies.RW], settings=studies.NO_SEARCH, jobs=1)
    tables = tw.analyse(results, only=["returns"], models=[studies.RW], settings={"simulations": 2}, jobs=1)
    choices = data.groupby("subject")["choice"]
    is_counted = pd.notna(choices.shift(2)) & (choices.shift(2) != choices.shift(1))
    assert tables["returns-checks"]["measured"].item() == pytest.approx(
        (data["choice"] == choices.shift(2))[is_counted].mean()
    )
    assert "does not reproduce returns" in describe_predictive_checks(results, studies.RW, [Returns()])[0]
