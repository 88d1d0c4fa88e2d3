"""A formula is data, and its design is the one that a statistician would write."""

from types import SimpleNamespace

import numpy as np
import pytest

import trialwise as tw
from trialwise.inference import Design, Questions
from trialwise.inference.formulas import parse_formula

PARAMETERS = [tw.Parameter("w"), tw.Parameter("k")]


def people(levels=()):
    rows = [{"age": 20.0 + i**2, "group": "abc"[i % 3], "my dose": float(i % 2)} for i in range(12)]
    record = SimpleNamespace(n_observations=9)
    return [
        SimpleNamespace(id=str(i), covariates=row, records=dict.fromkeys(levels, record), n_observations=9)
        for i, row in enumerate(rows)
    ]


@pytest.mark.parametrize("term", [
    "I(open('made', 'w'))", "{open('made', 'w')}", "np.save('made', age)", "age.to_csv('made')", "I(age.__class__)",
    "C(group, contr.treatment.__init__)", "I([open('made', 'w') for x in age])", "I((lambda: 1)())", "I(9**9**9)",
    "I('a' * 9999999999)", "poly(age, 999999)", "Q('open')", "I(`age` + `x`y`)", "center(age, _state=age)",
    "I(age[0])", "I(f'{age}')", "(a+b+c+d+e+f)**99",
])  # fmt: skip
def test_a_formula_cannot_run_code(term, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tw.InputError, match="The formula"):
        parse_formula(f"w ~ {term}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("formula", "terms"), [
    ("w ~ group", ["group[T.b]", "group[T.c]"]),
    ("w ~ C(group, contr.treatment('c'))", [f"C(group, contr.treatment('c'))[T.{level}]" for level in "ab"]),
    ("w ~ age * `my dose`", ["age", "my dose", "age:my dose"]),
    ("w ~ log(age) + I(age**2)", ["log(age)", "I(age ** 2)"]),
])  # fmt: skip
def test_terms_go_to_the_parameters_on_the_left(formula, terms):
    design = Design.of(Questions((formula,)), PARAMETERS, people())
    assert [term for term in design.terms if term] == terms
    assert not design.matrix[:, 1, design.is_effect].any()


def test_an_effect_is_per_unit_of_its_term():
    subjects = people(["off", "on"])
    design = Design.of(Questions(("w ~ age * drug",), "drug", ("w",)), PARAMETERS, subjects)
    age = np.array([subject.covariates["age"] for subject in subjects])
    values = np.column_stack([1 + 2 * age, 1 + 2 * age + 3 + 4 * age, np.full(12, 5)])
    fitted = design.term_weights @ np.linalg.lstsq(design.matrix.reshape(36, -1), values.ravel())[0]
    assert dict(zip(design.terms[2:], fitted[2:], strict=True)) == pytest.approx(
        {"age": 2, "drug[T.on]": 3, "age:drug[T.on]": 4}
    )


@pytest.mark.parametrize("right", ["group * I(age + 2000)", "C(group, contr.treatment('c')) * center(age)"])
def test_prior_of_subject_means_is_independent_of_term_coding(right):
    designs = [Design.of(Questions((f"w ~ {terms}",)), PARAMETERS, people()) for terms in (right, "group * age")]
    roots = [design.matrix[:, 0] * design.prior[1] for design in designs]
    np.testing.assert_allclose(roots[0] @ roots[0].T, roots[1] @ roots[1].T, atol=1e-8)


def test_a_term_that_the_design_cannot_identify_stops_the_run():
    subjects = people()
    with pytest.raises(tw.InputError, match="cannot be told apart"):
        Design.of(Questions(("w ~ age + I(2 * age)",)), PARAMETERS, subjects).require_estimable(subjects)


@pytest.mark.parametrize(("right", "remedy"), [
    ("age + age**2", "I(age**2)"), ("age^2", "I(age**2)"), ("age*age", "I(age**2)"), ("age + age:age", "I(age**2)"),
    ("group * (age)**3", "I(age**3)"), ("log(age)**2", "I(log(age)**2)"), ("age * group * age", "I(age**2)"),
    ("(age + group) * age", "I(age**2)"), ("age / age", "I(age**2)"), ("age - `my dose`", "I(a - b)"),
])  # fmt: skip
def test_parse_formula_rejects_operator_that_drops_a_term(right, remedy):
    with pytest.raises(tw.InputError) as raised:
        parse_formula(f"w ~ {right}")
    assert remedy in str(raised.value)


@pytest.mark.parametrize("right", ["(age + `my dose`)**2", "age * `my dose` * group - group - age:group"])
def test_crossing_and_removal_of_distinct_terms_are_allowed(right):
    assert "age:my dose" in Design.of(Questions((f"w ~ {right}",)), PARAMETERS, people()).terms


@pytest.mark.parametrize(
    ("term", "omitted"), [("C(group, levels=['b', 'a'])", "'c'"), ("C(`my dose`, levels=[0])", "1")]
)
def test_design_rejects_levels_that_omit_a_value(term, omitted):
    with pytest.raises(tw.InputError, match=f"levels= omits {omitted}, which"):
        Design.of(Questions((f"w ~ {term}",)), PARAMETERS, people())
    assert Design.of(Questions(("w ~ C(group, levels=['c', 'b', 'a'])",)), PARAMETERS, people()).is_effect.sum() == 2
