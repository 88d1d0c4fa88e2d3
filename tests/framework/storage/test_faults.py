"""No fault leaves a wrong table, or a state that the same command cannot get out of."""

import errno
import fcntl
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest

import trialwise as tw
from helpers import ROOT, STICKY, assert_same_tables
from trialwise.ingestion import file_readers
from trialwise.ingestion.sheet import Sheet
from trialwise.util import limits
from trialwise.util.ast_normalisation import normalise_code
from trialwise_rl_two_stage.laplace_em import modes

FIT = "fit", "trials.csv", "--models", STICKY, "--models", "H:beta1+eta1", "--out", "run"


@pytest.fixture
def fitted(cli, choices):
    choices.to_csv("trials.csv", index=False)
    cli(*FIT)
    return pickle.loads(pickle.dumps(tw.load("run")))


@pytest.mark.slow
@pytest.mark.parametrize(("file", "damage"), [
    ("evidence.csv", lambda old: old[: old.rindex(b"\n", 0, -1) + 1]),
    ("evidence.csv", lambda old: old[:200]),
    ("models.csv", lambda old: old.replace(b",-", b",-1", 1)),
    ("models.csv", lambda old: b""),
])  # fmt: skip
def test_modified_table_is_rejected_and_restored_by_fit(cli, fitted, file, damage):
    Path("run", file).write_bytes(damage(Path("run", file).read_bytes()))
    assert file in cli("compare", "run", "--by", "bms", status=2)
    cli(*FIT)
    assert_same_tables(tw.load("run"), fitted)


@pytest.mark.parametrize("file", ["models.csv", "evidence.csv"])
def test_modified_version_1_table_is_rejected(cli, file):
    subprocess.run(["cp", "-r", ROOT / "tests/result_directories/version-1/two-stage", "old"], check=True)
    Path("old", file).write_text("".join(Path("old", file).read_text().splitlines(keepends=True)[:-1]))
    assert file in cli("compare", "old", status=2)


@pytest.mark.slow
def test_crlf_line_endings_do_not_change_digests(cli, fitted, bias):
    for file in Path("run").glob("*.*"):
        if file.suffix in (".csv", ".json"):
            file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert_same_tables(tw.load("run"), fitted)
    cli("fit", "trials.csv", "--plugin", bias, "--models", "Bias:bias", "--out", "own", "--jobs", 1)
    bias.write_bytes(b"# A comment.\r\n" + bias.read_bytes().replace(b"\n", b"\r\n"))
    assert "already in" in cli("fit", "trials.csv", "--plugin", bias, "--models", "Bias:bias", "--out", "own")


def test_normalise_code_uses_ast_unless_source_file_changed(tmp_path):
    def compile_function(source):
        (tmp_path / "f.py").write_text(source)
        return compile(source, tmp_path / "f.py", "exec").co_consts[0]

    first = compile_function("def f(x):\n    return x + 1\n")
    assert "BinOp" in repr(normalise_code(first))
    second = compile_function("def f(x):\n    return x + 22\n")
    assert normalise_code(first) != normalise_code(second)


@pytest.mark.long
def test_corrupt_compile_cache_is_rebuilt(tmp_path):
    (tmp_path / "twice.py").write_text(
        "from trialwise.compiled import kernel\n@kernel\ndef twice(x):\n    return 2 * x\n"
    )
    line = [
        sys.executable,
        "-c",
        "import twice; assert twice.twice(2) == 4; print(sum(twice.twice.stats.cache_hits.values()))",
    ]

    def count_cache_hits(**more):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | more
        return int(subprocess.run(line, cwd=tmp_path, env=environment, check=True, capture_output=True).stdout)

    assert count_cache_hits() == 0
    for pattern in ("*.nbi", "*.nbc"):
        for file in (tmp_path / "cache").rglob(pattern):
            file.write_bytes(b"")
        assert count_cache_hits() == 0
    assert (count_cache_hits(), count_cache_hits(NUMBA_CPU_NAME="generic")) == (1, 0)


def test_fit_resumes_after_disk_full_error(cli, fitted, monkeypatch):
    write_bytes = Path.write_bytes
    remaining_writes = iter([True, True])

    def write_until_full(path, content):
        if next(remaining_writes, False):
            return write_bytes(path, content)
        write_bytes(path, content[:9])
        raise OSError(errno.ENOSPC, "No space remaining_writes on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        assert "No space remaining_writes" in cli(*FIT[:-1], "again", status=1)
    cli(*FIT[:-1], "again")
    assert_same_tables(tw.load("again"), fitted)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_fit_works_without_flock(cli, choices, monkeypatch, code):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    assert len(tw.fit(choices, "run", models=[STICKY]).models) == 1
    choices.to_csv("t.csv", index=False)
    assert "already in" in cli("fit", "t.csv", "--models", STICKY, "--out", "run")


@pytest.mark.slow
def test_workers_exit_when_parent_is_killed(tmp_path):
    script = "import os, time\nfrom trialwise.parallel.executor import JobExecutor\n"
    script += "JobExecutor(2).map([lambda: open(str(os.getpid()), 'w') and time.sleep(60)] * 2, '')"
    run = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.DEVNULL)
    deadline = time.time() + 40

    def count_live_workers():
        states = [Path(f"/proc/{file.name}/stat") for file in tmp_path.iterdir()]
        return sum(state.exists() and ") Z" not in state.read_text() for state in states)

    while count_live_workers() < 2 and time.time() < deadline:
        time.sleep(0.1)
    assert count_live_workers() == 2
    run.kill()
    run.wait()
    while count_live_workers() and time.time() < deadline:
        time.sleep(0.1)
    assert not count_live_workers()


def test_row_limit_is_checked_before_reading(tmp_path, choices, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRIALS", 300)
    monkeypatch.setattr(file_readers, "read_delimited", None)
    monkeypatch.setattr(Sheet, "from_frame", None)
    choices.to_csv(tmp_path / "a.csv")
    choices.to_parquet(tmp_path / "a.parquet")
    for file in tmp_path.iterdir():
        with pytest.raises(tw.InputError, match="the limit is 300"):
            tw.read(file)


def test_home_directory_is_expanded(cli, choices, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    results = tw.fit(choices, "~/run", models=[STICKY])
    tw.score(choices, "~/run", "~/scores.csv")
    assert_same_tables(tw.load("~/run"), pickle.loads(pickle.dumps(results)))
    assert {path.name for path in tmp_path.glob("*/*")} == {"run", "scores.csv"}


@pytest.mark.parametrize("wrong", [
    {"seed": None}, {"seed": 1.5}, {"jobs": "2"}, {"models": 5}, {"models": [5]}, {"settings": ["a=1"]},
    {"columns": {"rt": 3}},
    {"keep": "subject=1"}, {"out": 7}, {"plugins": [3]}, {"formula": 3}, {"task": 2}, {"subjects_table": 4},
])  # fmt: skip
def test_invalid_argument_raises_input_error(choices, wrong):
    with pytest.raises(tw.InputError):
        tw.fit(choices, **{"models": [STICKY]} | wrong)


def test_compare_rejects_a_dataframe(choices):
    with pytest.raises(tw.InputError, match="Expected a result directory"):
        tw.compare(choices, by="bms")


@pytest.mark.slow
def test_study_file_path_may_contain_brackets(cli, choices):
    Path("lab [2025]/data").mkdir(parents=True)
    choices.to_csv("lab [2025]/data/a.csv", index=False)
    Path("lab [2025]/study.toml").write_text(
        f'[[fit]]\nname = "a"\ndata = "data/*.csv"\nmodels = "{STICKY}"\nanalyses = false'
    )
    assert "fitted to 4 subjects" in cli("run", "lab [2025]/study.toml")


@pytest.mark.slow
def test_only_bobyqa_requires_nlopt(choices, monkeypatch):
    options = {"models": [STICKY], "settings": {"optimizer": "bobyqa", "refine": False}}
    newton = tw.fit(choices, models=[STICKY], settings={"refine": False}).models["laplace_log_evidence"][0]
    monkeypatch.setitem(sys.modules, "nlopt", None)
    assert tw.fit(choices, models=[STICKY]).models["converged"][0]
    with pytest.raises(tw.InputError, match="needs the package nlopt"):
        tw.fit(choices, **options)
    monkeypatch.setattr(modes, "_run_nlopt", None)
    monkeypatch.setattr("trialwise_rl_two_stage.laplace_em.fitter.has_nlopt", lambda: True)
    assert tw.fit(choices, **options).models["laplace_log_evidence"][0] == pytest.approx(newton, abs=0.1)
