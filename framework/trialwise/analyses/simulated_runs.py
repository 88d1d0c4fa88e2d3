"""Simulations from a fit, shared by the analyses that compare simulated with measured behaviour."""

from pydantic import Field

from trialwise.analyses.analysis import Case
from trialwise.core.settings import Settings
from trialwise.simulation.subject_simulation import can_simulate
from trialwise.util.arrays import Columns

QUICK = {"simulations": 3}


class SimulatedSettings(Settings):
    simulations: int = Field(default=10, ge=1, description="How many times each subject is simulated from a fit.")


def simulated(case: Case, count: int) -> dict[str, list[Columns]]:
    """Simulate the subject of `case` `count` times from each fitted model that supports simulation.

    Args:
        case: The subject and their fits.
        count: The number of runs per model.

    Returns:
        By model, the tidy columns of each run.
    """
    fits = [fit for fit in case.fits if can_simulate(case.task, fit.model)]
    return {fit.model.name: [case.simulate(fit, repeat) for repeat in range(count)] for fit in fits}
