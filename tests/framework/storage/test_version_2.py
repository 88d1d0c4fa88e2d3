"""Result directories that 0.2.0 wrote open with the same numbers, and can be refitted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trialwise as tw
from helpers import ROOT, STICKY, assert_matches_csv

DIRECTORIES = ROOT / "tests/result_directories/version-2"
NAMES = ["two-stage", "one-choice-within", "one-choice-rlddm", "serial-rt", "reset-each-session"]


@pytest.mark.parametrize("name", NAMES)
def test_load_returns_every_table_and_writes_nothing(name):
    directory = DIRECTORIES / name
    contents = {path: path.read_bytes() for path in directory.rglob("*.*")}
    results = tw.load(directory)
    for path in directory.glob("*.csv"):
        assert_matches_csv(results[path.stem], path)
    for path in directory.glob("analyses/*.csv"):
        assert_matches_csv(results.analysis(path.stem), path)
    pd.testing.assert_frame_equal(results.data, pd.read_parquet(directory / "data.parquet"), check_dtype=False)
    saved = json.loads((directory / "run.json").read_text(encoding="utf-8"))
    for key in saved.keys() - {"format_version", "settings"}:
        assert results.run[key] == saved[key]
    assert {path: path.read_bytes() for path in directory.rglob("*.*")} == contents


@pytest.mark.parametrize("name", NAMES)
def test_compare_gives_the_saved_ranking(name):
    saved = pd.read_csv(DIRECTORIES / name / "models.csv")
    ranking = tw.compare(DIRECTORIES / name, jobs=1)
    assert ranking["model"].tolist() == saved["model"].tolist()
    assert_array_equal(ranking["score"], saved["score"])


@pytest.mark.slow
def test_report_migrates_manifest_and_keeps_posterior(cli):
    directory = shutil.copytree(DIRECTORIES / "two-stage", Path("old"))
    assert "The posterior of" in tw.report(directory, jobs=1).read_text(encoding="utf-8")
    results = tw.load(directory)
    assert results.run == json.loads((directory / "run.json").read_text(encoding="utf-8"))
    assert (results.run["format_version"], results.run["fitted_in_format"]) == (3, 2)
    [draws_path] = directory.glob("posterior/*.npz")
    with np.load(draws_path) as arrays:
        assert_array_equal(results.draws().group, arrays["group"])


def test_reset_each_session_becomes_reset_each():
    results = tw.load(DIRECTORIES / "reset-each-session")
    assert "reset_each_session" not in results.manifest.settings
    data = results.data.drop(columns="row")
    parameters = pd.read_csv(results.path / "parameters.csv", dtype=str)
    expected = tw.score(data, parameters, settings={"reset_each": "session"})["log_likelihood"]
    assert_allclose(tw.score(data, results)["log_likelihood"], expected)
    assert abs(tw.score(data, parameters)["log_likelihood"].sum() - expected.sum()) > 0.1


@pytest.mark.slow
def test_recover_reports_the_older_format(cli):
    output = cli("recover", DIRECTORIES / "reset-each-session", "--repeats", 1, "--out", "recovery", "--jobs", 1)
    assert "older release (format version 2)" in output


def test_fit_adds_a_model_and_refits_with_later_additions_turned_off(cli):
    saved = tw.load(DIRECTORIES / "reset-each-session")
    shutil.copytree(saved.path, "old")
    saved.data.drop(columns="row").to_csv("trials.csv", index=False)
    output = cli("fit", "trials.csv", "--models", "MF:beta1+eta1", "--set", "reset_each=session", "--out", "old")
    assert "older release (format version 2)" in output
    settings = {"reset_each": "session", "random_responders": False}
    expected = tw.fit("trials.csv", models=[STICKY], settings=settings, jobs=1)
    refitted = tw.load("old")
    assert refitted.run["settings"]["random_responders"] is False
    assert refitted.models.set_index("model").loc[STICKY, "score"] == expected.models["score"][0]
