"""Sequence learners for the serial reaction time task, as plain loops. They are fitted on request."""

from trialwise import Model, hookimpl


@hookimpl
def trialwise_models() -> list[Model]:
    from trialwise_sequence_learners import ngram_counts, transitions

    return [
        *ngram_counts.Leaky0,
        *ngram_counts.Leaky1,
        *ngram_counts.Leaky2,
        *ngram_counts.Leaky3,
        *ngram_counts.PPMDecay,
        *transitions.MaxEntropy,
        *transitions.Successor,
    ]
