"""Conformance checks for response models."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from trialwise.conformance.assertions import is_close, require, require_same_in_a_worker, run_checks
from trialwise.core.parameters import default_prior
from trialwise.core.response_model import ResponseModel
from trialwise.util.arrays import Array, Columns

_CANDIDATE_COUNT = 16
_TRIAL_COUNT = 2000
_MEAN_RT = 450.0
_LOG_RT_STEP = 0.002
_LOG_RT_GRID = np.arange(np.log(0.01), np.log(1e7), _LOG_RT_STEP)


@dataclass(frozen=True)
class ResponseFixture:
    """A response model with synthetic trials and candidates to check it on."""

    model: ResponseModel

    def draw_values(self, spread: float = 0.5) -> Columns:
        parameters = self.model.parameters
        z = spread * np.random.default_rng(1).standard_normal((_CANDIDATE_COUNT, len(parameters)))
        return {p.name: values.copy() for p, values in zip(parameters, default_prior(parameters)(z).T, strict=True)}

    def get_default_noise(self) -> Columns:
        return {name: np.full(_CANDIDATE_COUNT, value) for name, value in self.model.noise.items()}

    def build_trials(self) -> tuple[Array, Array]:
        """Return a column of lognormal reaction times, and each candidate's predictions of them."""
        rng = np.random.default_rng(0)
        predicted = _MEAN_RT + 20 * rng.standard_normal((_TRIAL_COUNT, _CANDIDATE_COUNT))
        return _MEAN_RT * rng.lognormal(0, 0.18, (_TRIAL_COUNT, 1)), predicted

    def compute_log_likelihood(self, spread: float = 0.5) -> Array:
        return self.model.compute_log_likelihood(*self.build_trials(), self.draw_values(spread))

    def compute_cumulative_probabilities(self) -> Array:
        """Return each candidate's distribution function on `_LOG_RT_GRID`, for a prediction of `_MEAN_RT`."""
        predicted = np.full((len(_LOG_RT_GRID), _CANDIDATE_COUNT), _MEAN_RT)
        values = self.draw_values() | self.get_default_noise()
        with np.errstate(all="ignore"):
            densities = np.exp(self.model.compute_log_density(np.exp(_LOG_RT_GRID)[:, None], predicted, values))
        return np.cumsum(densities, axis=0) * _LOG_RT_STEP


def check_density_integrates_to_one(fixture: ResponseFixture) -> None:
    totals = fixture.compute_cumulative_probabilities()[-1]
    require(
        np.allclose(totals, 1, atol=1e-3),
        f"the density of ln RT integrates to {totals[np.argmax(np.abs(totals - 1))]:.4g}: keep every constant, and for "
        "a density of RT, add ln RT",
    )


def check_draws_follow_density(fixture: ResponseFixture) -> None:
    values = fixture.draw_values() | fixture.get_default_noise()
    rt = fixture.model.draw_rt(np.full((_TRIAL_COUNT, _CANDIDATE_COUNT), _MEAN_RT), values, np.random.default_rng(0))
    require((rt > 0).all(), "draw_rt returns times that are not positive")
    cumulative = fixture.compute_cumulative_probabilities()
    pairs = zip(np.log(rt).T, cumulative.T, strict=True)
    levels = np.sort(
        [np.interp(log_rt, _LOG_RT_GRID + _LOG_RT_STEP / 2, column) for log_rt, column in pairs], axis=None
    )
    distance = np.abs(levels - np.linspace(0, 1, len(levels))).max()
    require(distance < 2.5 / len(levels) ** 0.5, f"draw_rt and the density differ by {distance:.3f} in probability")


def check_likelihood_sums_densities(fixture: ResponseFixture) -> None:
    rt, predicted = fixture.build_trials()
    noise = fixture.model.estimate_noise(rt, predicted, fixture.draw_values())
    require(noise.keys() == fixture.model.noise.keys(), "estimate_noise must return exactly the names in `noise`")
    expected = fixture.model.compute_log_density(rt, predicted, fixture.draw_values() | noise).sum(axis=0)
    require(is_close(fixture.compute_log_likelihood(), expected), "the likelihood is not the sum of the log densities")


def check_batch_equals_one_at_a_time(fixture: ResponseFixture) -> None:
    rt, predicted = fixture.build_trials()
    values = fixture.draw_values()
    unbatched = [
        ResponseModel.compute_log_likelihood(
            fixture.model, rt, predicted[:, [i]], {k: v[[i]] for k, v in values.items()}
        )
        for i in range(_CANDIDATE_COUNT)
    ]
    require(
        is_close(fixture.compute_log_likelihood(), np.concatenate(unbatched)),
        "a candidate's likelihood depends on the others in its batch: reduce over axis 0 only",
    )


def check_finite_over_the_prior(fixture: ResponseFixture) -> None:
    require(
        np.isfinite(fixture.compute_log_likelihood(spread=1)).all(),
        "the likelihood is not finite for some parameters from the prior: give every positive RT a positive density",
    )


def check_inputs_unchanged(fixture: ResponseFixture) -> None:
    trials = fixture.build_trials()
    values = fixture.draw_values()
    fixture.model.compute_log_likelihood(*trials, values)
    require(
        all(map(is_close, trials, fixture.build_trials(), strict=True)) and is_close(values, fixture.draw_values()),
        "the response model writes to its arguments: work on a copy",
    )


def check_survives_a_worker(fixture: ResponseFixture) -> None:
    require_same_in_a_worker(fixture.compute_log_likelihood)


_RANKING_CHECKS = (check_density_integrates_to_one, check_likelihood_sums_densities, check_batch_equals_one_at_a_time)
_OTHER_CHECKS = (
    check_draws_follow_density,
    check_finite_over_the_prior,
    check_inputs_unchanged,
    check_survives_a_worker,
)


def check_response_model(model: ResponseModel) -> dict[str, str | None]:
    return run_checks((*_RANKING_CHECKS, *_OTHER_CHECKS), partial(ResponseFixture, model))


def find_ranking_faults(model: ResponseModel) -> list[str]:
    """Return the messages of the failed checks that would give `model` a plausible but wrong score."""
    return list(filter(None, run_checks(_RANKING_CHECKS, partial(ResponseFixture, model)).values()))
