"""The one-choice task and its models, tested against reference values and through the public API."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from helpers import model
from trialwise.discovery.registry import Registry

COLUMNS = {
    "markovic2019": {"choice": "A", "reward": "R"},
    "fontanesi2019.csv": {
        "block": "block_label",
        "trial": "trial_block",
        "option1": "cor_option",
        "option2": "inc_option",
        "subject": "participant",
    },
    "zorowitz2023": {"cue": "stimulus"},
}
RW = "RW:eta+beta"


def simulate_trials(name=RW, truth=None, subjects=6, trials=120, **settings):
    table = tw.simulate(name, truth or {"eta": 0.4, "beta": 3}, subjects=subjects, trials=trials, settings=settings)
    return table.filter(regex="^(?!true_)")


def compute_log_likelihood(data, name=RW, values=None, **options):
    return tw.score(data, values or {"eta": 0.3, "beta": 2}, model=name, **options)["log_likelihood"].sum()


@pytest.mark.slow
def test_log_likelihoods_match_reference_values(reference):
    cases = pd.read_csv(reference / "cases/choices_log_likelihoods.csv", dtype={"subject": str})
    for row in cases.to_dict("records"):
        settings = {name: row[name] for name in ("reward_scale", "initial_value", "reset_each")} | {"observation_sd": 4}
        settings["outlier_probability"] = 0
        options = {"columns": COLUMNS.get(row["file"].split("/")[0]), "settings": settings}
        data = tw.read(reference / "data/choices" / row["file"], **options)
        [subject] = [candidate for candidate in data.subjects if candidate.id == row["subject"]]
        fitted = data.ready(model(row["model"], "one-choice"), {})
        vector = np.array([[row[parameter.name] for parameter in fitted.parameters]])
        assert subject.n_observations == row["n_scored"]
        assert fitted.likelihood(subject)(vector)[0] == pytest.approx(row["log_likelihood"], abs=1e-6), row["model"]
        outputs = fitted.predict(subject, vector, 0)
        by_trial = outputs["log_likelihood"] if "log_likelihood" in outputs else np.log(outputs["p_choice"])
        assert by_trial.sum() == pytest.approx(row["log_likelihood"], abs=1e-6), row["model"]


def test_rw_scores_missed_forced_and_reset_trials():
    rows = pd.DataFrame(
        [
            (1, "x", "A", "B", "A", 10, 0),
            (1, "x", "A", "C", "C", None, 0),
            (1, "x", "A", "B", None, None, 0),
            (1, "y", "A", "B", "B", -5, 1),
            (1, "x", "C", "A", "A", 0, 0),
            (1, "y", "A", "B", "B", 10, 0),
            (2, "x", "A", "B", "A", 10, 0),
        ],
        columns=["block", "cue", "option1", "option2", "choice", "reward", "forced"],
    )
    values = {"eta": 0.5, "beta": 2, "perseveration": 1}
    settings = {"reset_each": "block", "reward_scale": 10}
    scores = tw.score(rows, values, model="RW:eta+beta+perseveration", settings=settings)["log_likelihood"]
    logit_differences = np.array([0, -(2 * 0.5 + 1), np.inf, np.inf, 2 * 0.5 - 1, 2 * -0.25 + 1, 0])
    assert scores.to_numpy() == pytest.approx(-np.logaddexp(0, -logit_differences))


@pytest.mark.slow
@pytest.mark.parametrize("environment", ["reversal", "points"])
def test_model_scores_are_invariant_to_reward_scale(environment):
    data = simulate_trials(truth={"eta": 0.4, "beta": 6}, environment=environment, subjects=5, trials=80)
    names = [RW, "WSLS", "Kalman"]
    first, second = (tw.fit(data.assign(reward=data["reward"] * k), models=names, jobs=1).models for k in (1, 37))
    assert list(first["model"]) == list(second["model"])
    assert first["score"].to_numpy() == pytest.approx(second["score"].to_numpy(), abs=0.5)


def test_default_models_depend_on_environment():
    def list_default_families(**settings):
        data = tw.read(simulate_trials(subjects=1, **settings))
        return {default_model.family for default_model in Registry().models("one-choice", [], data.subjects)}

    always = {"RW", "WSLS", "Bias"}
    assert list_default_families(environment="reversal") == always | {"Sensitivity", "Fictitious", "EWA"}
    assert list_default_families(environment="go-no-go") == always | {"Sensitivity", "GoNoGo"}
    assert list_default_families(environment="gambling") == always | {"Sensitivity", "PVL", "ORL"}
    assert list_default_families(environment="points") == always | {"Kalman"}
    with pytest.raises(tw.InputError, match="Fictitious needs two options"):
        tw.fit(simulate_trials(environment="points"), models=["Fictitious"])


def test_fit_reports_no_learning_for_bias_only_data(cli):
    simulate_trials("Bias:bias+perseveration", {"bias": 0.3, "perseveration": 1.5}, subjects=10).to_csv(
        "t.csv", index=False
    )
    assert "No learner beats Bias" in cli("fit", "t.csv", "--models", RW, "--models", "WSLS", "--jobs", 1, "--out", "a")


@pytest.mark.parametrize(("change", "message"), [
    (lambda t: t.assign(choice=t["choice"].mask(t.index == 7, "l")), "hardly ever occurs"),
    (lambda t: t.assign(**{name: t[name].mask(t.index % 9 == 0, 0) for name in ("choice", "reward")}), "missed=0"),
    (lambda t: t.assign(reward=t["reward"].mask(t.index == 7, 999)), "missed=999"),
    (lambda t: t.assign(reward=t["reward"].where(t["reward"] > 0)), "write 0"),
    (lambda t: t.assign(loss=t["reward"] < 0), "taken from it as well"),
    (lambda t: t.assign(option1="2", option2="3", option3="4"), "--set sides="),
    (lambda t: t.assign(cue=t.index), "distinct values in"),
])  # fmt: skip
def test_read_raises_input_error_for_ambiguous_data(change, message):
    with pytest.raises(tw.InputError, match=message):
        tw.read(change(simulate_trials()))


@pytest.mark.slow
def test_likelihood_is_invariant_to_choice_and_reward_coding():
    data = simulate_trials(environment="go-no-go")
    values = {"eta": 0.3, "rho": 2, "lapse": 0.1, "go_bias": 1}
    name = "GoNoGo:eta+rho+lapse+go_bias"
    numbered = data.assign(choice=(data["choice"] == "go") * 1).drop(columns="better")
    assert compute_log_likelihood(numbered, name, values) == pytest.approx(compute_log_likelihood(data, name, values))
    data = simulate_trials().drop(columns="better")
    paired = pd.concat([data, data.assign(choice=data["choice"].map({"1": "C", "2": "D"}), session=2)])
    assert compute_log_likelihood(paired) == pytest.approx(2 * compute_log_likelihood(data))
    words = data.assign(reward=data["reward"].map({1: "win", -1: "lose"}))
    assert compute_log_likelihood(words, settings={"rewarded": "win"}) == pytest.approx(
        compute_log_likelihood(data.assign(reward=data["reward"] > 0))
    )


def test_plugin_task_takes_precedence_in_detection(tmp_path):
    source = Path(__file__).parents[3] / "examples/bandit/src/trialwise_bandit/task.py"
    (tmp_path / "plugin.py").write_text(
        source.read_text().replace("arm", "choice").replace("payout", "reward") + "task = Bandit()"
    )
    data = simulate_trials(environment="bandit")
    assert (tw.read(data).task.name, tw.read(data, plugins=[tmp_path / "plugin.py"]).task.name) == (
        "one-choice",
        "bandit",
    )


@pytest.mark.slow
def test_simulation_replays_reward_schedule_and_forced_choices():
    rng = np.random.default_rng(0)
    data = simulate_trials(environment="points", subjects=3)
    payoffs = rng.normal(50, 10, (len(data), 4)).round()
    chosen = payoffs[np.arange(len(data)), data["choice"].astype(int) - 1]
    data = data.assign(
        reward=chosen, forced=(data.index % 5 == 0) * 1, **{f"reward{k + 1}": payoffs[:, k] for k in range(4)}
    )
    resimulated = tw.simulate(RW, tw.fit(data, models=[RW], jobs=1), seed=5)
    assert np.array_equal(resimulated["reward"], payoffs[np.arange(len(data)), resimulated["choice"].astype(int) - 1])
    assert (resimulated["choice"] == data["choice"])[data["forced"] == 0].mean() < 0.7
    assert (resimulated["choice"] == data["choice"])[data["forced"] == 1].all()
    assert compute_log_likelihood(resimulated) < 0


def test_simulated_unobserved_outcomes_follow_reward_schedule():
    data = simulate_trials(subjects=10, trials=200)
    resimulated = tw.simulate("Bias:bias", tw.fit(data, models=["Bias:bias"], jobs=1), seed=5)
    wins = (resimulated["reward"] > 0).groupby(resimulated["choice"] == resimulated["better"]).mean()
    assert wins.to_numpy() == pytest.approx([0.2, 0.8], abs=0.05)


def test_analyses_match_pandas():
    data = simulate_trials(environment="reversal")
    tables = tw.describe(data)
    by_subject = data.groupby("subject")
    stayed = data["choice"] == by_subject["choice"].shift()
    won = by_subject["reward"].shift() > 0
    actual = tables["win-stay"].query("measure == 'win-stay'").set_index("subject")["value"]
    assert actual.to_dict() == pytest.approx(stayed[won].groupby(data["subject"]).mean().to_dict())
    chose_better = data["choice"] == data["better"]
    is_reversal = (data["better"] != by_subject["better"].shift()) & (data["trial"] > 1)
    third = is_reversal.groupby(data["subject"]).shift(2, fill_value=False)
    actual = tables["reversal"].query("trial == 2").set_index("subject")["value"]
    assert actual.to_dict() == pytest.approx(chose_better[third].groupby(data["subject"]).mean().to_dict())
    actual = tables["choice-curve-group"].set_index("trial")["mean"]
    assert actual.to_dict() == pytest.approx(
        chose_better.groupby((data["trial"] - 1) // 12 * 12 + 6.5).mean().to_dict()
    )


@pytest.mark.parametrize("name", ["HCRP:alpha+tau", "UCRP", "SCRP:alpha+tau", "Trigram"])
def test_predictor_probabilities_sum_to_one_over_varying_offers(name):
    rng = np.random.default_rng(0)
    offers = np.array([rng.permutation(4)[:3] for _ in range(40)])
    data = pd.DataFrame(offers, columns=["option1", "option2", "option3"]).assign(
        choice=offers[:, 0], reward=1, cue=np.arange(40) % 2
    )
    tables = [data.assign(choice=[*offers[:-1, 0], last]) for last in offers[-1]]
    scores = [tw.score(table, {"alpha": 1, "tau": 9}, model=name) for table in tables]
    assert sum(table["p_choice"].iloc[-1] for table in scores) == pytest.approx(1)
    dataset = tw.read(tables[0])
    likelihood = dataset.ready(model(name, "one-choice"), {}).likelihood(dataset.subjects[0])
    assert likelihood(np.array([[1.0, 9]]))[0] == pytest.approx(scores[0]["log_likelihood"].sum())


@pytest.mark.long
def test_diffusion_model_recovers_parameters():
    z = np.random.default_rng(0).uniform(-1, 1, (3, 10))
    truth = pd.DataFrame({"eta": 0.2, "drift": 2 + z[0], "boundary": 1.5 + 0.5 * z[1], "ndt": 0.5 + 0.3 * z[2]})
    data = tw.simulate("RLDDM", truth.assign(subject=range(10)), trials=200)
    results = tw.fit(data, models=["RLDDM:eta+drift+boundary+ndt"], jobs=1)
    estimates = results.parameters.assign(true=truth.to_numpy().ravel())
    assert estimates["true"].between(estimates["lower"], estimates["upper"]).mean() > 0.85
    ndt = estimates.query("parameter == 'ndt'").set_index("subject")
    assert ndt["estimate"].to_numpy() == pytest.approx(truth["ndt"].to_numpy(), abs=0.04)
    assert (ndt["upper"] < data.groupby("subject")["rt"].min()[ndt.index]).all()
    tw.sample(results, settings={"ess": 50, "max_draws": 100}, jobs=1)
    sampled = results.posterior_subjects.query("parameter == 'ndt'")["estimate"]
    assert sampled.to_numpy() == pytest.approx(ndt["estimate"].to_numpy(), abs=0.01)
    with pytest.raises(tw.InputError, match="cannot be ranked together"):
        tw.fit(data, models=["RLDDM", RW])


def test_two_stage_task_rescales_graded_rewards():
    name = "MF:beta1+eta1+lambda"
    values = {"beta1": 5, "eta1": 0.5, "lambda": 0.5}
    data = simulate_trials(name, values, subjects=2, environment="points", reward_range="-4,5")
    assert set(data["reward"]) == set(range(-4, 6))
    scores = tw.score(data, values, model=name)
    assert (scores["value_stage2"] + scores["prediction_error2"]).to_numpy() == pytest.approx(
        (data["reward"].to_numpy(float) + 4) / 9
    )
    assert compute_log_likelihood(data.assign(reward=data["reward"] * 10), name, values) == pytest.approx(
        scores["log_likelihood"].sum()
    )


@pytest.mark.parametrize("labels", [("wait", "go"), ("withhold", "press"), ("nogo", "go"), ("withhold", "space")])
def test_go_option_is_detected_from_label(labels):
    name = "GoNoGo:eta+rho+lapse+go_bias"
    values = {"eta": 0.3, "rho": 3, "lapse": 0.1, "go_bias": 1}
    data = simulate_trials(name, values, subjects=2, environment="go-no-go").drop(columns="better")
    is_go = data["choice"] == "go"
    named = data.assign(choice=np.where(is_go, labels[1], labels[0]))
    assert compute_log_likelihood(named, name, values) == pytest.approx(
        compute_log_likelihood(data.assign(choice=1 * is_go), name, values)
    )


@pytest.mark.parametrize(("column", "recode", "setting"), [
    ("choice", lambda values: values.astype(int) - 1, {"options": "0,1,2"}),
    ("reward", lambda values: values * 100, {"reward_scale": 1}),
    ("reward", lambda values: values.clip(0), {"reward_scale": 1}),
])  # fmt: skip
@pytest.mark.parametrize("n_recoded", [1, 3])
def test_read_raises_input_error_for_inconsistent_subject_coding(column, recode, setting, n_recoded):
    data = simulate_trials().drop(columns="better").astype({"choice": int})
    data[column] = data[column].where(data["subject"].astype(int) > n_recoded, recode(data[column]))
    with pytest.raises(tw.InputError, match="coded in two ways"):
        tw.read(data)
    assert len(tw.read(data, settings=setting).subjects) == 6


def test_read_raises_input_error_when_choice_is_not_an_offered_option():
    with pytest.raises(tw.InputError, match="--set sides="):
        tw.read(simulate_trials().replace({"choice": {"1": "f", "2": "j"}}).assign(option1="A", option2="B"))


def test_scores_join_one_to_one_when_trial_numbers_restart_per_block():
    data = simulate_trials().assign(block=lambda t: (t["trial"] - 1) // 40, trial=lambda t: (t["trial"] - 1) % 40)
    scores = tw.score(data, {"eta": 0.3, "beta": 2}, model=RW)
    assert len(data.merge(scores, on=["subject", "block", "trial"], validate="one_to_one")) == len(data)
