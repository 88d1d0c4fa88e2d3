import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import settings
from scipy.special import expit

import trialwise as tw
from helpers import BIAS, HELPER
from trialwise.cli import main
from trialwise.discovery import registry
from trialwise.workflows import fitting
from trialwise.workflows.nuisance_search import SearchSettings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


class _SearchOffByDefault(SearchSettings):
    nuisance_terms: bool = False


@pytest.fixture(scope="session", autouse=True)
def _fit_only_selected_models():
    """Make `nuisance_terms=false` the default, since the search would multiply the time of tests of other features."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "SearchSettings", _SearchOffByDefault)
        yield


@pytest.fixture
def nuisance_search(monkeypatch):
    """Restore the product's default of `nuisance_terms=true`."""
    monkeypatch.setattr(fitting, "SearchSettings", SearchSettings)


@pytest.fixture(scope="session")
def reference():
    """The directory of third-party data and published results, which are not in this repository."""
    if directory := os.environ.get("TRIALWISE_REFERENCE"):
        return Path(directory).resolve()
    skip_or_fail = pytest.fail if os.environ.get("CI") else pytest.skip
    skip_or_fail("set TRIALWISE_REFERENCE to the directory that holds data/ and cases/")


@pytest.fixture(scope="session")
def hbayesdm(reference):
    return tw.read(reference / "data/two_stage/hbayesdm.txt")


@pytest.fixture(scope="session")
def p101(reference):
    """Read for the paper's analysis."""
    settings = {"split_sessions": "1,9,10", "regressors": "paper", "triplets": "all"}
    return tw.read(reference / "data/serial_rt/elteto2022_p101.csv", settings=settings)


@pytest.fixture(scope="session")
def choices():
    """Four simulated subjects on the two-stage task."""
    parameters = {"beta1": 4, "eta1": 0.5, "k1": 0.5}
    return tw.simulate("MB:beta1+eta1+k1", parameters, subjects=4, trials=150, seed=3).filter(regex="^(?!true_)")


@pytest.fixture(scope="session")
def key_presses():
    """Two simulated subjects with two sessions of ten ASRT blocks."""
    parameters = {"alpha": 3, "tau": 60}
    design = {"blocks_per_session": 10, "b_surprisal": 80}
    return tw.simulate("Trigram", parameters, subjects=2, trials=1700, settings=design).filter(regex="^(?!true_)")


@pytest.fixture(scope="session")
def people():
    """The covariates of 40 subjects, and parameters of MB:beta1+eta1+k1 that depend on the covariates."""
    z = np.random.default_rng(0).standard_normal((5, 40))
    table = pd.DataFrame({"subject": range(40), "age": 40 + 10 * z[3], "group": ["patient", "Control"] * 20})
    return table.assign(
        beta1=4 * np.exp(0.3 * z[0] + 0.4 * z[3]),
        eta1=expit(0.8 * z[1]),
        k1=0.5 + 0.3 * z[0] + 0.2 * z[2] + 0.6 * (table["group"] == "patient"),
    )


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """A function that runs a command in a temporary directory, asserts its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run_command


@pytest.fixture(autouse=True)
def _no_registration_outlives_its_test(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture
def bias(cli):
    """A plugin file with a helper module beside it."""
    Path("bias_helper.py").write_text(HELPER)
    Path("bias.py").write_text(BIAS)
    return Path("bias.py")
