"""Slow reference implementations, written from the equations and sharing no code with the package."""

import math
from collections import defaultdict

import numpy as np
from scipy import stats
from scipy.special import logsumexp, softmax

OTHER = {"L": "R", "R": "L"}


def two_stage(family, parameters, trials, common, initial=0.5):
    """Return ln P(action1) and ln P(action2) for `trials` of (action1, state, action2, reward); None is missing.

    `parameters` is a dict, or a list with a dict for each trial.
    """
    trials = list(trials)
    by_trial = parameters if isinstance(parameters, list) else [parameters] * len(trials)
    options = [] if family == "H" else ["L", "R"]
    options += ["LL", "LR", "RL", "RR"] if family.startswith("H") else []
    q2, mb, mf = (defaultdict(lambda: initial) for _ in range(3))
    previous = ()
    last_by_state = {}
    traces = defaultdict(float)
    out = []
    for (a1, s, a2, r), given in zip(trials, by_trial, strict=True):
        tied = {"beta2": given["beta1"], "eta2": given["eta1"], "alpha1": given["eta1"], "w": int("MF" not in family)}
        p = defaultdict(float, tied | given)
        if a1 is None:
            out.append((None, None))
            continue
        best = {state: max(q2[state, "L"], q2[state, "R"]) for state in ("S1", "S2")}
        mb["R"] = common * best["S1"] + (1 - common) * best["S2"]
        mb["L"] = common * best["S2"] + (1 - common) * best["S1"]
        logit = {
            o: p["beta1"] * (p["w"] * mb[o] + (1 - p["w"]) * mf[o]) + p[f"k{len(o)}"] * (o in previous) for o in options
        }
        logit = {o: value + p["side_bias"] * (o[0] == "R") for o, value in logit.items()}
        logit = {o: value + p["trace_weight"] * traces["S0", o[0]] for o, value in logit.items()}
        for a in "LR":
            traces["S0", a] += p["trace_rate"] * ((a == a1) - traces["S0", a])
        log_first_weight = logsumexp([logit[o] for o in options if o[0] == a1])
        first = log_first_weight - logsumexp(list(logit.values()))
        if s is None or a2 is None:
            out.append((first, None))
            previous = (a1,)
            continue
        second = {a: p["beta2"] * q2[s, a] + p["phi"] * ((s, a) in (("S1", "L"), ("S2", "R"))) for a in "LR"}
        second["R"] += p["side_bias2"]
        if s in last_by_state:
            second[last_by_state[s]] += p["perseveration2"]
        last_by_state[s] = a2
        for a in "LR":
            second[a] += p["trace_weight2"] * traces[s, a]
            traces[s, a] += p["trace_rate"] * ((a == a2) - traces[s, a])
        policy = second[a2] - logsumexp(list(second.values()))
        single = logit.get(a1, -np.inf) - log_first_weight
        sequence = logit.get(a1 + a2, -np.inf) - log_first_weight
        i = p["interrupt"]
        out.append((first, logsumexp([policy + single, policy, sequence], b=[1 - i, i, 1 - i])))  # Eq. 15.
        previous = (a1, a1 + a2)
        if r is not None:
            d = r - q2[s, a2]
            target = q2[s, a2] if family == "Daw" else best[s]
            mf[a1] += p["alpha1"] * (target - mf[a1]) + p["alpha1"] * p["lambda"] * d
            q2[s, a2] += p["eta1"] * d
            mb[a1 + a2] += p["eta2"] * (r - mb[a1 + a2])
            mf[a1 + a2] += p["eta1"] * (r - mf[a1 + a2])
    return out


def predict_restaurant_events(name, events, n_symbols, levels=4, retentions=None):
    """Return P(queried) for `events` of (time, kind, history, queried, learned, alphas, taus, uniforms or None)."""
    customers = defaultdict(list)
    out = []
    for time, kind, history, queried, learned, alphas, taus, uniforms in events:
        if retentions and time in retentions:
            for seated in customers.values():
                seated[:] = [(arrival, symbol, weight * retentions[time]) for arrival, symbol, weight in seated]
        contexts = [(kind, *history[len(history) - n :]) for n in range(min(levels, len(history) + 1))]
        mass = np.zeros((len(contexts), n_symbols))
        for n, context in enumerate(contexts):
            for arrival_time, symbol, weight in customers[context]:
                mass[n, symbol] += weight * math.exp(-(time - arrival_time) / taus[n])
        uniform = np.full(n_symbols, 1 / n_symbols)
        flat = [(m + alpha * uniform) / (m.sum() + alpha) for m, alpha in zip(mass, alphas, strict=False)]
        nested = [uniform]
        for m, alpha in zip(mass, alphas, strict=False):
            nested.append((m + alpha * nested[-1]) / (m.sum() + alpha))
        prediction = {
            "HCRP": nested[-1],
            "Trigram": flat[2] if len(flat) > 2 else uniform,
            "UCRP": np.mean(flat, axis=0),
            "SCRP": flat[max([0, *np.flatnonzero(mass.sum(axis=1) > 1)])],
        }
        out.append(prediction[name][queried])
        weight = 1.0
        for n in reversed(range(len(contexts))):
            customers[contexts[n]].append((time, learned, weight))
            if name == "HCRP":
                backoff_probability = (
                    alphas[n] * nested[n][learned] / (mass[n, learned] + alphas[n] * nested[n][learned])
                )
                weight *= backoff_probability if uniforms is None else uniforms[n] < backoff_probability
    return np.array(out)


def sequence(name, units, n_symbols, levels=4, retentions=None):
    """Return P(response) for each trial. `units` holds (stimuli, responses, alphas, taus, uniforms) for each unit."""
    events = []
    for stimuli, responses, alphas, taus, uniforms in units:
        for t, (stimulus, response) in enumerate(zip(stimuli, responses, strict=True)):
            history = list(stimuli[max(t - levels, 0) : t])
            draws = None if uniforms is None else uniforms[t]
            events.append((len(events), 0, history, response, stimulus, alphas, taus, draws))
    return predict_restaurant_events(name, events, n_symbols, levels, retentions)


def compute_response_log_likelihood(rt, regressors, probabilities, train):
    design = np.column_stack([np.ones(len(rt)), *regressors, -np.log(probabilities)])[train]
    errors = np.log(rt[train] / np.maximum(design @ np.linalg.lstsq(design, rt[train])[0], 1))
    sd = np.sqrt(np.mean(errors**2))
    return sum(-math.log(sd * math.sqrt(2 * math.pi)) - error**2 / (2 * sd**2) for error in errors)


def compute_em_gain(likelihoods, starts, mean, sd, draws, iterations=150):
    """Return the log marginal likelihood that plain EM gains from the prior (`mean`, `sd`), on fixed draws.

    Each subject's draws come from the prior, and from a Student t that is first adapted around their start.
    """
    rng = np.random.default_rng(0)
    points = []
    bases = []
    prior = stats.multivariate_normal(mean, np.diag(sd**2) + 0.01 * np.eye(len(sd)))
    for likelihood, centre in zip(likelihoods, starts, strict=True):
        shape = 0.1 * prior.cov
        for size in (draws // 4, draws // 4, draws // 2, draws):
            proposal = stats.multivariate_t(centre, shape, df=4)
            x = np.vstack([proposal.rvs(size, rng), prior.rvs(size // 4, rng)])
            base = likelihood(x) - np.logaddexp(proposal.logpdf(x) + math.log(0.8), prior.logpdf(x) + math.log(0.2))
            weights = softmax(0.7 * (base + prior.logpdf(x)))
            centre = weights @ x
            shape = np.cov(x.T, aweights=weights, ddof=0) + 0.002 * prior.cov
        points.append(x)
        bases.append(base)
    points = np.array(points)
    totals = []
    squares = points**2
    for _ in range(iterations):
        joint = bases + points @ (mean / sd**2) - squares @ (0.5 / sd**2) - np.sum(0.5 * mean**2 / sd**2 + np.log(sd))
        totals.append(logsumexp(joint, axis=1).sum())
        weights = softmax(joint, axis=1)[:, None]
        mean = (weights @ points).mean(axis=(0, 1))
        sd = np.sqrt((weights @ squares).mean(axis=(0, 1)) - mean**2)
    return totals[-1] - totals[0]


def sample_family_frequencies(log_evidence, families, sweeps, rng):
    """Return family frequencies from the Gibbs sampler of Penny et al. (2010), for evidence (variants, subjects)."""
    prior = np.array([1 / families.count(family) for family in families])
    frequencies = prior / prior.sum()
    draws = []
    for _ in range(sweeps):
        posterior = frequencies[:, None] * np.exp(log_evidence - log_evidence.max(axis=0))
        counts = rng.multinomial(1, (posterior / posterior.sum(axis=0)).T).sum(axis=0)
        frequencies = rng.dirichlet(prior + counts)
        draws.append([frequencies[np.array(families) == family].sum() for family in sorted(set(families))])
    return np.array(draws)


def integrate_marginal_likelihood(model, subjects, n_draws=4000):
    """Return the log marginal likelihood under the default priors, for a model with two or three parameters.

    Each subject's likelihood is integrated on a fixed grid of cells. The means and SDs are then integrated by
    importance sampling from a Student t, which is refitted to its own weighted draws.
    """
    size = len(model.parameters)
    axis = np.sinh(np.linspace(-2.6, 2.6, 161 if size == 2 else 71)) * 1.2
    edges = np.concatenate([[-np.inf], (axis[1:] + axis[:-1]) / 2, [np.inf]])
    centre = np.array([1.0 if parameter.name.startswith("beta") else 0.0 for parameter in model.parameters])
    grid = np.meshgrid(*(p.natural(axis + c) for p, c in zip(model.parameters, centre, strict=True)), indexing="ij")
    tables = np.array([model.likelihood(subject)(np.stack(grid, -1).reshape(-1, size)) for subject in subjects])
    maxima = tables.max(axis=1)
    tables = np.exp(tables - maxima[:, None]).reshape(-1, len(axis))
    rng = np.random.default_rng(0)
    proposal = stats.multivariate_t(np.append(centre, np.full(size, -0.5)), 0.3 * np.eye(2 * size), df=5)
    for count in (*[n_draws // 4] * 4, n_draws):
        draws = proposal.rvs(count, random_state=rng)
        means, log_sds = np.split(draws, 2, axis=1)
        sds = np.exp(log_sds)
        masses = np.diff(stats.norm.cdf((edges - (means - centre)[..., None]) / sds[..., None]), axis=2)
        evidence = []
        for chunk in np.array_split(masses, count // 50):
            values = (chunk[:, -1] @ tables.T).reshape(len(chunk), -1, len(axis))
            for parameter in reversed(range(size - 1)):
                values = (values.reshape(len(chunk), -1, len(axis)) @ chunk[:, parameter, :, None])[..., 0]
            evidence.append(np.log(values + 1e-300).sum(axis=1) + maxima.sum())
        log_prior = stats.norm(0, 2).logpdf(means) + stats.halfnorm(scale=2).logpdf(sds) + log_sds
        log_weights = np.concatenate(evidence) + log_prior.sum(axis=1) - proposal.logpdf(draws)
        weights = np.exp(log_weights - log_weights.max())
        while weights.sum() ** 2 < 40 * weights @ weights:
            weights **= 0.7
        proposal = stats.multivariate_t(weights @ draws / weights.sum(), np.cov(draws.T, aweights=weights), df=5)
    return logsumexp(log_weights) - np.log(n_draws)


def predict_ppm_decay(stimuli, n_stimuli, half_life, min_weight):
    """Return each trial's prediction, from a search of the whole history for every n-gram."""
    predictions = []
    for t in range(len(stimuli)):
        p = [1 / n_stimuli] * n_stimuli
        for order in range(min(t, 3) + 1):
            counts = [0.0] * n_stimuli
            for u in range(order, t):
                if stimuli[u - order : u] == stimuli[t - order : t]:
                    counts[stimuli[u]] += min_weight + (1 - min_weight) * 2 ** (-(t - u) / half_life)
            p = [(count + lower) / (sum(counts) + 1) for count, lower in zip(counts, p, strict=True)]
        predictions.append(p)
    return predictions


def predict_max_entropy(stimuli, n_stimuli, beta):
    """Return each trial's prediction. A transition is credited to every earlier stimulus, by exp(-beta * lag)."""
    counts = [[0.0] * n_stimuli for _ in range(n_stimuli)]
    predictions = [[1 / n_stimuli] * n_stimuli]
    for t in range(1, len(stimuli)):
        row = counts[stimuli[t - 1]]
        predictions.append([(count + 1) / (sum(row) + n_stimuli) for count in row])
        weights = [math.exp(-beta * lag) for lag in range(t)]
        for lag, weight in enumerate(weights):
            counts[stimuli[t - 1 - lag]][stimuli[t]] += weight / sum(weights)
    return predictions


def predict_successor(stimuli, n_stimuli, eta, gamma, lambda_):
    """Return each trial's prediction. An error updates the row of every earlier stimulus, by (gamma lambda)^lag."""
    matrix = [[1 / n_stimuli**2] * n_stimuli for _ in range(n_stimuli)]
    predictions = [[1 / n_stimuli] * n_stimuli]
    for t in range(1, len(stimuli)):
        weights = [max(entry, 1e-6) for entry in matrix[stimuli[t - 1]]]
        predictions.append([weight / sum(weights) for weight in weights])
        for w in range(n_stimuli):
            error = (w == stimuli[t]) + gamma * matrix[stimuli[t]][w] - matrix[stimuli[t - 1]][w]
            for lag in range(t):
                matrix[stimuli[t - 1 - lag]][w] += eta * (gamma * lambda_) ** lag * error
    return predictions
