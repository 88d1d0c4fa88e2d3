"""The baseline model of reaction times, which has no learning."""

import numpy as np

from trialwise.core.model import UnitModel
from trialwise.core.parameters import Parameter
from trialwise.core.subject import Subject
from trialwise.tasks.serial_rt.trials import serial
from trialwise.util.arrays import Array, Columns, Likelihood


class Baseline(UnitModel):
    """The response model alone. Every response is equally probable, so there is no surprisal term."""

    name = family = "Baseline"
    task = "serial-rt"
    default = is_baseline = vetted = ignores_responses = single_precision = True
    ns_per_trial = 0
    parameters: tuple[Parameter, ...] = ()

    def methods(self) -> str:
        return "Baseline is the response model with no surprisal, and so with no learning."

    def likelihood(self, subject: Subject) -> Likelihood:
        likelihoods = [self.unit_likelihood(subject, unit, None, None) for unit in range(len(subject.units))]
        return lambda vectors: np.sum([likelihood(vectors) for likelihood in likelihoods], axis=0)

    def unit_likelihood(self, subject: Subject, unit: int, carried: None, seed: int | None) -> Likelihood:
        regression = serial(subject).regressions[unit]
        key_log_likelihood = 0.0
        for keys in serial(subject).key_regressions[unit : unit + 1]:
            key_log_likelihood = keys.solve(np.ones(keys.logits.shape), 0).log_probability[keys.train].sum()

        def score_vectors(vectors: Array) -> Array:
            probabilities = np.ones((len(regression.rt), len(vectors)), np.result_type(vectors, np.float32))
            return regression.log_likelihood(probabilities) + key_log_likelihood

        return score_vectors

    def carry(self, subject: Subject, unit: int, carried: None, vector: Array, seed: int | None) -> None:
        return None

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        return {"p_response": np.where(subject.trials.response < 0, np.nan, 1 / subject.trials.n_stimuli)}
