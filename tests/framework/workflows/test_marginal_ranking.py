"""The marginal likelihood ranks every table that has it. The stub fitter makes it disagree with iBIC."""

from dataclasses import replace

import numpy as np
import pytest

import trialwise as tw
from trialwise.core.comparator import subject_scores
from trialwise.reporting.html_renderer import render_template
from trialwise.reporting.sections import build_report_context
from trialwise.workflows import fit_scheduler

SIMPLE = "MB:beta1+eta1"
COMPLEX = "MB:beta1+eta1+k1"
MARGINAL = "log_marginal_likelihood"


class StubSettings(tw.Settings):
    integrate: bool = True


class StubFitter(tw.Fitter):
    """Each parameter adds 5 to the summed evidence and 3 to the marginal likelihood. iBIC charges it over 5."""

    name = "stub"
    pools_subjects = True
    settings: StubSettings = StubSettings()

    def fit(self, model, subjects, seed):
        parameter_count = len(model.parameters)
        evidence = {
            "subject": [subject.id for subject in subjects],
            "log_evidence": np.full(len(subjects), (5 * parameter_count - 100) / len(subjects)),
            "log_evidence_se": np.zeros(len(subjects)),
        }
        fit = tw.Fit({"evidence": evidence}, n_hyperparameters=2 * parameter_count)
        if not self.settings.integrate:
            return fit
        return replace(fit, log_marginal_likelihood=3 * parameter_count - 100, log_marginal_likelihood_se=0.1)


@pytest.fixture
def fit_stub(choices):
    tw.register(StubFitter())
    return lambda *models, **options: tw.fit(choices, models=models, fitter="stub", jobs=1, **options)


def test_marginal_likelihood_orders_tables_and_gives_gaps(fit_stub):
    results = fit_stub(SIMPLE, COMPLEX)
    assert results.models["model"].tolist() == [COMPLEX, SIMPLE]
    assert results.ranking()["gap"].tolist() == pytest.approx([0, 3])
    assert tw.compare(results)["gap"].tolist() == pytest.approx([0, 3])
    assert tw.compare(results)["gap_se"][1] == pytest.approx(0.02**0.5)
    assert tw.compare(results, table="parameters")["log_bayes_factor"].item() == pytest.approx(3)
    assert tw.compare(results, by="bms")["model"][0] == COMPLEX
    totals = subject_scores(results.models, results.evidence).sum(axis=1)
    assert totals.to_dict() == pytest.approx({COMPLEX: -91, SIMPLE: -94})


def test_ibic_ignores_marginal_likelihood(fit_stub):
    results = fit_stub(SIMPLE, COMPLEX)
    ibic_gap = np.log(results.models["n_observations"][0]) - 5
    table = tw.compare(results, by="ibic")
    assert table["model"].tolist() == [SIMPLE, COMPLEX]
    assert table["gap"][1] == pytest.approx(ibic_gap)
    assert tw.compare(results, by="ibic", table="parameters")["log_bayes_factor"].item() == pytest.approx(-ibic_gap)


def test_compare_uses_ibic_if_one_fit_lacks_marginal_likelihood(fit_stub, capsys):
    unintegrated = fit_stub(SIMPLE, settings={"integrate": False})
    assert MARGINAL not in unintegrated.models
    table = tw.compare(unintegrated, fit_stub(COMPLEX))
    assert table["model"].tolist() == [SIMPLE, COMPLEX]
    assert MARGINAL not in table
    assert "Using ibic" in capsys.readouterr().err


def test_screening_selects_leaders_by_marginal_likelihood(fit_stub, monkeypatch):
    results = {}
    select_leaders = fit_scheduler._select_leaders
    monkeypatch.setattr(StubFitter, "with_fewer_draws", lambda self: self)
    monkeypatch.setattr(fit_scheduler, "_MAX_UNSCREENED_MODELS", 1)
    monkeypatch.setattr(fit_scheduler, "_select_leaders", lambda *args: results.setdefault(0, select_leaders(*args)))
    fit_stub(SIMPLE, COMPLEX)
    assert results[0][0] == COMPLEX


def test_marginal_likelihood_equals_score_without_hyperparameters(key_presses):
    models = tw.fit(key_presses, models=["Trigram", "Baseline"], settings={"pool": False}, jobs=1).models
    assert (models["score"] < models["log_evidence"]).all()
    assert models[MARGINAL].tolist() == pytest.approx(models["score"].tolist())
    assert models[f"{MARGINAL}_se"].tolist() == pytest.approx(models["log_evidence_se"].tolist())


@pytest.mark.parametrize("integrate", [True, False])
def test_report_mentions_ibic_only_if_it_ranks_by_it(fit_stub, integrate):

    results = fit_stub(SIMPLE, COMPLEX, settings={"integrate": integrate})
    page = render_template("report.html", **build_report_context(results, {}, results, [], None, None))
    assert ("iBIC" in page) != integrate
    assert ("by 3.0 log units (Monte Carlo error 0.14)" in page) == integrate
