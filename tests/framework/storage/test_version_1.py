"""Result directories that 0.1.0 wrote open whole, and every command works on them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import trialwise as tw
from helpers import ROOT, assert_matches_csv
from trialwise.discovery.registry import Registry

DIRECTORIES = ROOT / "tests/result_directories/version-1"
PLUGIN = ["--plugin", DIRECTORIES / "own_models.py"]


@pytest.fixture(params=["two-stage", "serial-rt", "own-models"])
def old(request, cli):
    return shutil.copytree(DIRECTORIES / request.param, Path("old"))


def test_load_returns_every_table_and_writes_nothing(old):
    before = {path: path.read_bytes() for path in old.rglob("*.*")}
    results = tw.load(old)
    for path in old.glob("*.csv"):
        assert_matches_csv(results[path.stem], path)
    for path in old.glob("analyses/*.csv"):
        assert_matches_csv(results.analysis(path.stem), path)
    assert results.evidence["log_evidence"].dtype == float
    assert len(results.data) > 0
    assert {path: path.read_bytes() for path in old.rglob("*.*")} == before


@pytest.mark.slow
def test_commands_succeed_and_leave_tables_unchanged(cli, old):
    tables = {path: path.read_bytes() for path in old.glob("*.csv")}
    problems = tw.load(old).problems
    for command in (
        ["report"],
        ["analyse"],
        ["report"],
        *(["compare", "--by", name] for name in ("ibic", "bms", "held-out")),
        ["recover", "--repeats", 1, "--out", "again"],
    ):
        cli(*command, old, *PLUGIN, "--jobs", 1)
    assert json.loads((old / "run.json").read_text())["format_version"] == 3
    assert {path: path.read_bytes() for path in tables} == tables
    assert (old / "problems.csv").exists()
    pd.testing.assert_frame_equal(tw.load(old).problems, problems)


def test_problem_text_is_parsed_into_records():
    problems = tw.load(DIRECTORIES / "own-models").problems
    rows = set(problems[["model", "subject", "parameter", "kind", "severity"]].itertuples(index=False, name=None))
    assert {
        ("Fragile", "2", "", "failed", "failure"),
        ("Sticky", "5", "", "too few trials to tell the parameters apart", "warning"),
        ("Coin", "", "unused", "no effect", "note"),
    } <= rows
    assert not problems.duplicated().any()
    assert not problems["kind"].str.contains("subjects").any()


def test_newer_format_version_is_rejected(cli):
    Path("new").mkdir()
    Path("new/run.json").write_text('{"format_version": 4}')
    assert "Upgrade trialwise" in cli("compare", "new", status=2)


@pytest.mark.slow
def test_held_out_refits_use_version_1_defaults():
    old = tw.load(DIRECTORIES / "two-stage")
    data = old.data.drop(columns="row")
    again = tw.fit(data, models=list(old.models["model"]), settings={"refine": False, "common_probability": 0.7})
    pd.testing.assert_frame_equal(
        *(tw.compare(results, by="held-out").drop(columns="problems") for results in (old, again))
    )


def test_fit_adds_models_with_later_additions_turned_off(cli):
    old = tw.load(shutil.copytree(DIRECTORIES / "serial-rt", Path("old")))
    task = old.dataset(Registry()).task
    data = pd.DataFrame(
        task.readable({name: column.to_numpy() for name, column in old.data.drop(columns="row").items()})
    )
    settings = {key: old.run["settings"][key] for key in ("split_sessions", "evidence_error")}
    with pytest.raises(tw.InputError, match="its triplets is all"):
        tw.fit(tw.read(data), "old", models=["UCRP"], settings={"evidence_error": settings["evidence_error"]})
    before = old.models.set_index("model")["score"]
    for _ in range(2):  # The second call finds a directory in the current format.
        results = tw.fit(data, "old", models=["UCRP"], settings=settings, jobs=1)
        assert (results.manifest.settings["prior"], results.manifest.settings["triplets"]) == ("paper", "all")
    after = results.models.set_index("model")["score"]
    assert set(after.index) == {*before.index, "UCRP", "Baseline"}
    assert ((after[before.index] - before).abs() < 4 * old.models.set_index("model")["log_evidence_se"]).all()
