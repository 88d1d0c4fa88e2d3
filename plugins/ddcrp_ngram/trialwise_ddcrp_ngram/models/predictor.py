"""The task-independent base of the four predictors: combination rule, levels and parameters."""

from collections.abc import Sequence
from functools import cache
from typing import Literal

import numpy as np
from pydantic import Field

from trialwise import Parameter, Settings, Variant
from trialwise.extend import ELTETO, Array, VariantModel, derive_seed
from trialwise_ddcrp_ngram.models.event_stream import EventStream
from trialwise_ddcrp_ngram.models.restaurants import HIERARCHICAL, STACKED, UNIFORM
from trialwise_ddcrp_ngram.models.segment import Segment

MAX_LEVELS = 10
ALPHA_RANGE = (1e-5, 50.0)
TAU_RANGE = (1.0, 2000.0)
_ALPHA_LIMITS = (1e-12, 1e12)
_TAU_LIMITS = (1e-3, 1e300)

# Trigram is the uniform mean over a single level.
RULES = {"HCRP": HIERARCHICAL, "Trigram": UNIFORM, "UCRP": UNIFORM, "SCRP": STACKED}


class PredictorSettings(Settings):
    levels: int = Field(
        default=4, ge=1, le=MAX_LEVELS, description="Contexts have from 0 to levels - 1 previous symbols."
    )
    samples: int = Field(default=5, ge=1, le=10_000, description="How many seatings HCRP's predictions average.")
    seating: Literal["sampled", "expected"] = Field(
        default="sampled", description="expected seats fractional customers."
    )


class PriorSettings(Settings):
    prior: Literal["default", "paper", "forgetful"] = Field(
        default="default", description="paper fits each subject alone. forgetful is the paper's with tau under 80."
    )


class Predictor(VariantModel):
    """A stack of distance-dependent Chinese restaurant processes. `tied` gives all levels one alpha and one tau."""

    ns_per_trial = 8
    vetted = thread_safe = ignores_responses = has_levels = switches_levels = True
    settings: PredictorSettings = PredictorSettings()

    references = (ELTETO,)

    def methods(self) -> str:
        settings = self.settings
        seating = (
            f"average {settings.samples} sampled seatings" if settings.seating == "sampled" else "use expected seating"
        )
        return (
            f"The n-gram predictors follow Éltető et al. (2022), with contexts of up to {settings.levels - 1} previous "
            f"symbols (two for Trigram). Reported predictions of HCRP {seating}."
        )

    def __init__(self, family: str, tied: bool) -> None:
        self.family = family
        self.rule = RULES[family]
        self.tied = tied
        self.name = f"{family}:alpha+tau" if tied and self.rule != UNIFORM else family

    @property
    def orders(self) -> Sequence[int]:
        """The length of the context at each level."""
        return [2] if self.family == "Trigram" else list(range(self.settings.levels))

    @property
    def base_variant(self) -> Variant:  # type: ignore[override]
        return _build_variant(self.name, ("",) if self.tied else tuple(self.orders))

    def expand_by_condition(self, vectors: Array) -> Array:
        """Return the declared parameters of `vectors`, by within-subject condition, parameter and vector."""
        return self.variant.expand(vectors).reshape(self.level_count, -1, len(vectors))

    def expand_per_level(self, vectors: Array) -> tuple[Array, Array]:
        """Return the alphas and the taus of `vectors`, each with a row for every level of every condition."""
        count = len(vectors)
        size = 1 if self.tied else len(self.orders)
        declared = self.expand_by_condition(vectors)[:, : 2 * size].reshape(-1, 2, size, count)
        by_level = np.broadcast_to(declared, (len(declared), 2, len(self.orders), count))
        return by_level[:, 0].reshape(-1, count), by_level[:, 1].reshape(-1, count)

    def build_whole_segment(self, stream: EventStream, seed: int | None) -> Segment:
        """Return the segment of all events in `stream`."""
        return Segment(self.rule, stream, slice(None), None, self.derive_seating_seeds(seed, 0), self.level_indices)

    def derive_seating_seeds(self, seed: int | None, unit: int) -> list[int] | None:
        """Return a seed for each sampled seating of `unit`, or None if seating is deterministic."""
        if seed is None or self.rule != HIERARCHICAL or self.settings.seating == "expected":
            return None
        return [derive_seed(seed, unit, seating) for seating in range(self.settings.samples)]


@cache
def _build_variant(name: str, levels: tuple[int | str, ...]) -> Variant:
    alphas = [Parameter(f"alpha{n}", *ALPHA_RANGE, mean=-2, limits=_ALPHA_LIMITS) for n in levels]
    taus = [Parameter(f"tau{n}", *TAU_RANGE, mean=-3, limits=_TAU_LIMITS) for n in levels]
    return Variant(name, (*alphas, *taus), (*alphas, *taus))
