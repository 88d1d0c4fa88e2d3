"""The commands as a user meets them."""

import json
from pathlib import Path

import pandas as pd
import pytest

import trialwise as tw
from helpers import TABLES, assert_same_tables

MODEL = "MB:beta1+eta1"


@pytest.fixture
def saved(cli, choices):
    choices.to_csv("data.csv", index=False)
    return Path("data.csv")


@pytest.mark.slow
def test_fit_writes_directory_for_load_and_compare(cli, saved, choices):
    output = cli("fit", saved, "--out", "run", "--models", "MB", "--jobs", 1)
    assert "Common transition probability: 0.7" in output
    assert_same_tables(tw.load("run"), tw.fit(choices, models=["MB"], jobs=1))
    assert tw.load("run").models["model"][0] == "MB:beta1+eta1+k1"
    assert json.loads(Path("run/run.json").read_text())["settings"]["common_probability"] == 0.7
    cli("compare", "run", "--out", "table.csv")
    table = pd.read_csv("table.csv")
    assert table["gap"].tolist() == pytest.approx(
        (table["log_marginal_likelihood"][0] - table["log_marginal_likelihood"]).tolist()
    )
    assert table["gap"].is_monotonic_increasing


@pytest.mark.slow
@pytest.mark.parametrize(("data", "options"), [
    ("choices", ["--models", "MB"]),
    ("key_presses", ["--set", "refine=false"]),
    ("key_presses", ["--models", "HCRP", "--keep", "subject=1", "--set", "samples=40"]),
])  # fmt: skip
def test_output_is_identical_for_any_job_count(cli, request, data, options):
    request.getfixturevalue(data).to_csv("data.csv", index=False)
    for jobs in (1, 2):
        cli("fit", "data.csv", "--out", jobs, "--jobs", jobs, "--seed", 7, *options)
    for name in TABLES:
        assert Path(f"1/{name}.csv").read_bytes() == Path(f"2/{name}.csv").read_bytes()


@pytest.mark.parametrize(("edit", "options", "words"), [
    (lambda t: t.drop(columns="reward"), [], ["data.csv", "'reward'", "--column"]),
    (lambda t: t.assign(action1=t["action1"].mask(t.index == 8, "up")), [], ["data.csv, row 10", "'up'", "missed="]),
    (lambda t: t.assign(trial=t["trial"].astype(str).mask(t.index == 3, "x")), [], ["row 5", "'x'", "not a number"]),
    (lambda t: t[:0], [], ["data.csv is empty"]),
    (lambda t: t, ["--models", "MBB"], ["'MBB'", "Did you mean 'MB'"]),
    (lambda t: t, ["--set", "optimiser=bobyqa"], ["'optimiser'", "Did you mean 'optimizer'"]),
    (lambda t: t, ["--set", "optimizer=adam"], ["optimizer=adam", "'newton'"]),
    (lambda t: t, ["--fitter", "em"], ["'em'", "laplace-em"]),
    (lambda t: t, ["--column", "reward=won"], ["'won'", "data.csv"]),
    (lambda t: t, ["--within", "drug", "--within", "half"], ["'drug'"]),
    (lambda t: t, ["--jobs", "0"], ["--jobs"]),
])  # fmt: skip
def test_invalid_input_exits_2_before_creating_directory(cli, choices, edit, options, words):
    edit(choices).to_csv("data.csv", index=False)
    output = cli("fit", "data.csv", "--out", "run", *options, status=2)
    assert [word for word in words if word not in output] == []
    assert not Path("run").exists()


def test_error_names_empty_or_missing_file(cli):
    Path("empty.csv").touch()
    assert "empty.csv is empty" in cli("fit", "empty.csv", "--out", "run", status=2)
    assert "no file absent.csv" in cli("fit", "absent.csv", "--out", "run", status=2)


@pytest.mark.parametrize(
    "change", [["--seed", 1], ["--set", "initial_value=0"], ["--keep", "subject=1", "--set", "common_probability=0.7"]]
)
def test_fit_rejects_directory_of_different_study(cli, saved, change):
    cli("fit", saved, "--out", "run", "--models", MODEL)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    assert "different study" in cli("fit", saved, "--out", "run", "--models", MODEL, *change, status=2)
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == before


def test_user_files_are_not_overwritten(cli, saved):
    assert "holds other files" in cli("fit", saved, "--out", ".", "--models", MODEL, status=2)
    Path("p.csv").write_text("beta1,eta1\n1,0.5\n")
    assert "one of the inputs" in cli("score", saved, "--params", "p.csv", "--model", MODEL, "--out", saved, status=2)


def test_score_keeps_the_input_order(choices):
    shuffled = choices.sample(frac=1, random_state=0)
    plain, mixed = (tw.score(table, {"beta1": 2, "eta1": 0.3}, model=MODEL) for table in (choices, shuffled))
    pd.testing.assert_frame_equal(mixed, plain.iloc[shuffled.index].reset_index(drop=True))
    assert plain.columns[:5].tolist() == ["model", "subject", "log_likelihood", "p_action1", "p_action2"]


@pytest.mark.parametrize(("text", "words"), [
    ("beta1,eta1\n1,1.5\n", "row 2: eta1 is 1.5"),
    ("beta1\n1\n", "no column 'eta1'"),
    ("beta1,eta1\n1,0.5\n2,0.5\n", "row 3: an earlier row"),
    ("subject,beta1,eta1\n1,1,0.5\n", "subject 2"),
    ("unit,beta1,eta1\n2,1,0.5\n", "no unit 2"),
])  # fmt: skip
def test_error_locates_invalid_parameter(cli, saved, text, words):
    Path("p.csv").write_text(text)
    assert words in cli("score", saved, "--params", "p.csv", "--model", MODEL, "--out", "s.csv", status=2)


@pytest.mark.parametrize("name", ["H-MB:beta1+eta1+k2", "SCRP"])
def test_a_simulated_file_is_read_with_no_flags(cli, name):
    cli("simulate", "--model", name, "--subjects", 3, "--trials", 300, "--out", "sim.csv")
    assert [subject.n_trials for subject in tw.read("sim.csv").subjects] == [300] * 3


def test_list_shows_families_variants_and_settings(cli):
    assert all(name in cli("list") for name in ("two-stage", "H-MB-MF", "HCRP", "laplace-em", "ibic"))
    assert cli("list", "--models", "H").count("H:beta1") == 16
    assert "split_sessions" in cli("list", "--settings")


def test_score_of_shuffled_study_matches_subjects_scored_alone():
    params = {"eta": 0.4, "beta": 2}
    trials = tw.simulate("RW:eta+beta", params, subjects=20, trials=30).sample(frac=1, random_state=0)
    options = {"model": "RW:eta+beta", "settings": {"reward_scale": 1, "initial_value": 0}}
    together = tw.score(trials, params, **options)
    assert together["subject"].tolist() == trials["subject"].tolist()
    for subject_id in ("1", "17", "20"):
        alone = tw.score(trials[trials["subject"] == subject_id], params, **options)
        assert together["p_choice"][together["subject"] == subject_id].tolist() == alone["p_choice"].tolist()
