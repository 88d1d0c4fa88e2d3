"""The standard learning models of bandit, reversal, go/no-go and gambling tasks, and their analyses."""

from typing import TYPE_CHECKING

from trialwise import Model, hookimpl

if TYPE_CHECKING:  # Workers import this package, and must not load pandas.
    from trialwise import Analysis


@hookimpl
def trialwise_models() -> list[Model]:
    from trialwise_choice_models.models import delta_rules, diffusion, gambling, go_no_go, heuristics, kalman, reversal

    return [
        *delta_rules.RW,
        *delta_rules.Sensitivity,
        *reversal.Fictitious,
        *reversal.EWA,
        *kalman.Kalman,
        *heuristics.WSLS,
        *heuristics.Bias,
        *go_no_go.GoNoGo,
        *gambling.pvl_delta,
        *gambling.pvl_decay,
        *gambling.ORL,
        *diffusion.RLDDM,
    ]


@hookimpl
def trialwise_analyses() -> list[Analysis]:
    from trialwise_choice_models.analyses import ChoiceCurve, Reversal, WinStay

    return [ChoiceCurve(), WinStay(), Reversal()]
