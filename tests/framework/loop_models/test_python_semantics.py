"""Each way of running a loop gives the numbers of plain Python."""

import json
import random
import runpy
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import ROOT
from trialwise.core.fitter import fit_as_json
from trialwise.extend import default_prior, parameter_rows
from trialwise.loop_models import runner
from trialwise.loop_models.runner import Path
from trialwise.simulation import Alternatives, choose, subject_simulation

pytestmark = pytest.mark.filterwarnings("ignore:Bitwise inversion")

CASES = ROOT / "tests/cases/loops"
HEAD = """
import math
from functools import partial
import numpy as np
import trialwise as tw

def step(values, index, rate, target):
    values[index] += rate * (target - values[index])

def bump(values, index, scratch=[0.0]):
    scratch[0] = values[index]
    values[index] = 0.5 * scratch[0]

class Stepper:
    def __call__(self, values, index, rate, target):
        step(values, index, rate, target)

RULES = {"delta": step}
HALF_STEP = partial(step, rate=0.5)
STEPPER = Stepper()

@tw.loop_model("one-choice", tw.Parameter("x"), tw.Parameter("y", 0, 1), vetted=True)
def Made(trials, x, y):
    p, q, w, table, u, last = np.zeros(len(trials.choice)), np.full(2, 0.3), [0, 1], {0: 0, 1: 0}, 0, 0
    alias = q
    for t, c in enumerate(trials.choice):
        r = trials.reward[t]
        p[t] = 0.01 + 0.98 / (1 + np.exp(q[1 - c] - q[c] + w[1 - c] - w[c] + table[1 - c] - table[c] + (2 * c - 1) * u))
"""
STATEMENTS = [
    "q[c] += y * (r - q[c])", "w[c] = 0.5 * w[c] + {}", "table[c] = {}", "u = {}", "alias[1 - c] = {}", "q *= y",
    "RULES['delta'](q, c, y, r)", "HALF_STEP(w, c, target={})", "STEPPER(table, c, y, {})", "w[:] = w[1], w[0]",
    "u, w[0] = w[0], u", "last = c", "u = 0.1 * (v := {}) + 0.1 * v", "w = [value * y for value in w]",
]  # fmt: skip
UNMASKABLE_STATEMENTS = [
    "q = q * y", "alias = q.copy()", "bump(q, c)", "u = (v := 0.3) if x > 0 else 0.1", "w.reverse()",
    "np.multiply(q, y, q)", "u = 1.0 * ((q[0] > 0.3) + (q[1] > 0.3))", "u = 0.1 * ~(x > 0)",
    "u = 0.1 * ((x > 0) is True)", "np.dot(np.eye(2) * y, q.copy(), q)",
]  # fmt: skip
VALUES = [
    "x",
    "y",
    "r",
    "u",
    "1",
    "q[c]",
    "w[1 - c]",
    "table[c]",
    "q.max()",
    "2**-(1 + int(c))",
    "(last == c)",
    "(t > 0)",
]


@pytest.fixture(scope="module")
def dataset():
    return tw.read(CASES / "choices.csv")


@pytest.fixture
def unverified(monkeypatch):
    """Disable the comparison with Python, so that a test observes the fast paths themselves."""
    monkeypatch.setattr(runner, "find_disagreement", lambda *_: None)


def build_model(tmp_path, dataset, body):
    (tmp_path / "made.py").write_text(HEAD + "".join(f"        {line}\n" for line in body) + "    return p\n")
    return dataset.ready(runpy.run_path(str(tmp_path / "made.py"), run_name="trialwise_plugin_made")["Made"][0], {})


def load_case(name, family, dataset):
    return dataset.ready(runpy.run_path(str(CASES / name), run_name="trialwise_plugin_case")[family][0], {})


def draw_vectors(model, count):
    return default_prior(model.parameters)(np.random.default_rng(0).standard_normal((count, len(model.parameters))))


def compute_python_likelihood(model, subject, vectors):
    def evaluate_vector(vector):
        try:
            return np.log(model.function(subject.trials, *vector)).sum()
        except ArithmeticError, ValueError:
            return np.nan

    with np.errstate(all="ignore"):
        return np.array([evaluate_vector(vector) for vector in vectors.tolist()])


def assert_matches_python(model, subject):
    vectors = draw_vectors(model, 12)
    assert_allclose(model.likelihood(subject)(vectors), compute_python_likelihood(model, subject, vectors), rtol=1e-9)
    for _ in range(3):  # A repeated call takes a fast path.
        predicted = model.predict(subject, vectors[:1], 0)["p_choice"]
        assert_allclose(predicted, model.function(subject.trials, *vectors[0].tolist()), rtol=1e-9)


def shorten_subject(subject, count=30):
    fields = {name: values[:count] for name, values in subject.trials._asdict().items() if np.ndim(values)}
    fields["reward"] = fields["reward"] * np.where(np.arange(count) % 3, 1, np.linspace(0.1, 0.9, count))
    return replace(
        subject, trials=subject.trials._replace(**fields), rows=subject.rows[:count], scored=subject.scored[:, :count]
    )


def generate_block(rng, depth, statements):
    def generate_value():
        form = rng.choice(["{} + {}", "{} * {}", "max({}, {})", "np.minimum({}, {})", "{} if y > 0.4 else {}"])
        return f"np.sin(0.5 * ({form.format(*rng.choices(VALUES, k=2))}))"

    for _ in range(rng.randint(1, 3)):
        if depth and rng.random() < 0.6:
            condition = f"{generate_value()} > {rng.uniform(-0.2, 0.5):.7f}"
            for head in [f"if {condition}{rng.choice(['', ' and x < 1', ' or r > 0.5'])}:", "else:"][
                : rng.randint(1, 2)
            ]:
                yield head
                yield from (f"    {line}" for line in generate_block(rng, depth - 1, statements))
        else:
            yield rng.choice(statements).format(generate_value())


@pytest.mark.parametrize("seed", range(60))
def test_generated_loop_matches_python_without_verification(tmp_path, dataset, unverified, seed):
    rng = random.Random(seed)
    statements = STATEMENTS + UNMASKABLE_STATEMENTS * (seed % 3 == 0)
    model = build_model(tmp_path, dataset, [*generate_block(rng, 2, statements), *generate_block(rng, 1, statements)])
    model.loop.rejected |= {Path.NUMBA, *[Path.TRIAL_TAPES] * (seed % 4 == 0)}
    subject = shorten_subject(dataset.subjects[0])
    assert_matches_python(model, subject)

    draws = np.random.default_rng(seed).random((3, subject.n_trials))
    fields = {"choice": np.arange(2).repeat(subject.n_trials).reshape(2, -1), "reward": draws[:2]}
    vector = draw_vectors(model, 1)
    simulated = choose(model, subject, vector, "p_choice", Alternatives(fields, np.full(subject.n_trials, 2), draws[2]))
    chosen = model.function(subject.trials._replace(**simulated), *vector[0].tolist())
    assert (simulated["choice"] == (draws[2] < np.where(simulated["choice"], chosen, 1 - chosen))).all()


@pytest.mark.parametrize("statement", STATEMENTS[:-1])
def test_maskable_statement_runs_on_trial_tapes(tmp_path, dataset, statement):
    condition = "r > 0" if statement == "last = c" else "q[c] < x"
    model = build_model(tmp_path, dataset, [f"if {condition}:", "    " + statement.format("y")])
    assert_matches_python(model, dataset.subjects[0])
    assert not model.loop.rejected


@pytest.mark.parametrize("statement", UNMASKABLE_STATEMENTS)
def test_unmaskable_statement_ends_the_trace(tmp_path, dataset, unverified, caplog, statement):
    model = build_model(tmp_path, dataset, ["if q[c] < x:", f"    {statement}", "alias[c] += y * (r - alias[c])"])
    model.loop.rejected.add(Path.NUMBA)
    assert_matches_python(model, shorten_subject(dataset.subjects[0]))
    assert Path.SUBJECT_TAPE in model.loop.rejected and "(line " in caplog.text


@pytest.mark.parametrize("value", [
    "1 / (1 + math.exp(900 * x))", "min(1, math.log(max(x, 0.0)) ** 2)", "min(1, 1 / max(x, 0.0))",
    "1.0 * np.isnan(np.maximum(y, np.sqrt(x)))", "1.0 * np.isnan(np.minimum(0.5, np.sqrt(x)))", "max(y, np.sqrt(x))",
    "1.0 * np.isnan((q * [1, np.sqrt(x)]).max())", "0.3 * np.sum(q * x > 0)", "0.3 * sum([x > 0, y > 0.5])",
    "np.nan_to_num(np.sqrt(x))",
])  # fmt: skip
def test_exceptions_and_nan_match_python_on_tapes(tmp_path, dataset, unverified, value):
    model = build_model(tmp_path, dataset, [f"u = {value}"])
    vectors = draw_vectors(model, 40)
    subject = shorten_subject(dataset.subjects[0])
    assert_allclose(model.likelihood(subject)(vectors), compute_python_likelihood(model, subject, vectors), rtol=1e-9)
    assert not model.loop.rejected


@pytest.mark.parametrize(("name", "family", "data", "rejected_count"), [
    pytest.param("greedy.py", "GreedyInt", "choices.csv", 2, marks=pytest.mark.slow),
    pytest.param("halving.py", "Halving", "choices.csv", 2, marks=pytest.mark.slow),
    pytest.param("matching.py", "WithTry", "matching.csv", 3, marks=pytest.mark.slow),
    ("rules.py", "ByTable", "limit.csv", 0), ("hgf.py", "HGF", "hgf.csv", 0), ("probit.py", "Probit", "choices.csv", 0),
])  # fmt: skip
def test_case_matches_python_on_its_fastest_path(name, family, data, rejected_count):
    dataset = tw.read(CASES / data)
    model = load_case(name, family, dataset)
    subject = dataset.subjects[0]
    vectors = draw_vectors(model, 30)
    with np.errstate(all="ignore"):
        outputs = [
            np.atleast_2d(model.function(subject.trials, *row)) for row in model.variant.expand(vectors).T.tolist()
        ]
        assert_allclose(model.likelihood(subject)(vectors), [np.log(p[0]).sum() for p in outputs], rtol=1e-7)
    assert len(model.loop.rejected) == rejected_count


@pytest.mark.slow
def test_integer_lists_are_scored_and_simulated_as_floats(tmp_path):
    text = (CASES / "sarsa.py").read_text()
    (tmp_path / "floats.py").write_text(text.replace("[0, 0]", "[0.0, 0.0]"))
    options = {"model": "Sarsa", "settings": {"common_probability": 0.7}}
    truth = {"eta": 0.5, "beta": 5}
    plugins = CASES / "sarsa.py", tmp_path / "floats.py"
    scores = [tw.score(CASES / "stages.csv", truth, plugins=[plugin], **options) for plugin in plugins]
    runs = [tw.simulate("Sarsa", truth, subjects=2, plugins=[plugin], jobs=1) for plugin in plugins]
    assert scores[0].equals(scores[1]) and scores[0]["p_action1"].std() > 0.1
    assert runs[0].equals(runs[1])


def test_disagreement_outside_the_prior_draws_is_found_after_the_fit(dataset, caplog):
    @tw.loop_model("one-choice", tw.Parameter("x", mean=-9, sd=1), vetted=True)
    def Hidden(trials, x):
        p = np.zeros(len(trials.choice))
        for t in range(len(p)):
            # A tape gives NaN for a negative base, which the comparison then hides.
            shift = 0.5 if (-1.0) ** (2.0 * (x > -6.5)) > 0 else 0.0
            p[t] = 0.3 + shift / (1 + np.exp(-x))
        return p

    model = dataset.ready(Hidden[0], {})
    model.loop.rejected.add(Path.NUMBA)
    model.likelihood(dataset.subjects[0])
    assert model.loop.rejected == {Path.NUMBA}

    class FixedPointFitter(tw.Fitter):
        name = "fixed-point"

        def fit(self, model, subjects, seed):
            vector = np.array([[2.0]])
            evidence = {"subject": [subjects[0].id], "log_evidence": model.likelihood(subjects[0])(vector)}
            return tw.Fit(
                {
                    "evidence": evidence,
                    "parameters": parameter_rows(model, subjects[0], vector, np.full((1, 2, 1), 2.0)),
                }
            )

    fit = json.loads(fit_as_json(FixedPointFitter(), model, dataset.subjects[:1], 0))
    assert fit["tables"]["evidence"]["log_evidence"] == pytest.approx(
        [dataset.subjects[0].n_trials * np.log(0.3 + 0.5 / (1 + np.exp(-2)))]
    )
    assert "in Hidden: a faster path gave p_choice = 0.3 " in caplog.text


@pytest.mark.slow
def test_loop_that_ignores_missing_values_is_fitted_to_complete_data():
    results = tw.fit(CASES / "choices.csv", models=["Plain"], plugins=[CASES / "plain.py"], jobs=1)
    assert np.isfinite(results.models["score"]).all()


@pytest.mark.slow
def test_loop_with_a_scipy_ufunc_passes_check(cli):
    assert "survives_a_worker" not in cli("check", CASES / "probit.py").partition("FAIL")[2]


def test_invalid_simulated_runs_are_drawn_again_and_counted(caplog, monkeypatch):
    monkeypatch.setattr(subject_simulation, "_MAX_ATTEMPTS", 50)

    @tw.loop_model("one-choice", tw.Parameter("x", 0, 1))
    def Fragile(trials, x):
        p = np.full(len(trials.choice), 0.5)
        first = 0
        for t, choice in enumerate(trials.choice):
            if t == 0:
                first = choice
            elif first == 1 or x > 0.9:
                p[t] = np.nan
        return p

    table = tw.simulate(Fragile[0], {"x": 0.5}, subjects=40, trials=5, jobs=1)
    assert set(table.groupby("subject")["choice"].first().astype(int)) == {1}
    assert 15 < int(caplog.text.partition("Fragile gave NaN in ")[2].split()[0]) < 80
    with pytest.raises(tw.InputError, match=r"at x=0\.95: 50 runs were invalid.*trial 2"):
        tw.simulate(Fragile[0], {"x": 0.95}, subjects=1, trials=5, jobs=1)


def test_fixed_integer_power_of_a_negative_base_matches_python(dataset):
    @tw.loop_model("one-choice", tw.Parameter("x", 0, 1), tw.Parameter("power", 1, 3))
    def Powers(trials, x, power):
        return np.full(len(trials.choice), 0.1 + 0.8 * (x - 1) ** power)

    model = dataset.ready(Powers[0], {"fixed": "power=2"}).for_few_runs()
    subject = dataset.subjects[0]
    assert_allclose(model.likelihood(subject)(np.array([[0.5]])), subject.n_trials * np.log(0.3))
