"""The settings `fixed`, `ranges` and `parameter_priors` apply to every kind of model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import ROOT

ONE_CHOICE = ROOT / "tests/cases/loops/choices.csv"


class Coins(tw.Model):
    name = family = "Coins"
    task = "two-stage"
    vetted = True
    parameters = (tw.Parameter("first", 0, 1), tw.Parameter("second", 0, 1))

    def likelihood(self, subject):
        counts = [(np.sum(actions == 1), np.sum(actions == 0)) for actions in subject.trials[0:3:2]]
        return lambda vectors: np.log(vectors) @ np.array(counts)[:, 0] + np.log1p(-vectors) @ np.array(counts)[:, 1]

    def predict(self, subject, vectors, seed):
        return {
            f"p_{name}": np.where(getattr(subject.trials, name) == 1, value, 1 - value)
            for name, value in zip(("action1", "action2"), vectors[0], strict=True)
        }


@pytest.mark.parametrize(("model", "values"), [
    ("RW:eta+beta", {"eta": 0.3, "beta": 2.0}),
    ("MB:beta1+eta1", {"eta1": 0.3, "beta1": 2.0}),
    (Coins(), {"first": 0.3, "second": 0.6}),
], ids=["loop", "kernel", "class"])  # fmt: skip
def test_fixed_and_ranges_apply_in_fit_and_score(tmp_path, choices, model, values):
    data = ONE_CHOICE if model == "RW:eta+beta" else choices
    name = getattr(model, "name", model)
    fixed, free = values
    settings = {"fixed": f"{fixed}=0.3", "ranges": f"{free}=0.4:0.7"}
    results = tw.fit(data, models=[model], settings=settings, out=tmp_path / "out", jobs=1)
    rows = results.parameters.query("model == @name")
    assert set(rows["parameter"]) == {free} and rows[["lower", "upper"]].stack().between(0.4, 0.7).all()

    explicit = rows.pivot(index="subject", columns="parameter", values="estimate").reset_index().assign(**{fixed: 0.3})
    expected = tw.score(data, pd.DataFrame(explicit.to_dict()), model=model)
    assert_allclose(tw.score(data, results, model=name)["log_likelihood"], expected["log_likelihood"])

    all_fixed = {"fixed": ",".join(f"{key}={value}" for key, value in values.items())}
    evidence = tw.fit(data, models=[model], settings=all_fixed, jobs=1).models.set_index("model")["log_evidence"]
    assert evidence[name] == pytest.approx(tw.score(data, values, model=model)["log_likelihood"].sum())


def test_parameter_priors_set_the_prior_of_simulated_subjects():
    settings = {"parameter_priors": "beta=2:0.1"}
    table = tw.simulate("RW:eta+beta", subjects=100, trials=1, settings=settings, jobs=1)
    assert_allclose(np.log(table["true_beta"]).agg(["mean", "std"]), [2, 0.1], atol=0.03)


@pytest.mark.parametrize(("key", "value", "expected_message"), [
    ("fixed", "etta=0.3", "no selected model has a free parameter 'etta'"),
    ("fixed", "eta=2", "needs a value from 0 to 1"),
    ("fixed", "eta", "write each entry like"),
    ("ranges", "eta=0.5:0.2", "needs increasing bounds"),
    ("parameter_priors", "eta=0:0", "a positive SD"),
])  # fmt: skip
def test_invalid_constraint_raises_input_error(key, value, expected_message):
    with pytest.raises(tw.InputError, match=expected_message):
        tw.fit(ONE_CHOICE, models=["RW:eta+beta"], settings={key: value}, jobs=1)
