"""The refined search against quadrature, and its agreement between seeds."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import trialwise as tw
from helpers import model

TRUTH = {"alpha": 3, "tau": 60}
QUICK = {"refine": False, "draws": 64}


@pytest.mark.slow
def test_refined_evidence_and_intervals_match_quadrature(key_presses):
    dataset = tw.read(key_presses, keep={"subject": 1, "session": 1})
    results = tw.fit(dataset, models=["Trigram"])
    alpha, tau = np.meshgrid(np.linspace(0.025, 49.975, 1000), 2000 ** ((np.arange(400) + 0.5) / 400), indexing="ij")
    grid = (
        model("Trigram", "serial-rt")
        .likelihood(dataset.subjects[0])(np.c_[alpha.ravel(), tau.ravel()])
        .reshape(alpha.shape)
    )
    best = results.models.iloc[0]
    assert best["log_evidence"] == pytest.approx(logsumexp(grid) - np.log(grid.size), abs=4 * best["log_evidence_se"])
    assert best["score"] == pytest.approx(best["log_evidence"] - 7 * np.log(results.units["n_train"][0]))
    marginal = np.exp(grid - logsumexp(grid)).sum(axis=1).cumsum()
    levels = np.interp(
        results.parameters.loc[0, ["lower", "estimate", "upper"]].tolist(), alpha[:, 0] + 0.025, marginal
    )
    assert_allclose(levels, [0.025, 0.5, 0.975], atol=0.04)


def test_unidentified_parameter_has_wide_interval():
    noise = tw.simulate("Trigram", TRUTH, subjects=1, trials=850, settings={"b_surprisal": 0})
    parameters = tw.fit(noise, models=["HCRP"]).parameters.set_index("parameter")
    assert np.log(parameters["upper"] / parameters["lower"])["tau3"] > 0.8 * np.log(2000)


@pytest.mark.long
def test_two_seeds_agree_on_participant_101(p101):
    first, second = (tw.fit(p101, models=["HCRP"], seed=seed) for seed in (1, 2))
    assert first.parameters["estimate"].between(second.parameters["lower"], second.parameters["upper"]).mean() > 0.85
    error = np.hypot(first.models["log_evidence_se"][0], second.models["log_evidence_se"][0])
    assert error < 0.3
    assert first.models["log_evidence"][0] == pytest.approx(second.models["log_evidence"][0], abs=3 * error)


def test_score_raises_input_error_for_parameters_of_extra_levels(key_presses):
    fitted = tw.fit(key_presses, models=["HCRP"], settings=QUICK | {"levels": 5})
    with pytest.raises(tw.InputError, match="no parameter alpha4"):
        tw.score(key_presses, pd.DataFrame(fitted.parameters.to_dict()))
