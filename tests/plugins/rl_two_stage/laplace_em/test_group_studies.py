"""Families, covariates, intervals and awkward subjects under the hierarchical fit."""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from helpers import HABIT, PLANNER, RAT, STICKY


@pytest.mark.long
@pytest.mark.parametrize("truth", [HABIT, PLANNER])
def test_eight_rats_are_assigned_to_their_family(truth):
    rats = tw.simulate(*truth, subjects=8, trials=200, settings=RAT)
    rivals = ["MB", "H-MB", "H", "MF:beta1+eta1+*k1+phi", "*-MF:beta1+eta1+*k?+phi"]
    assert tw.fit(rats, models=rivals).models["family"][0] == truth[0].split(":")[0]


def test_covariates_and_correlations_are_found_and_paid_for(people):
    settings = {"covariates": "age,group", "covariance": "full", "random_responders": False}
    results = tw.fit(tw.simulate(STICKY, people, trials=400), models=[STICKY], subjects_table=people, settings=settings)
    effects = results.effects.set_index(["parameter", "covariate"])
    for key, expected in {("beta1", "age"): 0.04, ("k1", "group[T.patient]"): 0.6}.items():
        assert effects.loc[key, "estimate"] / effects.loc[key, "se"] > 3.43  # p < 0.001 on 74 degrees of freedom.
        assert effects.loc[key, "estimate"] == pytest.approx(expected, abs=2.5 * effects.loc[key, "se"])
    assert set(results.run["data"]["covariates"]["0"]) == {"age", "group"}
    assert results.correlations.set_index(["parameter", "other"]).loc[("beta1", "k1"), "correlation"] > 0.5
    best = results.models.iloc[0]
    assert best["score"] == pytest.approx(best["log_evidence"] - 0.5 * (9 + 6) * np.log(40 * 800))


@pytest.mark.slow
def test_intervals_cover_even_where_a_variance_collapses(people):
    covered = []
    for seed in range(12):
        truth = people[:10].assign(k1=np.random.default_rng(seed).normal(0.5, 0.1, 10))
        estimates = tw.fit(
            tw.simulate(STICKY, truth, seed=seed), models=[STICKY], settings={"common_probability": 0.7}
        ).parameters
        true = pd.Series(truth[["beta1", "eta1", "k1"]].to_numpy().ravel())
        covered.append(true.between(estimates["lower"], estimates["upper"]).groupby(estimates["parameter"]).mean())
    assert (pd.concat(covered, axis=1).mean(axis=1) > 0.88).all()


@pytest.mark.parametrize(("edit", "covariates", "words"), [
    (lambda t: t, "agee", "Did you mean 'age'"),
    (lambda t: t.drop(index=2), "age", "no row for the subjects 2"),
    (lambda t: t.assign(age=t["age"].mask(t.index == 3)), "age", "blank for the subjects 3"),
    (lambda t: t.assign(months=12 * t["age"]), "age,months", "cannot be told apart"),
    (lambda t: t.assign(age=t["age"].astype(str).mask(t.index == 3, "about 9")), "age", "subject 3 has 'about 9'"),
    (lambda t: None, "age", "--subjects-table"),
])  # fmt: skip
def test_unusable_covariates_are_refused(choices, people, edit, covariates, words):
    with pytest.raises(tw.InputError, match=words):
        tw.fit(choices, models=[STICKY], subjects_table=edit(people), settings={"covariates": covariates})


@pytest.mark.slow
def test_awkward_subjects_give_finite_marked_results(choices):
    one = choices[choices["subject"] == "1"]
    rare = np.arange(150) % 10 < 3
    awkward = {
        "one key": one.assign(action1="L", action2="L", state=np.where(rare, "S1", "S2")),
        "one state": one[one["state"] == "S1"],
        "one trial": one[:1],
        "no trial": one[:5].assign(action1=None),
        "long": tw.simulate(STICKY, {"beta1": 4, "eta1": 0.5, "k1": 0.5}, subjects=1, trials=3000)[one.columns],
    }
    table = pd.concat([choices, *(rows.assign(subject=name) for name, rows in awkward.items())])
    results = tw.fit(
        table, models=[STICKY, "H-MB-MF:beta1+beta2+eta1+eta2+alpha1+lambda+w+k1+k2+phi+interrupt"], jobs=1
    )
    assert np.isfinite(results.evidence["log_evidence"]).all()
    assert np.isfinite(results.parameters[["estimate", "lower", "upper"]]).all(axis=None)
    problems = results.evidence.query("model == @STICKY").set_index("subject")["problems"]
    assert len(problems) == 9
    assert {name for name, text in problems.items() if text} == {"one key", "one state", "one trial", "no trial"}
    assert not tw.analyse(results, settings={"simulations": 1}).failed


def test_a_study_of_one_subject_is_marked(choices):
    best = tw.fit(choices, keep={"subject": 1}, models=[STICKY], settings={"common_probability": 0.7}).models.iloc[0]
    assert np.isfinite(best["score"])
    assert "one subject cannot determine a group prior" in best["problems"]
