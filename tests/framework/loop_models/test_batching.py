"""The traced likelihood of a loop equals that of the plain Python loop."""

import math
import random
import runpy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import loops
import trialwise as tw
from helpers import ROOT
from trialwise.extend import default_prior
from trialwise.loop_models.runner import Path

HEAD = """
import math
import numpy as np
from scipy import special
import trialwise as tw

@tw.loop_model("two-stage", tw.Parameter("x"), tw.Parameter("y", 0, 1), log=True)
def Made(trials, x, y):
    out, q, u, v = np.zeros((2, len(trials.state))), np.full(3, 0.3), 0.2, y
    for t in range(out.shape[1]):
        a, r = trials.action1[t], trials.reward[t]
"""


@pytest.fixture(scope="module")
def short_dataset(choices):
    return tw.read(choices[:25], settings={"common_probability": 0.7})


def build_loop_model(tmp_path, body):
    lines = "".join(f"        {line}\n" for line in body)
    (tmp_path / "made.py").write_text(f"{HEAD}{lines}    return out[0], out[1]\n")
    return runpy.run_path(str(tmp_path / "made.py"), run_name="trialwise_plugin_made")["Made"][0]


def assert_batches(model, dataset, batched=True):
    model = dataset.ready(model, {})
    subject = dataset.subjects[0]
    vectors = default_prior(model.parameters)(np.random.default_rng(0).standard_normal((70, len(model.parameters))))
    with np.errstate(all="ignore"):
        values = np.stack(
            [model.function(subject.trials, *row) for row in model.variant.expand(vectors).T[:, model.order]], -1
        )
    values = values.reshape(*subject.scored.shape, -1) if len(values) != 3 else values[:2]
    expected = values[subject.scored].sum(axis=0) if model.returns_logs else subject.log_likelihood(values)
    assert_allclose(model.for_few_runs().likelihood(subject)(vectors), expected, rtol=1e-11, atol=1e-9)
    assert (Path.SUBJECT_TAPE not in model.loop.rejected) == batched


@pytest.mark.parametrize("family", loops.STYLES, ids=lambda family: family[0].name)
def test_traced_likelihood_matches_python_loop(family, choices, key_presses):
    with_misses = choices.assign(reward=choices["reward"].where(choices.index % 9 > 0))
    assert_batches(family[0], tw.read(with_misses if family[0].task == "two-stage" else key_presses))


def test_traced_likelihood_matches_python_for_each_example_variant(short_dataset):
    for model in runpy.run_path(str(ROOT / "examples/daw_hybrid.py"), run_name="trialwise_plugin_daw")["Hybrid"]:
        assert_batches(model, short_dataset)


@pytest.mark.parametrize("value", [
    "np.log1p(y * 10.0**-t) * 10.0**t", "math.expm1(x / 4**t) * 4**t", "np.tanh(x / 3**t) * 3**t", "math.log(y, 2)",
    "special.ndtr(x)", "math.lgamma(y) + math.erf(x) + np.sin(x) * np.cos(y) + np.floor(x)", "special.logit(y)",
    "np.logaddexp(x, y) + special.logsumexp(x * np.arange(3))", "special.softmax(q * [x, y, 1])[a] + special.expit(x)",
    "y**x + 2**x + x**3 + x**-2 + 0.0**y", "np.clip(x, -y, 1) + np.sign(x) + int(x > y) + float(x == y)",
    "np.where(q + [x, y, 0] > 0.5, x, q).mean()", "(q * x).min() + np.abs(q - x).max() + max([x, y, r])",
    "np.log(np.exp(-700 * y) * 1e-10)", "np.exp(1000 * x)", "np.log(y * 0)", "np.sqrt(x)", "x and y or 3",
    "q @ np.outer(q * y, q + x) @ q", "np.cumsum(np.append(q, x))[-1] + np.prod(q + y)",
])  # fmt: skip
def test_function_override_matches_original(tmp_path, short_dataset, value):
    assert_batches(build_loop_model(tmp_path, [f"out[0, t] = {value}"]), short_dataset)


@pytest.mark.parametrize("seed", range(40))
def test_traced_likelihood_matches_python_for_random_programs(tmp_path, short_dataset, seed):
    rng = random.Random(seed)
    targets = ["u", "v", "q[a]", "q[2]", "q[1 - a]"]

    def generate_expression(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice([*targets, "x", "y", "r", "0.37", "1", "q.sum() / 3", "q.max()"])
        forms = ["({} + {})", "({} - {})", "({} * {})", "max({}, {})", "min({}, {})", "abs({})", "-{}", "np.cos({})"]
        forms += ["({} / (1 + abs({})))", "({} if " + generate_condition(0) + " else {})", "(2 * {} - 1)"]
        return rng.choice(forms).format(generate_expression(depth - 1), generate_expression(depth - 1))

    def generate_condition(depth):
        simple = f"{generate_expression(depth)} {rng.choice(['<', '>', '<=', '>='])} {rng.uniform(-0.5, 1):.7f}"
        return rng.choice([simple, simple, f"not {simple}", f"{simple} and y > 0.4", f"r or {simple}"])

    def generate_block(depth):
        for _ in range(rng.randint(1, 3)):
            if depth and rng.random() < 0.6:
                for head in [f"if {generate_condition(1)}:", f"elif {generate_condition(1)}:", "else:"][
                    : rng.randint(1, 3)
                ]:
                    yield from [head, *(f"    {line}" for line in generate_block(depth - 1))]
            else:
                store = rng.choice(
                    [f"{rng.choice(targets)} = 0.8 * ", f"{rng.choice(targets)} += 0.1 * ", "q *= 0.9 * ", "q[:2] = "]
                )
                yield f"{store}np.sin(0.5 * {generate_expression(2)})"

    assert_batches(
        build_loop_model(
            tmp_path, [*generate_block(2), *generate_block(2), "out[0, t], out[1, t] = u + q[a], v - q[2]"]
        ),
        short_dataset,
    )


@pytest.mark.parametrize(("body", "expected_message"), [
    (["q[a] += y", "out[0, t] = q[np.argmax(q)]"], "line 13, in Made"),
    (["while v < 2:", "    v += 1", "out[0, t] = v"], "line 12, in Made: a parameter decides how long"),
    (["out[0, t] = x", "if x > t:", "    break"], "line 13, in Made: a parameter decides whether to leave"),
    (["seen = []", "if x > 0:", "    seen.append(1)", "out[0, t] = len(seen)"], "line 14, in Made: append"),
    (["row = out[0] if x > 0 else out[1]", "row[t] = y"], "line 13, in Made: a container is changed"),
])  # fmt: skip
def test_untraceable_loop_falls_back_and_logs_reason(tmp_path, short_dataset, caplog, body, expected_message):
    assert_batches(build_loop_model(tmp_path, body), short_dataset, batched=False)
    assert expected_message in caplog.text


def test_out_of_range_probability_error_names_trial_and_subject(choices):
    @tw.loop_model("two-stage", tw.Parameter("x", 0, 1), vetted=True)
    def Dense(trials, x):
        p = np.full(len(trials.state), 0.5)
        p[6] = 1.2 * x
        return p, p

    results = tw.fit(choices, models=[Dense, "MB:beta1+eta1"], jobs=1)
    assert "on trial 7 of subject 1, at x=" in results.failed["problems"].item()


def test_density_above_one_is_fitted_with_log_true(choices):
    seen = 0.1 * np.random.default_rng(0).standard_normal(150)

    @tw.loop_model("two-stage", tw.Parameter("sigma", lower=0), log=True, vetted=True)
    def Gaussian(trials, sigma):
        return -0.5 * (seen / sigma) ** 2 - math.log(sigma), np.zeros(150)

    assert_allclose(
        tw.fit(choices, models=[Gaussian], jobs=1).parameters["estimate"], np.mean(seen**2) ** 0.5, rtol=0.02
    )


def test_evidence_matches_quadrature_with_zero_likelihood_near_mode(choices):
    @tw.loop_model("two-stage", tw.Parameter("x", sd=1), vetted=True)
    def Cliff(trials, x):
        p = np.ones(len(trials.state))
        mode = len(trials.state) / 50
        p[0] = np.exp(-8 * (x - mode) ** 2) if x < mode + 0.02 else 0
        return p, np.ones(len(p))

    lengths = np.arange(20, 140, 10)
    z = special.ndtri((np.arange(20_000) + 0.5) / 20_000)

    def compute_negative_log_evidence(prior):
        x = prior[0] + prior[1] * z - lengths[:, None] / 50
        return -np.log(np.mean(np.exp(-8 * x**2) * (x < 0.02), axis=1)).sum()

    data = pd.concat(choices[:length].assign(subject=length) for length in lengths)
    results = tw.fit(data, models=[Cliff], settings={"random_responders": False}, jobs=1)

    def compute_negative_log_posterior(prior):
        """In ln SD. Integrating out the mean adds about one more power of the SD."""
        return compute_negative_log_evidence(prior) + prior @ prior / 2 - 2 * np.log(prior[1])

    best = optimize.minimize(compute_negative_log_posterior, [1.5, 1], method="Nelder-Mead")
    expected = -compute_negative_log_evidence(best.x)
    assert results.models["log_evidence"][0] == pytest.approx(expected, abs=3 * results.models["log_evidence_se"][0])
    assert_allclose(results.group.loc[0, ["mean", "sd"]].tolist(), best.x, atol=0.03)
