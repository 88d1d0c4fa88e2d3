"""A model's per-trial outputs, with what the task derives from them."""

import numpy as np

from trialwise.core.fitter import prediction_seed
from trialwise.core.model import Model
from trialwise.core.subject import Subject
from trialwise.core.task_spec import TaskSpec
from trialwise.util.arrays import Array, Columns


def predict_trials(task: TaskSpec, model: Model, subject: Subject, vectors: Array, seed: int) -> Columns:
    """Return the model's outputs and `log_likelihood` for each trial of `subject`. An unscored trial has 0."""
    predicted = model.predict_records(subject, vectors, prediction_seed(seed, subject))
    if "log_likelihood" in predicted:  # The model returns log densities, or scores other outcomes.
        return predicted
    return subject.trial_scores(np.stack([predicted[name] for name in task.probabilities])) | predicted
