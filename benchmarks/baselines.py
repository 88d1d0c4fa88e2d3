"""Baselines for timing: plain numba loops over one parameter vector, with the papers' fitting methods."""

import math

import nlopt
import numdifftools
import numpy as np
from numba import njit

from trialwise.core.parameters import to_natural
from trialwise_rl_two_stage.models.families import FAMILIES


@njit
def compute_two_stage_log_likelihood(p, singles, sequences, daw, action1, state, action2, reward, common):
    """Return the log likelihood of the full parameter vector `p`. The trials must have no missing values."""
    beta1, beta2, eta1, eta2, alpha1, trace, w, k1, k2, phi, interrupt = p
    q2 = np.full((2, 2), 0.5)
    mb = np.full((2, 2), 0.5)
    mf_pair = np.full((2, 2), 0.5)
    mf = np.full(2, 0.5)
    weights = np.zeros((2, 3))
    last1 = -1
    last2 = -1
    total = 0.0
    for t in range(len(action1)):
        a1 = action1[t]
        s = state[t]
        a2 = action2[t]
        r = reward[t]
        best = max(q2[0, 0], q2[0, 1]), max(q2[1, 0], q2[1, 1])
        for a in range(2):
            if singles:
                planned = common * best[1 - a] + (1 - common) * best[a]
                weights[a, 2] = math.exp(min(beta1 * (w * planned + (1 - w) * mf[a] - 0.5) + k1 * (a == last1), 600))
            for b in range(2 if sequences else 0):
                value = w * mb[a, b] + (1 - w) * mf_pair[a, b] - 0.5
                weights[a, b] = math.exp(min(beta1 * value + k2 * (a == last1 and b == last2), 600))
        policy = 1 / (1 + math.exp(min(beta2 * (q2[s, 1 - a2] - q2[s, a2]) + (-phi if a2 == s else phi), 600)))
        replanned_weight = weights[a1, 2] + interrupt * (weights[a1, 0] + weights[a1, 1])
        total += math.log(
            (policy * replanned_weight + (1 - interrupt) * weights[a1, a2] + 1e-300) / (weights.sum() + 1e-300)
        )
        error = r - q2[s, a2]
        mf[a1] += alpha1 * ((q2[s, a2] if daw else best[s]) - mf[a1] + trace * error)
        q2[s, a2] += eta1 * error
        mb[a1, a2] += eta2 * (r - mb[a1, a2])
        mf_pair[a1, a2] += eta1 * (r - mf_pair[a1, a2])
        last1 = a1
        last2 = a2
    return total


def build_scalar_likelihood(model, subject):
    """Return the log likelihood of `model` for `subject`, as a function of one unconstrained parameter vector."""
    singles, sequences, _, _ = FAMILIES[model.family]
    arguments = (singles, sequences, model.family == "Daw", *subject.trials[:4], subject.trials.common_probability)
    size = len(model.parameters)
    fixed = model.variant.expand(np.zeros((1, size)))[:, 0]
    ties = model.variant.expand(np.eye(size)) - fixed[:, None]
    transform_codes = np.array([(p.lower == 0) + (p.upper == 1) for p in model.parameters])
    point = np.linspace(-1, 1, size)
    expected = model.likelihood(subject)(to_natural(model.parameters, point[None]))[0]
    assert math.isclose(_evaluate_unconstrained(point, transform_codes, ties, fixed, *arguments), expected), (
        f"The baseline's log likelihood differs from that of {model.name}"
    )
    return lambda x: _evaluate_unconstrained(x, transform_codes, ties, fixed, *arguments)


@njit
def _evaluate_unconstrained(
    x, transform_codes, ties, fixed, singles, sequences, daw, action1, state, action2, reward, common
):
    natural = np.where(transform_codes == 0, x, np.where(transform_codes == 1, np.exp(x), 1 / (1 + np.exp(-x))))
    full = fixed + (ties * natural).sum(axis=1)
    return compute_two_stage_log_likelihood(full, singles, sequences, daw, action1, state, action2, reward, common)


def run_plain_em(likelihoods, size):
    """Run Laplace EM with BOBYQA and numdifftools until no hyperparameter changes by 0.01. Skips the evidence."""
    mean = np.zeros(size)
    variance = np.full(size, 4.0)
    modes = np.zeros((len(likelihoods), size))
    step = numdifftools.MinStepGenerator(base_step=0.1, num_steps=1, step_nom=1.0)
    for _ in range(300):
        posterior_variances = []
        for i, likelihood in enumerate(likelihoods):

            def compute_cost(x, _=None, likelihood=likelihood, mean=mean, variance=variance):
                return float((x - mean) ** 2 @ (0.5 / variance) - likelihood(x))

            search = nlopt.opt(nlopt.LN_BOBYQA, size)
            search.set_min_objective(compute_cost)
            search.set_initial_step(0.2)
            search.set_xtol_abs(1e-3)
            modes[i] = search.optimize(modes[i])
            hessian = numdifftools.Hessian(compute_cost, step=step, method="central2")(modes[i])
            posterior_variances.append(np.abs(np.diag(np.linalg.inv(hessian))))
        previous = np.r_[mean, np.sqrt(variance)]
        mean = modes.mean(axis=0)
        variance = np.maximum(modes.var(axis=0) + np.mean(posterior_variances, axis=0), 1e-4)
        if np.abs(np.r_[mean, np.sqrt(variance)] - previous).max() < 0.01:
            break
    return mean, variance


@njit
def predict_hcrp(alpha, tau, stimulus, response, start, seated, n_stimuli):
    """Return P(response) for the trials from `start`. `seated[seating, trial]` is a customer's shallowest level."""
    n_levels = len(alpha)
    out = np.zeros(len(stimulus) - start)
    contexts = np.zeros(n_levels, np.int64)
    learned = np.zeros(n_levels + 1)
    for seating in range(len(seated)):
        mass = np.zeros((n_levels, n_stimuli ** (n_levels - 1), n_stimuli))
        updated = np.zeros((n_levels, n_stimuli ** (n_levels - 1)))
        for t in range(len(stimulus)):
            depth = min(n_levels, t + 1 if t < start else t - start + 1)
            p_response = learned[0] = 1 / n_stimuli
            for n in range(depth):
                u = contexts[n] = contexts[n - 1] * n_stimuli + stimulus[t - n] if n else 0
                if t < start and n < seated[seating, t]:
                    continue
                decay = math.exp((updated[n, u] - t) / tau[n])
                total = alpha[n]
                updated[n, u] = t
                for symbol in range(n_stimuli):
                    mass[n, u, symbol] *= decay
                    total += mass[n, u, symbol]
                if t < start:
                    mass[n, u, stimulus[t]] += 1
                else:
                    p_response = (mass[n, u, response[t]] + alpha[n] * p_response) / total
                    learned[n + 1] = (mass[n, u, stimulus[t]] + alpha[n] * learned[n]) / total
            if t >= start:
                out[t - start] += p_response / len(seated)
                for n in range(depth - 1, -1, -1):
                    level_mass = mass[n, contexts[n], stimulus[t]]
                    backoff_mass = alpha[n] * learned[n]
                    mass[n, contexts[n], stimulus[t]] += 1
                    seated[seating, t] = n
                    if np.random.random() * (level_mass + backoff_mass) < level_mass:  # noqa: NPY002
                        break
    return out


def run_plain_search(subject, draws):
    """Evaluate `draws` random candidates per unit of `subject`, replaying earlier customers for each candidate."""
    rng = np.random.default_rng(0)
    trials = subject.trials
    seated = np.zeros((5, subject.n_trials), np.int8)
    for unit in subject.units:
        train = subject.scored[0, unit]
        best = (np.inf, seated)
        design = np.column_stack(
            [np.ones(len(train)), *(values[unit] for values in subject.regressors.values()), train]
        )
        design = design[train]
        rt = subject.rt[unit][train]
        for _ in range(draws):
            candidate_seating = seated.copy()
            events = trials.stimulus[: unit.stop], trials.response[: unit.stop]
            p = predict_hcrp(
                rng.uniform(1e-5, 50, 4),
                rng.uniform(1, 2000, 4),
                *events,
                unit.start,
                candidate_seating,
                trials.n_stimuli,
            )
            design[:, -1] = -np.log(p[train])
            cost = np.sum(np.log(rt / np.maximum(design @ np.linalg.lstsq(design, rt)[0], 1)) ** 2)
            best = min(best, (cost, candidate_seating), key=lambda pair: pair[0])
        seated = best[1]
