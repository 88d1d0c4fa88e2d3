"""The built-in models pass every conformance check, and each check fails on a model with the matching defect."""

import os
import threading

import numpy as np
import pytest

import trialwise as tw
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin",
    [
        "trialwise",
        "rl_two_stage",
        "ddcrp_ngram",
        "choice_models",
        ROOT / "examples/win_stay.py",
        ROOT / "examples/daw_hybrid.py",
        ROOT / "examples/bandit",
    ],
)
def test_bundled_plugin_conforms(plugin):
    tw.assert_conforms(plugin)


class Biased(tw.Model):
    """Presses R with a fixed probability."""

    name = family = "Biased"
    task = "two-stage"
    parameters = (tw.Parameter("p", 0, 1),)

    def compute_probabilities(self, trials, p):
        return np.where(np.stack([trials.action1, trials.action2]) == 1, p, 1 - p)

    def likelihood(self, subject):
        return lambda vectors: subject.log_likelihood(
            np.stack([self.compute_probabilities(subject.trials, p) for p in vectors[:, 0]], -1)
        )

    def predict(self, subject, vectors, seed):
        return dict(
            zip(("p_action1", "p_action2"), self.compute_probabilities(subject.trials, vectors[0, 0]), strict=True)
        )


class MixesItsBatch(Biased):
    def likelihood(self, subject):
        return lambda vectors: Biased.likelihood(self, subject)((vectors + vectors.mean()) / 2)


class Unseeded(Biased):
    def compute_probabilities(self, trials, p):
        return super().compute_probabilities(trials, p * np.random.default_rng().uniform(0.9, 1))


class Overflows(Biased):
    def compute_probabilities(self, trials, p):
        return super().compute_probabilities(trials, p if p < 0.95 else np.nan)


class Unnormalised(Biased):
    def compute_probabilities(self, trials, p):
        return 0.9 * super().compute_probabilities(trials, p)


class SeesTheLastTrial(Biased):
    def compute_probabilities(self, trials, p):
        return super().compute_probabilities(trials, p * (1 + np.r_[trials.reward[1:] == 1, 0]) / 2)


class SeesThisTrialsReward(Biased):
    def compute_probabilities(self, trials, p):
        return super().compute_probabilities(trials, p * (1 + (trials.reward == 1)) / 2)


class LearnsFromMissingRewards(Biased):
    def compute_probabilities(self, trials, p):
        return super().compute_probabilities(trials, p * (4 + np.r_[0, trials.reward[:-1]]) / 5)


class WritesToTrials(Biased):
    def compute_probabilities(self, trials, p):
        trials.reward[:] = 0
        return super().compute_probabilities(trials, p)


class WritesToVectors(Biased):
    def likelihood(self, subject):
        return lambda vectors: Biased.likelihood(self, subject)(np.round(vectors, 12, out=vectors))


class HoldsALock(Biased):
    def __init__(self):
        self.lock = threading.Lock()


class KnowsItsProcess(Biased):
    def __init__(self):
        self.parent_pid = os.getpid()

    def compute_probabilities(self, trials, p):
        return super().compute_probabilities(trials, p if os.getpid() == self.parent_pid else 0.5)


class SimulatesAnotherRule(Biased):
    def predict(self, subject, vectors, seed):
        return super().predict(subject, vectors / 2, seed)


def list_failed_checks(model):
    return set(tw.check(model).query("not passed")["check"])


def test_valid_model_passes_every_check():
    assert list_failed_checks(Biased()) == set()


@pytest.mark.parametrize(("broken", "check"), [
    (MixesItsBatch, "batch_equals_one_at_a_time"),
    (Overflows, "finite_over_the_prior"),
    (Unnormalised, "probabilities_sum_to_one"),
    (SeesTheLastTrial, "no_look_at_the_future"),
    (SeesThisTrialsReward, "no_look_at_the_future"),
    (LearnsFromMissingRewards, "missing_is_not_a_value"),
    (WritesToTrials, "inputs_unchanged"),
    (WritesToVectors, "inputs_unchanged"),
    (HoldsALock, "survives_a_worker"),
    (KnowsItsProcess, "survives_a_worker"),
    (SimulatesAnotherRule, "simulation_matches_likelihood"),
    (Unseeded, "deterministic"),
])  # fmt: skip
def test_check_detects_its_defect(broken, check):
    failed_checks = list_failed_checks(broken())
    assert check in failed_checks
    if broken is not Unseeded:  # Noise fails every comparison; any other defect fails only its check.
        assert failed_checks <= {check, "simulation_matches_likelihood"}


@pytest.mark.slow
def test_check_command_exits_1_and_names_failed_check(cli, tmp_path):
    (tmp_path / "bad.py").write_text((ROOT / "examples/win_stay.py").read_text().replace("else 1 - stay", "else stay"))
    assert "FAILED probabilities_sum_to_one: on trial 2" in cli("check", "bad.py", status=1)
    assert "Unknown plugin" in cli("check", "nothing", status=2)


@pytest.mark.parametrize(("broken", "expected_message"), [
    (Unnormalised, "sum to 0.9"),
    (SeesThisTrialsReward, "depends on what came later"),
    (LearnsFromMissingRewards, "missing value"),
])  # fmt: skip
def test_fit_rejects_model_that_fails_prefit_checks(choices, tmp_path, broken, expected_message):
    data = choices.assign(reward=choices["reward"].where(choices["trial"] != 5))
    with pytest.raises(tw.InputError, match=expected_message):
        tw.fit(data, tmp_path / "run", models=[broken(), "MB"])
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_fit_accepts_vetted_model_or_defect_not_triggered_by_data(choices):
    vetted_model = Unnormalised()
    vetted_model.vetted = True
    for model in (LearnsFromMissingRewards(), vetted_model):
        assert tw.fit(choices, models=[model], fitter="random-search", jobs=1).failed.empty
