"""The default fit on populations that break a plain Gaussian prior, and its marginal likelihood."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import literal
import trialwise as tw
from helpers import model
from trialwise_rl_two_stage.laplace_em.fitter import LaplaceEM

PLANNER = "MB:beta1+eta1"
SETTINGS = {"common_probability": 0.7}


def simulate_groups(seed, sizes=(30, 30), n_random=0, sd_ratio=1.0):
    """Return trials and a subjects table. The last `n_random` patients choose at random."""
    is_patient = np.repeat([False, True], sizes)
    z = np.random.default_rng(seed).standard_normal((2, len(is_patient))) * np.where(is_patient, sd_ratio, 1)
    people = pd.DataFrame({"subject": range(len(is_patient)), "group": np.where(is_patient, "patient", "control")})
    truth = people.assign(beta1=np.exp(1.4 + 0.4 * z[0]), eta1=expit(0.8 * z[1]))
    truth.loc[len(truth) - n_random :, "beta1"] = 0
    return tw.simulate(PLANNER, truth, trials=150, seed=seed), people


def fit_groups(data, people, **settings):
    options = {"subjects_table": people, "formula": "all ~ group", "jobs": 1}
    return tw.fit(data, models=[PLANNER], settings=SETTINGS | settings, **options)


@pytest.mark.slow
def test_random_responders_are_found_and_do_not_bias_the_group_effect():
    study = simulate_groups(0, n_random=8)
    results = fit_groups(*study)
    p_random = results.evidence.set_index("subject")["p_random"][[str(id) for id in range(60)]]
    assert p_random[52:].mean() > 0.8
    assert p_random[:52].mean() < 0.05
    assert results.random_responders["stratum"].tolist() == ["group=control", "group=patient"]
    assert results.random_responders["proportion"].tolist() == pytest.approx([1 / 40, 9 / 40], abs=0.05)
    log_betas = np.log(study[0].groupby("subject", sort=False)["true_beta1"].first().to_numpy()[:52])
    expected = log_betas[30:].mean() - log_betas[:30].mean()
    assert results.effects["estimate"][0] == pytest.approx(expected, abs=0.1)
    plain = fit_groups(*study, random_responders=False)
    assert plain.effects["estimate"][1] < results.effects["estimate"][1] - 0.3
    assert plain.models["log_marginal_likelihood"][0] < results.models["log_marginal_likelihood"][0] - 3
    posterior = tw.sample(results, settings={"max_draws": 200}, jobs=1)
    assert posterior.query("quantity == 'proportion'")["estimate"].tolist() == pytest.approx([1 / 40, 9 / 40], abs=0.05)


def test_clean_data_are_fitted_without_random_responders():
    results = fit_groups(*simulate_groups(1, sizes=(10, 10)))
    assert "random_responders" not in results.tables
    assert results.evidence["p_random"].eq(0).all()


@pytest.mark.slow
def test_effect_errors_allow_for_a_small_group_with_a_large_variance():
    effects = pd.concat(fit_groups(*simulate_groups(seed, (45, 15), sd_ratio=2.5)).effects for seed in range(4))
    # Without any noise from the trials, the standard error of the difference in ln beta1 is 0.265. Pooling gives 0.18.
    assert effects.query("parameter == 'beta1'")["se"].mean() > 0.24


@pytest.mark.slow
@pytest.mark.parametrize(("true_sd", "is_established"), [(0, False), (1.3, True)])
def test_ten_subjects_keep_their_sd_and_claim_differences_only_if_there_are_some(true_sd, is_established):
    groups = []
    for seed in range(7):
        eta = expit(true_sd * np.random.default_rng(seed).standard_normal(10))
        data = tw.simulate(PLANNER, pd.DataFrame({"subject": range(10), "beta1": 5, "eta1": eta}), seed=seed)
        groups.append(tw.fit(data, models=[PLANNER], settings=SETTINGS, jobs=1).group.iloc[1])
    group = pd.DataFrame(groups)
    assert (group["sd_lower"] > 0).tolist() == [is_established] * 7
    assert group["problems"].str.contains("not established").tolist() == [not is_established] * 7
    assert group["sd"].median() == pytest.approx(true_sd, abs=0.4)


@pytest.mark.slow
@pytest.mark.parametrize("n_subjects", [8, 40])
def test_marginal_likelihood_matches_quadrature(n_subjects):
    data = tw.read(simulate_groups(2, (n_subjects, 0))[0], settings=SETTINGS)
    row = tw.fit(data, models=[PLANNER], settings={"random_responders": False}, jobs=1).models.iloc[0]
    expected = literal.integrate_marginal_likelihood(model(PLANNER, "two-stage"), data.subjects)
    assert row["log_marginal_likelihood"] == pytest.approx(expected, abs=0.5)
    assert row["log_marginal_likelihood_se"] < 0.4


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_jobs():
    data = tw.read(simulate_groups(3, (70, 0))[0], settings=SETTINGS)
    first, second = (tw.fit(data, models=[PLANNER], jobs=jobs) for jobs in (1, 2))
    pd.testing.assert_frame_equal(first.parameters, second.parameters, check_exact=True)
    pd.testing.assert_frame_equal(first.models, second.models, check_exact=True)


def test_marginal_likelihood_is_stable_where_a_posterior_is_wider_than_the_prior(hbayesdm):
    """Such a subject's Gaussian surrogate has no curvature of its own, and must not rise without bound."""
    agent = model("MB:beta1+beta2+eta1+phi", "two-stage")
    values = [
        LaplaceEM().with_fewer_draws().fit(agent, hbayesdm.subjects, seed).log_marginal_likelihood for seed in range(8)
    ]
    assert np.ptp(values) < 2
