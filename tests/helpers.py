from pathlib import Path

import pandas as pd

from trialwise.discovery.registry import Registry

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests/cases"
TABLES = ("models", "evidence", "parameters", "group", "units", "problems")
HABIT = "H-MB:beta1+eta1+k2+phi", {"beta1": 4, "eta1": 0.5, "k2": 0.8, "phi": 1}
PLANNER = "MB:beta1+eta1+k1+phi", {"beta1": 4, "eta1": 0.5, "k1": 0.5, "phi": 1}
RAT = {"environment": "rat"}
STICKY = "MB:beta1+eta1+k1"
VEKONY = {
    "subject": "participant",
    "block": "block_number",
    "stimulus": "stimulus_position_num",
    "response": "response_key_pressed",
    "rt": "rt_non_cumulative_s",
}
BIAS = """
import numpy as np
import trialwise as tw
from bias_helper import squash

SCALE = 1.0

@tw.loop_model("two-stage", tw.Parameter("bias"), tw.Parameter("bias2", tied_to="bias"))
def Bias(trials, bias, bias2):
    return squash(SCALE * bias * (2 * trials.action1 - 1)), squash(bias2 * (2 * trials.action2 - 1))
"""
HELPER = "import numpy as np\ndef squash(x):\n    return 1 / (1 + np.exp(-1.0 * x))\n"


def model(name, task, **settings):
    return Registry().model(name, task).configured(settings)


def assert_same_tables(first, second):
    for name in TABLES:
        pd.testing.assert_frame_equal(first[name], second[name], check_exact=True)


def assert_matches_csv(table, path):
    """Assert that `table` has exactly the cells of the CSV file at `path`."""
    cells = pd.read_csv(path, dtype=str, keep_default_na=False)
    assert table.columns.tolist() == cells.columns.tolist()
    for name, column in table.items():
        if pd.api.types.is_float_dtype(column):
            assert column.dropna().tolist() == [float(cell) for cell in cells[name] if cell]
        else:
            assert ["" if pd.isna(cell) else str(cell) for cell in column] == cells[name].tolist()
