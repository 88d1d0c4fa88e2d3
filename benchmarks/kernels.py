"""The two forms of the RL policy: as a product, and in logs."""

from functools import partial

import numpy as np

import trialwise as tw
from harness import HYBRID, print_header, print_row, time_call, write_two_stage_csv
from trialwise.discovery.registry import Registry

LARGEST_VARIANT = "H-MB-MF:beta1+beta2+eta1+eta2+alpha1+lambda+w+k1+k2+phi+interrupt"
VECTORS = 16_000


def main():
    subject = tw.read(write_two_stage_csv(8, 200)).subjects[0]
    print_header("Time for each trial and vector", "As a product", "In logs", "Ratio")
    for name in (HYBRID, LARGEST_VARIANT):
        model = Registry().model(name)
        likelihood = model.likelihood(subject)
        times = []
        for beta in (3, 3000):  # The kernel takes logs where a weight could overflow.
            vectors = np.full((VECTORS, len(model.parameters)), 0.5)
            vectors[:, 0] = beta
            seconds = time_call(partial(likelihood, vectors), repeats=9)
            times.append(1e9 * seconds / VECTORS / subject.n_trials)
        print_row(model.family, *(f"{time:.1f} ns" for time in times), f"{times[1] / times[0]:.1f}")
