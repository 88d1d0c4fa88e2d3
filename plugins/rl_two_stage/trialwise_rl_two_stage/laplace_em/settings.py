"""The fitter's settings."""

from typing import Literal

from pydantic import Field

from trialwise.extend import FormulaSettings, LevelSettings, Names
from trialwise.inference import Questions


class EMSettings(LevelSettings, FormulaSettings):
    refine: bool = Field(
        default=True, description="Fit the exact likelihood by importance sampling. false is the paper's Laplace-EM."
    )
    optimizer: Literal["newton", "bobyqa"] = Field(
        default="newton", description="How modes are found with refine=false. bobyqa is the paper's, and slower."
    )
    within: str = Field(
        default="", description="Columns whose crossed levels have their own parameters within a subject."
    )
    varying: Names = Field(default=(), description="The parameters that differ between those levels. By default all.")
    covariance: Literal["diagonal", "full"] = Field(default="diagonal", description="full lets parameters correlate.")
    random_responders: bool = Field(
        default=True,
        description="Allow a class of subjects who choose at random, if that raises the marginal likelihood.",
    )
    max_iterations: int = Field(
        default=500,
        ge=1,
        description="A fit is flagged as not converged after this many steps, or 40 in one stage of a default fit.",
    )
    evidence_error: float = Field(
        default=0.1, gt=0, description="The standard error required of each subject's evidence."
    )
    max_draws: int = Field(default=100_000, ge=1000, description="The most importance draws for one subject.")

    @property
    def full(self) -> bool:
        return self.covariance == "full"

    @property
    def questions(self) -> Questions:
        formulas = self.list_formulas(self.within)
        return Questions(formulas, self.within, self.varying, self.full, separate_levels=self.separate_levels)
