"""The fitter's settings."""

from pydantic import Field

from trialwise.extend import FormulaSettings
from trialwise_ddcrp_ngram.models.predictor import PriorSettings


class SearchSettings(FormulaSettings, PriorSettings):
    pool: bool = Field(default=True, description="Fit a group prior over the subjects. false fits each one alone.")
    draws: int = Field(
        default=1000, ge=2, le=1_000_000, description="Parameter vectors drawn from the prior of each unit."
    )
    refine: bool = Field(
        default=True, description="Follow the draws with adaptive rounds. false is the paper's search."
    )
    evidence_error: float = Field(
        default=0.025, gt=0, description="The standard error required of each unit's evidence; twice that if pooled."
    )
    max_draws: int = Field(default=100_000, ge=1000, description="The most draws that refining one unit may take.")
