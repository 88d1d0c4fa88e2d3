"""Each check of a task, fitter, comparator or analysis fails on a component with the matching defect."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import trialwise as tw
from trialwise.analyses.pseudo_r2 import PseudoR2
from trialwise.comparators.fixed_effects import IBIC
from trialwise.conformance import analyses, comparators, fitters, tasks
from trialwise.conformance.assertions import RandomChoiceModel
from trialwise.tasks.two_stage.task import TwoStage
from trialwise_ddcrp_ngram.random_search.fitter import RandomSearch


def build_with_overrides(base, **changes):
    """Return an instance of a subclass of `base` with the attributes in `changes` overridden."""
    return type("Defective", (base,), changes)()


def wrap_result(base, method, change):
    """Return an instance of a subclass of `base` whose `method` passes its result through `change`."""
    return build_with_overrides(
        base, **{method: lambda self, *arguments: change(getattr(base, method)(self, *arguments), *arguments)}
    )


def build_unpicklable(base):
    component = base()
    component.lock = threading.Lock()
    return component


def draw_unseeded(size):
    return np.random.default_rng().random(size)


def overwrite_design(simulated, model, vectors, design, rng):
    design["reward"][:] = simulated["reward"]
    return simulated


def with_columns(table, **changes):
    def change(fit, *_):
        old = fit.tables[table]
        return replace(fit, tables=fit.tables | {table: old | {name: f(old[name]) for name, f in changes.items()}})

    return wrap_result(RandomSearch, "fit", change)


def fit_with_nan_replaced(self, model, subjects, seed):
    [subject] = subjects
    return RandomSearch.fit(
        self, model, [replace(subject, trials=subject.trials._make([np.nan_to_num(subject.trials[0])]))], seed
    )


def overwrite_rewards(table, inputs):
    inputs.cases[0].columns["reward"][:] = 0
    return table


def add_rank_column(table, fits, families):
    fits.models["rank"] = fits.models["score"].rank()
    return table


BROKEN = {
    tasks: {
        "declarations_agree": build_with_overrides(TwoStage, events=("action1", "state", "reward")),
        "subjects_are_whole": wrap_result(
            TwoStage, "subject", lambda subject, *_: replace(subject, units=(slice(1, None),))
        ),
        "deterministic": wrap_result(
            TwoStage, "simulate", lambda out, *_: out | {"reward": 1 * (draw_unseeded(1700) < 0.5)}
        ),
        "inputs_unchanged": wrap_result(TwoStage, "simulate", overwrite_design),
        "reads_what_it_simulates": wrap_result(
            TwoStage, "readable", lambda out, _: out | {"reward": 1 - out["reward"]}
        ),
        "simulation_follows_the_model": build_with_overrides(
            TwoStage, simulate=lambda self, _, *rest: TwoStage.simulate(self, RandomChoiceModel(self), *rest)
        ),
        "survives_a_worker": build_unpicklable(TwoStage),
    },
    fitters: {
        "tables_are_whole": wrap_result(
            RandomSearch, "fit", lambda fit, *_: tw.Fit({"evidence": fit.tables["evidence"]})
        ),
        "deterministic": with_columns("evidence", log_evidence=lambda values: values - draw_unseeded(1)),
        "finds_the_parameters": with_columns("parameters", estimate=lambda p: np.log(p / (1 - p))),
        "evidence_is_plausible": with_columns("evidence", log_evidence=np.negative),
        "failure_is_not_hidden": build_with_overrides(RandomSearch, fit=fit_with_nan_replaced),
        "survives_a_worker": build_unpicklable(RandomSearch),
    },
    comparators: {
        "best_comes_first": wrap_result(IBIC, "compare", lambda table, *_: table.sort_values("score")),
        "every_model_is_listed": wrap_result(IBIC, "compare", lambda table, *_: table.dropna(subset="score")),
        "a_row_for_each_family": build_with_overrides(
            IBIC, compare=lambda self, fits, families: IBIC.compare(self, fits, False)
        ),
        "deterministic": wrap_result(IBIC, "compare", lambda table, *_: table.assign(weight=draw_unseeded(len(table)))),
        "order_has_no_effect": wrap_result(
            IBIC,
            "compare",
            lambda table, fits, _: table.assign(
                size=fits.models["n_parameters"][: len(table)] ** 2 + fits.evidence["log_evidence"][0]
            ),
        ),
        "inputs_unchanged": build_with_overrides(
            IBIC,
            compare=lambda self, *arguments, **options: add_rank_column(
                IBIC.compare(self, *arguments, **options), arguments[0], None
            ),
        ),
    },
    analyses: {
        "table_suits_its_declaration": build_with_overrides(PseudoR2, values=("effect",)),
        "runs_without_a_fit": build_with_overrides(
            PseudoR2, run=lambda self, inputs: inputs.models[0] and PseudoR2.run(self, inputs)
        ),
        "deterministic": wrap_result(PseudoR2, "run", lambda table, _: table.assign(value=draw_unseeded(len(table)))),
        "inputs_unchanged": wrap_result(PseudoR2, "run", overwrite_rewards),
        "draws_a_figure": wrap_result(PseudoR2, "figure", lambda figure, *_: figure.axes[0]),
    },
}


@pytest.mark.parametrize("kind", BROKEN)
def test_every_check_has_a_broken_example(kind):
    assert list(BROKEN[kind]) == [check.__name__.removeprefix("check_") for check in kind.CHECKS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "broken"), [pair for examples in BROKEN.values() for pair in examples.items()], ids=str
)
def test_check_reports_its_defect(check, broken):
    problem = tw.check(broken).groupby("check")["problem"].first()[check]
    assert problem
    assert "Error" not in problem or check == "survives_a_worker", "the check must find the fault, and not just crash"


def test_task_without_simulator_runs_only_applicable_checks(capsys):
    table = tw.check(build_with_overrides(TwoStage, design=tw.Task.design))
    assert table["check"].tolist() == ["declarations_agree"]
    assert "do not apply" in capsys.readouterr().err
