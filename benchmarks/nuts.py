"""`ts_par7` in NumPyro, non-centred and with all subjects in one vectorised scan. Prints its results as JSON."""

import json
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import log_sigmoid, sigmoid
from numpyro.infer import MCMC, NUTS

import trialwise as tw
from trialwise.inference.diagnostics import Diagnostics


def encode_trials(subjects):
    """Return the parameter-independent arrays of `subjects`, by trial and subject. Indices are one-hot for speed."""
    length = max(subject.n_trials for subject in subjects)

    def pad_column(name):
        columns = [getattr(subject.trials, name) for subject in subjects]
        return np.array([np.pad(values, (0, length - len(values)), constant_values=-1) for values in columns]).T

    first, state, second, reward = map(pad_column, ("action1", "state", "action2", "reward"))
    sign = np.where(first < 0, 0, 2 * first - 1)
    cell = np.moveaxis(np.eye(5)[np.where(second < 0, 4, 2 * state + second)][..., :4], 2, 1)
    repeat = sign * np.vstack([0 * sign[:1], sign[:-1]])
    parts = (sign, repeat, np.stack([sign < 0, sign > 0], 1), cell, cell[:, [1, 0, 3, 2]], reward, reward >= 0)
    return tuple(jnp.asarray(part, dtype=float) for part in parts)


def model(trials, common):
    n_subjects = trials[0].shape[1]
    mean = numpyro.sample("mean", dist.Normal().expand([7]))
    sd = numpyro.sample("sd", dist.HalfNormal(0.2).expand([7]))
    x = mean[:, None] + sd[:, None] * numpyro.sample("z", dist.Normal().expand([7, n_subjects]))
    a1, _, a2, _, pi, w, trace = sigmoid(0.07056 * x**3 + 1.5976 * x)
    beta1 = jnp.exp(x[1])
    beta2 = jnp.exp(x[3])

    def update_values(values, trial):
        q1, q2 = values
        chosen, cell, reward, learns = trial
        second = (q2 * cell).sum(0)
        error = learns * (reward - second)
        change = learns * (second - (q1 * chosen).sum(0)) + trace * (1 - a2) * error
        return (q1 + chosen * a1 * change, q2 + cell * a2 * error), values

    sign, repeat, chosen, cell, other, reward, learns = trials
    start = jnp.zeros((2, n_subjects)), jnp.zeros((4, n_subjects))
    q1, q2 = jax.lax.scan(update_values, start, (chosen, cell, reward, learns))[1]
    planned = (2 * common - 1) * (jnp.maximum(q2[:, 0], q2[:, 1]) - jnp.maximum(q2[:, 2], q2[:, 3]))
    first = sign * beta1 * (w * planned + (1 - w) * (q1[:, 1] - q1[:, 0])) + 5 * pi * repeat
    second = beta2 * (q2 * (cell - other)).sum(1)
    numpyro.factor("choices", (abs(sign) * log_sigmoid(first) + cell.sum(1) * log_sigmoid(second)).sum())


def main(path):
    subjects = tw.read(path).subjects
    data = encode_trials(subjects), subjects[0].trials.common_probability
    chains = MCMC(
        NUTS(model), num_warmup=500, num_samples=1000, num_chains=4, progress_bar=False, chain_method="sequential"
    )
    start = time.process_time()
    chains.run(jax.random.key(0), *data, extra_fields=("num_steps",))
    draws = chains.get_samples(group_by_chain=True)
    group = np.concatenate([draws["mean"], draws["sd"]], axis=2).astype(float)
    seconds = time.process_time() - start
    diagnostics = Diagnostics.compute(group)
    print(
        json.dumps([seconds, diagnostics.ess_bulk.min(), diagnostics.ess_tail.min(), group.mean(axis=(0, 1)).tolist()])
    )


if __name__ == "__main__":
    os.sched_setaffinity(0, {0})  # A second thread would add CPU time, and no speed.
    main(sys.argv[1])
