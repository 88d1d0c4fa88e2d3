"""The import contracts detect violations, and shared code references no task or plugin."""

import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from helpers import ROOT

FRAMEWORK = ROOT / "framework/trialwise"
PUBLIC_MODULES = ["compiled", "extend", "inference", "tasks.one_choice", "tasks.serial_rt", "tasks.two_stage"]


@pytest.mark.parametrize(("file", "line", "contract"), [
    ("framework/trialwise/core/model.py", "import trialwise.parallel.executor", "only those below it"),
    ("framework/trialwise/tasks/two_stage/task.py", "import trialwise.analyses.simulated_runs", "only those below it"),
    ("framework/trialwise/cli/display.py", "import trialwise.extend", "only those below it"),
    ("framework/trialwise/core/dataset.py", "import trialwise.ingestion.table", "only those below it"),
    ("framework/trialwise/ingestion/loader.py", "import trialwise.discovery.registry", "only those below it"),
    ("framework/trialwise/ingestion/loader.py", "import trialwise.simulation.task_simulator", "only those below it"),
    ("framework/trialwise/storage/results.py", "import trialwise.workflows.fit_scheduler", "only those below it"),
    ("framework/trialwise/core/subject.py", "import trialwise.core.model", "in a cycle"),
    ("plugins/rl_two_stage/trialwise_rl_two_stage/__init__.py", "import trialwise.core.model", "documented surface"),
    ("plugins/ddcrp_ngram/trialwise_ddcrp_ngram/__init__.py", "import trialwise.compiled.jit", "documented surface"),
    ("plugins/ddcrp_ngram/trialwise_ddcrp_ngram/__init__.py", "import trialwise_rl_two_stage", "imports another"),
])  # fmt: skip
def test_forbidden_import_breaks_contract(tmp_path, file, line, contract):
    for directory in ("framework", "plugins"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / file).open("a") as source:
        source.write(f"{line}\n")
    paths = os.pathsep.join(map(str, [tmp_path / "framework", *tmp_path.glob("plugins/*")]))
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    process = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths}, cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert f"{contract} BROKEN" in process.stdout


def find_files_matching(pattern, excluded_parts=()):
    sources = [path for path in FRAMEWORK.rglob("*") if path.suffix in (".py", ".html")]
    shared = [path for path in sources if not set(excluded_parts) & set(path.parts)]
    return [path.name for path in shared if re.search(pattern, path.read_text(encoding="utf-8"))]


def test_framework_references_no_plugin():
    assert find_files_matching(r"rl_two_stage|ddcrp_ngram|choice_models|laplace-em|random-search|HCRP|H-MB") == []


def test_shared_code_references_no_task():
    assert (
        find_files_matching(
            r"one[-_]choice|two.stage|serial.rt|r2_test|split_sessions|action1", excluded_parts=["tasks", "builtin.py"]
        )
        == []
    )


def test_no_submodule_shadows_public_name():
    import trialwise

    assert not {path.stem for path in FRAMEWORK.iterdir()} & set(trialwise.__all__)


@pytest.mark.parametrize("name", PUBLIC_MODULES)
def test_public_names_exist_and_are_documented(name):
    module = import_module(f"trialwise.{name}")
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    for public_name in module.__all__:
        getattr(module, public_name)
        assert f"`{public_name}`" in page


@pytest.mark.slow
def test_worker_modules_do_not_import_pandas():
    modules = "trialwise_rl_two_stage.laplace_em.fitter, trialwise_rl_two_stage.models.families"
    modules += ", trialwise_ddcrp_ngram.random_search.fitter, trialwise_ddcrp_ngram.models.reaction_times"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('pandas' in sys.modules)"], check=True)
