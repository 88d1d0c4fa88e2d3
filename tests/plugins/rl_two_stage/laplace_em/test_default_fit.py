"""The default fit against quadrature, a slow EM and simulated effects."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.special import expit, logsumexp

import literal
import trialwise as tw
from helpers import STICKY, model
from trialwise.extend import to_natural

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(120)
HYBRID = "Daw:beta1+eta1+lambda+w+k1"


class Weak(tw.Model):
    """One likelihood for each subject, of a share that a few noisy looks barely pin down. Its posterior is skewed."""

    name = family = "Weak"
    task = "two-stage"
    parameters = (tw.Parameter("share", 0, 1),)
    vetted = True

    def __init__(self, seen):
        self.seen = seen

    def log_likelihood(self, index, share):
        return -0.5 * ((share - self.seen[index]) / 0.2) ** 2

    def likelihood(self, subject):
        return lambda vectors: self.log_likelihood(int(subject.id), vectors[:, 0])

    def predict(self, subject, vectors, seed): ...

    def compute_log_joint(self, means, sd):
        shares = expit(means[:, None] + sd * NODES)
        return self.log_likelihood(np.arange(len(means))[:, None], shares) + np.log(WEIGHTS / WEIGHTS.sum())


def fit_weak_study(choices, sd, n=200, **settings):
    rng = np.random.default_rng(5)
    group = np.arange(n) % 2 - 0.5
    weak = Weak(expit(0.8 + group + sd * rng.standard_normal(n)) + (0.2 if sd else 0.15) * rng.standard_normal(n))
    data = pd.concat([choices[:20].assign(subject=str(index)) for index in range(n)])
    settings |= {
        "covariates": "group",
        "common_probability": 0.7,
        "check_transitions": False,
        "random_responders": False,
    }
    people = pd.DataFrame({"subject": range(n), "group": group})
    results = tw.fit(data, models=[weak], subjects_table=people, settings=settings, jobs=1)
    cost = lambda x: -logsumexp(weak.compute_log_joint(x[0] + x[1] * group, x[2]), axis=1).sum()  # noqa: E731
    return results, cost, optimize.minimize(cost, [0, 0, 1]), weak


def compute_posterior_cost(cost, x):
    """Add the weak priors, as a density over ln SD, to `cost` of the mean, the effect and the SD."""
    return cost(x) + (x[0] ** 2 + (x[1] / 2) ** 2 + x[2] ** 2) / 8 - np.log(x[2])


def find_posterior_mode(cost):
    bounds = [(None, None), (None, None), (0.02, None)]
    return optimize.minimize(partial(compute_posterior_cost, cost), [0, 0, 1], bounds=bounds).x


@pytest.mark.parametrize("sd", [1.5, 0])
def test_mode_and_errors_match_quadrature(choices, sd):
    import numdifftools

    results, cost, _, _ = fit_weak_study(choices, sd)
    row = results.models.iloc[0]
    group = results.group.iloc[0]
    effect = results.effects.iloc[0]
    mode = find_posterior_mode(cost)
    assert row["converged"]
    assert row["log_evidence"] == pytest.approx(-cost(mode), abs=3 * row["log_evidence_se"])
    assert row["log_evidence_se"] < 0.6
    assert_allclose([group["mean"], effect["estimate"], group["sd"]], mode, atol=0.08)
    hessian = numdifftools.Hessian(partial(compute_posterior_cost, cost), step=0.01)(mode)
    assert_allclose([group["se"], effect["se"]], np.sqrt(np.diag(np.linalg.inv(hessian)))[:2], rtol=0.1)
    assert (group["problems"] == "individual differences are not established") == (sd == 0)


def test_laplace_em_understates_a_weakly_identified_sd(choices):
    results, _, best, _ = fit_weak_study(choices, 1.5, refine=False)
    assert results.models["log_evidence"][0] < -best.fun - 1
    assert results.group["sd"][0] < 0.85 * abs(best.x[2])


def test_estimates_are_posterior_medians(choices):
    results, _, best, weak = fit_weak_study(choices, 1.5)
    means = best.x[0] + best.x[1] * (np.arange(200) % 2 - 0.5)
    z = np.linspace(-6, 6, 2001)
    shares = expit(means[:, None] + abs(best.x[2]) * z)
    density = np.exp(weak.log_likelihood(np.arange(200)[:, None], shares) - z**2 / 2)
    for column, level in (("lower", 0.025), ("estimate", 0.5), ("upper", 0.975)):
        below = (density * (shares < results.parameters[column].to_numpy()[:, None])).sum(axis=1) / density.sum(axis=1)
        assert below.mean() == pytest.approx(level, abs=0.01)
        assert below.std() < 0.03


@pytest.mark.long
@pytest.mark.parametrize(("name", "known"), [
    ("Daw:beta1+beta2+eta1+alpha1+lambda+w+k1", -30513.5),
    ("Daw:beta1+beta2+eta1+alpha1+w+k1", -30833.5),
])  # fmt: skip
def test_a_slow_em_gains_little_on_a_real_study(reference, name, known):
    columns = {"subject": "subject_id", "action1": "choice_1", "action2": "choice_2"}
    data = tw.read(reference / "data/two_stage/nussenbaum2020.csv", columns=columns)
    agent = model(name, "two-stage")
    results = tw.fit(data, models=[name], settings={"random_responders": False})
    assert results.models["log_evidence"][0] > known - 3
    of_real = partial(to_natural, agent.parameters)
    likelihoods = [lambda x, f=agent.likelihood(subject): f(of_real(x)) for subject in data.subjects]  # noqa: B008
    estimates = results.parameters["estimate"].to_numpy().reshape(len(likelihoods), -1)
    starts = np.column_stack([p.real(values) for p, values in zip(agent.parameters, estimates.T, strict=True)])
    assert literal.compute_em_gain(likelihoods, starts, *results.group[["mean", "sd"]].to_numpy().T, draws=3000) < 1


def fit_simulated_study(seed, n):
    agent = model(HYBRID, "two-stage")
    group = np.arange(n) % 2
    z = np.random.default_rng(seed).standard_normal((n, 5))
    points = [0.83, -0.64, 0.68, -0.43, 0.71] + z * [0.69, 1.28, 1.31, 1.33, 0.71] + np.outer(group - 0.5, np.eye(5)[3])
    truth = pd.DataFrame(to_natural(agent.parameters, points), columns=[p.name for p in agent.parameters])
    people = truth.assign(subject=range(n), group=group)
    settings = {"initial_value": 0, "common_probability": 0.7}
    data = tw.simulate(HYBRID, people, trials=200, settings=settings, seed=seed)
    settings |= {"covariates": "group"}
    results = tw.fit(data, models=[HYBRID], subjects_table=people[["subject", "group"]], settings=settings, jobs=1)
    return results.effects.assign(true=np.eye(5)[3]), results.parameters.assign(true=truth.to_numpy().ravel())


def compute_coverage(table):
    return table["true"].between(table["lower"], table["upper"]).mean()


@pytest.mark.slow
def test_intervals_cover_in_small_studies():
    effects, parameters = map(pd.concat, zip(*(fit_simulated_study(seed, 10) for seed in range(24)), strict=True))
    assert 0.92 < compute_coverage(effects) < 1
    assert 0.92 < compute_coverage(parameters) < 0.98


@pytest.mark.long
def test_group_difference_in_w_is_unbiased():
    effects = pd.concat([fit_simulated_study(seed, 300)[0] for seed in range(8)])
    w_effects = effects[effects["parameter"] == "w"]
    assert w_effects["estimate"].mean() == pytest.approx(1, abs=2.5 * w_effects["se"].mean() / np.sqrt(len(w_effects)))
    assert compute_coverage(effects) >= 0.9


@pytest.mark.slow
def test_trailing_models_are_screened_and_flagged(choices):
    results = tw.fit(choices, models=["MB", "MF"], jobs=1)
    screened = set(results.problems.query("kind.str.contains('fewer draws')")["model"])
    leaders = {*results.models["model"][:8], *results.models.drop_duplicates("family")["model"]}
    assert len(screened) > 20
    assert not screened & leaders
    names = sorted(screened)[::4]
    rough = results.models.set_index("model").loc[names]
    full = tw.fit(choices, models=names).models.set_index("model")
    z = (rough["log_evidence"] - full["log_evidence"]) / np.hypot(rough["log_evidence_se"], full["log_evidence_se"])
    assert z.abs().max() < 3
    assert (rough["log_evidence_se"] > full["log_evidence_se"][names]).all()


@pytest.mark.slow
def test_a_screened_model_stays_in_its_directory_when_its_plugin_is_absent(choices, bias):
    before = tw.fit(choices, "run", models=["Bias", "MB", "MF"], plugins=[bias], jobs=1).models.set_index("model")
    after = tw.fit(choices, "run", models=["H:beta1+eta1", STICKY], jobs=1).models.set_index("model")
    plugin_models = ["Bias:bias", "Bias:bias+bias2"]
    assert after.loc[plugin_models, "score"].tolist() == before.loc[plugin_models, "score"].tolist()
