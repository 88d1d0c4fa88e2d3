"""The predictors as models of reaction times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import ndtr, ndtri

from trialwise import InputError, Parameter, Subject, UnitModel, Variant
from trialwise.extend import Array, Columns, Example, Likelihood, Prior, take
from trialwise.tasks.serial_rt import predict_by_unit, serial
from trialwise_ddcrp_ngram.models.event_stream import EventStream, build_stimulus_stream
from trialwise_ddcrp_ngram.models.predictor import (
    ALPHA_RANGE,
    RULES,
    TAU_RANGE,
    Predictor,
    PredictorSettings,
    PriorSettings,
)
from trialwise_ddcrp_ngram.models.restaurants import HIERARCHICAL, UNIFORM
from trialwise_ddcrp_ngram.models.segment import SeatingHistory, Segment, TrialOutputs

_FORGETFUL_TAU = 80.0
_ALPHA_SD = 50.0
_TAU_SD = 1000.0
_RETENTION = Parameter("session_retention", 0, 1, sd=1.5)
_EXAMPLE = Example(
    {"alpha0": 20, "alpha1": 2, "alpha2": 3, "alpha3": 20, "tau0": 20, "tau1": 10, "tau2": 600, "tau3": 100},
    subjects=3,
    trials=2125,
    settings={"b_surprisal": 80},
    rivals=("Trigram",),
)


class SequenceSettings(PredictorSettings, PriorSettings):
    retention: bool = Field(
        default=False, description="Fit session_retention, which multiplies all masses at the start of a session."
    )
    bound_alpha: bool = Field(default=False, description="Keep alpha under 50 in a group prior too.")


class Seatings(NamedTuple):
    """The state that is carried from one unit to the next."""

    stream: EventStream
    history: SeatingHistory | None


class SequencePredictor(Predictor, UnitModel):
    task = "serial-rt"
    single_precision = True
    settings: SequenceSettings = SequenceSettings()

    def __init__(self, family: str, tied: bool = False) -> None:
        super().__init__(family, tied or RULES[family] == UNIFORM)
        self.default = self.name == family
        self.needs_full_name = not self.default
        self.example = _EXAMPLE if self.name == "HCRP" else None

    @property
    def base_variant(self) -> Variant:  # type: ignore[override]
        return _extend_variant(super().base_variant, self.settings.bound_alpha, self.settings.retention)

    def _expand_retention(self, vectors: Array) -> Array | None:
        return self.expand_by_condition(vectors)[:, -1] if self.settings.retention else None

    def _score_vectors(self, segment: Segment, score: Callable[..., Array], vectors: Array) -> Array:
        return segment.score_candidates(*self.expand_per_level(vectors), score, self._expand_retention(vectors))

    def methods(self) -> str:
        prior = {
            "default": "Without a group prior, each unit had the same prior: uniform in alpha and in ln tau.",
            "paper": "Where units were fitted one by one, each later session's prior followed from the last estimate.",
            "forgetful": "A search kept tau below 80 trials.",
        }
        retention = " All masses were multiplied by session_retention at the start of each later session."
        return f"{super().methods()} {prior[self.settings.prior]}{retention * self.settings.retention}"

    def migrate_settings(self, saved: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
        if format_version == 1 and saved.get("prior", "default") == "default":
            saved = {**saved, "prior": "paper"}
        return {**saved, "bound_alpha": True} if format_version <= 2 else saved

    def likelihood(self, subject: Subject) -> Likelihood:
        segment = self.build_whole_segment(build_stimulus_stream(subject, self.orders), None)
        return partial(self._score_vectors, segment, serial(subject).tile_scorer(range(len(subject.units))))

    def unit_likelihood(self, subject: Subject, unit: int, carried: Seatings | None, seed: int | None) -> Likelihood:
        segment = self._build_segment(subject, unit, carried, seed)
        return partial(self._score_vectors, segment, serial(subject).tile_scorer([unit]))

    def carry(self, subject: Subject, unit: int, carried: Seatings | None, vector: Array, seed: int | None) -> Seatings:
        return self._advance_unit(subject, unit, carried, vector, seed)[0]

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        def predict_unit(unit: int, carried: Seatings | None, vector: Array) -> tuple[Seatings, Columns]:
            carried, unit_outputs = self._advance_unit(subject, unit, carried, vector, seed)
            return carried, self._name_outputs(unit_outputs)

        if self.level_indices is None:
            return predict_by_unit(subject, vectors, predict_unit)
        segment = self.build_whole_segment(build_stimulus_stream(subject, self.orders), seed)
        trial_outputs = segment.compute_trial_outputs(*self.expand_per_level(vectors), self._expand_retention(vectors))
        outputs = self._name_outputs(trial_outputs)
        return predict_by_unit(subject, vectors, lambda unit, *_: (None, take(outputs, subject.units[unit])))

    def _name_outputs(self, trial_outputs: TrialOutputs) -> Columns:
        by_level = np.where(trial_outputs.level_probability == 0, np.nan, trial_outputs.level_probability)
        outputs = {"p_response": trial_outputs.probability}
        outputs |= {f"p_level{order}": by_level[:, n] for n, order in enumerate(self.orders)}
        if self.rule == HIERARCHICAL:
            shares = trial_outputs.level_contribution / trial_outputs.probability[:, None]
            outputs |= {f"share_level{n}": shares[:, n] for n in self.orders}
        return outputs

    def predict_on_grid(self, subject: Subject, alpha: Array, tau: Array) -> Array:
        """Return P(response) by trial and (alpha, tau) pair, with expected seating and the pair used at every level."""
        segment = self.build_whole_segment(build_stimulus_stream(subject, self.orders), None)
        alphas, taus = (np.tile(values, (len(self.orders), 1)) for values in (alpha, tau))
        return segment.score_candidates(alphas, taus, lambda tile, _: tile.T.copy()).T

    def unit_prior(self, subject: Subject, unit: int, previous: Array | None) -> Prior:
        """Return the prior of `unit`. The default is the same for every unit, so it causes no change over sessions."""
        lower, upper = np.array([_get_search_range(parameter) for parameter in self.parameters]).T
        is_tau = np.array([parameter.name.startswith("tau") for parameter in self.parameters])
        if self.settings.prior != "default":
            return self._build_paper_prior(serial(subject).sessions, unit, previous, lower, upper, is_tau)
        start, end = np.log([lower, upper], out=np.array([lower, upper]), where=is_tau)

        def transform_to_prior(z: Array) -> Array:
            values = start + (end - start) * ndtr(z)
            values[..., is_tau] = np.exp(values[..., is_tau])
            return np.clip(values, lower, upper)

        return transform_to_prior

    def _build_paper_prior(
        self, sessions: Sequence[str], unit: int, previous: Array | None, lower: Array, upper: Array, is_tau: Array
    ) -> Prior:
        """Return a uniform prior in the first session, and later a truncated normal around the `previous` estimate."""
        first_session = sessions[unit] == sessions[0]
        only_session = sessions[0] == sessions[-1]
        forgetful = self.settings.prior == "forgetful"
        if forgetful or (first_session and not only_session):  # A user-defined range is not narrowed.
            upper = np.where(is_tau & (lower == TAU_RANGE[0]) & (upper == TAU_RANGE[1]), _FORGETFUL_TAU, upper)
        sd = np.where(is_tau, _FORGETFUL_TAU if forgetful else _TAU_SD, _ALPHA_SD)
        if first_session or previous is None:
            return lambda z: lower + (upper - lower) * ndtr(z)
        lower_cdf = ndtr((lower - previous) / sd)
        upper_cdf = ndtr((upper - previous) / sd)
        return lambda z: np.clip(previous + sd * ndtri(lower_cdf + (upper_cdf - lower_cdf) * ndtr(z)), lower, upper)

    def _build_segment(self, subject: Subject, unit: int, carried: Seatings | None, seed: int | None) -> Segment:
        stream, history = carried or Seatings(build_stimulus_stream(subject, self.orders), None)
        return Segment(self.rule, stream, subject.units[unit], history, self.derive_seating_seeds(seed, unit))

    def _advance_unit(
        self, subject: Subject, unit: int, carried: Seatings | None, vector: Array, seed: int | None
    ) -> tuple[Seatings, TrialOutputs]:
        """Run `unit` with the parameters `vector`. Return the extended seatings and the unit's per-trial outputs."""
        segment = self._build_segment(subject, unit, carried, seed)
        retention = self._expand_retention(vector[None])
        outputs = segment.compute_trial_outputs(*self.expand_per_level(vector[None]), retention)
        history = segment.history or SeatingHistory()
        scale = retention[0, 0] if retention is not None and len(segment.session_starts) else 1.0
        return Seatings(segment.stream, history.extend(outputs.customers, scale)), outputs


@cache
def _extend_variant(variant: Variant, bound_alpha: bool, has_retention: bool) -> Variant:
    """Return `variant` with alpha on the log scale unless `bound_alpha`, and with any retention last."""
    parameters = [
        replace(parameter, lower=0, upper=np.inf, mean=np.log(6))
        if parameter.name.startswith("alpha") and not bound_alpha
        else parameter
        for parameter in variant.declared
    ]
    declared = (*parameters, _RETENTION) if has_retention else tuple(parameters)
    return Variant(variant.family, declared, declared)


def _get_search_range(parameter: Parameter) -> tuple[float, float]:
    """Return the range of a fixed prior, which needs a bound where a group prior needs none."""
    if (parameter.lower, parameter.upper) == (0, np.inf):
        return ALPHA_RANGE
    if parameter.upper == np.inf:
        raise InputError(f"Setting ranges: {parameter.name} needs a finite range where subjects are fitted alone.")
    return parameter.lower, parameter.upper
