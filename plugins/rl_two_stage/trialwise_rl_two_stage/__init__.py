"""Reinforcement-learning models of the two-stage task and of reaction times, and the Laplace-EM fitter."""

from typing import TYPE_CHECKING

from trialwise import Fitter, Model, hookimpl

if TYPE_CHECKING:  # Workers import this package, and have no need of pandas.
    from trialwise import Analysis


@hookimpl
def trialwise_models() -> list[Model]:
    from trialwise_rl_two_stage.models.delta import ORDERS, Delta
    from trialwise_rl_two_stage.models.families import build_agents, build_baseline

    return [*build_agents(), build_baseline(), *map(Delta, ORDERS)]


@hookimpl
def trialwise_fitters() -> list[Fitter]:
    from trialwise_rl_two_stage.laplace_em.fitter import LaplaceEM

    return [LaplaceEM()]


@hookimpl
def trialwise_analyses() -> list[Analysis]:
    from trialwise_rl_two_stage.analyses.stay import FirstStageStay, SecondStageStay

    return [FirstStageStay(), SecondStageStay()]
