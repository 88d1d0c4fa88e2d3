"""The RL families of the two-stage task, as settings of one agent."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from pydantic import Field

from trialwise import Parameter, Settings, Subject, Variant, variants
from trialwise.compiled import WIDTH, rows
from trialwise.extend import DAW, DEZFOULI, Array, Columns, Example, Likelihood, VariantModel, starts
from trialwise.tasks.two_stage import RandomDraws
from trialwise_rl_two_stage.models import agent, kernels

# In the order of the agent's memory rows.
PARAMETERS = (
    Parameter("beta1", lower=0),
    Parameter("beta2", lower=0, tied_to="beta1"),
    Parameter("eta1", 0, 1),
    Parameter("eta2", 0, 1, tied_to="eta1"),
    Parameter("alpha1", 0, 1, tied_to="eta1"),
    Parameter("lambda", 0, 1, off=0),
    Parameter("w", 0, 1),
    Parameter("k1", off=0),
    Parameter("k2", off=0),
    Parameter("phi", off=0),
    Parameter("interrupt", 0, 1, off=0),
)
# They follow `PARAMETERS` in memory. Only a variant that frees one declares them.
NUISANCE_PARAMETERS = (
    Parameter("side_bias", sd=1, off=0),
    Parameter("side_bias2", sd=1, off=0),
    Parameter("perseveration2", sd=1, off=0),
    Parameter("trace_weight", sd=1.5, off=0),
    Parameter("trace_weight2", sd=1.5, off=0),
    Parameter("trace_rate", 0, 1, mean=-0.5, sd=1.5, off=0.5),
)
_NUISANCE_NAMES = tuple(parameter.name for parameter in NUISANCE_PARAMETERS)
_TRACE_NAMES = ("trace_weight", "trace_weight2", "trace_rate")
_NUISANCE_TERMS = (("side_bias",), ("side_bias2",), ("perseveration2",), _TRACE_NAMES)
_BASELINE_NAMES = ("k1", "phi", *_NUISANCE_NAMES)
_BASELINE_SEQUENCE_NAMES = ("k2", "interrupt")

# Family: single actions on offer, sequences on offer, w (None where it is free), optional parameters.
FAMILIES = {
    "MB": (True, False, 1.0, "beta2 k1 phi"),
    "MF": (True, False, 0.0, "beta2 alpha1 lambda k1 phi"),
    "MB-MF": (True, False, None, "beta2 alpha1 lambda k1 phi"),
    "H": (False, True, 1.0, "beta2 k2 phi interrupt"),
    "H-MB": (True, True, 1.0, "beta2 eta2 k1 k2 phi interrupt"),
    "H-MF": (True, True, 0.0, "beta2 alpha1 lambda k1 k2 phi interrupt"),
    "H-MB-MF": (True, True, None, "beta2 eta2 alpha1 lambda k1 k2 phi interrupt"),
    "Daw": (True, False, None, "beta2 alpha1 lambda k1"),
}

_EXAMPLE = Example(
    {"beta1": 4, "eta1": 0.5, "k2": 0.8, "phi": 1},
    subjects=8,
    trials=200,
    settings={"environment": "rat"},
    rivals=("MB:beta1+eta1+k1+phi", "MF:beta1+eta1+k1+phi", "H:beta1+eta1+k2+phi+interrupt"),
)


class AgentSettings(Settings):
    initial_value: float = Field(default=0.5, description="What every value starts at.")


class Agent(VariantModel):
    """One variant of a reinforcement-learning family."""

    task = "two-stage"
    ns_per_trial = 1
    vetted = thread_safe = single_precision = switches_levels = True
    settings: AgentSettings = AgentSettings()

    def __init__(self, variant: Variant) -> None:
        self.base_variant = variant
        self.name = variant.name
        self.family = variant.family
        self.default = variant.family != "Daw"
        self.references = (DAW,) if variant.family == "Daw" else (DEZFOULI,)
        self.example = _EXAMPLE if self.name == "H-MB:beta1+eta1+k2+phi" else None

    def methods(self) -> str:
        source = (
            "The Daw family follows Daw et al. (2011)"
            if self.family == "Daw"
            else "The RL families follow Dezfouli & Balleine (2019)"
        )
        return f"{source}, with all values starting at {self.settings.initial_value:g}."

    @property
    def _options(self) -> tuple[bool, bool]:
        """Whether single actions are on offer, and whether sequences are."""
        return FAMILIES[self.family][:2]

    @property
    def _structure(self) -> tuple[bool, bool, bool, float, bool]:
        """The fields of `agent.AgentConfig`."""
        has_traces = any(parameter.name in _TRACE_NAMES for parameter in self.base_variant.free)
        return *self._options, self.family == "Daw", self.settings.initial_value, has_traces

    def list_nuisance_terms(self, subject: Subject) -> Sequence[Sequence[str]]:
        return _NUISANCE_TERMS

    def build_variant(self, names: Collection[str]) -> Agent | None:
        _, _, w, optional = FAMILIES[self.family]
        allowed = {"beta1", "eta1", *optional.split(), *_NUISANCE_NAMES, *["w"] * (w is None)}
        nuisance = NUISANCE_PARAMETERS if set(names) & set(_NUISANCE_NAMES) else ()
        declared = (*self.base_variant.declared[: len(PARAMETERS)], *nuisance)
        return self._with_variant(Variant(self.family, declared, ()), names, allowed)

    def _with_variant(self, source: Variant, names: Collection[str], allowed: Collection[str]) -> Agent | None:
        variant = source.with_free(names)
        if variant is None or not set(names) <= set(allowed):
            return None
        model = self.configured({})
        model.base_variant = variant
        model.name = variant.name
        model.example = None
        return model

    def _build_events(self, subject: Subject) -> Array:
        trials = subject.trials
        levels = np.zeros_like(trials.reset) if self.level_indices is None else self.level_indices
        return np.stack([*trials[:3], trials.reset, subject.scored[0], np.where(starts(levels), levels, -1)], axis=1)

    def simulate_choices(self, subject: Subject, vectors: Array, draws: RandomDraws) -> Array:
        actions = np.empty((2, subject.n_trials), dtype=np.int64)
        memory = rows(agent.BATCH + len(self.variant.declared))
        memory[agent.BATCH :] = self.variant.expand(vectors[:1])
        design = (self._build_events(subject), subject.trials.common_probability, self._structure, tuple(draws))
        kernels.simulate_choices(*design, len(self.base_variant.declared), memory, actions)
        return actions

    def likelihood(self, subject: Subject, trial_outputs: Array | None = None) -> Likelihood:
        trials = subject.trials
        events = self._build_events(subject)
        rewards = trials.reward.astype(float)
        structure = self._structure
        variant = self.variant
        level_count = self.level_count
        row_count = agent.BATCH + len(variant.declared)
        memories = {np.dtype(dtype): rows(row_count, dtype=dtype) for dtype in (np.float32, np.float64)}

        def compute_log_likelihood(vectors: Array) -> Array:
            batch = variant.expand(vectors)
            extremes = batch if level_count == 1 else np.abs(batch).reshape(level_count, -1, len(vectors)).max(axis=0)
            memory = memories[batch.dtype]
            outputs = memory[:0, None] if trial_outputs is None else trial_outputs
            order = np.empty(len(vectors), np.intp)
            result = np.empty(len(vectors))
            kernels.score_batch(
                batch, extremes, events, rewards, trials.common_probability, structure, memory, order, result, outputs
            )
            return result

        return compute_log_likelihood

    def predict(self, subject: Subject, vectors: Array, seed: int) -> Columns:
        trial_outputs = np.full((subject.n_trials, kernels.OUTPUT_ROWS, WIDTH), np.nan)
        self.likelihood(subject, trial_outputs)(vectors[:1])
        values = trial_outputs[:, :, 0].T.copy()
        values[kernels.VALUE_MB : kernels.STATE_ERROR] += self.settings.initial_value
        return {
            "log_likelihood": np.where(subject.scored, values[[kernels.LOG_P1, kernels.LOG_P2]], 0).sum(axis=0),
            "p_action1": np.exp(values[kernels.LOG_P1]),
            "p_action2": np.exp(values[kernels.LOG_P2]),
            **{name: values[row] for name, row in self._list_latent_rows().items()},
        }

    def _list_latent_rows(self) -> dict[str, int]:
        """Return the output row of each latent variable that the family uses."""
        singles, sequences, w, _ = FAMILIES[self.family]
        outputs = {
            "value_model_based": (kernels.VALUE_MB, singles and w != 0),
            "value_model_free": (kernels.VALUE_MF, w != 1),
            "value_sequence": (kernels.VALUE_SEQUENCE, sequences),
            "value_stage2": (kernels.VALUE_STAGE2, True),
            "prediction_error1": (kernels.STATE_ERROR, w != 1),
            "prediction_error2": (kernels.REWARD_ERROR, True),
        }
        return {name: row for name, (row, in_use) in outputs.items() if in_use}


class Baseline(Agent):
    """The agent with inverse temperatures of 0. It has every term of a learner that does not depend on values."""

    is_baseline = needs_nuisance_terms = True

    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        self.references = ()

    def methods(self) -> str:
        return "Baseline does not learn: at each stage, it may favour a side and repeat its recent choices."

    @property
    def _options(self) -> tuple[bool, bool]:
        names = {parameter.name for parameter in self.base_variant.free}
        has_sequences = "k2" in names
        return "k1" in names or not has_sequences, has_sequences

    def list_nuisance_terms(self, subject: Subject) -> Sequence[Sequence[str]]:
        return [("k1",), ("phi",), *_NUISANCE_TERMS]

    def build_variant(self, names: Collection[str]) -> Agent | None:
        allowed = (*_BASELINE_NAMES, *(_BASELINE_SEQUENCE_NAMES if "k2" in names else ()))
        return self._with_variant(self.base_variant, names, allowed)

    def _list_latent_rows(self) -> dict[str, int]:
        return {}


@cache
def build_baseline() -> Baseline:
    """Return the baseline with perseveration and side biases at both stages. The nuisance search adds the traces."""
    declared = (*(replace(parameter, tied_to=None, off=0) for parameter in PARAMETERS), *NUISANCE_PARAMETERS)
    names = set(_BASELINE_NAMES).difference(_TRACE_NAMES)
    free = tuple(parameter for parameter in declared if parameter.name in names)
    return Baseline(Variant("Baseline", declared, free))


@cache
def build_agents() -> list[Agent]:
    """The 536 variants of Dezfouli & Balleine (2019), and the 16 of the Daw family."""
    models = []
    for family, (_, _, w, optional) in FAMILIES.items():
        parameters = [replace(p, off=w) if p.name == "w" else p for p in PARAMETERS]
        never = [p.name for p in parameters if p.optional and p.name not in optional.split()]
        models += [Agent(variant) for variant in variants(family, parameters, never)]
    return models
