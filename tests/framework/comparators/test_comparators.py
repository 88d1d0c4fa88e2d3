from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from groupBMC.groupBMC import GroupBMC
from numpy.testing import assert_allclose
from scipy.special import expit, gammaln, logsumexp, softmax

import literal
import trialwise as tw
from trialwise.comparators.bms import BMS
from trialwise.comparators.held_out import HeldOut
from trialwise.discovery.registry import Registry


def build_fits(log_evidence, families=None, penalties=0.0):
    names = [f"m{index:03}" for index in range(len(log_evidence))]
    totals = log_evidence.sum(axis=1)
    models = {"model": names, "family": families or names, "log_evidence": totals, "score": totals - penalties}
    evidence = pd.DataFrame(log_evidence, index=pd.Index(names, name="model")).melt(ignore_index=False).reset_index()
    return tw.Fits(
        pd.DataFrame(models).assign(problems=""), evidence.set_axis(["model", "subject", "log_evidence"], axis=1), {}
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_bms_agrees_with_groupbmc(seed):
    rng = np.random.default_rng(seed)
    evidence = rng.normal(-200, 2, (3 + seed, 20))
    penalties = rng.uniform(0, 30, 3 + seed)
    table = BMS().compare(build_fits(evidence, penalties=penalties), families=False).sort_values("model")
    peer = GroupBMC(evidence - penalties[:, None] / 20, np.ones(len(evidence)), max_iter=10_000, tolerance=1e-12)
    expected = peer.get_result()
    assert_allclose(table["frequency"], expected.frequency_mean, atol=1e-5)
    assert_allclose(table["exceedance"], expected.exceedance_probability, atol=3e-3)
    # groupBMC takes the prior counts for the null's frequencies, which is right only if they sum to 1.
    risk = expit(peer.F0() - 20 * np.log(len(evidence)) - peer.F1())
    protected = (1 - risk) * expected.exceedance_probability + risk / len(evidence)
    assert_allclose(table["omnibus_risk"], risk, atol=1e-5)
    assert_allclose(table["protected_exceedance"], protected, atol=3e-3)


@pytest.mark.slow
def test_bms_by_family_equals_bms_by_model_if_each_family_has_one_model():
    fits = build_fits(np.random.default_rng(0).normal(-200, 2, (3, 12)), list("cab"))
    by_model, by_family = (BMS().compare(fits, families).set_index("family") for families in (False, True))
    columns = ["frequency", "exceedance", "protected_exceedance", "omnibus_risk"]
    pd.testing.assert_frame_equal(by_family[columns], by_model[columns])


@pytest.mark.slow
def test_bms_exceedance_is_low_when_models_differ_by_noise():
    table = BMS().compare(build_fits(np.random.default_rng(0).normal(-200, 0.1, (536, 151))), families=False)
    assert table["exceedance"].max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_bms_by_family_agrees_with_a_literal_gibbs_sampler(seed):
    rng = np.random.default_rng(seed)
    families = list("abbbcccccc")
    evidence = rng.normal(-200, 2, (10, 12))
    draws = literal.sample_family_frequencies(evidence, families, 30_000, rng)
    table = BMS().compare(build_fits(evidence, families), families=True).sort_values("family")
    assert_allclose(table["frequency"], draws.mean(axis=0), atol=0.015)
    assert_allclose(table["exceedance"], np.bincount(draws.argmax(axis=1)) / len(draws), atol=0.03)


def test_bms_by_family_agrees_with_summing_over_every_assignment():
    """All subjects share one variant, but which one is uncertain. The literal sampler does not mix in this case."""
    families = np.array([0, 0, 0, 0, 1, 1])
    evidence = np.random.default_rng(3).normal(0, 0.5, (6, 5))
    prior = 1 / np.bincount(families)[families]
    rows = []
    for assigned in product(range(6), repeat=5):
        counts = np.bincount(assigned, minlength=6)
        in_family = np.bincount(families[list(assigned)], minlength=2)
        within = evidence[assigned, range(5)].sum() + (gammaln(prior + counts) - gammaln(prior)).sum()
        rows.append((within - gammaln(7), within - gammaln(1 + in_family).sum() - 5 * np.log(2), in_family[0]))
    free, equal, in_first = np.array(rows).T
    table = BMS().compare(build_fits(evidence, list("aaaabb")), families=True).set_index("family")
    assert table.loc["a", "frequency"] == pytest.approx(softmax(free) @ (1 + in_first) / 7, abs=0.01)
    assert table.loc["a", "omnibus_risk"] == pytest.approx(expit(logsumexp(equal) - logsumexp(free)), abs=0.01)


def test_a_large_family_wins_when_all_subjects_share_one_of_its_variants():
    evidence = np.random.default_rng(0).normal(-208, 1, (68, 30))
    evidence[17] = -200
    evidence[65] = -201
    table = BMS().compare(build_fits(evidence, ["large"] * 64 + ["small"] * 4), families=True)
    assert table["family"][0] == "large"
    assert table["protected_exceedance"][0] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("n_subjects", [11, 151])
def test_no_family_wins_among_models_that_differ_by_noise(n_subjects):
    families = np.repeat(list("abcdefg"), [8, 32, 32, 16, 64, 128, 256]).tolist()
    evidence = np.random.default_rng(0).normal(-200, 0.1, (536, n_subjects))
    assert BMS().compare(build_fits(evidence, families), families=True)["exceedance"].max() < 0.3


@pytest.mark.slow
def test_held_out_gives_a_large_family_no_advantage():
    rng = np.random.default_rng(0)
    families = ["small"] + ["large"] * 100
    gaps = []
    for _ in range(20):
        fits = build_fits(rng.normal(-200, 1, (101, 10)), families)
        held_out = fits.evidence.rename(columns={"log_evidence": "log_likelihood"}).assign(
            unit=1, fold=lambda t: t["subject"] % 5
        )
        totals = [held_out.groupby(keys)["log_likelihood"].transform("sum") for keys in ("model", ["model", "fold"])]
        held_out = held_out.assign(training_score=totals[0] - totals[1])
        table = HeldOut().compare(replace(fits, held_out=held_out), families=True).set_index("family")
        gaps.append(table.loc["small", "gap"] - table.loc["large", "gap"])
    assert abs(np.mean(gaps)) < 2.5  # Selecting the best of 100 variants on held-out data would give 8.


@pytest.mark.slow
def test_held_out_selects_family_variant_on_training_folds(choices):
    names = ["MB:beta1+eta1", "MB:beta1+eta1+k1", "H:beta1+eta1"]
    settings = {"common_probability": 0.7}
    results = tw.fit(choices, models=names, settings=settings)
    for subject in "1234":
        assert (
            tw.fit(choices[choices["subject"] != subject], models=names, settings=settings).models["model"][0]
            == names[1]
        )
    by_family, by_model = (tw.compare(results, by="held-out", families=f, jobs=1) for f in (True, False))
    assert by_family[["family", "model"]].to_numpy().tolist() == [["MB", names[1]], ["H", names[2]]]
    assert_allclose(by_family["log_likelihood"], by_model.set_index("model").loc[names[1:], "log_likelihood"])


@pytest.fixture(scope="module")
def fitted(choices):
    return tw.fit(choices, models=["MB", "H:beta1+eta1"], jobs=1)


@pytest.mark.slow
def test_comparison_gives_the_best_of_each_family_and_the_support_for_each_parameter(fitted):
    scores = fitted.models.set_index("model")["log_marginal_likelihood"]
    assert tw.compare(fitted, families=True)["model"].tolist() == ["MB:beta1+eta1+k1", "H:beta1+eta1"]
    support = tw.compare(fitted, table="parameters").set_index("parameter")
    freed = scores.index.str.contains("k1")
    expected = logsumexp(scores[freed]) - logsumexp(scores[~freed & scores.index.str.startswith("MB")])
    assert set(support.index) == {"beta2", "k1", "phi"}
    assert support.loc["k1", ["log_bayes_factor", "probability"]].tolist() == pytest.approx([expected, expit(expected)])


@pytest.mark.slow
def test_held_out_subjects_are_scored_under_training_prior(choices):
    name = "MB:beta1+eta1"
    settings = {"common_probability": 0.7}
    table = tw.compare(tw.fit(choices, models=[name], settings=settings), by="held-out", jobs=1)
    agent = Registry().model(name)
    total = 0
    z = np.random.default_rng(0).standard_normal((200_000, 2))
    for subject in tw.read(choices, settings=settings).subjects:
        group = tw.fit(choices[choices["subject"] != subject.id], models=[name], settings=settings).group
        x = group["mean"].to_numpy() + group["sd"].to_numpy() * z
        total += logsumexp(agent.likelihood(subject)(np.c_[np.exp(x[:, 0]), expit(x[:, 1])])) - np.log(len(z))
    assert table["log_likelihood"][0] == pytest.approx(total, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("subjects", "over"), [(["1", "2"], "subject"), (["1"], "unit")])
def test_held_out_blocks_have_a_paired_standard_error(key_presses, subjects, over):
    results = tw.fit(key_presses, keep={"subject": subjects}, models=["Trigram", "UCRP"], jobs=1)
    table = tw.compare(results, by="held-out")
    scores = results.units.groupby(["model", over])["log_likelihood_test"].sum()
    differences = scores[table["model"][0]] - scores[table["model"][1]]
    assert table["gap"][1] == pytest.approx(differences.sum())
    assert table["gap_se"][1] == pytest.approx(abs(differences.iloc[0] - differences.iloc[1]))


def test_compare_merges_results_with_identical_observations(fitted, choices):
    other = tw.fit(choices.sample(frac=1, random_state=0), models=["H:beta1+eta1"], settings={"initial_value": 0})
    names = tw.compare(fitted, other)["model"]
    assert len(names) == 10
    assert names.is_unique


@pytest.mark.parametrize(("edit", "options", "message"), [
    (lambda t: t[t["subject"] != "2"], {}, "subjects 2 are in only one"),
    (lambda t: t[1:], {}, "300 scored observations in one and 298"),
    (lambda t: t.assign(action2=t["action2"][::-1].to_numpy()), {}, "different ones"),
    (lambda t: t, {"fitter": "random-search"}, "different fitters"),
])  # fmt: skip
def test_compare_raises_on_different_observations_or_fitters(fitted, choices, edit, options, message):
    other = tw.fit(edit(choices), models=["MF:beta1+eta1"], settings={"common_probability": 0.7}, jobs=1, **options)
    with pytest.raises(tw.InputError, match=message):
        tw.compare(fitted, other)


def test_parameter_support_does_not_pair_fits_with_different_settings(fitted, choices):
    other = tw.fit(choices, models=["MB:beta1+eta1"], settings={"initial_value": 5})
    alone, joined = (tw.compare(*studies, table="parameters") for studies in ([fitted], [fitted, other]))
    assert_allclose(joined["log_bayes_factor"], alone["log_bayes_factor"])


def test_bms_ignores_subjects_without_trials():
    evidence = np.random.default_rng(0).normal(-200, 2, (2, 10))
    tables = [
        BMS().compare(build_fits(e, penalties=np.array([0, 20])), False)
        for e in (evidence, np.pad(evidence, [(0, 0), (0, 3)]))
    ]
    pd.testing.assert_frame_equal(*tables)
