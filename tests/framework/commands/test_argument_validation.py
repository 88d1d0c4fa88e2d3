"""The signatures of the public functions, and the validation of their arguments."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import trialwise as tw
from helpers import STICKY, assert_same_tables
from trialwise.commands.argument_validation import _build_validator

FUNCTION_NAMES = [name for name in tw.__all__ if inspect.isfunction(getattr(tw, name))]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_signature_and_validator_resolve(name):
    function = getattr(tw, name)
    parameters = inspect.signature(function).parameters
    assert parameters
    if hasattr(function, "__wrapped__"):
        assert callable(_build_validator(function.__wrapped__))


def test_error_names_the_argument_and_its_value(choices):
    with pytest.raises(tw.InputError, match=r"jobs='2' is invalid. Input should be a valid integer"):
        tw.fit(choices, jobs="2")


def test_numpy_values_iterables_and_none_are_accepted(cli, choices):
    expected = tw.fit(choices, models=[STICKY], seed=1, jobs=1)
    results = tw.fit(choices, Path("run"), models=iter([STICKY]), plugins=None, seed=np.int64(1), jobs=1)
    assert_same_tables(results, expected)
