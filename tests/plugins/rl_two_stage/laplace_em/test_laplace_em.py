"""The paper's Laplace-EM against closed forms, quadrature, plain EM and the paper's optimiser."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, logsumexp

import trialwise as tw
from helpers import model
from trialwise.core.parameters import to_natural
from trialwise.inference import Design, GroupPrior
from trialwise_rl_two_stage.laplace_em import laplace_uncertainty, modes
from trialwise_rl_two_stage.laplace_em.em import EM

PAPER = {"refine": False}
SAMPLE = [
    "MB:beta1+eta1+k1",
    "MF:beta1+beta2+eta1+lambda",
    "MB-MF:beta1+beta2+eta1+lambda+w+k1",
    "H:beta1+eta1+k2+interrupt",
    "H-MB:beta1+eta1+k1+phi",
    "H-MF:beta1+eta1+lambda+k1+k2",
]


def build_design(parameters, rows, full=False):
    """Each parameter has every column of these rows, of which the first is the intercept."""
    size = len(parameters)
    terms = np.arange(rows.shape[1]).repeat(len(parameters))
    matrix = np.array([np.kron(row, np.eye(size)) for row in rows])
    blocks = np.arange(size) * (not full)
    owners = np.tile(np.arange(size), rows.shape[1])
    return Design(matrix, parameters, ("",) * size, blocks, owners, tuple("x" * n for n in terms), np.eye(len(terms)))


def run_gaussian_em(centres, noises, design, full):
    likelihoods = [
        lambda v, c=centre, n=noise: stats.multivariate_normal(c, n).logpdf(v).reshape(-1)
        for centre, noise in zip(centres, noises, strict=True)
    ]
    parameters = [tw.Parameter("a"), tw.Parameter("b")]
    return EM(parameters, likelihoods, bobyqa=False).run(build_design(parameters, design, full), 500)


@pytest.mark.slow
@pytest.mark.parametrize("full", [False, True])
def test_with_gaussian_likelihoods_em_finds_the_maximum_marginal_likelihood(full):
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(30), rng.standard_normal(30)]
    noises = [np.array([[1, -0.4], [-0.4, 1]]) * scale for scale in rng.uniform(0.1, 1, 30)]
    truth = design @ [[1, -1], [0.5, 0]] + rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 0.8]], 30)
    centres = [rng.multivariate_normal(mean, noise) for mean, noise in zip(truth, noises, strict=True)]

    def compute_cost(x):
        root = np.array([[x[4], 0], [x[6] * full, x[5]]])
        parts = zip(design @ x[:4].reshape(2, 2), noises, centres, strict=True)
        return -sum(stats.multivariate_normal(mean, root @ root.T + noise).logpdf(c) for mean, noise, c in parts)

    best = optimize.minimize(compute_cost, [0, 0, 0, 0, 1, 1, 0])
    result = run_gaussian_em(centres, noises, design, full)
    laplace = result.laplace_evidence
    assert_allclose(result.prior.effects.ravel(), best.x[:4], atol=0.01)
    assert laplace.sum() == pytest.approx(-best.fun, abs=0.01)


@pytest.mark.parametrize("noise", [1e-8, 1.0])
def test_the_error_of_a_correlation_has_its_closed_form(noise):
    """With equal noise, it is that of the noisy values' covariance, by the delta method on Wishart moments."""
    n = 50
    rho = 0.6
    sds = np.array([2.0, 0.5])
    covariance = np.array([[1, rho], [rho, 1]]) * np.outer(sds, sds)
    prior = GroupPrior(np.tile(np.eye(2), (n, 1, 1)), np.zeros(2), np.linalg.cholesky(covariance))
    design = build_design([tw.Parameter("a"), tw.Parameter("b")], np.ones((n, 1)), full=True)
    whitened = np.linalg.inv(np.eye(2) + prior.root.T / (noise * sds**2) @ prior.root)
    actual = np.concatenate(laplace_uncertainty.estimate_correlations(design, prior, np.array([whitened] * n))[:2])
    v = 1 + noise
    variance = v**2 + rho**2 - 4 * rho**2 * v + rho**2 * (v**2 + rho**2)
    assert_allclose(actual, [rho, np.sqrt(variance / n)], rtol=1e-6)


@pytest.mark.slow
def test_the_accelerated_m_step_ends_where_plain_em_does(choices):
    agent = model("MB:beta1+eta1+k1", "two-stage")
    results = tw.fit(choices, models=[agent.name], settings=PAPER)
    em = EM(agent.parameters, [agent.likelihood(s) for s in tw.read(choices).subjects], bobyqa=False)
    prior = em.build_default_prior(build_design(agent.parameters, np.ones((4, 1))))
    subject_modes = em.solve_modes(prior).modes
    for _ in range(2000):
        gaussians = subject_modes.run_newton(prior, 1e-7)
        variances = np.einsum("nii->ni", gaussians.covariances) * np.diag(prior.covariance)
        sds = np.sqrt(np.maximum(subject_modes.points.var(axis=0) + variances.mean(axis=0), 1e-4))
        prior = type(prior)(prior.design, subject_modes.points.mean(axis=0), np.diag(sds))
    assert_allclose(results.group["mean"], prior.effects, atol=0.02)
    assert_allclose(results.group["sd"], np.diag(prior.root), atol=0.03)


@pytest.mark.slow
def test_evidence_and_intervals_match_quadrature(hbayesdm, monkeypatch):
    agent = model("MB:beta1+eta1", "two-stage")
    monkeypatch.setattr(
        laplace_uncertainty, "widen_intervals", lambda quantiles, *_: quantiles[:, ::2]
    )  # Take the prior as known.
    results = tw.fit(hbayesdm, models=[agent.name], settings=PAPER)
    z = np.linspace(-7, 7, 351)
    (mean_beta, mean_eta) = results.group["mean"]
    (sd_beta, sd_eta) = results.group["sd"]
    beta, eta = np.meshgrid(np.exp(mean_beta + sd_beta * z), expit(mean_eta + sd_eta * z), indexing="ij")
    log_prior = np.add.outer(*[stats.norm.logpdf(z) + np.log(z[1] - z[0])] * 2)
    for subject, row in zip(hbayesdm.subjects, results.evidence.itertuples(), strict=True):
        joint = agent.likelihood(subject)(np.c_[beta.ravel(), eta.ravel()]).reshape(beta.shape) + log_prior
        assert row.log_evidence_se < 0.1
        assert row.log_evidence == pytest.approx(logsumexp(joint), abs=4 * row.log_evidence_se)
        row_of_beta = results.parameters.query("subject == @subject.id and parameter == 'beta1'").iloc[0]
        marginal = np.exp(joint - logsumexp(joint)).sum(axis=1)
        levels = np.interp([row_of_beta["lower"], row_of_beta["upper"]], beta[:, 0], marginal.cumsum() - marginal / 2)
        assert_allclose(levels, [0.025, 0.975], atol=0.02)
    penalty = 0.5 * 4 * np.log(2 * 2190)
    assert results.models["score"][0] == pytest.approx(results.evidence["log_evidence"].sum() - penalty)


@pytest.mark.long
@pytest.mark.skipif(sys.version_info >= (3, 15), reason="nlopt has no wheel for it")
def test_newton_and_bobyqa_agree(hbayesdm):
    newton, bobyqa = (
        tw.fit(hbayesdm, models=SAMPLE, settings=PAPER | {"optimizer": name}) for name in ("newton", "bobyqa")
    )
    assert newton.models["model"].tolist() == bobyqa.models["model"].tolist()
    assert_allclose(newton.models["log_evidence"], bobyqa.models["log_evidence"], rtol=0, atol=0.3)
    assert_allclose(newton.models["laplace_log_evidence"], bobyqa.models["laplace_log_evidence"], rtol=0, atol=1)
    assert_allclose(newton.group["sd"], bobyqa.group["sd"], atol=0.15)


def test_bobyqa_rescues_the_subjects_that_newton_leaves_short(choices, monkeypatch):
    agent = model("MB:beta1+eta1", "two-stage")
    em = EM(agent.parameters, [agent.likelihood(s) for s in tw.read(choices).subjects], bobyqa=False)
    prior = em.build_default_prior(build_design(agent.parameters, np.ones((4, 1))))
    expected = em.solve_modes(prior).modes.points
    monkeypatch.setattr(modes, "_MAX_STEPS", 0)
    rescued = em.solve_modes(prior).modes
    assert rescued.converged.all()
    assert_allclose(rescued.points, expected, atol=0.1)


def test_parameters_that_cannot_matter_are_marked(choices):
    results = tw.fit(choices, models=["H:beta1+beta2+eta1+phi", "H:beta1+beta2+eta1+phi+interrupt"], jobs=1)
    inert = results.group[results.group["problems"] == "no effect"]
    assert inert[["model", "parameter"]].to_numpy().tolist() == [
        ["H:beta1+beta2+eta1+phi", p] for p in ("beta2", "phi")
    ]
    assert np.isfinite(results.models["score"]).all()


@pytest.mark.long
def test_no_subject_of_a_real_study_has_a_far_higher_mode_out_in_the_tails(reference):
    """Several here are best described by a tiny learning rate and a huge beta, which Newton's method never reaches."""
    columns = {"subject": "subject_id", "action1": "choice_1", "action2": "choice_2"}
    data = tw.read(reference / "data/two_stage/nussenbaum2020.csv", columns=columns)
    agent = model("H-MF:beta1+eta1+lambda+phi", "two-stage")
    results = tw.fit(data, models=[agent.name], settings=PAPER, jobs=1)
    mean = results.group["mean"].to_numpy()
    sd = results.group["sd"].to_numpy()
    z = stats.qmc.Sobol(4, seed=0).random(2**15) * 10 - 5
    scattered = to_natural(agent.parameters, mean + sd * z)
    for subject, estimate in zip(data.subjects, results.parameters["estimate"].to_numpy().reshape(-1, 4), strict=True):
        mode = (np.array([p.real(value) for p, value in zip(agent.parameters, estimate, strict=True)]) - mean) / sd
        likelihood = agent.likelihood(subject)
        highest = (likelihood(scattered) - (z**2).sum(axis=1) / 2).max()
        assert highest < likelihood(estimate[None])[0] - mode @ mode / 2 + 1, subject.id


def test_a_nearly_flat_mode_does_not_throw_the_prior_off():
    """The curvature of one likelihood almost cancels the prior's, but only close to the mode."""
    prior = GroupPrior(np.ones((1, 1, 1)), np.zeros(1), np.eye(1))
    grid = np.linspace(-6, 6, 2001)

    def likelihood(vectors):
        return 0.4999 * np.minimum(vectors[:, 0] ** 2, 1)

    result = EM([tw.Parameter("a")], [likelihood], bobyqa=False).solve_modes(prior)
    assert result.approximations.covariances.item() > 1000
    exact = np.average(grid**2, weights=np.exp(likelihood(grid[:, None]) - grid**2 / 2))
    assert result.covariances.item() == pytest.approx(exact, rel=0.15)
