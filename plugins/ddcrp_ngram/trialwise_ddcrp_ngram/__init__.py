"""Distance-dependent Chinese restaurant predictors of sequences, and the random-search fitter."""

from typing import TYPE_CHECKING

from trialwise import Fitter, Model, hookimpl

if TYPE_CHECKING:  # Workers import this package, and must not load pandas.
    from trialwise import Analysis


@hookimpl
def trialwise_models() -> list[Model]:
    from trialwise_ddcrp_ngram.models.one_choice import OneChoicePredictor
    from trialwise_ddcrp_ngram.models.predictor import RULES
    from trialwise_ddcrp_ngram.models.reaction_times import SequencePredictor
    from trialwise_ddcrp_ngram.models.two_stage import TwoStagePredictor

    choice_predictors = (TwoStagePredictor, OneChoicePredictor)
    return [
        *(SequencePredictor(family) for family in RULES),
        *(SequencePredictor(family, tied=True) for family in ("HCRP", "SCRP")),
        *(predictor(family, tied=True) for predictor in choice_predictors for family in RULES),
        *(predictor(family, tied=False) for predictor in choice_predictors for family in ("HCRP", "SCRP")),
    ]


@hookimpl
def trialwise_fitters() -> list[Fitter]:
    from trialwise_ddcrp_ngram.random_search.fitter import RandomSearch

    return [RandomSearch()]


@hookimpl
def trialwise_analyses() -> list[Analysis]:
    from trialwise_ddcrp_ngram.analyses import (
        context_depth,
        contexts,
        data_quality,
        effect_grid,
        effects,
        error_types,
        learning_scores,
        parameter_change,
        parameter_trajectory,
        reliability,
        residuals,
        sample_stability,
        surprisal,
    )

    return [
        learning_scores.LearningCurve(),
        learning_scores.LearningScores(),
        reliability.ScoreReliability(),
        data_quality.DataQuality(),
        effects.TrigramEffect(),
        effects.SmoothingEffect(),
        effect_grid.EffectGrid(),
        sample_stability.SampleStability(),
        error_types.ErrorTypeAnalysis(),
        effects.HigherOrderEffect(),
        effects.Interference(),
        context_depth.ContextDepth(),
        parameter_trajectory.ParameterTrajectory(),
        parameter_change.ParameterChange(),
        surprisal.SurprisalCoefficient(),
        contexts.LearnedContexts(),
        residuals.Residuals(),
    ]
