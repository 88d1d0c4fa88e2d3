"""A response model for serial-rt: RT is Gaussian plus an exponential tail, and its mean is the prediction.

trialwise fit trials.csv --plugin ex_gaussian.py --set response_model=ex-gaussian --out run
"""

import numpy as np
from scipy.special import log_ndtr

import trialwise as tw


class ExGaussian(tw.ResponseModel):
    """RT is Gaussian with the SD `rt_sigma`, plus an exponential with the mean `rt_tail`, both in ms."""

    name = "ex-gaussian"
    parameters = (
        tw.Parameter("rt_sigma", lower=0, mean=np.log(35), sd=0.6),
        tw.Parameter("rt_tail", lower=0, mean=np.log(50), sd=0.6),
    )

    def methods(self):
        return "The likelihood was ex-Gaussian, with its mean at the prediction."

    def compute_log_density(self, rt, predicted, values):
        sigma = values["rt_sigma"]
        tail = values["rt_tail"]
        z = (rt - (predicted - tail)) / sigma
        ratio = sigma / tail
        log_density_of_rt = ratio * (ratio / 2 - z) + log_ndtr(z - ratio) - np.log(tail)
        return log_density_of_rt + np.log(rt)

    def draw_rt(self, predicted, values, rng):
        tail = values["rt_tail"] * (rng.standard_exponential(predicted.shape) - 1)
        return np.maximum(rng.normal(predicted, values["rt_sigma"]) + tail, 1)


ex_gaussian = ExGaussian()
