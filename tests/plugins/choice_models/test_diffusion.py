"""RLDDM against independent densities, and on simulated studies with known answers."""

import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import trialwise as tw
from helpers import CASES, ROOT
from trialwise_choice_models.models import diffusion

pytestmark = pytest.mark.usefixtures("nuisance_search")
PLAIN = "RLDDM:eta+drift+boundary+ndt"
BIASED = f"{PLAIN}+start_bias"
VALUES = {"eta": 0.5, "drift": 2, "boundary": 1.7, "ndt": 0.3, "start_bias": 0.65}


def compute_density(rt, is_first, drift_rate, start_bias=0.65, boundary=1.7, ndt=0.3):
    """Return the joint density by 400 terms of the large-time series, given the drift toward the first option."""
    distance = 1 - start_bias if is_first else start_bias
    rate = drift_rate if is_first else -drift_rate
    time = rt - ndt
    if time <= 0.002:
        return 0.0
    k = np.arange(1, 400)
    series = np.sum(k * np.exp(-((k * np.pi / boundary) ** 2) * time / 2) * np.sin(k * np.pi * distance))
    return np.pi / boundary**2 * np.exp(rate * boundary * distance - rate**2 * time / 2) * series


def build_second_trials(rts, choices):
    """Return a subject for each RT, whose second trial has a drift of 1 toward the first option under `VALUES`."""
    rows = [(i, "A", 1, 0.9) for i in range(len(rts))] + list(
        zip(range(len(rts)), choices, [1] * len(rts), rts, strict=True)
    )
    return pd.DataFrame(rows, columns=["subject", "choice", "reward", "rt"]).sort_values("subject", kind="stable")


def fit_case(name, **options):
    return tw.fit(CASES / f"designs/{name}.csv", models=[PLAIN], jobs=1, **options)


@pytest.mark.parametrize("outlier_probability", [0, 0.02])
def test_likelihood_matches_mixture_of_series_and_uniform_density(outlier_probability):
    rts = np.tile([0.2, 0.4, 1.0, 1.7, 1.8, 6.0], 2)
    rts = rts[(rts > 0.3) | (outlier_probability > 0)]
    choices = np.resize(["A", "B", "B"], len(rts))
    settings = {"outlier_probability": outlier_probability, "initial_value": 0, "rt_unit": "s"}
    scores = tw.score(build_second_trials(rts, choices), VALUES, model=BIASED, settings=settings)[1::2]
    densities = np.array([compute_density(rt, choice == "A", 1) for rt, choice in zip(rts, choices, strict=True)])
    expected = (1 - outlier_probability) * densities + outlier_probability / 2 / 5.8
    assert_allclose(scores["log_likelihood"], np.log(expected), atol=1e-7)
    p_first = integrate.quad(compute_density, 0.3, 30, (True, 1), limit=200)[0]
    p_first = (1 - outlier_probability) * p_first + outlier_probability / 2
    assert_allclose(scores["p_choice"], np.where(choices == "A", p_first, 1 - p_first), atol=1e-5)


@pytest.mark.parametrize("choice", [0, 1])
def test_drawn_reaction_times_follow_mixture_density(choice):
    count = 600
    [subject] = tw.read(pd.DataFrame({"choice": np.arange(count) % 2, "reward": 1})).subjects
    outliers = {"outlier_probability": 0.2, "outlier_min_rt": 0.1, "outlier_max_rt": 4.1}
    trials = subject.trials._replace(choice=np.full(count, choice), **outliers)
    values = np.repeat([[1 - 2 * choice], [1.7], [0.3], [0.65]], count, axis=1)
    rts = diffusion.draw_rt(np.random.default_rng(0), trials, *values)
    grid = np.linspace(0, 12, 3000)
    densities = [0.8 * compute_density(rt, choice == 0, 1) + 0.1 / 4 * (0.1 < rt < 4.1) for rt in grid]
    cumulative = integrate.cumulative_trapezoid(densities, grid, initial=0)
    assert stats.kstest(rts, lambda rt: np.interp(rt, grid, cumulative / cumulative[-1])).pvalue > 0.01


@pytest.mark.slow
def test_outlying_reaction_times_do_not_move_estimates():
    plain, *contaminated = (
        fit_case(name).group.set_index("parameter")["natural_median"]
        for name in ("timed_plain", "fast_guess", "slow_lapse")
    )
    for estimates in contaminated:
        assert estimates["ndt"] == pytest.approx(plain["ndt"], abs=0.04)
        assert estimates["boundary"] == pytest.approx(plain["boundary"], abs=0.08)
    assert plain[["ndt", "boundary"]].tolist() == pytest.approx([0.3, 1.5], abs=0.05)


@pytest.mark.slow
def test_wider_boundary_gives_no_effect_on_ndt():
    effects = fit_case("same_ndt", formula="all ~ group").effects.set_index("parameter")
    assert effects.loc["ndt", "p"] > 0.05
    assert effects.loc["boundary", "estimate"] == pytest.approx(np.log(2), abs=0.1)


@pytest.mark.slow
def test_ndt_is_in_seconds_in_every_condition():
    group = fit_case("ndt_by_condition", within="drug").group.query("parameter == 'ndt'")
    assert sorted(group["natural_median"]) == pytest.approx([0.25, 0.45], abs=0.04)
    shared = fit_case("ndt_by_condition", within="drug", settings={"varying": "boundary"}).parameters
    assert (shared.query("parameter == 'ndt'").groupby("subject")["estimate"].nunique() == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "has_misfit"), [("two_speeds", True), ("timed_plain", False)])
def test_report_checks_distribution_of_reaction_times(name, has_misfit, tmp_path):
    page = tw.report(fit_case(name), tmp_path / "report.html", jobs=1).read_text(encoding="utf-8")
    claims = [line for line in page.splitlines() if "does not reproduce" in line]
    assert ["continuous outcomes" in claim for claim in claims] == [True] * has_misfit
    assert "share of the range" not in page


@pytest.mark.slow
def test_version_2_directory_keeps_ndt_as_labelled_share(tmp_path):
    directory = shutil.copytree(ROOT / "tests/result_directories/version-2/one-choice-rlddm", tmp_path / "old")
    label = "effects of ndt are on the logit of its share of the range from 0.1"
    assert label in tw.report(directory, jobs=1).read_text(encoding="utf-8")
    saved = tw.load(directory)
    saved_mean = saved.group.set_index("parameter").loc["ndt", "mean"]
    data = saved.data.drop(columns="row").assign(choice=lambda table: table["choice"] + 1)
    data["better"] += 1
    refitted = tw.fit(data, directory, models=["RLDDM"], jobs=1)
    assert refitted.models["model"].tolist() == [PLAIN]
    assert refitted.manifest.settings["outlier_probability"] == 0
    assert refitted.group.set_index("parameter").loc["ndt", "mean"] == pytest.approx(saved_mean, abs=0.3)
    assert label in tw.report(directory, jobs=1).read_text(encoding="utf-8")
