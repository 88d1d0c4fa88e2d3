"""Repeatability and interval coverage of the refined sequence-model parameters, and the appendix's effects."""

from itertools import product

import numpy as np
import pandas as pd

import trialwise as tw
from harness import get_data_path, print_header, print_row

UNITS = {"split_sessions": "1,9,10"}
PAPER = {"regressors": "paper", "prior": "paper", "triplets": "all"}
PARK_COLUMNS = {
    "stimulus": "event",
    "response": "firstRESP",
    "rt": "firstRT",
    "block": "BlocksInRun",
    "trial": "SubTrial",
}
PARK_MODELS = (
    *("HCRP", "HCRP:alpha+tau", "UCRP", "SCRP", "SCRP:alpha+tau", "Trigram", "PPMDecay", "MaxEntropy"),
    *(f"{family}{order}" for family in ("Leaky", "Delta") for order in range(4)),
    *("Successor:eta+gamma", "Successor:eta+gamma+lambda"),
)
PARK_CONDITIONS = tuple(product(("lognormal", "shifted-lognormal"), (False, True)))
NAMES = [f"{name}{level}" for name in ("alpha", "tau") for level in range(4)]


def compare_seeds():
    first, second = (
        tw.fit(get_data_path("serial_rt/elteto2022_p101.csv"), settings=UNITS, seed=seed) for seed in (0, 1)
    )
    merged = first.parameters.merge(second.parameters, on=["model", "unit", "parameter"])
    inside = merged["estimate_x"].between(merged["lower_y"], merged["upper_y"]) & merged["estimate_y"].between(
        merged["lower_x"], merged["upper_x"]
    )
    print_header(
        "Participant 101",
        "Estimates inside each other's intervals",
        "Evidence, seeds 0 and 1",
        "Held-out r², sessions 2-8",
    )
    for name in first.models["model"].drop(first.models.index[first.models["model"] == "Baseline"]):
        rows = [results.models.set_index("model").loc[name] for results in (first, second)]
        units = [results.units.set_index(["model", "unit"]) for results in (first, second)]
        r2 = [table.loc[name, "r2_test"].loc[6:12].mean() for table in units]
        evidence = ", ".join(
            f"{model_row['log_evidence']:.2f} ± {model_row['log_evidence_se']:.2f}" for model_row in rows
        )
        print_row(name, f"{inside[merged['model'] == name].mean():.1%}", evidence, f"{r2[0]:.3f}, {r2[1]:.3f}")


def report_rankings():
    """Print the ranking under each prior and response model, and return the fit with the paper's settings."""
    names = ["HCRP", "UCRP", "Trigram", "SCRP", "Baseline"]
    fits = []
    print_header("Participant 101: gap from the best", *names, "Held-out r² of HCRP and Baseline, sessions 2-8")
    for prior, terms in product(("paper", "default"), ("paper", "basic", "basic,history,key_pair")):
        settings = PAPER | {"prior": prior, "regressors": terms}
        results = tw.fit(get_data_path("serial_rt/elteto2022_p101.csv"), settings=UNITS | settings)
        fits.append(results)
        scores = results.models.set_index("model")["score"]
        r2 = results.units.query("6 <= unit <= 12")
        r2 = r2.groupby("model")["r2_test"].mean()
        gaps = (f"{scores.max() - scores[name]:.0f}" for name in names)
        print_row(f"`prior={prior}`, `regressors={terms}`", *gaps, f"{r2['HCRP']:.3f}, {r2['Baseline']:.3f}")
    return fits[0]


def report_coverage():
    uniform = np.random.default_rng(0).uniform(size=(200, 8))
    truth = pd.DataFrame(np.hstack([50 * uniform[:, :4], 2000 ** uniform[:, 4:]]), columns=NAMES)
    data = tw.simulate("HCRP", truth.assign(subject=range(200)), settings={"b_surprisal": 200, "sd_log_rt": 0.1})
    estimates = tw.fit(data, models=["HCRP"], settings={"pool": False}).parameters.assign(true=truth.to_numpy().ravel())
    covered = estimates["true"].between(estimates["lower"], estimates["upper"]).groupby(estimates["parameter"]).mean()
    relative_widths = np.where(
        estimates["parameter"].str.startswith("tau"),
        np.log(estimates["upper"] / estimates["lower"]) / np.log(2000),
        (estimates["upper"] - estimates["lower"]) / 50,
    )
    widths = pd.Series(relative_widths).groupby(estimates["parameter"]).median()[NAMES] / 0.95
    print_header("200 units from the prior", *NAMES)
    print_row("Coverage", *(f"{covered[name]:.1%}" for name in NAMES))
    print_row("Median width, as a share of the prior's", *(f"{width:.2f}" for width in widths))


def report_effects(title, results):
    tw.analyse(results, only=["smoothing-effect", "trigram-effect"])
    print_header(title, "Smoothing, session 1", "Smoothing, sessions 2-8", "Trigram effect, sessions 1-8")
    parts = [
        ("smoothing-effect", 1, 1, "{:.3f}"),
        ("smoothing-effect", 2, 8, "{:.3f}"),
        ("trigram-effect", 1, 8, "{:.1f}"),
    ]
    for source in ("measured", "HCRP", "UCRP", "SCRP", "Trigram"):
        cells = []
        for name, first, last, template in parts:
            table = results.analysis(name).query("source == @source and trials == 'all'")
            table = table[table["session"].astype(int).between(first, last)]
            means = table.groupby(["subject", "session"])["effect"].mean().groupby("subject").mean()
            cells.append(
                template.format(means.mean()) + (f" ± {template.format(means.sem())}" if len(means) > 1 else "")
            )
        print_row(source, *cells)


def report_park_ranking(models=PARK_MODELS, conditions=PARK_CONDITIONS):
    """Print each model's lead over Baseline in log marginal likelihood, on Park et al.'s 35 people."""
    print_header("Park et al.: lead over `Baseline`", *models)
    for response_model, score_keys in conditions:
        settings = {"response_model": response_model, "score_keys": score_keys}
        results = tw.fit(get_data_path("serial_rt/park2022"), columns=PARK_COLUMNS, models=models, settings=settings)
        values = results.models.set_index("model")["log_marginal_likelihood"]
        label = f"`{response_model}`{', with keys' * score_keys}; `Baseline` has {values['Baseline']:.0f}"
        print_row(label, *(f"{values[name] - values['Baseline']:.0f}" for name in models))


def main():
    report_park_ranking()
    compare_seeds()
    report_coverage()
    participant = report_rankings()
    report_effects("Participant 101", participant)
    trajectory = participant.parameters.query("model == 'HCRP'").drop(columns="subject")
    trajectory.attrs = {}  # New people get a new design.
    simulated_data = tw.simulate("HCRP", trajectory, subjects=25, trials=20825, settings=UNITS)
    report_effects("25 people simulated from HCRP", tw.fit(simulated_data, settings=UNITS | PAPER))
