"""A fitted learner's predictions of every key, which `context-depth` and `learned-contexts` share."""

from dataclasses import replace

import numpy as np
from scipy.special import rel_entr

from trialwise.extend import Case, Columns, prediction_seed


def predict_each_key(case: Case, model_name: str) -> Columns:
    """Return `expected`, the probability of each key by trial. For HCRP, add `share` and `kl` by trial and level."""
    fit = next(fit for fit in case.fits if fit.model.name == model_name)
    subject = case.subject
    by_key = [
        fit.model.predict(
            replace(subject, trials=subject.trials._replace(response=np.full(subject.n_trials, key))),
            fit.vectors,
            prediction_seed(case.seed, subject),
        )
        for key in range(subject.trials.n_stimuli)
    ]
    columns = {"expected": np.column_stack([outputs["p_response"] for outputs in by_key])}
    if model_name == "HCRP":
        levels = range(fit.model.settings.levels)
        predictions = np.array([[outputs[f"p_level{n}"] for n in levels] for outputs in by_key])
        shares = np.array([[outputs[f"share_level{n}"] for n in levels] for outputs in by_key])
        columns["share"] = shares[subject.trials.response, :, np.arange(subject.n_trials)]
        columns["kl"] = rel_entr(predictions, predictions[:, -1:]).sum(axis=0).T
    return columns
