"""Simulating a study from its fit, and fitting it again."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import STICKY


@pytest.mark.slow
def test_recover_returns_parameters_and_models(cli, people):
    tw.fit(tw.simulate(STICKY, people[:12]), "run", models=[STICKY, "MF:beta1+eta1"], jobs=1)
    cli("recover", "run", "--out", "again", "--repeats", 2, "--jobs", 1)
    confusion = pd.read_csv("again/confusion.csv")
    recovery = pd.read_csv("again/recovery.csv")
    assert confusion["studies_won"].tolist() == [1, 0, 0, 1]
    assert (recovery.query("model == @STICKY and parameter != 'eta1'")["correlation"] > 0.7).all()
    assert "different recovery study" in cli("recover", "run", "--out", "again", "--seed", 1, status=2)
    assert "holds other files" in cli("recover", "run", "--out", "run", status=2)
    given = tw.recover("run", models=[STICKY], params=people, repeats=1)["estimates"]
    assert_allclose(given["true"], people[["beta1", "eta1", "k1"]][:12].to_numpy().ravel())
