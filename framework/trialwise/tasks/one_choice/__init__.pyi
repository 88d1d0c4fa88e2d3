from .policy import log_softmax as log_softmax
from .policy import softmax as softmax
from .trials import OneChoiceTrials as OneChoiceTrials
