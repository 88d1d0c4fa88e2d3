"""False claims and power on simulated studies of choice. The tests run one seed of each study.

The subjects are simulated here, independently of the product's models.
"""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import trialwise as tw
from trialwise.discovery.registry import Registry
from trialwise.reporting.ranking_summary import describe_baseline_comparison
from trialwise.reporting.significance_summary import describe_predictive_checks

SUBJECTS = 16
TRIALS = 120
STUDIES = 40
RW = "RW:eta+beta"
TRUE_LOGIT_ETA = -0.8
NO_SEARCH = {"nuisance_terms": False}
ONE_CHOICE_HABITS = {"trace": {"trace_weight": 2.0}, "likings": {"n_options": 4, "liking_sd": 0.7}}
TWO_STAGE_HABITS = {
    "perseveration": {"perseveration": 1.0},
    "side": {"side_sd": 0.7},
    "trace": {"perseveration": 2.0, "trace_rate": 0.3},
}
SCHEDULES = ("drifting", "alternating", "reversal")


def draw_reward_probabilities(schedule, shape, rng):
    """Return probabilities by trial, subject and option, which `shape` gives."""
    if schedule == "drifting":  # Reflected at 0 and 1.
        return np.abs((rng.uniform(0, 2, shape[1:]) + rng.normal(0, 0.1, shape).cumsum(axis=0)) % 2 - 1)
    period = 6 if schedule == "alternating" else 30
    phases = (np.arange(shape[0])[:, None] + rng.integers(period * shape[2], size=shape[1])) // period
    return np.where(phases[..., None] % shape[2] == np.arange(shape[2]), 0.8, 0.2)


def build_table(**columns):
    """Return a table of `columns`, each by trial and subject."""
    trial, subject = np.indices(next(iter(columns.values())).shape)
    columns = {"subject": subject, "trial": trial + 1, **columns}
    return pd.DataFrame({name: values.T.ravel() for name, values in columns.items()})


def simulate_one_choice(seed, beta=0.0, trace_weight=0.0, liking_sd=0.0, start=0.5, n_options=2, schedule="reversal"):
    """Simulate delta-rule subjects with outcomes of 0 and 1, a choice trace of rate 0.3, and fixed likings."""
    rng = np.random.default_rng(seed)
    pays = draw_reward_probabilities(schedule, (TRIALS, SUBJECTS, n_options), rng)
    etas = expit(rng.normal(TRUE_LOGIT_ETA, 0.5, SUBJECTS))
    betas, weights = np.array([beta, trace_weight])[:, None, None] * rng.lognormal(0, 0.3, (2, SUBJECTS, 1))
    likings = rng.normal(0, liking_sd, (SUBJECTS, n_options))
    values = np.full((SUBJECTS, n_options), float(start))
    traces = np.zeros((SUBJECTS, n_options))
    choices, rewards = np.zeros((2, TRIALS, SUBJECTS), dtype=int)
    subjects = np.arange(SUBJECTS)
    for t in range(TRIALS):
        cumulative = softmax(betas * values + weights * traces + likings, axis=1).cumsum(axis=1)
        choices[t] = (cumulative[:, :-1] < rng.random((SUBJECTS, 1))).sum(axis=1)
        rewards[t] = rng.random(SUBJECTS) < pays[t, subjects, choices[t]]
        values[subjects, choices[t]] += etas * (rewards[t] - values[subjects, choices[t]])
        traces += 0.3 * (np.eye(n_options)[choices[t]] - traces)
    return build_table(choice=choices + 1, reward=rewards)


def simulate_two_stage(
    seed, beta=0.0, perseveration=0.0, side_sd=0.0, schedule="drifting", n_subjects=SUBJECTS, trace_rate=1.0
):
    """Simulate model-based subjects with a side bias and perseveration at stage 1, on a trace of `trace_rate`."""
    rng = np.random.default_rng(seed)
    pays = draw_reward_probabilities(schedule, (TRIALS, n_subjects, 4), rng).reshape(TRIALS, n_subjects, 2, 2)
    etas = expit(rng.normal(0, 0.5, n_subjects))
    betas, weights = np.array([beta, perseveration])[:, None] * rng.lognormal(0, 0.3, (2, n_subjects))
    sides = rng.normal(0, side_sd, n_subjects)
    values = np.full((n_subjects, 2, 2), 0.5)
    first, state, second, reward = np.zeros((4, TRIALS, n_subjects), dtype=int)
    subjects = np.arange(n_subjects)
    traces = np.zeros(n_subjects)
    for t in range(TRIALS):
        planned = 0.4 * (values[:, 0].max(axis=1) - values[:, 1].max(axis=1))
        first[t] = rng.random(n_subjects) < expit(betas * planned + weights * traces + sides)
        traces += trace_rate * (2 * first[t] - 1 - traces)
        state[t] = (1 - first[t]) ^ (rng.random(n_subjects) > 0.7)
        offered = values[subjects, state[t]]
        second[t] = rng.random(n_subjects) < expit(betas * (offered[:, 1] - offered[:, 0]))
        chosen = (subjects, state[t], second[t])
        reward[t] = rng.random(n_subjects) < pays[t][chosen]
        values[chosen] += etas * (reward[t] - values[chosen])
    return build_table(action1=first, state=state + 1, action2=second, reward=reward)


def claims_learning(results):
    return describe_baseline_comparison(results)[0].startswith("A learner beats")


def fit_one_choice_habit(habit, beta, seed, models=()):
    """Return whether a fit claims learning, and whether its best model has a second learning rate."""
    results = tw.fit(simulate_one_choice(seed, beta, **ONE_CHOICE_HABITS[habit]), models=models, seed=seed, jobs=1)
    return claims_learning(results), "eta_negative" in results.models["model"][0]


def fit_two_stage_habit(habit, beta, seed, models=()):
    """Return whether a fit claims learning."""
    data = simulate_two_stage(seed, beta, **TWO_STAGE_HABITS[habit])
    return claims_learning(tw.fit(data, models=models, seed=seed, jobs=1))


def fit_side_bias_groups(seed, models=()):
    """Return the best model's p for a difference in `k1` between groups that differ only in the SD of a side bias."""
    side_sds = np.repeat([0.2, 0.8], SUBJECTS)
    data = simulate_two_stage(seed, 4, 0.7, side_sds, n_subjects=len(side_sds))
    groups = pd.DataFrame({"subject": range(len(side_sds)), "group": np.where(side_sds > 0.5, "b", "a")})
    results = tw.fit(data, models=models, subjects_table=groups, formula="k1 ~ group", seed=seed, jobs=1)
    return results.rows("effects", results.models["model"][0])["p"].item()


def fit_both_codings(seed, models=(), settings=None, n_options=2):
    """Return the fits of one study with its outcomes as 0 and 1, and as -1 and 1."""
    data = simulate_one_choice(seed, beta=5, n_options=n_options)
    codings = (data, data.assign(reward=2 * data["reward"] - 1))
    return [tw.fit(table, models=models, settings=settings, seed=seed, jobs=1) for table in codings]


def is_eta_covered(start, seed):
    """Return whether the interval of the group's `eta` holds the truth, with a fitted starting value."""
    data = simulate_one_choice(seed, beta=5, start=start)
    results = tw.fit(data, models=[f"{RW}+q0"], settings=NO_SEARCH, seed=seed, jobs=1)
    eta = results.rows("group", f"{RW}+q0").set_index("parameter").loc["eta"]
    return eta["lower"] < TRUE_LOGIT_ETA < eta["upper"]


def claims_misfit(data, model, seed):
    """Return whether the report says that `model` does not reproduce `data`."""
    results = tw.fit(data, models=[model], settings=NO_SEARCH, seed=seed, jobs=1)
    tables = tw.analyse(results, models=[model], settings={"simulations": 3}, jobs=1)
    assert not tables.failed, tables.failed
    return "does not reproduce" in describe_predictive_checks(results, model, Registry().all("analyses"))[0]


def check_one_choice_model(is_true, seed):
    """Fit RW to its own subjects, or to some with a choice trace. The seed selects the schedule and the options."""
    design = {"schedule": SCHEDULES[seed % 3], "n_options": 2 + 2 * (seed % 2)}
    return claims_misfit(simulate_one_choice(seed, 5, 0 if is_true else 2, **design), RW, seed)


def check_two_stage_model(is_true, seed):
    """Fit MB, or else MF, to model-based subjects. The seed selects the schedule."""
    data = simulate_two_stage(seed, 5, 0.5, schedule=SCHEDULES[seed % 3])
    return claims_misfit(data, "MB:beta1+eta1+k1" if is_true else "MF:beta1+eta1+k1", seed)


def main():
    from harness import print_header, print_row

    def print_count(label, outcomes):
        print_row(label, f"{sum(outcomes)} of {STUDIES}")

    seeds = range(STUDIES)
    print_header("Claim", "Studies")
    for beta, subjects in ((0, "non-learners"), (5, "learners")):
        for habit in ONE_CHOICE_HABITS:
            learning, second_rates = zip(*(fit_one_choice_habit(habit, beta, seed) for seed in seeds), strict=True)
            print_count(f"one-choice, {subjects} with {habit}: learning", learning)
            print_count(f"one-choice, {subjects} with {habit}: a second learning rate", second_rates)
        for habit in TWO_STAGE_HABITS:
            claims = [fit_two_stage_habit(habit, beta, seed) for seed in seeds]
            print_count(f"two-stage, {subjects} with {habit}: learning", claims)
    print_count("Groups differ in side biases: `k1` differs", [fit_side_bias_groups(seed) < 0.05 for seed in seeds])
    for start in (0, 0.5, 1):
        print_count(f"Values start at {start}: `eta` is covered", [is_eta_covered(start, seed) for seed in seeds])
    for task, check_model in (("one-choice", check_one_choice_model), ("two-stage", check_two_stage_model)):
        for is_true in (True, False):
            label = f"{task}, the {'true' if is_true else 'wrong'} model: misfit"
            print_count(label, [check_model(is_true, seed) for seed in seeds])
    first, second = (results.models.set_index("model")["log_marginal_likelihood"] for results in fit_both_codings(0))
    print_row("Largest difference in log marginal likelihood between codings", f"{(first - second).abs().max():.2f}")
