"""Crossed within-subject factors, and levels that change while learning carries on."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import literal
import trialwise as tw
from helpers import ROOT
from trialwise.core import level_sites
from trialwise.discovery.registry import Registry
from trialwise.inference import Design, Questions
from trialwise.ingestion.factor_columns import with_levels

DESIGNS = ROOT / "tests/cases/designs"
RW = "RW:eta+beta"
HYBRID = "H-MB-MF:beta1+eta1+alpha1+lambda+w+k1+k2+phi+interrupt"
LOOP = """
import numpy as np
import trialwise as tw

@tw.loop_model("one-choice", tw.Parameter("eta", 0, 1), tw.Parameter("beta", lower=0), tw.Parameter("start"))
def Mine(trials, eta, beta, start):
    p = np.zeros(len(trials.choice))
    q = np.full(2, start)
    {before}
    for {header}:
        if trials.reset[t] and t:
            q[:] = 0
        p[t] = 1 / (1 + np.exp(-{weight} * (q[choice] - q[1 - choice])))
        q[choice] += eta * (trials.reward[t] - q[choice])
    return {result}
"""
LOOP_PARTS = {"before": "", "header": "t, choice in enumerate(trials.choice)", "weight": "beta", "result": "p"}


def add_factors(table, seed=0):
    """Return `table` with two sessions for each subject, and a factor `stake` that changes at random."""
    rng = np.random.default_rng(seed)
    table = table.filter(regex="^(?!true_)")
    is_late = table.groupby("subject").cumcount() >= table.groupby("subject")["subject"].transform("size") / 2
    return table.assign(session=1 + is_late, stake=rng.choice(["high", "low"], len(table)))


@pytest.fixture(scope="module")
def bandit():
    return add_factors(tw.simulate(RW, {"eta": 0.3, "beta": 2}, subjects=1, trials=60))


def write_loop(directory, **parts):
    path = Path(directory, f"mine_{abs(hash(str(parts)))}.py")
    path.write_text(LOOP.format(**LOOP_PARTS | parts))
    return [path]


def draw_parameters(model, levels):
    rng = np.random.default_rng(1)
    values = {p.name: p.natural(p.mean + 0.5 * p.sd * rng.standard_normal(len(levels))) for p in model.parameters}
    return pd.DataFrame(values).assign(level=levels)


def compute_fit_likelihood(data, name, parameters, plugins=(), settings=None, dtype=float):
    """Return the log likelihood that a fit with `--within stake` computes at `parameters`."""
    questions = Questions(within="stake")
    dataset = with_levels(tw.read(data, settings=settings), questions)
    registry = Registry(plugins)
    model = registry.model(name, dataset.task.name)
    dataset = dataset.for_models([model])
    model = dataset.ready(model, {})
    [subject] = dataset.subjects
    design = Design.of(questions, model.parameters, [subject])
    by_level = parameters.set_index("level")
    vector = [by_level.loc[level, p.name] for p, level in zip(design.parameters, design.levels, strict=True)]
    return design.likelihood(model, subject)(np.array([vector], dtype))[0]


def compute_delta_rule(data, parameters, start):
    """Return each trial's log likelihood. Values start at `start`, and return to 0 in a new session."""
    values = {1: np.full(2, start, float), 2: np.zeros(2)}
    by_level = parameters.set_index("level")
    log_likelihoods = []
    for row in data.itertuples():
        q = values[row.session]
        choice = int(row.choice) - 1
        log_likelihoods.append(np.log(softmax(by_level["beta"][row.stake] * q)[choice]))
        q[choice] += by_level["eta"][row.stake] * (row.reward - q[choice])
    return np.array(log_likelihoods)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        None,
        {},
        {"header": "t, choice in zip(range(len(p)), trials.choice[:])"},
        {"before": "def get_weight(): return beta", "weight": "get_weight()"},
    ],
    ids=["RW", "loop", "slice", "closure"],
)
def test_interleaved_levels_match_literal_delta_rule(bandit, tmp_path, parts):
    name = RW if parts is None else "Mine"
    plugins = [] if parts is None else write_loop(tmp_path, **parts)
    parameters = draw_parameters(Registry(plugins).model(name), ["high", "low"])
    start = parameters.set_index("level")["start"][bandit["stake"][0]] if plugins else 0
    data = bandit.assign(stake=np.where(bandit.index == 30, bandit["stake"][29], bandit["stake"]))
    expected = compute_delta_rule(data, parameters, start)
    scores = tw.score(data, parameters, model=name, within="stake", plugins=plugins, jobs=1)
    assert_allclose(scores["log_likelihood"], expected, rtol=1e-9)
    assert compute_fit_likelihood(data, name, parameters, plugins) == pytest.approx(expected.sum(), rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"before": "weight = 2 * beta", "weight": "weight"}, "uses beta before its trials begin .*line 9"),
        ({"before": "beta = 2 * beta"}, "uses beta before its trials begin .*line 9"),
        ({"before": "a = beta\n    b = a + 1", "weight": "b"}, "uses beta before its trials begin .*line 10"),
        ({"before": "assert beta > 0"}, "uses beta before its trials begin .*line 9"),
        ({"result": "p ** (1 + 0 * beta)"}, "uses beta outside its loop .*line 15"),
        ({"header": "t, choice in enumerate(trials.choice[:-1])"}, "does not iterate once over each trial .*line 10"),
    ],
)
def test_use_of_varying_parameter_outside_the_loop_names_the_line(bandit, tmp_path, parts, message):
    plugins = write_loop(tmp_path, **parts)
    parameters = draw_parameters(Registry(plugins).model("Mine"), ["high", "low"])
    with pytest.raises(tw.InputError, match=message):
        tw.score(bandit, parameters, model="Mine", within="stake", plugins=plugins, jobs=1)


def test_parameter_that_does_not_vary_may_be_used_before_the_loop(bandit, tmp_path):
    plugins = write_loop(tmp_path, before="weight = beta", weight="weight")
    parameters = pd.DataFrame({"level": ["high", "low"], "eta": [0.2, 0.7], "beta": 3, "start": 0})
    scores = tw.score(bandit, parameters, model="Mine", within="stake", plugins=plugins, jobs=1)
    assert_allclose(scores["log_likelihood"], compute_delta_rule(bandit, parameters, 0), rtol=1e-9)


def test_interleaved_levels_match_literal_two_stage_agent(choices):
    data = add_factors(choices[choices["subject"] == "1"])
    parameters = draw_parameters(Registry().model(HYBRID), ["high", "low"])
    by_trial = parameters.set_index("level").loc[data["stake"]].to_dict("records")
    events = data[["action1", "state", "action2", "reward"]].to_numpy().tolist()
    expected = np.sum(literal.two_stage("H-MB-MF", by_trial, events, 0.7), axis=1)
    settings = {"common_probability": 0.7, "reset_each": "never"}
    scores = tw.score(data, parameters, model=HYBRID, within="stake", settings=settings, jobs=1)
    assert_allclose(scores["log_likelihood"], expected, rtol=1e-9)
    for dtype, tolerance in ((float, 1e-9), (np.float32, 1e-5)):
        total = compute_fit_likelihood(data, HYBRID, parameters, settings=settings, dtype=dtype)
        assert total == pytest.approx(expected.sum(), rel=tolerance)


def test_ngram_masses_decay_by_the_tau_of_each_trial(bandit):
    data = bandit.assign(session=1)
    parameters = pd.DataFrame({"level": ["high", "low"], "alpha": [0.5, 3], "tau": [0.02, 20]})
    masses = defaultdict(lambda: np.zeros(2))
    symbols = data["choice"].astype(int).to_numpy() - 1
    expected = np.full(len(data), 0.5)
    for t, row in enumerate(parameters.set_index("level").loc[data["stake"]].itertuples()):
        for values in masses.values():
            values *= np.exp(-1 / row.tau)
        if t >= 2:
            values = masses[symbols[t - 2], symbols[t - 1]]
            expected[t] = (values[symbols[t]] + row.alpha / 2) / (values.sum() + row.alpha)
            values[symbols[t]] += 1
    scores = tw.score(data, parameters, model="Trigram", task="one-choice", within="stake", jobs=1)
    assert_allclose(scores["p_choice"], expected, rtol=1e-9)


def list_largest_variants(task):
    models = {model.family: model for model in Registry().all("models") if model.task == task and model.parameters}
    return [(task, model.name) for model in models.values()]


@pytest.mark.parametrize(
    ("task", "name"),
    [
        *list_largest_variants("one-choice"),
        *list_largest_variants("two-stage"),
        ("one-choice", "RW:eta+beta+bias+trace_weight+trace_rate+q0"),
        ("one-choice", "RLDDM:eta+drift+boundary+ndt+start_bias"),
        *(("serial-rt", name) for name in ("HCRP", "Delta1")),
    ],
)
def test_equal_levels_give_the_likelihood_of_no_levels(task, name, bandit, choices, key_presses):
    data = {
        "one-choice": bandit.assign(rt=1 + 0.3 * np.sin(bandit.index)),
        "two-stage": add_factors(choices[choices["subject"] == "1"][:60]),
        "serial-rt": key_presses[key_presses["subject"] == "1"].assign(stake=lambda rows: rows["session"]),
    }[task]
    settings = {"reset_each": "session"} if task != "serial-rt" else {}
    settings |= {"common_probability": 0.7} if task == "two-stage" else {}
    dataset = tw.read(data, settings=settings)
    model = Registry().model(name, task)
    dataset = dataset.for_models([model])
    model = dataset.ready(model, {})
    parameters = draw_parameters(model, ["any"]).drop(columns="level")
    expected = model.likelihood(dataset.subjects[0])(parameters.to_numpy())[0]
    repeated = parameters.merge(pd.DataFrame({"level": data["stake"].astype(str).unique()}), how="cross")
    assert compute_fit_likelihood(data, name, repeated, settings=settings) == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(
    ("settings", "restarts"), [({}, True), ({"reset_each": "never"}, False), ({"separate_levels": True}, True)]
)
def test_new_session_of_a_new_level_restarts_learning_unless_reset_each_is_set(choices, settings, restarts):
    data = add_factors(choices[choices["subject"] == "1"])
    options = {"params": {"beta1": 4, "eta1": 0.5}, "model": "MB:beta1+eta1", "jobs": 1}
    scores = tw.score(data, within="session", settings=settings, **options)
    expected = tw.score(data, settings={"reset_each": "session" if restarts else "never"}, **options)
    assert_allclose(scores["log_likelihood"], expected["log_likelihood"], rtol=1e-12)


@pytest.mark.slow
def test_continuous_bandit_with_no_change_has_no_effect():
    """These subjects' values start at 0."""
    options = {"within": "phase_ab", "settings": {"reset_each": "never", "initial_value": 0}, "jobs": 1}
    effects = tw.fit(DESIGNS / "two_phases.csv", models=[RW], **options).rows("effects", RW)
    assert (effects["p"] > 0.05).all()


@pytest.mark.slow
def test_two_factors_are_both_fitted(cli):
    cli(
        "fit",
        DESIGNS / "two_factors.csv",
        "--models",
        RW,
        "--within",
        "place",
        "--within",
        "frame",
        "--out",
        "run",
        "--jobs",
        1,
    )
    effects = tw.load("run").rows("effects", RW).query("parameter == 'beta'").set_index("covariate")
    assert len(effects) == 3
    assert abs(effects["estimate"].filter(regex="^place[^:]*$").item()) == pytest.approx(0.6, abs=0.25)


@pytest.mark.slow
def test_factorial_design_works_in_every_command(cli):
    data = DESIGNS / "drug_by_valence.csv"
    results = tw.fit(data, "run", models=[RW], within=["drug", "valence"], jobs=1)
    conditions = tw.load("run").rows("conditions", RW)
    assert list(conditions) == ["drug", "valence", "parameter", "natural_median", "lower", "upper"]
    group = results.rows("group", RW)
    assert list(conditions["drug"] + " & " + conditions["valence"]) == list(group["level"])
    assert_allclose(conditions["natural_median"], group["natural_median"])
    assert_allclose(expit(group["mean"][:4]), conditions["natural_median"][:4])

    simulated = tw.simulate(RW, "run", jobs=1)
    measured = pd.read_csv(data)
    assert simulated[["drug", "valence"]].value_counts().equals(measured[["drug", "valence"]].value_counts())
    assert simulated.groupby(["subject", "drug", "valence"])["true_eta"].nunique().eq(1).all()
    assert tw.score(data, "run", model=RW, jobs=1)["log_likelihood"].mean() > np.log(0.5)
    group = pd.DataFrame({"parameter": ["eta", "beta"], "mean": [0, 0.5], "sd": 0.2})
    table = tw.power(
        results,
        model=RW,
        params=group,
        formula="beta ~ valence",
        effect="beta:valence=2",
        subjects=20,
        trials=80,
        repeats=1,
        jobs=1,
    )
    assert table["power"].item() == 1
    assert tw.sample(results, models=[RW], settings={"max_draws": 50}, jobs=1)["quantity"].str.contains(":").sum() == 2
    assert "Test-retest" not in tw.report("run", jobs=1).read_text()


@pytest.mark.slow
def test_gaussian_sites_of_many_levels_match_joint_sampling(monkeypatch):
    rng = np.random.default_rng(0)
    z = 0.8 * rng.standard_normal((2, 20)) + 0.6 * rng.standard_normal((4, 2, 20))
    sessions = []
    for index, (eta, beta) in enumerate(z):
        truth = pd.DataFrame(
            {"subject": range(20), "eta": expit(0.7 * eta), "beta": np.exp(0.6 + 0.4 * beta + index / 9)}
        )
        sessions.append(tw.simulate(RW, truth, trials=100, seed=index, jobs=1).assign(session=index + 1))
    dataset = tw.read(pd.concat(sessions))
    joint = tw.fit(dataset, models=[RW], within="session", settings={"evidence_error": 0.04}, jobs=1)
    monkeypatch.setattr(level_sites, "_MAX_JOINT_FACTORS", 2)
    approximate = tw.fit(dataset, models=[RW], within="session", settings={"evidence_error": 0.04}, jobs=1)
    assert approximate.rows("problems", RW)["kind"].str.contains("approximated").any()
    expected, effects = (results.rows("effects", RW) for results in (joint, approximate))
    assert_allclose((effects["estimate"] - expected["estimate"]) / expected["se"], 0, atol=0.3)
    assert_allclose(effects["se"], expected["se"], rtol=0.15)
    evidence = [results.rows("models", RW)["log_marginal_likelihood"].item() for results in (joint, approximate)]
    assert evidence[1] == pytest.approx(evidence[0], abs=2)
