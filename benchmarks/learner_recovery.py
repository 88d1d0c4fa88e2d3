"""Recovery of each sequence learner's parameters from its own simulations."""

import numpy as np
import pandas as pd

import trialwise as tw
from harness import print_header, print_row
from trialwise_sequence_learners import trialwise_models

SUBJECT_COUNT = 8
DESIGN = {"sequence": "probabilistic", "regularity": 0.5, "b_surprisal": 100, "sd_log_rt": 0.1}


def report_recovery(model):
    """Simulate subjects whose parameters span one prior SD either side of the prior mean, and fit them."""
    rng = np.random.default_rng(0)
    z = np.linspace(-1, 1, SUBJECT_COUNT)
    truth = pd.DataFrame({p.name: p.natural(p.mean + p.sd * rng.permutation(z)) for p in model.parameters})
    table = tw.simulate(model, truth.assign(subject=truth.index), trials=1700, settings=DESIGN)
    estimates = tw.fit(table, models=[model], settings={"pool": False}, jobs=1).parameters
    correlations = []
    covered = []
    for parameter in model.parameters:
        rows = estimates[estimates["parameter"] == parameter.name]
        true_values = truth[parameter.name].to_numpy()[rows["subject"].astype(int)]
        correlation = np.corrcoef(parameter.real(true_values), parameter.real(rows["estimate"].to_numpy()))[0, 1]
        correlations.append(f"`{parameter.name}` {correlation:.2f}")
        covered.extend((rows["lower"] < true_values) & (true_values < rows["upper"]))
    print_row(f"`{model.name}`", ", ".join(correlations), f"{sum(covered)} of {len(covered)}")


def main():
    print_header("Model", "Correlation of estimates with true values", "95% intervals that contain the true value")
    for model in trialwise_models():
        report_recovery(model)
