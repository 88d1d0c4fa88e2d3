"""The n-gram kernels and the response model against their reference implementations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import literal
import trialwise as tw
from helpers import model
from trialwise.extend import default_prior

NAMES = ["HCRP", "Trigram", "UCRP", "SCRP"]


def make_random_subject(rng, n_stimuli=3, lengths=(380, 60, 90)):
    n = sum(lengths)
    stimulus = rng.integers(1, n_stimuli + 1, n)
    response = np.where(rng.random(n) < 0.2, rng.integers(1, n_stimuli + 1, n), stimulus)
    session = np.repeat(range(len(lengths)), lengths)
    table = pd.DataFrame({"session": session, "stimulus": stimulus, "response": response, "rt": rng.gamma(30, 12, n)})
    return tw.read(table).subjects[0]


def draw_vectors(rng, predictor, count):
    """Draw `count` log-uniform parameter vectors, with many values exactly at the bounds."""
    bounds = np.array([(max(p.lower, 1e-5), min(p.upper, 2000 if p.lower else 50)) for p in predictor.parameters]).T
    log_lower, log_upper = np.log(bounds)
    position = rng.uniform(-0.15, 1.15, (count, len(log_lower)))
    return np.clip(np.exp(log_lower + (log_upper - log_lower) * position), *bounds)


def compute_reference_probabilities(predictor, subject, vectors, seeds=None, retentions=None):
    levels = predictor.settings.levels
    units = []
    for number, (unit, vector) in enumerate(zip(subject.units, vectors, strict=False)):
        alphas, taus = np.broadcast_to(vector.reshape(2, -1), (2, levels))
        shape = (unit.stop - unit.start, levels)
        uniforms = None if seeds is None else np.random.default_rng(seeds[number]).random(shape)
        units.append((subject.trials.stimulus[unit], subject.trials.response[unit], alphas, taus, uniforms))
    return literal.sequence(predictor.family, units, subject.trials.n_stimuli, levels, retentions)


def compute_reference_likelihood(subject, number, probabilities):
    unit = subject.units[number]
    regressors = [values[unit] for values in subject.regressors.values()]
    return literal.compute_response_log_likelihood(
        subject.rt[unit], regressors, probabilities[unit], subject.scored[0, unit]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("n_stimuli", "levels"), [(3, 4), (2, 6), (7, 3)])
@pytest.mark.parametrize("name", NAMES)
def test_predictions_match_when_parameters_change_between_units(name, n_stimuli, levels):
    rng = np.random.default_rng([n_stimuli, *name.encode()])
    subject = make_random_subject(rng, n_stimuli)
    predictor = model(name, "serial-rt", seating="expected", levels=levels)
    vectors = draw_vectors(rng, predictor, 3)
    vectors[0, [0, -1]] = 1e-5, 1  # Over this unit, a tau of 1 makes the kernel rescale its masses.
    predicted = predictor.predict(subject, vectors, 0)["p_response"]
    assert_allclose(predicted, compute_reference_probabilities(predictor, subject, vectors), rtol=1e-9)


@pytest.mark.slow
def test_sampled_seatings_match_given_the_same_random_numbers():
    rng = np.random.default_rng(0)
    subject = make_random_subject(rng)
    hcrp = model("HCRP", "serial-rt", samples=3)
    vectors = draw_vectors(rng, hcrp, 3)
    seeds = zip(*(hcrp.derive_seating_seeds(5, unit) for unit in range(3)), strict=True)
    expected = np.mean(
        [compute_reference_probabilities(hcrp, subject, vectors, unit_seeds) for unit_seeds in seeds], axis=0
    )
    assert_allclose(hcrp.predict(subject, vectors, 5)["p_response"], expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_interpolated_masses_match_replayed_masses(name):
    """Large batches interpolate their starting masses, and small ones replay them."""
    rng = np.random.default_rng(list(name.encode()))
    subject = make_random_subject(rng)
    predictor = model(name, "serial-rt")
    estimate = draw_vectors(rng, predictor, 1)[0]
    candidates = draw_vectors(rng, predictor, 333)
    likelihood = predictor.unit_likelihood(subject, 1, predictor.carry(subject, 0, None, estimate, None), None)
    batch = likelihood(candidates)
    assert_allclose(batch, np.concatenate([likelihood(part) for part in np.array_split(candidates, 9)]), atol=1e-5)
    for row in (0, 332):
        expected = compute_reference_probabilities(predictor, subject, [estimate, candidates[row]])
        assert batch[row] == pytest.approx(compute_reference_likelihood(subject, 1, expected), abs=1e-5)


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("name", NAMES)
def test_mass_grids_are_reused_by_next_unit(name, seed):
    rng = np.random.default_rng(list(name.encode()))
    subject = make_random_subject(rng)
    predictor = model(name, "serial-rt")
    estimates = draw_vectors(rng, predictor, 2)
    candidates = draw_vectors(rng, predictor, 200)
    carried = predictor.carry(subject, 0, None, estimates[0], seed)
    predictor.unit_likelihood(subject, 1, carried, seed)(candidates)
    carried = predictor.carry(subject, 1, carried, estimates[1], seed)
    assert carried.history.grids
    likelihood = predictor.unit_likelihood(subject, 2, carried, seed)
    replayed = np.concatenate([likelihood(part) for part in np.array_split(candidates, 9)])
    assert_allclose(likelihood(candidates), replayed, atol=1e-5)


def test_whole_subject_likelihood_matches_reference():
    rng = np.random.default_rng(1)
    subject = make_random_subject(rng)
    hcrp = model("HCRP", "serial-rt")
    vector = draw_vectors(rng, hcrp, 1)
    expected = compute_reference_probabilities(hcrp, subject, [vector[0]] * 3)
    total = sum(compute_reference_likelihood(subject, unit, expected) for unit in range(3))
    assert hcrp.likelihood(subject)(vector)[0] == pytest.approx(total, abs=1e-8)


def test_a_constant_surprisal_scores_as_the_baseline_and_invalid_probabilities_as_nan():
    subject = make_random_subject(np.random.default_rng(2))
    probabilities = np.full((1, subject.n_trials, 3), 0.25)
    probabilities[0, 5:9, 1:] = np.nan, -0.1
    scores = subject.log_likelihood(probabilities)
    baseline = sum(r.solve(None).log_density[r.train].sum() for r in subject.regressions)
    assert scores[0] == pytest.approx(baseline)
    assert np.isnan(scores[1:]).all()


@pytest.mark.parametrize(("prior", "unit", "tau"), [
    ("default", 0, stats.loguniform(1, 2000)),
    ("default", 1, stats.loguniform(1, 2000)),
    ("paper", 0, stats.uniform(1, 79)),
    ("paper", 1, stats.truncnorm(-0.029, 1.97, 30, 1000)),
    ("forgetful", 1, stats.truncnorm(-29 / 80, 50 / 80, 30, 80)),
])  # fmt: skip
def test_unit_priors_match_scipy_quantiles(prior, unit, tau):
    subject = make_random_subject(np.random.default_rng(3))
    z = np.linspace(-3, 3, 7)
    drawn = model("UCRP", "serial-rt", prior=prior).unit_prior(subject, unit, np.array([10.0, 30.0]))(np.c_[z, z])
    alpha = (
        stats.truncnorm((1e-5 - 10) / 50, 40 / 50, 10, 50)
        if unit and prior != "default"
        else stats.uniform(1e-5, 50 - 1e-5)
    )
    assert_allclose(drawn, np.c_[alpha.ppf(stats.norm.cdf(z)), tau.ppf(stats.norm.cdf(z))], rtol=1e-8)


def test_score_reproduces_the_fit_from_its_parameters(key_presses):
    results = tw.fit(key_presses, models=["HCRP"], settings={"refine": False, "draws": 50}, seed=4, jobs=1)
    scores = tw.score(key_presses, results.parameters, seed=4)
    held_out = scores[scores["split"] == "held-out"].groupby(["subject", "session"])["log_likelihood"].sum()
    assert_allclose(held_out, results.units.query("model == 'HCRP'")["log_likelihood_test"])


@pytest.mark.parametrize("name", [*NAMES, "Delta2"])
def test_single_precision_matches_double(name):
    rng = np.random.default_rng(list(name.encode()))
    subject = make_random_subject(rng, lengths=(380, 900))
    joint = subject.extend_model(model(name, "serial-rt"), with_coefficients=True)
    vectors = default_prior(joint.parameters)(0.7 * rng.standard_normal((150, len(joint.parameters))))
    likelihood = joint.unit_likelihood(subject, 1, joint.carry(subject, 0, None, vectors[0], None), None)
    errors = np.abs(likelihood(vectors.astype(np.float32)) - likelihood(vectors))
    assert 0 < np.quantile(errors, 0.95) < 0.003  # SCRP's likelihood has steps.


@pytest.mark.parametrize("name", NAMES)
def test_retention_matches_reference(name):
    rng = np.random.default_rng(list(name.encode()))
    subject = make_random_subject(rng, lengths=(150, 60, 90))
    plain = model(name, "serial-rt", seating="expected")
    retaining = model(name, "serial-rt", seating="expected", retention=True)
    vectors = draw_vectors(rng, plain, 3)
    vectors[:, vectors.shape[1] // 2 :] = rng.uniform(50, 500, (3, vectors.shape[1] // 2))
    retentions = np.array([0.9, 0.3, 0.6])
    full = np.column_stack([vectors, retentions])
    expected = compute_reference_probabilities(plain, subject, vectors, retentions={150: 0.3, 210: 0.6})
    assert_allclose(retaining.predict(subject, full, 0)["p_response"], expected, rtol=1e-9)

    carried = retaining.carry(subject, 0, None, full[0], None)
    retaining.unit_likelihood(subject, 1, carried, None)(full.repeat(40, axis=0))  # The next unit reuses this grid.
    carried = retaining.carry(subject, 1, carried, full[1], None)
    gridded = retaining.unit_likelihood(subject, 2, carried, None)(full.repeat(40, axis=0))[-1]
    assert gridded == pytest.approx(compute_reference_likelihood(subject, 2, expected), abs=1e-5)

    expected = compute_reference_probabilities(plain, subject, [vectors[1]] * 3, retentions={150: 0.3, 210: 0.3})
    total = sum(compute_reference_likelihood(subject, unit, expected) for unit in range(3))
    assert retaining.likelihood(subject)(full[1:2])[0] == pytest.approx(total, abs=1e-8)


def test_tied_variant_is_fitted_only_when_named(key_presses):
    def list_fitted(pattern):
        return set(tw.fit(key_presses, models=[pattern], settings={"refine": False, "draws": 16}).models["model"])

    assert list_fitted("HCRP") == {"HCRP", "Baseline"}
    assert list_fitted("HCRP:alpha+tau") == {"HCRP:alpha+tau", "Baseline"}
    tied = tw.score(key_presses, {"alpha": 3, "tau": 60}, model="HCRP:alpha+tau")
    by_level = {f"{name}{level}": value for name, value in (("alpha", 3), ("tau", 60)) for level in range(4)}
    assert_allclose(tied["p_response"], tw.score(key_presses, by_level, model="HCRP")["p_response"])
