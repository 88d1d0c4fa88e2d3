import numpy as np
import pytest
from numpy.testing import assert_allclose

from trialwise.compiled import SINGLE_WIDTH, WIDTH, exp, kernel, load, log, log_add, store


@kernel
def apply_all(x, out):
    for row in range(len(x)):
        store(out, (0, row), exp(load(x, row)))
        store(out, (1, row), log(exp(load(x, row))))
        store(out, (2, row), log_add(load(x, row), 1.0))


def test_single_precision_functions_match_numpy():
    x = np.random.default_rng(0).uniform(-1, 1, (600, SINGLE_WIDTH)) * np.geomspace(1e-3, 85, 600)[:, None]
    x = x.astype(np.float32)
    out = np.empty((3, *x.shape), np.float32)
    apply_all(x, out)
    assert_allclose(out[0], np.exp(x.astype(float)), rtol=1e-6)
    assert_allclose(out[1], np.log(out[0].astype(float)), rtol=1e-6)
    assert_allclose(out[2], np.logaddexp(x.astype(float), 1), rtol=1e-6)


def test_double_precision_functions_match_numpy():
    x = np.random.default_rng(0).uniform(-1, 1, (600, WIDTH)) * np.geomspace(1e-3, 700, 600)[:, None]
    out = np.empty((3, *x.shape))
    apply_all(x, out)
    assert_allclose(out[0], np.exp(x), rtol=2e-13)
    assert_allclose(out[1], np.log(out[0]), rtol=1e-13)
    assert_allclose(out[2], np.logaddexp(x, 1), rtol=1e-13)


@pytest.mark.parametrize(("dtype", "width"), [(np.float64, WIDTH), (np.float32, SINGLE_WIDTH)])
def test_exp_underflows_to_zero_and_keeps_nan(dtype, width):
    x = np.resize(np.array([-750, -1e30, -np.inf, np.nan], dtype), (1, width))
    out = np.empty((3, 1, width), dtype)
    apply_all(x, out)
    np.testing.assert_array_equal(out[0, 0, :4], [0, 0, 0, np.nan])
