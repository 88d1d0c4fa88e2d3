"""`loop_model`: the decorator that declares an ordinary loop over trials as a model."""

from annotationlib import Format, get_annotations
from collections.abc import Callable, Sequence
from typing import Any

from trialwise.core.model import TaskInfo
from trialwise.core.outcomes import OutcomeSpec
from trialwise.core.parameters import Parameter
from trialwise.core.variants import variants
from trialwise.loop_models.loop_model import LoopModel, list_argument_names


def loop_model(
    task: str,
    *parameters: Parameter,
    name: str | None = None,
    outputs: Sequence[str] = (),
    columns: Sequence[str] = (),
    scores: Sequence[str] = (),
    together: bool = False,
    log: bool = False,
    draw: Callable[..., Any] | None = None,
    vetted: bool = False,
    needs: Callable[[Any], str | None] | None = None,
    default: bool | Callable[[Any], Any] = False,
    baseline: bool = False,
    full_name: bool = False,
    methods: str = "",
    references: Sequence[str] = (),
    on_request: Sequence[str] = (),
    nuisance_terms: Callable[[Any], Sequence[Sequence[str]]] | None = None,
    adapt: Callable[[Parameter, TaskInfo, Any], Parameter] | None = None,
) -> Callable[[Callable[..., Any]], list[LoopModel]]:
    """Turn a function into a model, or into a family of them if any parameter is optional.

    The function takes the task's `trials` and then each parameter by name (`lambda_` for `lambda`). It returns
    the probability of what was observed: an array over trials for each of the task's observations, and then
    one for each of `outputs`. That is enough for fitting and for simulation.

    Args:
        task: The name of the task.
        parameters: Those with `tied_to` or `off` are optional, and double the number of variants.
        name: The family's name. By default, the function's.
        outputs: Names of extra arrays, such as values and prediction errors, that `score` reports.
        columns: Extra data columns, such as `stake`, which the function reads as `trials.stake`.
        scores: The scored outcomes, if not all of the task's observations: any of those observations, and continuous
            outcomes among its `columns` or the task's trials, as in `["choice", "rt"]`.
        together: Whether a trial is unscored for all of `scores` if one of them is missing.
        log: Whether the function returns log probabilities or log densities.
        draw: To simulate continuous outcomes: a function of a NumPy generator and, by name, of any of the parameters,
            `outputs` and `trials`. It returns a random value for every trial, or a tuple of such arrays.
        vetted: Whether to skip the checks that `fit` runs first.
        needs: A function of one subject's trials that returns what they lack, such as "two options", or else None.
        default: For an installed plugin: whether it is fitted when no model is named, or a function of one subject's
            trials that says so.
        baseline: Whether this is the task's model with no learning, which is added to every fit.
        full_name: Whether its name lists its parameters even if none is optional, so that loops can share a family.
        methods: A sentence for the methods paragraph of a report.
        references: The works that `methods` cites.
        on_request: Optional parameters that do not multiply the variants. A full name frees them.
        nuisance_terms: A function of one subject's trials that returns groups of names from `on_request`. A fit of
            the whole family tries each group on its leader.
        adapt: A function of a parameter, the task and one subject's trials that returns the parameter for this study,
            such as with a prior in the units of its outcomes.

    Returns:
        A decorator, which gives the list of the family's variants, simplest first.
    """

    def build_models(function: Callable[..., Any]) -> list[LoopModel]:
        function = getattr(function, "py_func", function)
        # Pickling would evaluate the annotations, which may use names that only a type checker imports.
        function.__annotations__ = get_annotations(function, format=Format.STRING)
        names = [parameter.name for parameter in parameters]
        arguments = list_argument_names(function, names)
        if sorted(arguments) != sorted(names):
            raise ValueError(
                f"{function.__name__} must take trials and then {', '.join(names)}, not {', '.join(arguments)}"
            )
        if isinstance(columns, str) or not all(
            name.isidentifier() and name == name.lower().lstrip("_") for name in columns
        ):
            raise ValueError(f'{function.__name__}: columns must be a list of lower-case names, as in ["stake"]')
        if isinstance(scores, str):
            raise ValueError(f'{function.__name__}: scores must be a list, as in ["rt"]')
        if draw and (unknown := set(list_argument_names(draw, names)) - {*names, *outputs, "trials"}):
            raise ValueError(
                f"{function.__name__}: draw takes {min(unknown)}, which is neither a parameter nor an output"
            )
        if invalid := set(on_request) - {parameter.name for parameter in parameters if parameter.optional}:
            raise ValueError(f"{function.__name__}: on_request names {min(invalid)}, which is no optional parameter")
        order = [names.index(argument) for argument in arguments]
        models = [
            LoopModel(
                task,
                variant,
                function,
                order,
                outputs,
                columns,
                OutcomeSpec(tuple(scores), together),
                log,
                draw,
                vetted,
            )
            for variant in variants(name or function.__name__, parameters, on_request)
        ]
        for model in models:
            model.default = bool(default)
            model.is_baseline = baseline
            model.references = tuple(references)
            model.needs = needs
            model.is_default_for = default if callable(default) else None
            model.methods_text = methods
            model.on_request = tuple(on_request)
            model.nuisance_terms = nuisance_terms
            model.adapt = adapt
            if full_name:
                model.name = f"{model.family}:{'+'.join(parameter.name for parameter in model.parameters)}"
        return models

    return build_models
