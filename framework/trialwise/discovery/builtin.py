"""The framework's own tasks, models, comparators and analyses, registered as any plugin would register them."""

from trialwise.analyses.analysis import Analysis
from trialwise.core.comparator import Comparator
from trialwise.core.model import Model
from trialwise.core.response_model import ResponseModel
from trialwise.discovery.hooks import hookimpl
from trialwise.tasks.task import Task


@hookimpl
def trialwise_tasks() -> list[Task]:
    from trialwise.tasks.one_choice.task import OneChoice
    from trialwise.tasks.serial_rt.task import SerialRT
    from trialwise.tasks.two_stage.task import TwoStage

    return [OneChoice(), SerialRT(), TwoStage()]


@hookimpl
def trialwise_models() -> list[Model]:
    from trialwise.tasks.serial_rt.baseline import Baseline

    return [Baseline()]


@hookimpl
def trialwise_response_models() -> list[ResponseModel]:
    from trialwise.tasks.serial_rt.response_models import Lognormal, ShiftedLognormal

    return [Lognormal(), ShiftedLognormal()]


@hookimpl
def trialwise_comparators() -> list[Comparator]:
    from trialwise.comparators.bms import BMS
    from trialwise.comparators.fixed_effects import IBIC, Marginal
    from trialwise.comparators.held_out import HeldOut

    return [Marginal(), IBIC(), BMS(), HeldOut()]


@hookimpl
def trialwise_analyses() -> list[Analysis]:
    from trialwise.analyses.outcome_distribution import OutcomeDistribution
    from trialwise.analyses.pseudo_r2 import PseudoR2

    return [PseudoR2(), OutcomeDistribution()]
