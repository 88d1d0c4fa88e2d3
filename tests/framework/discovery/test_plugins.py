"""Writing, loading and editing plugins."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from helpers import BIAS, ROOT, assert_same_tables
from trialwise.discovery.registry import Registry

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_plugin_model_works_in_every_command_with_two_workers(cli):
    plugin = ["--plugin", EXAMPLES / "win_stay.py", "--jobs", 2]
    Path("p.csv").write_text("win,lose\n0.9,0.6\n")
    cli("simulate", "--model", "WinStay:win+lose", "--params", "p.csv", "--subjects", 6, "--out", "sim.csv", *plugin)
    assert "plain Python" not in cli(
        "fit", "sim.csv", "--models", "WinStay", "--models", "MF:beta1+eta1", "--out", "run", *plugin
    )
    assert_allclose(tw.load("run").group["natural_median"][:2], [0.9, 0.6], atol=0.04)
    for by in ("ibic", "bms", "held-out"):
        assert cli("compare", "run", "--by", by, *plugin).splitlines()[1].startswith("WinStay:win+lose")
    cli("analyse", "run", *plugin)
    cli("recover", "run", "--repeats", 1, "--out", "again", *plugin)
    assert pd.read_csv("again/confusion.csv")["studies_won"][0] == 1
    cli("fit", "sim.csv", "--models", "WinStay", "--fitter", "random-search", "--out", "search", *plugin)
    assert tw.load("search").models["model"][0] == "WinStay:win+lose"
    assert "--plugin" in cli("analyse", "run", status=2)


@pytest.mark.slow
def test_a_package_adds_a_task_with_no_change_to_the_framework(cli):
    plugin = ["--plugin", EXAMPLES / "bandit", "--jobs", 2]
    Path("p.csv").write_text("beta,eta,eta_loss\n5,0.7,0.15\n")
    cli(
        "simulate",
        "--model",
        "QLearner:beta+eta+eta_loss",
        "--params",
        "p.csv",
        "--subjects",
        8,
        "--out",
        "sim.csv",
        *plugin,
    )
    assert "Task bandit" in cli("fit", "sim.csv", "--out", "run", *plugin)
    assert_allclose(tw.load("run").group["natural_median"][:3], [5, 0.7, 0.15], rtol=0.25)
    assert "pseudo-r2" in cli("analyse", "run", *plugin)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new"), [("bias.py", "SCALE = 1.0", "SCALE = 9.0"), ("bias_helper.py", "-1.0", "-9.0")]
)
def test_plugin_edit_invalidates_code_and_job_caches(cli, bias, choices, file, old, new):
    before = tw.fit(choices, "run", models=["Bias"], plugins=[bias], jobs=2).models
    stamp = Path(file).stat()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))  # The same size and time, which fools other caches.
    assert "has changed since it was fitted" in cli("analyse", "run", "--plugin", bias, status=2)
    after = tw.fit(choices, "run", models=["Bias"], plugins=[bias], jobs=2)
    assert not np.allclose(before["log_evidence"], after.models["log_evidence"], rtol=0, atol=1e-6)
    assert_same_tables(after, tw.fit(choices, models=["Bias"], plugins=[bias], jobs=1))


@pytest.mark.slow
def test_a_model_from_a_notebook_is_replaced_when_its_cell_runs_again(key_presses):
    def run_cell(strength):
        @tw.loop_model("serial-rt", tw.Parameter("again", 0, 1))
        def Repeats(trials, again):
            repeated = trials.response[1:] == np.append(0, trials.stimulus[:-2])
            return np.append(0.25, np.where(repeated, strength * again, (1 - strength * again) / 3))

        tw.register(Repeats)
        return tw.score(key_presses, {"again": 0.8}, model="Repeats")["p_response"].max()

    assert [run_cell(1.0), run_cell(0.5)] == [0.8, 0.4]
    assert np.isfinite(tw.fit(key_presses, models=["Repeats"], jobs=2).models["score"]).all()


@pytest.mark.slow
def test_a_plugin_adds_a_fitter_a_comparator_and_an_analysis(cli, choices):
    Path("extras.py").write_text(
        """
import pandas as pd
import trialwise as tw
from trialwise import figures
from trialwise.extend import default_prior, parameter_rows
import numpy as np

class PointSettings(tw.Settings):
    z: float = 0.0

class AtAPoint(tw.Fitter):
    name, settings = "point", PointSettings()
    def fit(self, model, subjects, seed):
        [subject] = subjects
        vector = default_prior(model.parameters)(np.full((1, len(model.parameters)), self.settings.z))
        evidence = {"subject": [subject.id], "log_evidence": model.likelihood(subject)(vector)}
        parameters = parameter_rows(model, subject, vector, np.stack([vector] * 2, 1))
        return tw.Fit({"evidence": evidence, "parameters": parameters})

class Worst(tw.Comparator):
    name = "worst"
    def compare(self, fits, families):
        return fits.models.sort_values("score")[["model"]]

class Wins(tw.Analysis):
    name, task = "wins", "two-stage"
    def run(self, inputs):
        rows = [("measured", case.subject.id, case.columns["reward"].mean()) for case in inputs.cases]
        return pd.DataFrame(rows, columns=["source", "subject", "effect"])
    def figure(self, table, group):
        return figures.panels()[0]

offered = [AtAPoint(), Worst(), Wins()]
"""
    )
    results = tw.fit(choices, "run", models=["MB"], fitter="point", settings={"z": 0.5}, plugins=["extras.py"], jobs=2)
    expected = tw.score(choices, {"beta1": np.e, "eta1": 1 / (1 + np.exp(-1))}, model="MB:beta1+eta1")[
        "log_likelihood"
    ].sum()
    assert results.models.set_index("model")["score"]["MB:beta1+eta1"] == pytest.approx(expected)
    assert (
        results.models["score"][
            results.models["model"] == tw.compare("run", by="worst", plugins=["extras.py"])["model"].iloc[0]
        ].item()
        == results.models["score"].min()
    )
    wins = tw.analyse("run", only=["wins"], plugins=["extras.py"])["wins-group"]
    assert wins["mean"].item() == pytest.approx(choices["reward"].mean())


def install_plugin(directory, name, source):
    """Write the minimal metadata for Python to treat the module `name` as an installed plugin."""
    (directory / f"{name}.py").write_text(source)
    (info := directory / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[trialwise]\n{name} = {name}\n")


@pytest.mark.parametrize(("name", "source", "cause"), [
    ("a_broken_import", "import not_there", "not_there"),
    ("a_misspelt_hook", "import trialwise as tw\n@tw.hookimpl\ndef trialwise_modles(): ...", "trialwise_modles"),
    ("a_failing_hook", "import trialwise as tw\n@tw.hookimpl\ndef trialwise_models(): 1 / 0", "ZeroDivisionError"),
])  # fmt: skip
def test_a_plugin_that_fails_to_load_is_named_and_the_others_work(cli, tmp_path, monkeypatch, name, source, cause):
    install_plugin(tmp_path, name, source)
    monkeypatch.syspath_prepend(tmp_path)
    output = cli("list")
    assert re.search(f"plugin {name} failed to load.*{cause}", output)
    assert "H-MB-MF" in output
    assert cause in cli("check", name, status=2)
    assert cause in cli("list", "--plugin", f"{name}.py", status=2)


def test_name_clash_error_names_both_plugins(cli):
    Path("mine.py").write_text(
        (EXAMPLES / "win_stay.py").read_text().replace("WinStay", "UCRP").replace(', tied_to="win"', "")
    )
    assert re.search("Both ddcrp_ngram and .*mine.py register 'UCRP'", cli("list", "--plugin", "mine.py", status=2))


@pytest.mark.slow
def test_a_new_plugin_passes_the_checks_and_its_own_test(cli):
    cli("new-plugin", "my-model")
    assert cli("check", "my-model").count("10 of 10") == 2
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd="my-model", check=True, capture_output=True)
    assert "already exists" in cli("new-plugin", "my-model", status=2)
    assert "installed module" in cli("new-plugin", "numpy", status=2)
    assert (tw.new_plugin(Path("another")) / "pyproject.toml").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("definition", "use"), [
    ("import lab.rules", "lab.rules.CAP"),
    ("import functools\n@functools.cache\ndef cap(): return 0.25", "cap()"),
    ("import functools\ncap = functools.partial(lambda: 0.25)", "cap()"),
    ("import pandas\ncaps = pandas.Series([0] * 99 + [0.25] + [0] * 99)", "caps[99]"),
])  # fmt: skip
def test_source_digest_covers_indirect_dependencies(cli, definition, use):
    Path("lab").mkdir()
    Path("lab/__init__.py").touch()
    model = f"@tw.loop_model('two-stage', tw.Parameter('x'))\ndef Capped(trials, x): return {use}"
    digests = []
    for value in ("0.25", "0.25", "0.75"):
        Path("lab/rules.py").write_text(f"CAP = {value}")
        Path("capped.py").write_text(f"import trialwise as tw\n{definition}\n{model}".replace("0.25", value))
        digests.append(Registry(["capped.py"]).model("Capped").source_digest())
    assert digests[0] == digests[1] != digests[2]


def test_an_edit_to_a_fitter_in_a_notebook_changes_the_next_run(cli, choices):
    cell = """
import trialwise as tw
class Flat(tw.Fitter):
    name = "flat"
    def fit(self, model, subjects, seed):
        return tw.Fit({"evidence": {"subject": [subjects[0].id], "log_evidence": [VALUE]}})
tw.register(Flat())
"""
    for value in (-1.0, -2.0):
        exec(cell, {"__name__": "__main__", "VALUE": value})
        results = tw.fit(choices, "run", models=["MB:beta1+eta1"], fitter="flat", jobs=1)
        assert results.models["log_evidence"].item() == 4 * value


@pytest.mark.slow
def test_plugin_task_resumes_until_edited(cli):
    shutil.copytree(EXAMPLES / "bandit", "mine")
    cli("simulate", "--plugin", "mine", "--model", "QLearner:beta+eta", "--subjects", 3, "--out", "arms.csv")
    line = ["fit", "arms.csv", "--plugin", "mine", "--out", "run", "--jobs", "1"]
    subprocess.run([sys.executable, "-m", "trialwise", *line], check=True, capture_output=True)
    assert "already in" in cli(*line)
    before = tw.load("run").models
    source = Path("mine/src/trialwise_bandit/task.py")
    source.write_text(source.read_text().replace('columns["payout"][used]', '1 - columns["payout"][used]'))
    cli(*line)
    assert tw.load("run").models["score"].max() < before["score"].max() - 10


@pytest.mark.slow
def test_removed_variants_are_dropped_from_results(bias, choices):
    tw.fit(choices, "run", models=["Bias"], plugins=[bias], jobs=1)
    assert len(tw.fit(choices, "run", models=["MB:beta1+eta1"], jobs=1).models) == 3
    bias.write_text(BIAS.replace("bias2", "second"))
    names = set(tw.fit(choices, "run", models=["Bias"], plugins=[bias], jobs=1).models["model"])
    assert names == {"MB:beta1+eta1", "Bias:bias", "Bias:bias+second"}


def test_every_function_takes_a_model_object():
    @tw.loop_model("two-stage", tw.Parameter("p", 0, 1))
    def Right(trials, p):
        return np.where(trials.action1 == 1, p, 1 - p), np.full(len(trials.state), 0.5)

    data = tw.simulate(Right, {"p": 0.8}, subjects=4)
    assert tw.score(data, {"p": 0.8}, model=Right[0])["p_action1"].max() == 0.8
    results = tw.fit(data, models=[Right, "MB:beta1+eta1"], jobs=1)
    assert tw.compare(results, models=[Right])["model"].tolist() == ["Right"]
    assert set(tw.analyse(results, models=Right, only=["pseudo-r2"])["pseudo-r2"]["model"]) == {"Right"}
    assert tw.recover(results, models=[Right], repeats=1)["recovery"]["parameter"].tolist() == ["p"]


def test_duplicate_name_and_unknown_task_raise_input_error(bias, choices):
    duplicates = [tw.loop_model("two-stage", tw.Parameter("x"), name="Twin")(lambda trials, x: x) for _ in range(2)]
    with pytest.raises(tw.InputError, match="both named 'Twin'"):
        tw.fit(choices, models=duplicates)
    bias.write_text(BIAS.replace("two-stage", "two_stage"))
    with pytest.raises(tw.InputError, match=r"task of the model Bias: 'two_stage'\. Did you mean 'two-stage'"):
        tw.fit(choices, models=["Bias"], plugins=[bias])


def test_missing_plugin_path_is_named(cli):
    assert re.search("no plugin file or directory .*absent.py", cli("list", "--plugin", "absent.py", status=2))
