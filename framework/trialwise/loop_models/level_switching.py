"""A rewrite of a loop under which its parameters take the values of each trial's within-subject level."""

import ast
import copy
from collections.abc import Iterable, Iterator, Sequence

LEVEL_FIELD = "level_index_"
"""The field of the trials that the rewritten loop reads."""


class ParameterUseError(Exception):
    """A loop uses a parameter where it has no single level. The arguments are the line and the reason."""


def insert_level_switch(
    definition: ast.FunctionDef, names: Sequence[str], level_count: int, is_strict: bool
) -> ast.FunctionDef:
    """Return `definition` with further arguments: the parameters `names` at each level after the first.

    With `is_strict`, the result raises `ValueError` unless its loop has an iteration for each trial.
    """
    function = copy.deepcopy(definition)
    loop = find_trial_loop(function)
    trials = [*function.args.posonlyargs, *function.args.args][0].arg
    function.args.defaults = []
    function.args.args += [ast.arg(f"{name}_{level}_") for level in range(1, level_count) for name in names]
    level_indices = f"{trials}.{LEVEL_FIELD}"
    match loop.iter:
        case ast.Call(ast.Name("range"), [ast.Constant(int(first)), _]) if first:
            level_indices += f"[{first}:]"
    options = ", strict=True" * is_strict
    lines = []
    for name in names:
        later_names = ", ".join(f"{name}_{level}_" for level in range(1, level_count))
        lines.append(f"{name}_by_level_ = ({name}, {later_names})")
    lines.append(f"for _, {LEVEL_FIELD} in zip(_, {level_indices}{options}):")
    lines += [f"    {name} = {name}_by_level_[{LEVEL_FIELD}]" for name in names]
    template = ast.parse("\n".join(lines))
    for node in ast.walk(template):
        ast.copy_location(node, loop.iter)
    *tuples, header = template.body
    assert isinstance(header, ast.For) and isinstance(header.target, ast.Tuple) and isinstance(header.iter, ast.Call)
    header.target.elts[0] = loop.target
    header.iter.args[0] = loop.iter
    loop.target = header.target
    loop.iter = header.iter
    loop.body[:0] = header.body
    function.body[:0] = tuples
    return function


def find_trial_loop(function: ast.FunctionDef) -> ast.For:
    """Return the last `for` statement at the top level of `function`."""
    loops = [statement for statement in function.body if isinstance(statement, ast.For)]
    if not loops:
        raise ParameterUseError(function.lineno, "has no `for` statement over the trials at its top level")
    return loops[-1]


def require_use_within_loop(function: ast.FunctionDef, names: Iterable[str]) -> None:
    """Raise `ParameterUseError` if the parameters `names` are used outside the trial loop, except as starting values.

    A starting value is assigned before the loop to a variable that the loop updates.
    """
    loop = find_trial_loop(function)
    position = function.body.index(loop)
    origins = {name: name for name in names}  # By variable, the parameter that its value depends on.
    for node in ast.walk(loop):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in origins:
            raise ParameterUseError(node.lineno, f"assigns to {node.id}")
    closures = [node for statement in function.body for node in ast.walk(statement) if _is_closure(node)]
    later_reads = {node.id for node in _iter_reads([loop, *closures, *function.body[position + 1 :]], True)}
    updated = _find_updated_names(loop)
    for target, value in _iter_assignments(function.body[:position]):
        if not (sources := [node.id for node in _iter_reads([value], _is_closure(value)) if node.id in origins]):
            continue
        is_mixed = isinstance(value, ast.Dict) and not all(
            any(node.id in origins for node in _iter_reads([item], False)) for item in value.values
        )
        has_early_value = not _is_closure(value) or any(node.id in origins for node in _iter_reads([value], False))
        if has_early_value and (target is None or is_mixed or target in later_reads - updated):
            raise ParameterUseError(value.lineno, f"uses {origins[sources[0]]} before its trials begin")
        origins[str(target)] = origins[sources[0]]
    for node in _iter_reads([loop.iter, *function.body[position + 1 :]], False):
        if node.id in origins.keys() - updated:
            raise ParameterUseError(node.lineno, f"uses {origins[node.id]} outside its loop over the trials")


def _is_closure(node: ast.AST) -> bool:
    return isinstance(node, ast.FunctionDef | ast.Lambda)


def _iter_reads(nodes: Iterable[ast.AST], enters_closures: bool) -> Iterator[ast.Name]:
    """Yield the names that `nodes` read. A closure's body reads its variables only when it is called."""
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield node
        elif isinstance(node, ast.FunctionDef | ast.Lambda) and not enters_closures:
            yield from _iter_reads([node.args], False)
        else:
            yield from _iter_reads(ast.iter_child_nodes(node), enters_closures)


def _get_base_name(node: ast.AST) -> str | None:
    """Return the variable that `node` is, or is an item of."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _iter_assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[str | None, ast.expr | ast.FunctionDef]]:
    """Yield each expression in `nodes` with the variable that it is assigned to, or with None."""
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                yield from zip(map(_get_base_name, targets), values, strict=True)
            case ast.Assign([ast.Tuple(targets)], value) | ast.Assign(targets, value):
                yield from ((_get_base_name(target), value) for target in targets)
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                yield _get_base_name(target), value
            case ast.FunctionDef(name):
                yield name, node
            case ast.expr():
                yield None, node
            case _:
                yield from _iter_assignments(ast.iter_child_nodes(node))


def _find_updated_names(loop: ast.For) -> set[str | None]:
    """Return the variables that `loop` assigns, or whose items it assigns, directly or through a view."""
    stores = [node for node in ast.walk(loop) if isinstance(getattr(node, "ctx", None), ast.Store)]
    mutated = {_get_base_name(node) for node in stores if isinstance(node, ast.Subscript)}
    for node in reversed([node for node in ast.walk(loop) if isinstance(node, ast.Assign)]):
        [target, *_] = node.targets
        variables = target.elts if isinstance(target, ast.Tuple) else [target]
        if any(isinstance(variable, ast.Name) and variable.id in mutated for variable in variables):
            mutated.add(_get_base_name(node.value))
    return mutated | set(map(_get_base_name, stores))
