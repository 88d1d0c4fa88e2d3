"""The power table, with intervals that include the uncertainty of a pilot study's group values."""

import numpy as np
import pandas as pd
from scipy.special import betaincinv, ndtr

from trialwise.util.arrays import Array

_LABEL_COLUMNS = ["subjects", "trials", "parameter", "term", "size"]
_QUANTILE_LEVELS = (np.arange(500) + 0.5) / 500
_MIN_RESIDUAL_DEGREES = 10


def summarise_power(estimates: pd.DataFrame, group_values: Array) -> pd.DataFrame:
    """Return a row for each design and effect in `estimates`. A failed fit counts as not detecting the effect.

    `group_values` has a row for each repeat, and a column for each group value that was drawn from its uncertainty.
    """
    rows = []
    for labels, repeats in estimates.groupby(_LABEL_COLUMNS, sort=False):
        has_correct_sign = repeats["estimate"] * repeats["size"] >= 0
        is_detected = (repeats["p"] < 0.05) & has_correct_sign
        fitted = repeats.dropna(subset="estimate")
        usable = fitted[np.isfinite(fitted["se"]) & (fitted["se"] > 0)]
        noncentralities = np.zeros(1)
        if group_values.size and len(usable):
            errors = smooth_standard_errors(usable["se"].to_numpy(), group_values[usable["repeat"] - 1])
            noncentralities = usable["size"].abs().to_numpy() / errors
        lower, upper = compute_power_interval(int(is_detected.sum()), len(repeats), noncentralities)
        summary = {
            "power": is_detected.mean(),
            "lower": lower,
            "upper": upper,
            "bias": (fitted["estimate"] - fitted["size"]).mean(),
            "coverage": fitted["size"].between(fitted["lower"], fitted["upper"]).mean(),
            "repeats": len(repeats),
            "n_failed": len(repeats) - len(fitted),
            "n_not_converged": int(fitted["converged"].eq(False).sum()),
        }
        rows.append(dict(zip(_LABEL_COLUMNS, labels, strict=True)) | summary)
    return pd.DataFrame(rows)


def smooth_standard_errors(errors: Array, group_values: Array) -> Array:
    """Return the part of each repeat's standard error that is due to its row of `group_values`.

    This regresses ln `errors` on `group_values`, and shrinks the fitted values to the unbiased explained variance.
    With too few repeats for that, `errors` is returned with its sampling noise, which widens the interval.
    """
    repeat_count, value_count = group_values.shape
    residual_degrees = repeat_count - value_count - 1
    if residual_degrees < _MIN_RESIDUAL_DEGREES:
        return errors
    log_errors = np.log(errors)
    deviations = log_errors - log_errors.mean()
    predictors = group_values - group_values.mean(axis=0)
    fitted = predictors @ np.linalg.lstsq(predictors, deviations)[0]
    explained = fitted @ fitted
    explained_by_chance = np.sum((deviations - fitted) ** 2) * value_count / residual_degrees
    shrinkage = np.sqrt(1 - explained_by_chance / explained) if explained > explained_by_chance else 0.0
    return np.exp(log_errors.mean() + shrinkage * fitted)


def compute_power_interval(detected_count: int, repeat_count: int, noncentralities: Array) -> tuple[float, float]:
    """Return a 95% interval for the power at the true group values.

    `noncentralities` holds |effect| / standard error for draws of the group values. The power at a draw is taken as
    Phi(noncentrality + offset). The offset is set so that the mean power over draws has the beta distribution of
    Clopper and Pearson's bound. With equal `noncentralities`, the result is their interval.
    """
    quantiles = np.quantile(noncentralities, _QUANTILE_LEVELS)
    offsets = np.linspace(-8 - quantiles[-1], 8 - quantiles[0], 2000)
    mean_powers = ndtr(offsets[:, None] + quantiles).mean(axis=1)

    def compute_bound(successes: int, failures: int, level: float) -> float:
        if not np.ptp(noncentralities):
            return float(betaincinv(successes, failures, level))
        matching_offsets = np.interp(betaincinv(successes, failures, _QUANTILE_LEVELS), mean_powers, offsets)
        return float(ndtr(np.quantile(matching_offsets[:, None] + quantiles, level)))

    missed_count = repeat_count - detected_count
    lower = compute_bound(detected_count, missed_count + 1, 0.025) if detected_count else 0.0
    upper = compute_bound(detected_count + 1, missed_count, 0.975) if missed_count else 1.0
    power = detected_count / repeat_count
    return min(lower, power), max(upper, power)
