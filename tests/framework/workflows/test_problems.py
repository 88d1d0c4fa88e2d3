"""Problems go from a fitter to the tables, the terminal and the report as records, and so do its own tables."""

from pathlib import Path
from typing import ClassVar

import pytest

import trialwise as tw
from helpers import STICKY

DETAIL = "a; b (subjects 9): c"  # It would not survive being parsed.


class Marking(tw.Fitter):
    name = "marking"
    pools_subjects = True
    table_titles: ClassVar = {"sites": "By site"}

    def fit(self, model, subjects, seed):
        ids = [subject.id for subject in subjects]
        tables = {
            "evidence": {"subject": ids, "log_evidence": [-1.0] * len(ids), "problems": ["", "as text", "", ""]},
            "sites": {"site": ["01", "2"], "rounds": [3, 4], "weight": [1.0, 2.0]},
        }
        problems = [
            tw.Problem("drifts", "warning", "Look again.", subject="3", detail=DETAIL),
            tw.Problem("is dull", "note", "Never mind.", subject="4"),
            tw.Problem("is flat", "note", parameter="k1"),
        ]
        return tw.Fit(tables, problems=problems)


@pytest.fixture
def fit_output(cli, choices):
    tw.register(Marking())
    choices.to_csv("data.csv", index=False)
    return cli("fit", "data.csv", "--models", STICKY, "--fitter", "marking", "--out", "run", "--jobs", 1)


def test_problems_table_has_one_row_per_problem(fit_output):
    assert tw.load("run").problems.drop(columns="model").to_numpy().tolist() == [
        ["2", "", "as text", "warning", "", ""],
        ["3", "", "drifts", "warning", DETAIL, "Look again."],
        ["4", "", "is dull", "note", "", "Never mind."],
        ["", "k1", "is flat", "note", "", ""],
    ]
    assert tw.load("run").evidence["problems"].tolist() == ["", "as text", f"drifts: {DETAIL}", "is dull"]


def test_subject_notes_are_omitted_from_terminal_and_report(fit_output):
    assert tw.load("run").models["problems"].item() == f"as text (subjects 2); drifts: {DETAIL} (subjects 3)"
    for text in (fit_output, tw.report("run").read_text(encoding="utf-8")):
        assert all(words in text for words in (DETAIL, "Look again.", "k1: is flat"))
        assert "is dull" not in text


def test_fitter_table_keeps_dtypes_and_appears_in_report(fit_output):
    sites = tw.load("run").sites
    assert sites["site"].tolist() == ["01", "2"]
    assert sites[["rounds", "weight"]].dtypes.tolist() == [int, float]
    assert "By site" in fit_output
    assert "<h3>By site</h3>" in Path(tw.report("run")).read_text(encoding="utf-8")
