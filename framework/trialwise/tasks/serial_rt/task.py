"""The `serial-rt` task."""

from collections.abc import Mapping
from typing import Any, Self

from trialwise.core.outcomes import OutcomeSpec
from trialwise.core.task_spec import HeldOutMeasure
from trialwise.tasks.serial_rt.decoder import SerialDecoder
from trialwise.tasks.serial_rt.regressors import abbreviate_terms
from trialwise.tasks.serial_rt.simulator import SerialSimulator
from trialwise.util.hashing import compute_digest
from trialwise.util.references import ELTETO

_KEY_METHODS = (
    " The key was also scored, by a softmax over the stimulus, its neighbours, the previous key, alternation, recency, "
    "an offset for each key and the log of the learner's prediction."
)


class SerialRT(SerialDecoder, SerialSimulator):
    """A key press for each stimulus. Tidy stimuli and responses count from 1; a response of 0 is unknown."""

    name = "serial-rt"
    held_out_measure = HeldOutMeasure(
        "r2_test",
        "r2_test_baseline",
        "Held-out r² above the baseline's",
        "How much more of the variance in held-out reaction times is explained with each model than without any.",
    )
    references = (ELTETO,)

    def methods(self) -> str:
        term_list = "".join(f"{name.replace('_', '-')}, " for name in self._terms)
        split_sessions = ", ".join(self.settings.split_sessions)
        reset_each = self.settings.reset_each
        epoch_text = f", and for each epoch of sessions {split_sessions}" if split_sessions else ""
        reset_text = "" if reset_each == "never" else f" Learning was reset in each {reset_each}."
        return (
            f"Reaction times were predicted by least squares from an intercept, {term_list}and the model's surprisal "
            f"at the response (Éltető et al. 2022). {self._response_model.methods()} This was fitted for each "
            f"session{epoch_text}. Warm-up trials, each session's first trial and trials beyond 3 SD in ln RT were "
            "not scored, and the middle 12% of blocks (or of trials, where there were fewer than three blocks) were "
            f"held out.{reset_text}{_KEY_METHODS * self.settings.score_keys}"
        )

    def source_digest(self) -> str:
        return compute_digest(super().source_digest(), self._response_model.source_digest())

    def migrate_settings(self, saved: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
        if format_version == 1:
            saved = {**saved, "triplets": "all", "regressors": list(abbreviate_terms(saved["regressors"]))}
        if format_version <= 2:
            saved = {**saved, "regressors": ["basic" if name == "default" else name for name in saved["regressors"]]}
        return saved

    def scoring(self, outcomes: OutcomeSpec) -> Self:
        task = super().scoring(outcomes)
        # A model of the response itself sees the stimulus first. A learner has to predict the stimulus.
        task.events = ("stimulus", "response") if outcomes.names else SerialRT.events
        return task
