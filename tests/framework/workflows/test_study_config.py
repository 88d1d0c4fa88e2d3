"""Running a study file."""

from pathlib import Path

import pandas as pd
import pytest

import trialwise as tw
from helpers import assert_same_tables


@pytest.fixture(autouse=True)
def _data(cli, choices):
    choices.to_csv("data.csv", index=False)


STUDY = """
seed = 1

[[fit]]
name = "flat"
data = "../data.csv"
models = ["MB"]
analyses = ["stage1-stay"]

[[fit]]
name = "habits"
data = "../data.csv"
models = "UCRP"
settings = { levels = 3 }
analyses = false

[[compare]]
name = "both"
fits = ["flat", "habits"]
by = "bms"
families = true
"""


@pytest.mark.long
def test_rerun_of_study_file_rewrites_no_output(cli, choices):
    Path("lab").mkdir()
    Path("lab/study.toml").write_text(STUDY)
    cli("run", "lab/study.toml", "--jobs", 1)
    assert_same_tables(tw.load("lab/results/flat"), tw.fit(choices, models=["MB"], seed=1, jobs=1))
    assert pd.read_csv("lab/results/comparisons/both.csv")["family"].tolist() == ["MB", "UCRP"]
    assert 'href="habits/report.html"' in Path("lab/results/report.html").read_text()
    modified_times = {
        path: path.stat().st_mtime_ns for path in Path("lab/results").glob("*/**/*") if path.suffix in (".csv", ".html")
    }
    assert Path("lab/results/flat/analyses/stage1-stay.csv") in modified_times
    cli("run", "lab/study.toml")
    assert {path: path.stat().st_mtime_ns for path in modified_times} == modified_times
    stays = tw.load("lab/results/flat").analysis("stage1-stay")
    tw.analyse("lab/results/flat", only=["stage1-stay"], settings={"correct_only": True}, jobs=1)
    assert "correct_only = True" in tw.report("lab/results/flat").read_text()
    cli("run", "lab/study.toml", "--jobs", 1)
    pd.testing.assert_frame_equal(tw.load("lab/results/flat").analysis("stage1-stay"), stays)


@pytest.mark.parametrize(("old", "new", "words"), [
    ('models = "UCRP"', 'model = "UCRP"', "in [[fit]] number 2: Unknown key 'model'. Did you mean 'models'?"),
    ("levels = 3", "level = 3", "in 'habits': Unknown setting 'level'"),
    ('"flat", "habits"', '"flat", "habit"', "Unknown fit 'habit'"),
    ('name = "habits"', 'name = "../out"', "name: String should match"),
    ('name = "habits"', 'name = "Flat"', "is taken"),
    ("analyses = false", "keep = { subject = [1, 2, 3] }", "subjects 4 are in only one"),
    ("stage1-stay", "stay", "Unknown analysis"),
    ("seed = 1", "seed = ", "line 2"),
])  # fmt: skip
def test_invalid_study_file_exits_2_before_creating_directory(cli, old, new, words):
    Path("lab").mkdir()
    Path("lab/study.toml").write_text(STUDY.replace(old, new))
    assert words in cli("run", "lab/study.toml", status=2)
    assert not Path("lab/results").exists()
