"""A Kalman filter for drifting payoffs, whose learning rate depends on the uncertainty."""

import numpy as np

import trialwise as tw
from trialwise.extend import Array
from trialwise.tasks.one_choice import OneChoiceTrials, log_softmax
from trialwise_choice_models.models.coding import OutcomeUnits


@tw.loop_model(
    "one-choice",
    tw.Parameter("lambda", 0, 1, mean=2, sd=1.5),
    tw.Parameter("theta", mean=0.5, sd=0.5),
    tw.Parameter("beta", lower=0, mean=2, sd=1.2),
    tw.Parameter("mu0", mean=0.5, sd=0.5),
    tw.Parameter("sigma0", lower=0, mean=-2, sd=1.2),
    tw.Parameter("sigma_d", lower=0, mean=-3, sd=1.2),
    outputs=["value", "uncertainty", "prediction_error"],
    log=True,
    adapt=OutcomeUnits(weights=["beta"], differences=["sigma0", "sigma_d"], values=["theta", "mu0"]),
    default=lambda trials: len(np.unique(trials.reward)) > 8 and not (trials.gain * trials.loss > 0).any(),
    full_name=True,
    vetted=True,
    methods="Kalman is the filter of Daw et al. (2006).",
    references=["Daw, O'Doherty, Dayan, Seymour & Dolan (2006). Nature 441, 876-879."],
)
def Kalman(
    trials: OneChoiceTrials, lambda_: float, theta: float, beta: float, mu0: float, sigma0: float, sigma_d: float
) -> tuple[Array, ...]:
    log_p, value, uncertainty, error = np.zeros((4, len(trials.choice)))
    for t in range(len(log_p)):
        if trials.reset[t]:
            means = np.full((trials.n_cues, trials.n_options), mu0)
            variances = np.full((trials.n_cues, trials.n_options), sigma0**2)
        q = means[trials.cue[t]]
        variance = variances[trials.cue[t]]
        choice = trials.choice[t]
        log_p[t] = log_softmax(q * beta, trials.offered[t], choice)
        value[t] = q[choice]
        uncertainty[t] = np.sqrt(variance[choice])
        error[t] = trials.reward[t] - q[choice]
        if not np.isnan(trials.reward[t]):
            gain = variance[choice] / (variance[choice] + trials.observation_sd**2)
            q[choice] += gain * error[t]
            variance[choice] *= 1 - gain
            q[:] = q * lambda_ + (1 - lambda_) * theta
            variance[:] = variance * lambda_**2 + sigma_d**2
    return log_p, value, uncertainty, error
