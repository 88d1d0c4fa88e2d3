"""The examples of each documentation page run in order, in a temporary directory."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import trialwise as tw
from helpers import ROOT
from output_comparison import find_unmatched_segments

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml|output)\n(.*?)^```", re.MULTILINE | re.DOTALL)
LONG_PAGES = ("public-data.md", "paradigms.md", "conditions.md", "sleep.md", "two-tasks.md", "sample-size.md")
RANKING = """\
model n_parameters log_evidence log_evidence_se    gap
RW               2     -5563.86           0.125  0.000
EWA              3     -5564.06           0.134  0.200
WSLS             2     -5604.24           0.099  40.38
"""
EFFECTS = """\
parameter estimate      p
beta1        0.363 <0.001
eta1        -0.150  0.010
"""


def read_page(page):
    return page.read_text(encoding="utf-8")


def run_block(language, code, cli, capsys):
    """Run one code block and return its output. `trialwise` commands run in-process, which saves a second each."""
    if file_header := re.match(r"# (\S+\.(py|toml))\n", code):
        Path(file_header[1]).write_text(code, encoding="utf-8")
        return ""
    if language == "python":
        capsys.readouterr()
        exec(code, {})
        return capsys.readouterr().out
    printed = ""
    for command in re.findall(r"^for .*?^done$|^[^#\n][^\n]*", code, re.MULTILINE | re.DOTALL):
        if command.startswith("trialwise "):
            printed += cli(*shlex.split(command, comments=True)[1:])
        else:
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            subprocess.run(["bash", "-ec", command], env=os.environ | {"PATH": path}, check=True)
    return printed


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.long if page.name in LONG_PAGES else pytest.mark.slow)
        for page in PAGES
        if BLOCK.search(read_page(page))
    ],
)
def test_page_examples_run(page, cli, capsys, request, monkeypatch, nuisance_search):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # The other cores are running other tests.
    Path("examples").symlink_to(ROOT / "examples")
    printed = ""
    for language, code in BLOCK.findall(read_page(page)):
        if "data/" in code and not Path("data").exists():
            Path("data").symlink_to(request.getfixturevalue("reference") / "data")
        if language == "output":
            assert code.strip(".\n")
            assert find_unmatched_segments(code, printed) == [], printed
        else:
            printed = run_block(language, code, cli, capsys)


def select_lines(text, indices):
    lines = text.splitlines(keepends=True)
    return "".join(lines[index] for index in indices)


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        pytest.param(RANKING, select_lines(RANKING, [0, 3, 2, 1]), id="reversed ranking"),
        pytest.param(RANKING, select_lines(RANKING, [0, 1, 2]), id="missing row"),
        pytest.param(RANKING, RANKING.replace("EWA", "ORL"), id="other model in a tie"),
        pytest.param(RANKING, RANKING.replace("-5604.24", "-5606.24"), id="wrong evidence"),
        pytest.param(EFFECTS, select_lines(EFFECTS, [0, 2, 1]), id="swapped effects"),
        pytest.param(EFFECTS, EFFECTS.replace("0.363", "0.400"), id="wrong estimate"),
        pytest.param(EFFECTS, EFFECTS.replace("-0.150", " 0.150"), id="wrong sign"),
        pytest.param(EFFECTS, EFFECTS.replace("0.010", "0.025"), id="wrong p"),
        pytest.param("1920 are complete.\n", "1919 are complete.\n", id="wrong count"),
    ],
)
def test_comparison_rejects_different_output(shown, printed):
    assert find_unmatched_segments(shown, printed) == [shown]


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        pytest.param(RANKING, select_lines(RANKING, [0, 2, 1, 3]), id="swapped near tie"),
        pytest.param(RANKING, RANKING.replace("-5604.24", "-5604.44"), id="Monte Carlo error"),
        pytest.param(EFFECTS, EFFECTS.replace("<0.001", " 0.001"), id="p at the display limit"),
        pytest.param(f"{select_lines(RANKING, [0, 1])}...\n{EFFECTS}", RANKING + EFFECTS, id="omitted rows"),
    ],
)
def test_comparison_accepts_equivalent_output(shown, printed):
    assert find_unmatched_segments(shown, printed) == []


def test_navigation_lists_every_page():
    """Zensical's strict build does not check `nav`."""
    navigation = tomllib.loads(read_page(ROOT / "zensical.toml"))["project"]["nav"]
    listed_pages = [ROOT / "docs" / name for name in re.findall(r"[\w/-]+\.md", str(navigation))]
    assert sorted(listed_pages) == PAGES[1:]


def test_readme_links_resolve():
    """The strict site build checks the links of the other pages."""
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", read_page(PAGES[0]))):
        assert (ROOT / target).exists(), target
        if heading:
            titles = re.findall("^#+ (.*)", read_page(ROOT / target), re.MULTILINE)
            assert heading in [re.sub("[^a-z -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_documented_settings_match_declarations():
    page = read_page(ROOT / "docs/commands.md")
    for row in tw.catalogue()["settings"].itertuples():
        assert f"| `{row.setting}` | {row.default} | {row.about} |" in page


def test_every_public_name_is_in_the_api_reference():
    pages = read_page(ROOT / "docs/api.md") + read_page(ROOT / "docs/api-extending.md")
    assert set(tw.__all__) - set(re.findall(r"^::: trialwise\.(\w+)$", pages, re.MULTILINE)) == {"hookimpl"}
