"""Locks on a result directory, and the posteriors in it."""

import errno
import fcntl
import os
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import trialwise as tw
from helpers import STICKY
from trialwise.storage.locking import lock_directory
from trialwise.workflows import posterior_sampling

SHORT_CHAINS = {"settings": {"ess": 50, "max_draws": 50}, "jobs": 1}


@pytest.fixture
def fitted(cli, choices):
    return tw.fit(choices, "run", models=[STICKY], jobs=1)


@pytest.fixture
def draw_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(posterior_sampling, "sample_posterior", lambda *arguments: calls.append(arguments))
    return calls


def test_sample_raises_before_sampling_when_directory_is_locked(fitted, draw_calls):
    with lock_directory(Path("run")), pytest.raises(tw.InputError, match="Another trialwise process"):
        tw.sample("run", **SHORT_CHAINS)
    assert draw_calls == []


def test_sample_raises_before_sampling_when_draws_cannot_be_written(fitted, draw_calls):
    Path("run/posterior").touch()
    with pytest.raises(tw.InputError, match="Cannot write to the directory"):
        tw.sample("run", **SHORT_CHAINS)
    assert draw_calls == []


@pytest.mark.slow
def test_adding_a_model_keeps_posteriors_of_unchanged_models(bias, choices):
    options = {"plugins": [bias], "jobs": 1}
    tw.fit(choices, "run", models=[STICKY, "Bias:bias"], **options)
    tw.sample("run", models=[STICKY, "Bias:bias"], plugins=[bias], **SHORT_CHAINS)
    posterior = tw.load("run").posterior
    subjects = tw.load("run").posterior_subjects
    draws = tw.load("run").draws(STICKY)

    returned = tw.fit(choices, "run", models=["MF:beta1+eta1"], **options)
    for results in (returned, tw.load("run")):
        assert len(results.models) == 3
        pd.testing.assert_frame_equal(results.posterior, posterior)
        pd.testing.assert_frame_equal(results.posterior_subjects, subjects)
        assert_array_equal(results.draws(STICKY).group, draws.group)

    bias.write_text(bias.read_text().replace("SCALE = 1.0", "SCALE = 2.0"))
    refitted = tw.fit(choices, "run", models=["Bias:bias"], **options)
    assert list(refitted.manifest.posterior) == [STICKY]
    pd.testing.assert_frame_equal(refitted.posterior, posterior.query("model == @STICKY").reset_index(drop=True))


@pytest.mark.parametrize("error_code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_unreleased_lock_does_not_block_without_flock(tmp_path, monkeypatch, error_code):
    def raise_unsupported(*_):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    # While the outer block is open, the directory has the files that a killed process would leave.
    with lock_directory(tmp_path), lock_directory(tmp_path):
        assert not [path for path in tmp_path.iterdir() if path.stat().st_size]
