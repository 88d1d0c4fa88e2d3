"""The settings of `serial-rt`, and the construction of its subjects."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Field

from trialwise.core.response_model import ResponseModel
from trialwise.core.settings import Names, Settings
from trialwise.core.subject import Subject
from trialwise.ingestion import column_decoding
from trialwise.ingestion.table import as_label
from trialwise.tasks.serial_rt import designs, regressors, units
from trialwise.tasks.serial_rt.key_model import MAX_KEYS
from trialwise.tasks.serial_rt.regressors import abbreviate_terms
from trialwise.tasks.serial_rt.response_models import Lognormal
from trialwise.tasks.serial_rt.trials import SerialSubject, SerialTrials
from trialwise.tasks.task import Task
from trialwise.util.arrays import Array, Columns
from trialwise.util.errors import InputError, unknown


class SerialSettings(Settings):
    split_sessions: Names = Field(default=(), description="Sessions in which each epoch is a unit of its own.")
    regressors: Annotated[Names, AfterValidator(abbreviate_terms)] = Field(
        default=("default",), description="Terms of the response model: default, basic, paper, single terms or columns."
    )
    response_model: str = Field(
        default="lognormal", description="The distribution of RTs: lognormal, shifted-lognormal, or a plugin's."
    )
    score_keys: bool = Field(default=False, description="Score which key was pressed, as well as its time.")
    triplets: Literal["standard", "all"] = Field(
        default="standard", description="all keeps trills, repetitions and blocks with no pattern in the analyses."
    )
    reset_each: column_decoding.ResetEach = Field(
        default="never", description="When learning resets: session, block or never."
    )
    corrections: Literal["drop", "keep"] | None = Field(
        default=None, description="Whether to drop or keep the rows that repeat a stimulus after an error."
    )
    stimuli: Names = Field(
        default=(), description="The stimulus labels from left to right. Inferred if they are numbers."
    )
    rt_unit: column_decoding.RTUnit | None = Field(
        default=None, description="The unit of reaction times. Inferred unless set."
    )
    missed: Names = Field(
        default=(), description="Labels that mean no response or a lost time, other than blanks, NA, 0 and -1."
    )


class SerialBase(Task):
    """What decoding and simulation share."""

    probabilities = ("p_response",)
    observed = ("response",)
    events = ("response", "stimulus")
    settings: SerialSettings = SerialSettings()
    simulation: designs.SerialSimulationSettings = designs.SerialSimulationSettings()

    @property
    def _response_model(self) -> ResponseModel:
        available = {Lognormal.name: Lognormal(), **self.response_models}
        if self.settings.response_model not in available:
            raise unknown("response model", self.settings.response_model, available, "Give its file with --plugin.")
        return available[self.settings.response_model]

    def n_options(self, subject: Subject) -> int:
        return subject.trials.n_stimuli

    @property
    def _terms(self) -> list[str]:
        return regressors.expand_terms(self.settings.regressors)

    @property
    def _n_stimuli(self) -> int:
        return len(self.settings.stimuli) or self.simulation.n_stimuli

    def _find_unit_spans(self, columns: Columns) -> list[slice]:
        return units.find_unit_spans(columns, set(map(as_label, self.settings.split_sessions)))

    def _build_regressors(self, columns: Columns, spans: Sequence[slice]) -> dict[str, Array]:
        return regressors.build_regressors(self._terms, columns, spans, self._n_stimuli)

    def subject(self, id: str, columns: Columns, rows: Array) -> SerialSubject:
        spans = self._find_unit_spans(columns)
        terms = self._build_regressors(columns, spans)
        train, held_out = units.split_trials(columns, spans, len(terms), units.find_exclusions(columns, spans, terms))
        unit_start = np.zeros(len(rows), dtype=np.int64)
        unit_start[[span.start for span in spans]] = 1
        reset = column_decoding.mark_resets(columns, self.settings.reset_each).astype(np.int64)
        trials = SerialTrials(columns["stimulus"] - 1, columns["response"] - 1, unit_start, self._n_stimuli, reset)
        sessions = tuple(columns["session"][span.start] for span in spans)
        if self.settings.score_keys and self._n_stimuli > MAX_KEYS:
            raise InputError(f"Setting score_keys supports at most {MAX_KEYS} stimuli, not {self._n_stimuli}.")
        return SerialSubject(
            id,
            trials,
            rows,
            train[None],
            tuple(spans),
            columns["rt"],
            held_out,
            terms,
            sessions,
            response_model=self._response_model,
            scores_keys=self.settings.score_keys,
        )
