"""The `one-choice` task."""

from collections.abc import Mapping
from typing import Any

from trialwise.tasks.one_choice.decoder import OneChoiceDecoder
from trialwise.tasks.one_choice.simulator import OneChoiceSimulator


class OneChoice(OneChoiceDecoder, OneChoiceSimulator):
    """A choice among options, and its outcome. Tidy options count from 0, and outcomes are in the user's units."""

    name = "one-choice"

    def methods(self) -> str:
        reset_each = self.settings.reset_each
        reward_scale = self._get_outcome_setting("reward_scale")
        initial_value = self._get_outcome_setting("initial_value")
        resets = "" if reset_each == "never" else f", and were reset in each {reset_each}"
        choice = f"Each trial had one choice among up to {len(self._options)} options. " if self._has_choices else ""
        return (
            f"{choice}Outcomes were divided by "
            f"{reward_scale:.4g}, and values started at {initial_value:.4g} in the outcomes' own units{resets}. "
            "All state was kept separately for each cue."
            f"{self._describe_outliers()}"
        )

    def _describe_outliers(self) -> str:
        if not (self._outlier_fields and "rt" in self.outcomes.names):
            return ""
        return (
            " In RLDDM, a trial was an outlier with probability {outlier_probability:g}, with a random choice and an "
            "RT that was uniform from {outlier_min_rt:g} to {outlier_max_rt:g} s."
        ).format(**self._outlier_fields)

    def migrate_settings(self, saved: Mapping[str, Any], format_version: int) -> Mapping[str, Any]:
        if format_version >= 3:
            return saved
        return {**saved, "outcome_pair": [], "outlier_probability": 0.0, "ndt_scale": "share"}
