"""A stepwise search for the nuisance terms, such as side biases, that each family needs.

Fitting every combination of them would multiply the number of variants, so they are tried around a family's leader.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from pydantic import Field

from trialwise.core.model import Model, VariantModel
from trialwise.core.settings import Settings
from trialwise.core.subject import Subject
from trialwise.util.arrays import Columns

_MAX_CONTENDER_GAP = 20.0
_MAX_REPLACEMENT_GAP = 3.0
_MAX_PARAMETER_PENALTY = 10.0  # The marginal likelihood charges an idle parameter less than this, in log units.

type _Names = frozenset[str]


class SearchSettings(Settings):
    nuisance_terms: bool = Field(
        default=True, description="Try biases and choice traces on the baseline, and on each family's leader."
    )


def propose_variants(
    gaps: Mapping[str, float],
    models: Mapping[str, Model],
    registered: Sequence[Model],
    subject: Subject,
    get_group_table: Callable[[str], Columns],
) -> list[Model]:
    """Return the variants to compare with the leader of the family of `registered`. Some may be in `models` already.

    `gaps` has each scored model's distance from the best, in ascending order. `subject` gives the study's structure,
    and `get_group_table` returns a model's group estimates.
    """
    family = registered[0].family
    ranked = [models[name] for name in gaps if name in models]
    members = {
        _get_free_names(model): model for model in ranked if model.family == family and isinstance(model, VariantModel)
    }
    if not members:
        return []
    leader = next(iter(members.values()))
    terms = [frozenset(term) for term in leader.list_nuisance_terms(subject)]
    member_gaps = {names: gaps[model.name] for names, model in members.items()}
    learners = [model for model in ranked if not model.is_baseline]
    if not leader.is_baseline:
        candidates = list(_iter_learner_candidates(member_gaps, terms))
    elif learners:
        # The largest variant has every term and, of its other parameters, those of the registered variants.
        largest = frozenset().union(*terms, *(_get_free_names(model) for model in registered))
        # The best learner without its learning, which it must beat if that learning is real.
        matched = _select_shared_names(leader, _get_free_names(learners[0]))
        candidates = [largest] if matched <= largest else [largest, matched]
        lead = gaps[leader.name] - gaps[learners[0].name]
        if largest in members and lead < _MAX_PARAMETER_PENALTY * len(largest):
            pruned = _drop_idle_terms(members[largest], terms, get_group_table(members[largest].name))
            candidates += [pruned, matched]
    else:
        return []
    variants = (leader.build_variant(names) for names in dict.fromkeys(candidates) if names)
    return [variant for variant in variants if variant]


def _get_free_names(model: Model) -> _Names:
    """Return the names of the free parameters of `model`, including any that the setting `fixed` names."""
    parameters = model.base_variant.free if isinstance(model, VariantModel) else model.parameters
    return frozenset(parameter.name for parameter in parameters)


def _iter_learner_candidates(gaps: Mapping[_Names, float], terms: Sequence[_Names]) -> Iterator[_Names]:
    """Yield the leader of a family's `gaps` with each of `terms`, and if it could win, its other neighbours."""
    free, gap = next(iter(gaps.items()))
    yield from (free | term for term in terms)
    if gap > _MAX_CONTENDER_GAP:
        return
    optional = sorted(frozenset().union(*gaps).difference(*terms))
    yield from (free - term for term in terms)
    yield from (free ^ {name} for name in optional)
    # A term can replace a parameter that mimics it, as a choice trace does a second learning rate.
    for term in terms:
        if gaps.get(free | term, math.inf) < gap + _MAX_REPLACEMENT_GAP:
            yield from (free - {name} | term for name in optional if name in free)


def _select_shared_names(baseline: VariantModel, names: _Names) -> _Names:
    """Return those of `names` that a variant of `baseline` can free together."""
    shared: _Names = frozenset()
    for parameter in baseline.base_variant.declared:
        if parameter.name in names and baseline.build_variant(shared | {parameter.name}):
            shared |= {parameter.name}
    return shared


def _drop_idle_terms(model: VariantModel, terms: Sequence[_Names], group: Columns) -> _Names:
    """Return the free names of `model`, without each term whose weights could all be 0 according to `group`."""
    free = _get_free_names(model)
    if not {"lower", "upper"} <= group.keys():
        return free
    is_active = (group["lower"] > 0) | (group["upper"] < 0) | (group.get("sd_lower", 0) > 0)
    weights = {parameter.name for parameter in model.parameters if parameter.off == 0}
    active = weights.intersection(group["parameter"][is_active])
    single_terms = [frozenset([name]) for name in free.difference(*terms)]
    return frozenset().union(*(term for term in (*terms, *single_terms) if term & active))
