"""The Task interface."""

from trialwise.ingestion.task_decoder import TaskDecoder
from trialwise.simulation.task_simulator import TaskSimulator


class Task(TaskDecoder, TaskSimulator):
    """A paradigm: decodes a table into subjects, declares what is scored, and simulates the environment."""
