import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import trialwise as tw
from trialwise import figures
from trialwise.reporting.effect_summary import EffectSummary
from trialwise.reporting.problem_summary import format_best_model_notes
from trialwise.reporting.significance_summary import describe_reliability
from trialwise.reporting.study_table import build_study_tables
from trialwise.reporting.table_formats import format_latex, format_markdown
from trialwise.reporting.term_labels import format_term, parse_terms
from trialwise.workflows.analysis_execution import drop_baseline_rows

RW = "RW:eta+beta"
TIMES = "\N{MULTIPLICATION SIGN}"
OPTIONS = {"settings": {"nuisance_terms": False}, "jobs": 1}
PEOPLE = pd.DataFrame(
    {"subject": range(32), "age": np.linspace(10, 30, 32), "group": ["a", "b"] * 16, "site": list("xxyy") * 8}
)


@pytest.fixture(scope="module")
def trials():
    truth = PEOPLE[["subject"]].assign(eta=expit((PEOPLE["age"] - 20) / 6), beta=3 + 3 * (PEOPLE["group"] == "b"))
    return tw.simulate(RW, truth, trials=150, jobs=1).filter(regex="^(?!true_)")


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("C(half)[T.2]", "half (2 versus 1)"),
        ("C(half, contr.treatment(2))[T.1]", "half (1 versus 2)"),
        ("`start time`[T.9:30]:scale(age)", f"start time (9:30 versus 8:00) {TIMES} age (per SD)"),
        ("other[T.b]", "other (b versus the reference level)"),
        ("log(age)", "log(age)"),
    ],
)
def test_terms_are_shown_in_words(term, expected):
    assert format_term(parse_terms([term], {"half": ["1", "2"], "start time": ["8:00", "9:30"]})[term]) == expected


@pytest.mark.slow
@pytest.mark.parametrize("term", ["age", "scale(age)"])
def test_report_leads_with_a_covariate_effect_on_its_own_scale(trials, term, tmp_path):
    tw.fit(trials, tmp_path, models=[RW], subjects_table=PEOPLE, formula=f"eta ~ {term}", **OPTIONS)
    page = tw.report(tmp_path, tables="markdown", jobs=1).read_text(encoding="utf-8")
    medians = re.search(r"<h1>eta depends on age.*median is (\S+) at age 13.9 and (\S+) at age 26.1", page).groups()
    assert list(map(float, medians)) == pytest.approx(expit([-6.05 / 6, 6.05 / 6]), abs=0.08)
    assert "| eta | age" in (tmp_path / "tables/effects.md").read_text(encoding="utf-8")
    assert "Settings: <" not in page


@pytest.mark.slow
def test_effect_under_an_interaction_is_labelled_with_its_reference_level(trials):
    results = tw.fit(trials, models=[RW], subjects_table=PEOPLE, formula="beta ~ group * site", **OPTIONS)
    summary = EffectSummary(results, RW)
    row = next(summary.effects.itertuples())
    assert summary.format_label(row) == "group (b versus a), with site x"
    first, second = map(float, re.findall(r"(\S+) for group", summary.describe_size(row)))
    assert np.log(second / first) == pytest.approx(row.estimate, abs=0.01)
    assert [axis.get_ylabel() for axis in tw.plot(results)["effects"].axes] == ["beta"]


def test_exported_tables_keep_text_as_text():
    table = pd.DataFrame({"a_b": ["[x] 5% <$y$>|\\input"], "p": [1e-5]})
    assert r"{[}x] 5\% \textless{}\$y\$\textgreater{}\textbar{}\textbackslash input & \textless{}0.001" in format_latex(
        table
    )
    assert format_markdown(table).splitlines() == [
        r"| a\_b | p |",
        "| --- | ---: |",
        r"| \[x\] 5% \<\$y\$\>\|\\input | \<0.001 |",
    ]


@pytest.mark.slow
def test_evidence_is_pooled_only_over_different_subjects(trials):
    ids = trials["subject"].astype(int)
    selections = {"young": ids < 8, "old": ids >= 24, "overlapping": ids.between(6, 12)}
    fits = {name: tw.fit(trials[rows], models=[RW, "WSLS"], **OPTIONS) for name, rows in selections.items()}
    [(_, note, table)] = build_study_tables(fits)
    assert "young and overlapping have subjects in common" in note
    assert list(table) == ["model", *selections]
    del fits["overlapping"]
    [(_, _, table)] = build_study_tables(fits)
    total = sum(results.models.set_index("model")["log_marginal_likelihood"] for results in fits.values())
    assert list(table["pooled gap"]) == pytest.approx(list(total.max() - total[table["model"]]))
    assert table["pooled gap"].is_monotonic_increasing


def test_figures_omit_a_baseline_that_lost(trials):
    results = tw.fit(trials[:600], models=[RW, "Bias"], **OPTIONS)
    table = pd.DataFrame({"source": ["measured", *results.models["model"]]})
    assert list(drop_baseline_rows({"table": table}, results)["table"]["source"]) == ["measured", RW]


def test_points_lie_on_their_ticks_if_each_has_one_source():
    _, [axis] = figures.panels()
    figures.intervals(axis, pd.DataFrame({"source": ["a", "b"], "mean": 1, "lower": 0, "upper": 2}), "source")
    assert [line.get_xdata()[0] for line in axis.lines] == list(axis.get_xticks())


def test_group_column_is_not_listed_as_unused(trials):
    data = trials.assign(material=np.where(trials["subject"].astype(int) % 2, "words", "faces"))
    assert "material" in tw.read(data).unused
    assert "material" not in tw.read(data, group="material").unused


def test_simulate_does_not_print_default_coefficients_of_a_fit(key_presses, capsys):
    results = tw.fit(key_presses, models=["Trigram"], settings={"refine": False, "draws": 20}, jobs=1)
    tw.simulate("Trigram", results, jobs=1)
    assert capsys.readouterr().err.endswith("each subject's own stimuli and fitted coefficients.\n")


@pytest.mark.slow
def test_group_difference_is_stated_with_its_direction_and_size(tmp_path):
    settings = {"slow": {"b_intercept": 600}, "control": {"b_intercept": 300}}
    parts = [
        tw.simulate("Trigram", {"alpha": 4, "tau": 200}, subjects=4, trials=850, settings=values, seed=seed)
        for seed, values in enumerate(settings.values())
    ]
    data = pd.concat(
        part.assign(subject=arm + part["subject"], arm=arm) for arm, part in zip(settings, parts, strict=True)
    )
    tw.describe(data.filter(regex="^(?!true_)"), tmp_path, group="arm", jobs=1)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert float(re.search(r"\), (\S+) higher in slow than in control", page)[1]) == pytest.approx(300, rel=0.1)


def test_reliability_sentence_averages_all_pairs_of_levels():
    correlations = np.array([0.8, 0.6, 0.1, 0.9])
    margins = np.array([0.1, 0.3, 0.7, 0.6])
    rows = pd.DataFrame({"parameter": ["eta"] * 3 + ["beta"], "correlation": correlations})
    rows = rows.assign(lower=correlations - margins, upper=correlations + margins)
    manifest = SimpleNamespace(settings={"within": "session"})
    results = SimpleNamespace(tables=["reliability"], rows=lambda *_: rows, manifest=manifest)
    assert describe_reliability(results, RW) == [
        "Test-retest reliability is 0.50 for eta (0.10 to 0.80 over 3 pairs). The data say little of it for beta."
    ]


@pytest.mark.slow
def test_note_on_individual_differences_names_the_level():
    truths = {"equal": np.full(32, 0.4), "varied": np.linspace(0.03, 0.97, 32)}
    sessions = [
        tw.simulate(RW, PEOPLE[["subject"]].assign(eta=etas, beta=6), seed=seed, jobs=1).assign(session=name)
        for seed, (name, etas) in enumerate(truths.items())
    ]
    results = tw.fit(pd.concat(sessions), models=[RW], within="session", **OPTIONS)
    assert "eta (only at equal)" in " ".join(format_best_model_notes(results))


@pytest.mark.slow
def test_interaction_is_independent_of_covariate_origin(trials):
    people = PEOPLE.assign(year=2020 - PEOPLE["age"])
    by_age, by_year = (
        tw.fit(trials, models=[RW], subjects_table=people, formula=f"eta ~ group * {column}", **OPTIONS).effects
        for column in ("age", "year")
    )
    assert by_year["estimate"].iloc[-1] == pytest.approx(-by_age["estimate"].iloc[-1], abs=0.005)
    assert by_year["se"].iloc[-1] == pytest.approx(by_age["se"].iloc[-1], rel=0.1)
