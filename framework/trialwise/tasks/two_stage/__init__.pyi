from .environments import RandomDraws as RandomDraws
from .environments import SimulatesChoices as SimulatesChoices
from .trials import TwoStageTrials as TwoStageTrials
