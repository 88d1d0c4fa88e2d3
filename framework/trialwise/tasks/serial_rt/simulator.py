"""The simulation of stimuli, keys and reaction times on `serial-rt`."""

import copy
from typing import Self

import numpy as np

from trialwise.core.model import Model
from trialwise.tasks.serial_rt import designs, regressors
from trialwise.tasks.serial_rt.base_task import SerialBase
from trialwise.tasks.serial_rt.joint_model import JointModel, predict_stimuli
from trialwise.tasks.serial_rt.response_simulation import simulate_keys, simulate_responses, simulate_rt
from trialwise.util.arrays import Array, Columns
from trialwise.util.errors import InputError

_TEXT_COLUMNS = ("model", "subject", "session", "problems")


class SerialSimulator(SerialBase):
    """Draws designs, and responses from a model."""

    _fitted_coefficients: Columns | None = None

    def design(self, n_trials: int | None, rng: np.random.Generator) -> Columns:
        if not set(self._terms) <= set(regressors.BUILT_IN):
            raise InputError("A newly simulated design supports only the built-in regressors.")
        return designs.build_design(self.simulation.model_copy(update={"n_stimuli": self._n_stimuli}), n_trials, rng)

    def calibrated(self, units: Columns) -> Self:
        task = copy.copy(self)
        task._fitted_coefficients = units or None
        return task

    def describe_simulation(self) -> str:
        if self._fitted_coefficients:
            return "each subject's own stimuli and fitted coefficients"
        return super().describe_simulation()

    def simulate(self, model: Model, vectors: Array, design: Columns, rng: np.random.Generator) -> Columns:
        n_trials = len(design["stimulus"])
        seed = int(rng.integers(2**62))
        subject = self.subject("", design, np.arange(n_trials))
        coefficients = self._get_coefficients()
        if isinstance(model, JointModel):
            vectors, values = model.split_vectors(vectors)
            model = model.learner
            coefficients |= values
        if self.settings.score_keys and not model.outcomes.names:
            probabilities = predict_stimuli(model, subject, vectors, seed)
            response = simulate_keys(subject, probabilities, coefficients, rng)
            error = response != subject.trials.stimulus
            p_response = np.maximum(probabilities[response, np.arange(n_trials)], 1e-300)
        elif "response" in model.outcomes.names:
            response, p_response = simulate_responses(model, subject, vectors, seed, None, rng)
            error = response != subject.trials.stimulus
        else:
            rate = design["error"].mean() if self._fitted_coefficients else self.simulation.error_rate
            error = rng.random(n_trials) < rate
            response, p_response = simulate_responses(model, subject, vectors, seed, error, rng)
        simulated = design | {"response": response + 1, "error": error.astype(np.int64)}
        terms = self._build_regressors(simulated, subject.units)
        terms = {"intercept": np.ones(n_trials), **terms, "surprisal": -np.log(p_response)}
        return simulated | {"rt": simulate_rt(subject, terms, coefficients, rng)}

    def _get_coefficients(self) -> Columns:
        """Return the coefficients of the times and keys by unit: a fit's, or else one value from the settings."""
        if fitted := self._fitted_coefficients:
            return {name: values for name, values in fitted.items() if name not in _TEXT_COLUMNS}
        error_rate = max(self.simulation.error_rate, 1e-12)
        values = {
            **{
                parameter.name: parameter.natural(np.array(parameter.mean))
                for parameter in self._response_model.parameters
            },
            **self._response_model.noise,
            **{name: value for name, value in self.simulation if name.startswith(("b_", "sd_"))},
            "key_correct": np.log((1 - error_rate) / error_rate * (self._n_stimuli - 1)),
        }
        return {name: [value] for name, value in values.items()}

    def with_misses(self, columns: Columns) -> Columns:
        return columns | {"response": np.where(np.arange(len(columns["rt"])) % 10 == 3, 0, columns["response"])}

    def readable(self, columns: Columns) -> Columns:
        unused = ["error", *([] if columns["trial_type"].any() else ["trial_type"])]
        return {name: values for name, values in columns.items() if name not in unused}
