"""The tests of groups and sessions against the classical ones that they reduce to, and under the null."""

import numpy as np
import pytest
from scipy import stats

from trialwise.inference import mixed_design_tests


def test_two_groups_and_two_sessions_are_welch_tests():
    groups = np.repeat([0, 1], [7, 15])
    values = np.random.default_rng(0).normal(groups[:, None], 3 - 2 * groups[:, None], (22, 2))
    tests = mixed_design_tests(values, groups, "session")
    for term, score in (("group", values.mean(axis=1)), ("group:session", values[:, 1] - values[:, 0])):
        welch = stats.ttest_ind(score[7:], score[:7], equal_var=False)
        assert tests[term] == pytest.approx(
            (score[7:].mean() - score[:7].mean(), welch.statistic**2, 1, welch.df, welch.pvalue)
        )


def test_one_group_is_the_greenhouse_geisser_test():
    values = np.random.default_rng(1).normal(0.2, 1, (12, 4)).cumsum(axis=1)
    centred = values - values.mean(axis=1, keepdims=True)
    f = 12 * centred.mean(axis=0).var(ddof=1) / (np.sum((centred - centred.mean(axis=0)) ** 2) / (11 * 3))
    eigenvalues = np.linalg.eigvalsh(np.cov(centred.T))
    df = eigenvalues.sum() ** 2 / np.sum(eigenvalues**2)
    tests = mixed_design_tests(values, np.zeros(12, dtype=int), "session")
    assert tests["session"][1:] == pytest.approx((f, df, 11 * df, stats.f.sf(f, df, 11 * df)))
    assert tests["mean"].p == pytest.approx(stats.ttest_1samp(values.mean(axis=1), 0).pvalue)


@pytest.mark.slow
def test_unequal_groups_with_drift_and_missed_sessions_keep_the_level():
    rng = np.random.default_rng(2)
    groups = np.repeat([0, 1, 2], [8, 12, 25])
    rejections = []
    for _ in range(800):
        values = (rng.standard_normal((45, 4)).cumsum(axis=1) + rng.standard_normal((45, 1))) * (3 - groups[:, None])
        values[rng.random(values.shape) < 0.1] = np.nan
        rejections.append([test.p < 0.05 for test in mixed_design_tests(values, groups, "session").values()])
    assert np.all(np.abs(np.mean(rejections, axis=0) - 0.05) < 0.03)
