"""Rewriting a function so that its calls, comparisons, stores and branches go through the `Tracer` named `TRACER`."""

import ast
import copy
import linecache
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from trialwise.util.ast_normalisation import get_first_line
from trialwise.util.code_digest import is_user_code, list_referenced_names

TRACER = "_tracer_"
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_EXITS = (ast.Return, ast.Continue, ast.Break, ast.Delete, ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
_BRANCH = """
{branch} = _tracer_.open_branch(TEST)
if {branch} is not True and {branch} is not False: {branch}.start_if(locals(), {names!r}, {exits})
if {branch}: BODY
if {branch} is not True and {branch} is not False: [{targets}] = {branch}.start_else(locals())
if {branch} is not True: ORELSE
if {branch} is not True and {branch} is not False: [{targets}] = {branch}.merge_arms(locals())
"""


def get_code_key(code: CodeType) -> tuple[Any, ...]:
    """Return a key that identifies `code` and is unchanged by pickling."""
    return code.co_qualname, code.co_firstlineno, code.co_code, code.co_names, code.co_varnames


def list_reachable_objects(root: Any) -> list[Any]:
    """Return `root` and the user functions, classes, containers and instances that it can reach."""
    reached: dict[int, Any] = {}

    def visit_object(target: Any, names: set[str]) -> None:
        if callable(target):
            target = getattr(target, "py_func", target)
        if id(target) in reached or isinstance(target, int | float | str | None):
            return
        if isinstance(target, FunctionType | ModuleType | type) and not is_user_code(target, root):
            return
        reached[id(target)] = target
        if isinstance(target, FunctionType):
            names = list_referenced_names(target.__code__)
        for part in _list_parts(target, names, root):
            visit_object(part, names)

    visit_object(root, set())
    return list(reached.values())


def _list_parts(target: Any, names: set[str], root: Any) -> list[Any]:
    """Return the objects that `target` refers to. Of a module's attributes, only `names` count."""
    match target:
        case FunctionType():
            cells = [cell.cell_contents for cell in target.__closure__ or ()]
            return [*map(target.__globals__.get, names), *cells, target.__defaults__, target.__kwdefaults__]
        case ModuleType():
            return list(map(vars(target).get, names))
        case type():
            return [
                *(part for name, part in vars(target).items() if callable(part) or name[:2] != "__"),
                *target.__bases__,
            ]
        case MethodType():
            return [target.__func__, target.__self__]
        case staticmethod() | classmethod():
            return [target.__func__]
        case partial():
            return [target.func, target.args, target.keywords]
        case dict():
            return list(target.values())
        case list() | tuple():
            return list(target)
        case np.ndarray():
            return [target.base]
    return [type(target), *getattr(target, "__dict__", {}).values()] if is_user_code(type(target), root) else []


def rewrite_functions(
    objects: Iterable[Any], transform: Callable[[ast.FunctionDef], Any]
) -> dict[tuple[Any, ...], CodeType]:
    """Return the transformed code, by `get_code_key`, of each function in `objects` that has source."""
    functions = (function for function in objects if isinstance(function, FunctionType))
    codes = ((f.__code__, compile_definition(f.__code__, find_definition(f), transform)) for f in functions)
    return {get_code_key(original): code for original, code in codes if code}


def insert_tracer_calls(function: ast.FunctionDef) -> ast.FunctionDef:
    return _Rewriter().visit(function)


def find_definition(function: FunctionType) -> ast.FunctionDef | None:
    """Return the AST of `function`, which the caller must not modify, or None if it has no source."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        tree = _parse_source("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except SyntaxError:
        return None
    definitions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and (node.name, get_first_line(node)) == (code.co_name, code.co_firstlineno)
    ]
    return definitions[0] if definitions else None


def compile_definition(
    code: CodeType, definition: ast.FunctionDef | None, transform: Callable[[ast.FunctionDef], Any]
) -> CodeType | None:
    """Compile a replacement for `code` from `transform(definition)`. Return None if either is None."""
    node = copy.deepcopy(definition)
    if node is None:
        return None
    node.decorator_list = []
    if (transformed := transform(node)) is None:
        return None
    # Nesting it in a function that defines its free variables lets it reuse the original closure.
    outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    outer.body[0].body = [transformed]
    module_code = compile(ast.fix_missing_locations(outer), code.co_filename, "exec")
    [outer_code] = (constant for constant in module_code.co_consts if isinstance(constant, CodeType))
    inner_codes = (constant for constant in outer_code.co_consts if isinstance(constant, CodeType))
    return next(inner for inner in inner_codes if inner.co_name == code.co_name)


@cache
def _parse_source(text: str) -> ast.Module:
    return ast.parse(text)


def _build_tracer_call(method: str, location_node: ast.AST, *arguments: Any) -> Any:
    function = ast.Attribute(ast.Name(TRACER, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), location_node)


def _wrap_in_lambda(node: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


def _build_assignment(name: str, value: ast.expr, location_node: ast.AST) -> Any:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), location_node)


def _is_exit_certain(statements: list[ast.stmt], exit_type: type) -> bool:
    """Return whether every path through `statements` ends in a statement of `exit_type`."""
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return _is_exit_certain(last.body, exit_type) and _is_exit_certain(last.orelse, exit_type)
    return isinstance(last, exit_type)


def _remove_early_exits(statements: list[ast.stmt], exit_type: type) -> list[ast.stmt]:
    """Rewrite early exits of `exit_type` in `statements` as if/else arms.

    A `return` becomes an assignment to `_result_`, and a `continue` becomes `pass`.
    """
    for index, statement in enumerate(statements):
        before = statements[:index]
        rest = statements[index + 1 :]
        if isinstance(statement, exit_type):
            value = getattr(statement, "value", None) or ast.Constant(None)
            return [*before, _build_assignment("_result_", value, statement) if exit_type is ast.Return else ast.Pass()]
        if isinstance(statement, ast.If):
            exits = [_is_exit_certain(arm, exit_type) for arm in (statement.body, statement.orelse)]
            if any(exits) or not rest:
                statement.body = _remove_early_exits(statement.body + ([] if exits[0] else rest), exit_type)
                statement.orelse = _remove_early_exits(statement.orelse + ([] if exits[1] else rest), exit_type)
                return [*before, statement]
    return statements


def _contains_exit(node: ast.AST, exits: tuple[type, ...] = _EXITS) -> bool:
    """Return whether `node` contains one of `exits`, which cannot be masked for a subset of vectors."""
    if isinstance(node, ast.For | ast.While):
        exits = tuple(kind for kind in exits if kind not in (ast.Continue, ast.Break))
    return isinstance(node, exits) or (
        not isinstance(node, ast.FunctionDef)
        and any(_contains_exit(part, exits) for part in ast.iter_child_nodes(node))
    )


def _contains_walrus(node: ast.AST) -> bool:
    """Return whether `node` binds a name, which it could not do from within a lambda."""
    return any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))


def _prepend_error(node: ast.stmt, reason: str) -> list[ast.stmt]:
    return [ast.copy_location(ast.Expr(_build_tracer_call("raise_error", node, ast.Constant(reason))), node), node]


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.n_branches = 0

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(isinstance(part, ast.Yield | ast.YieldFrom) for part in ast.walk(node)):
            node.body[:1] = _prepend_error(node.body[0], "a generator function is used")
            return node
        ending = ast.copy_location(ast.Return(ast.Name("_result_", ast.Load())), node.body[-1])
        node.body = [
            _build_assignment("_result_", ast.Constant(None), node),
            *_remove_early_exits(node.body, ast.Return),
            ending,
        ]
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        node.body = _remove_early_exits(node.body, ast.Continue)
        self.generic_visit(node)
        if isinstance(node.iter, ast.Name | ast.Attribute):
            node.iter = _build_tracer_call("require_reiterable", node.iter, node.iter)
        return node

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        return _prepend_error(node, "the loop sets a nonlocal variable")

    visit_Nonlocal = visit_Global

    def visit_Try(self, node: ast.Try | ast.TryStar) -> Any:
        return _prepend_error(node, "a batch raises no exception for `try` to handle")

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With) -> Any:
        if all(ast.unparse(item.context_expr).partition("(")[0].endswith("errstate") for item in node.items):
            return self.generic_visit(node)
        return _prepend_error(node, "a context manager may handle an exception, which a batch does not raise")

    def visit_Match(self, node: ast.Match) -> Any:
        node.subject = _build_tracer_call("require_concrete", node, node.subject)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> Any:
        stores = (part for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
        captures = {part.name for part in ast.walk(node) if isinstance(part, ast.MatchAs | ast.MatchStar) and part.name}
        names = tuple(sorted({part.id for part in stores} | captures))
        exits = _contains_exit(node)
        self.generic_visit(node)
        self.n_branches += 1
        text = _BRANCH.format(branch=f"_branch{self.n_branches}_", names=names, exits=exits, targets=", ".join(names))
        statements: Any = ast.parse(text).body
        for part in (part for statement in statements for part in ast.walk(statement)):
            ast.copy_location(part, node.test)
        statements[0].value.args = [node.test]
        statements[2].body = node.body
        statements[4].body = node.orelse or [ast.Pass()]
        return statements

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _contains_walrus(self.generic_visit(node)):
            return node
        return _build_tracer_call(
            "evaluate_conditional", node, node.test, _wrap_in_lambda(node.body), _wrap_in_lambda(node.orelse)
        )

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if any(map(_contains_walrus, self.generic_visit(node).values[1:])):  # type: ignore[attr-defined]
            return node
        *operands, result = node.values
        for value in reversed(operands):
            result = _build_tracer_call(
                "evaluate_and" if isinstance(node.op, ast.And) else "evaluate_or", node, value, _wrap_in_lambda(result)
            )
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        self.generic_visit(node)
        return _build_tracer_call("evaluate_not", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and ast.unparse(node.comparators[0]) != "None":
            node.left = _build_tracer_call("require_concrete", node, node.left)
        if not all(type(op) in _COMPARISONS for op in node.ops) or (node.ops[1:] and _contains_walrus(node)):
            return node
        values = [node.left, *node.comparators]
        *operands, result = (
            _build_tracer_call(
                "evaluate_comparison", node, ast.Constant(_COMPARISONS[type(op)]), *values[index : index + 2]
            )
            for index, op in enumerate(node.ops)
        )
        for value in reversed(operands):
            result = _build_tracer_call("evaluate_and", node, value, _wrap_in_lambda(result))
        return result

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _build_tracer_call("resolve_function", node, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript | ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _build_tracer_call("wrap_store_target", node, node.value)
        return node

    visit_Attribute = visit_Subscript

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """Rewrite `x += y`, whose in-place update of an array must be masked inside a branch."""
        statements = []
        target = self.generic_visit(node.target)
        assert isinstance(target, ast.Name | ast.Attribute | ast.Subscript)
        if not isinstance(target, ast.Name):  # The container and the index are evaluated once.
            statements.append(_build_assignment("_container_", target.value, node))
            target.value = ast.Name("_container_", ast.Load())
        if isinstance(target, ast.Subscript):
            index = ast.Subscript(ast.Attribute(ast.Name(TRACER), "index_builder"), target.slice)
            statements.append(_build_assignment("_index_", index, node))
            target.slice = ast.Name("_index_", ast.Load())
        read = copy.deepcopy(target)
        read.ctx = ast.Load()
        if not isinstance(target, ast.Name):
            target.value = _build_tracer_call("wrap_store_target", node, target.value)
        total = ast.BinOp(ast.Name("_old_", ast.Load()), node.op, self.visit(node.value))
        old = ast.NamedExpr(ast.Name("_old_", ast.Store()), read)
        update = ast.Assign([target], _build_tracer_call("apply_in_place", node, old, total))
        return [*statements, ast.copy_location(update, node)]
