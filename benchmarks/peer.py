"""cpm-toolbox on the same model and data, through its fastest route and with a compiled likelihood."""

import warnings
from functools import partial
from importlib.metadata import version

import numpy as np
import pandas as pd
from cpm.generators import Parameters, SessionWrapper, Value
from cpm.hierarchical import EmpiricalBayes
from cpm.optimisation import FminBound

import baselines
import trialwise as tw
from harness import HYBRID, get_data_path, print_header, print_row, time_call
from trialwise.discovery.registry import Registry

MAX_ITERATIONS = 100


def build_cpm_fitter(model, subjects, hessian, start, tolerance):
    """Return cpm's `EmpiricalBayes` fitter for `model`, with one chain and one start per subject."""
    names = [f"x{index}" for index in range(len(model.parameters))]
    likelihoods = [baselines.build_scalar_likelihood(model, subject) for subject in subjects]

    def evaluate_session(parameters, data):
        point = np.array([getattr(parameters, name).value for name in names], dtype=float)
        return {"dependent": np.array([likelihoods[int(data["ppt"][0])](point)])}

    def compute_loss(predicted, observed):
        return -float(predicted.sum())

    data = pd.DataFrame({"ppt": range(len(subjects)), "observed": 0.0})
    prior = {"lower": -10, "upper": 10, "prior": "norm", "args": {"mean": 0, "sd": 2}}
    wrapper = SessionWrapper(
        evaluate_session, data[:1], Parameters(**{name: Value(value=0, **prior) for name in names})
    )
    options = {"prior": True, "ppt_identifier": "ppt", "approx_grad": True, "hessian": hessian}
    search = FminBound(model=wrapper, data=data.groupby("ppt"), minimisation=compute_loss, **options)
    return EmpiricalBayes(search, iteration=MAX_ITERATIONS, tolerance=tolerance, chain=1, quiet=True, start=start)


def main():
    data = get_data_path("two_stage/hbayesdm.txt")
    model = Registry().model(HYBRID)
    subjects = tw.read(data).subjects
    trialwise_times = []
    print_header("The 7-parameter hybrid on `hbayesdm.txt`", "Time", "Iterations", "Evidence", "Ratio to each")
    for name, refine, column in (
        ("by default", True, "log_evidence"),
        ("`refine=false`", False, "laplace_log_evidence"),
    ):
        work = partial(tw.fit, data, models=[HYBRID], settings={"refine": refine, "nuisance_terms": False})
        best = work().models.set_index("model").loc[HYBRID]
        trialwise_times.append(time_call(work, repeats=9))
        print_row(f"trialwise, {name}", trialwise_times[-1], best["iterations"], f"{best[column]:.1f}", "")
    np.random.seed(0)  # noqa: NPY002 - cpm draws its starts from the global generator
    for name, options in {
        "tuned": ("finite_differences", "prior_mean", 0.01),
        "as shipped": ("numdifftools", "random", 1e-6),
    }.items():
        peer = build_cpm_fitter(model, subjects, *options)
        with warnings.catch_warnings(action="ignore"):
            cpm_seconds = time_call(peer.optimise)
        last = peer.hyperparameters.iloc[-1]
        print_row(
            f"cpm-toolbox {version('cpm-toolbox')}, {name}",
            cpm_seconds,
            last["iteration"],
            f"{last['lme']:.1f}",
            " and ".join(f"{cpm_seconds / seconds:.0f}" for seconds in trialwise_times),
        )
