"""A two-armed bandit task, and a model of it."""

import trialwise as tw
from trialwise_bandit.learner import QLearner
from trialwise_bandit.task import Bandit


@tw.hookimpl
def trialwise_tasks():
    return [Bandit()]


@tw.hookimpl
def trialwise_models():
    return QLearner
