"""Calibration of the pooled fit of reaction times: weak learning, effects of group and session, retention and keys."""

from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

import trialwise as tw
from harness import HCRP, print_header, print_row

PEOPLE = pd.DataFrame({"subject": range(24), "group": ["a", "b"] * 12})
SESSIONS = {"blocks_per_session": 10}
FORMULA = "all ~ group * C(session)"
LATE_INTERACTION = "group[T.b]:C(session)[T.3]"
TAU_EFFECT = 0.7
TAU = tw.Parameter("tau", 1, 2000)


def compute_lead(results):
    """Return the best learner's log marginal likelihood less Baseline's."""
    values = results.models.set_index("model")["log_marginal_likelihood"]
    return values.drop("Baseline").max() - values["Baseline"]


def simulate_triplet_study(effect_ms, seed, alternation_ms=0):
    """Simulate 20 people x 25 ASRT blocks with practice, key offsets, and a fixed benefit of high triplets."""
    rng = np.random.default_rng(seed)
    table = tw.simulate("Trigram", {"alpha": 1, "tau": 1}, subjects=20, seed=seed).filter(regex="^(?!true_)")
    stimuli = table["stimulus"].to_numpy().reshape(20, -1)
    keys = table["response"].to_numpy().reshape(20, -1)
    times = []
    for stimulus, key in zip(stimuli, keys, strict=True):
        two_back = np.roll(stimulus, 2)
        successors = pd.crosstab(two_back, stimulus).idxmax(axis=1)[two_back].to_numpy()
        mean = rng.normal(370, 30) + rng.uniform(100, 300) * (np.arange(len(key)) + 10) ** -0.3
        mean += rng.normal(0, 15, 5)[key] - rng.normal(effect_ms, effect_ms / 3) * (key == successors)
        times.append((mean - alternation_ms * (key == two_back)) * rng.lognormal(0, 0.18, len(key)))
    return table.assign(rt=np.concatenate(times))


def report_weak_learning(n_studies=40, effects=((8, 0), (4, 0), (0, 0), (0, 25))):
    print_header("Triplet effect (ms)", "Benefit of alternation (ms)", "Lead of 3 or more", "Least and greatest lead")
    for effect_ms, alternation_ms in effects:
        studies = (simulate_triplet_study(effect_ms, seed, alternation_ms) for seed in range(n_studies))
        leads = np.array([compute_lead(tw.fit(study, models=["Trigram"], jobs=1)) for study in studies])
        print_row(
            effect_ms, alternation_ms, f"{np.sum(leads >= 3)} of {n_studies}", f"{min(leads):.1f}, {max(leads):.1f}"
        )


def draw_truth(model, rng, tau_effect=0.0):
    """Draw each unit's parameters, with SDs of 0.4 between subjects and 0.2 within, or half that for b_surprisal."""
    truth = PEOPLE.merge(pd.DataFrame({"unit": [1, 2, 3]}), how="cross")
    is_affected = (truth["group"] == "b") & (truth["unit"] == 3)
    medians = {"alpha": 4, "tau": 200} if model == "Trigram" else HCRP
    for name, median in (medians | {"b_surprisal": 25}).items():
        deviations = rng.normal(0, 0.4, len(PEOPLE)).repeat(3) + rng.normal(0, 0.2, len(truth))
        if name.startswith("tau"):
            truth[name] = TAU.natural(
                TAU.real(median) + deviations + tau_effect * is_affected * (name in ("tau", "tau2"))
            )
        else:
            truth[name] = median * np.exp(deviations / (2 if name == "b_surprisal" else 1))
    return truth


def simulate_groups(model, truth, seed, common=SESSIONS, second_group=()):
    """Simulate three sessions under the settings `common`, and for group b also those in `second_group`."""
    parts = [
        tw.simulate(model, rows, trials=2550, settings=common | dict(second_group if group == "b" else ()), seed=seed)
        for group, rows in truth.groupby("group")
    ]
    return pd.concat(parts).filter(regex="^(?!true_)")


def fit_groups(model, trials, seed, formula=FORMULA, **settings):
    return tw.fit(trials, models=[model], subjects_table=PEOPLE, formula=formula, settings=settings, seed=seed, jobs=1)


def run_group_study(model, seed, max_draws=None):
    """Test the terms with group, where group b has an effect on tau in session 3, and is slower or (odd seeds) noisier.

    Return the true effect's row, and by source whether each null test is significant. `max_draws` is for `sample`.
    """
    parameter = "tau" if model == "Trigram" else "tau2"
    difference = {"sd_log_rt": 0.3} if seed % 2 else {"b_intercept": 600}
    truth = draw_truth(model, np.random.default_rng(seed), TAU_EFFECT)
    results = fit_groups(model, simulate_groups(model, truth, seed, second_group=difference), seed)
    effects = results.effects.query("covariate.str.contains('group')").set_index(["parameter", "covariate"])
    tests = tw.analyse(results, only=["parameter-change"], jobs=1)["parameter-change-tests"]
    flags = {
        "`effects.csv`": effects.drop((parameter, LATE_INTERACTION))["p"] < 0.05,
        "`parameter-change`": tests.query("term.str.contains('group') and parameter != @parameter")["p"] < 0.05,
    }
    if max_draws:
        posterior = tw.sample(results, settings={"max_draws": max_draws}, jobs=1)
        posterior = posterior.query("quantity.str.contains('group')").set_index(["parameter", "quantity"])
        posterior = posterior.drop((parameter, LATE_INTERACTION))
        flags["`sample`"] = posterior["lower"] * posterior["upper"] > 0
    return effects.loc[parameter, LATE_INTERACTION], flags


def report_group_studies(model, studies):
    """Print the coverage and the false effects in `studies`, a list of results of `run_group_study`."""
    print_header(f"Effect of {TAU_EFFECT} on tau", "Covered", "Significant", "Mean estimate")
    print_row(model, *summarise_estimates(pd.DataFrame([row for row, _ in studies]), TAU_EFFECT, "estimate"))
    print_header(f"{model}: null terms with group", "Studies", "Significant")
    for source in studies[0][1]:
        by_study = [flags[source] for _, flags in studies if source in flags]
        tests = np.concatenate(by_study)
        print_row(source, len(by_study), f"{tests.sum()} of {len(tests)} ({tests.mean():.1%})")


def report_retention(n_studies=10):
    print_header("Difference in logit session_retention", "Covered", "Significant", "Mean estimate")
    for effect in (0, 2):
        rows = []
        for seed in range(n_studies):
            truth = draw_truth("Trigram", np.random.default_rng(seed))
            truth["session_retention"] = expit(-1.5 + effect * (truth["group"] == "b"))
            trials = simulate_groups("Trigram", truth, seed, SESSIONS | {"retention": True})
            rows.append(fit_groups("Trigram", trials, seed, "session_retention ~ group", retention=True).effects)
        print_row(effect, *summarise_estimates(pd.concat(rows), effect, "estimate"))


def report_keys(n_studies=10):
    print_header("b_key, in 12 people x 15 blocks", "Covered", "Significant", "Mean estimate")
    settings = {"score_keys": True}
    rows = {0: [], 0.3: []}
    for b_key, seed in product(rows, range(n_studies)):
        truth = {"alpha": 4, "tau": 200, "b_key": b_key}
        trials = tw.simulate("Trigram", truth, subjects=12, trials=1275, settings=settings, seed=seed)
        rows[b_key].append(
            tw.fit(trials, models=["Trigram"], settings=settings, jobs=1).group.query("parameter == 'b_key'")
        )
    for b_key, tables in rows.items():
        print_row(str(b_key), *summarise_estimates(pd.concat(tables), b_key, "mean"))


def summarise_estimates(table, true_value, column):
    covered = ((table["lower"] < true_value) & (true_value < table["upper"])).sum()
    significant = (table["lower"] * table["upper"] > 0).sum()
    return f"{covered} of {len(table)}", f"{significant} of {len(table)}", f"{table[column].mean():.2f}"


def main():
    report_weak_learning()
    report_group_studies("Trigram", [run_group_study("Trigram", seed, 20_000 * (seed < 30)) for seed in range(60)])
    report_group_studies("HCRP", [run_group_study("HCRP", seed) for seed in range(4)])
    report_retention()
    report_keys()
