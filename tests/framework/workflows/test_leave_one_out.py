"""`to_arviz` gives each subject's evidence under every draw of the group's values."""

import arviz
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit, logsumexp

import trialwise as tw


@pytest.mark.slow
def test_log_likelihood_matches_quadrature_and_ranks_models():
    truth = pd.DataFrame({"subject": range(10), "bias": np.linspace(-0.5, 1.5, 10), "perseveration": 1.0})
    names = ["Bias:bias", "Bias:bias+perseveration"]
    data = tw.simulate(names[1], truth, trials=60)
    results = tw.fit(data, models=names, settings={"random_responders": False}, jobs=1)
    tw.sample(results, models=names, settings={"ess": 100, "max_draws": 200}, jobs=1)
    trees = {name: results.to_arviz(name) for name in names}

    posterior = trees[names[0]].posterior
    actual = trees[names[0]].log_likelihood["log_evidence"]
    counts = (data["choice"] == "1").groupby(data["subject"]).sum()[actual["subject"].values].to_numpy()[:, None]
    nodes, weights = np.polynomial.hermite_e.hermegauss(100)
    biases = (posterior["mean_bias"].values[0, :, None] + posterior["sd_bias"].values[0, :, None] * nodes)[:, None]
    expected = logsumexp(
        counts * log_expit(biases) + (60 - counts) * log_expit(-biases), b=weights / weights.sum(), axis=2
    )
    errors = actual.values[0] - expected
    assert_allclose(errors.mean(axis=0), 0, atol=0.05)
    assert errors.std() < 0.2

    assert arviz.loo(trees[names[0]]).elpd < actual.mean(["chain", "draw"]).sum()
    assert arviz.compare(trees).index[0] == names[1]
    assert "log_likelihood" not in results.to_arviz(names[0], log_likelihood=False).children
