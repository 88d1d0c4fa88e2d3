"""A rewrite of ordinary Python that numba would otherwise evaluate in integers."""

import ast


def promote_integers(function: ast.FunctionDef) -> ast.FunctionDef:
    """Return `function` with floats in its list and dict literals and in the bases of its powers.

    numba truncates a float that is stored in `[0, 0]`, and gives 0 for `2 ** -1`. Integers that reach an index or a
    `range` are left unchanged.
    """
    return _IntegerPromoter(_find_index_nodes(function)).visit(function)


def _find_index_nodes(function: ast.FunctionDef) -> set[ast.AST]:
    """Return the nodes whose values flow into an index or a `range`, directly or through assignments."""
    roots: list[ast.AST] = []
    sources: dict[str, list[ast.AST]] = {}
    for node in ast.walk(function):
        match node:
            case ast.Subscript(_, index):
                roots.append(index)
            case ast.Call(ast.Name("range"), arguments):
                roots += arguments
            case ast.For(target, value) | ast.comprehension(target, value) | ast.Assign([target], value):
                for name, source in _pair_names_with_values(target, value):
                    sources.setdefault(name, []).append(source)
    index_nodes = set()
    while roots:
        index_nodes.add(node := roots.pop())
        match node:
            case ast.Name(name):
                roots += sources.pop(name, [])
            case ast.Call() | ast.Compare():
                pass
            case _:
                roots += ast.iter_child_nodes(node)
    return index_nodes


def _pair_names_with_values(target: ast.expr, value: ast.expr) -> list[tuple[str, ast.expr]]:
    match target, value:
        case ast.Name(name), _:
            return [(name, value)]
        case ast.Tuple(targets), ast.Tuple(values) if len(targets) == len(values):
            return [pair for parts in zip(targets, values, strict=True) for pair in _pair_names_with_values(*parts)]
        case ast.Tuple(targets), _:
            return [pair for part in targets for pair in _pair_names_with_values(part, value)]
    return []


def _convert_literal(node: ast.expr) -> ast.expr:
    match node:
        case ast.Constant(int(value)) | ast.UnaryOp(ast.USub(), ast.Constant(int(value))) if type(value) is int:
            return ast.copy_location(ast.Constant(float(ast.literal_eval(node))), node)
    return node


class _IntegerPromoter(ast.NodeTransformer):
    def __init__(self, index_nodes: set[ast.AST]) -> None:
        self.index_nodes = index_nodes

    def visit(self, node: ast.AST) -> ast.FunctionDef:
        self.generic_visit(node)
        if node not in self.index_nodes:
            match node:
                case ast.List():
                    node.elts = list(map(_convert_literal, node.elts))
                case ast.Dict():
                    node.values = list(map(_convert_literal, node.values))
                case ast.ListComp():
                    node.elt = _convert_literal(node.elt)
                case ast.DictComp():
                    node.value = _convert_literal(node.value)
                case ast.BinOp(base, ast.Pow(), exponent) if not isinstance(exponent, ast.Constant):
                    node.left = ast.copy_location(ast.BinOp(base, ast.Mult(), ast.Constant(1.0)), base)
        return node  # type: ignore[return-value]
