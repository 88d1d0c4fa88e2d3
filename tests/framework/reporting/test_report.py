import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import trialwise as tw
from helpers import STICKY
from trialwise.reporting.ranking_summary import describe_ranking

MARKUP_NAME = "<i>$\\x$&"


def build_ranking(*scores, error=0.1):
    names = [f"m{index}" for index in range(len(scores))]
    return pd.DataFrame({"model": names, "family": names, "score": scores, "log_evidence_se": error, "converged": True})


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (
            build_ranking(0, -8),
            "It leads m1 by 8.0 log units of the iBIC score (Monte Carlo error 0.14), which is very strong",
        ),
        (build_ranking(0, -2), "modest"),
        (build_ranking(0, -0.5), "too close to call"),
        (build_ranking(0, -4, error=2), "too close to call"),
        (build_ranking(0, np.nan), "nothing to compare it with. 1 model failed"),
        (build_ranking(np.nan), "No model could be fitted"),
        (build_ranking(0, -8).assign(converged=False), "did not converge"),
        (build_ranking(0, -40).assign(least_ess=[1.2, 300]), "m0 is ahead, but the ranking is provisional"),
    ],
)
def test_ranking_summary_reflects_gap_error_and_convergence(models, expected):
    assert expected in " ".join(describe_ranking(models, 5))


@pytest.mark.slow
def test_report_is_self_contained_and_escapes_names(cli, choices):
    data = choices.assign(subject=choices["subject"].replace("2", MARKUP_NAME))
    subjects_table = pd.DataFrame({"subject": data["subject"].unique(), "<u>age": [20, 31, 45, 28]})
    results = tw.fit(
        data,
        "run",
        models=["MB", "H:beta1+eta1"],
        subjects_table=subjects_table,
        settings={"covariates": "<u>age"},
        jobs=1,
    )
    cli("report", "run", "--figures", "pdf")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "<h1>No effect of &lt;u&gt;age on the parameters is established." in page
    assert results.models["model"][0] in page.replace("<wbr>", "")
    assert "whose mean followed all ~ `&lt;u&gt;age" in page
    assert not re.search("<i>|<u>|<script|<link|http", re.sub('src="data:[^"]*"', "", page))
    drawings = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall('base64,([^"]*)', page)]
    assert len(drawings) == 6
    assert MARKUP_NAME in [text.strip() for drawing in drawings for text in drawing.itertext()]
    assert Path("run/figures/stage1-stay.pdf").read_bytes().startswith(b"%PDF")
    assert not Path("run/analyses").exists()


@pytest.mark.slow
def test_report_shows_saved_analyses_and_settings(cli, key_presses):
    results = tw.fit(key_presses, "run", models=["Trigram", "UCRP"], settings={"refine": False, "draws": 77}, jobs=1)
    tw.analyse(results, only=["errors", "interference"])
    page = tw.report("run").read_text(encoding="utf-8")
    assert all(
        expected in page
        for expected in ("<h3>Errors</h3>", "interference does not apply", "77 draws", "best draw", "e1009866")
    )
    figures = tw.plot("run")
    assert set(figures) == {"ranking", "parameters", "held-out", "errors"}
    assert all(isinstance(figure, Figure) for figure in figures.values())
    assert "<table" in results._repr_html_()


def render_summary(results, tmp_path):
    page = tw.report(results, tmp_path / "page.html", jobs=1).read_text(encoding="utf-8").replace("<wbr>", "")
    return re.search('<div class="answer">(.*?)</div>', page, re.DOTALL)[1]


@pytest.mark.slow
def test_summary_reports_failed_predictive_checks_and_significant_effects(people, tmp_path):
    data = tw.simulate(STICKY, people, trials=150, seed=1)
    summary = render_summary(
        tw.fit(data, models=[STICKY], subjects_table=people, formula="all ~ group", jobs=1), tmp_path
    )
    assert "beats random choice" in summary
    assert "does not reproduce" not in summary
    headline = (
        r"<h1>k1 depends on group \(patient versus Control\): its median is (\S+) for group Control and (\S+) for"
    )
    control, patient = map(float, re.search(headline, summary).groups())
    assert [control, patient] == pytest.approx(list(people.groupby("group")["k1"].mean()), abs=0.2)
    assert "[T." not in summary
    assert "does not reproduce staying at stage 1" in render_summary(
        tw.fit(data, models=["MF:beta1+eta1"], jobs=1), tmp_path
    )


@pytest.mark.slow
def test_summary_reports_no_learning_for_random_choices(tmp_path):
    data = tw.simulate(STICKY, {"beta1": 0, "eta1": 0.5, "k1": 0}, subjects=5)
    results = tw.fit(data, models=[STICKY, "MF:beta1+eta1"], jobs=1)
    assert "does not beat random choice" in render_summary(results, tmp_path)


def test_intervals_of_probabilities_lie_within_0_and_1():
    truth = pd.DataFrame({"subject": [1, 2, 3], "beta1": 2, "eta1": 0.5, "k1": [6, 6, 0]})
    cells = tw.describe(tw.simulate(STICKY, truth))["stage1-stay-group"][:4]
    assert cells["upper"].max() == 1
