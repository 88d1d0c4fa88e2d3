"""A representation of a function's code that is independent of Python version, comments and line endings."""

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any


def normalise_code(code: CodeType) -> Any:
    """Return the syntax tree of `code` as nested lists, or its bytecode if its source file has changed or is absent."""
    linecache.checkcache(code.co_filename)
    trees, compiled = _parse_functions("".join(linecache.getlines(code.co_filename)))
    location = (code.co_name, code.co_firstlineno)
    bytecode = _describe_bytecode(code)
    if location in trees and (location, bytecode) in compiled:
        return [_serialise_node(node) for node in trees[location]]
    return bytecode


def get_first_line(node: Any) -> int:
    """Return the first line number of the definition `node`, including its decorators."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _describe_bytecode(code: CodeType) -> tuple[Any, ...]:
    """Return the instructions, names and constants of `code`, without line numbers."""

    def describe_constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _describe_bytecode(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    return code.co_code, code.co_names, code.co_varnames, tuple(map(describe_constant, code.co_consts))


def _iter_nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield every code object nested in `code`, depth first."""
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield inner
        yield from _iter_nested_code(inner)


@lru_cache(maxsize=64)
def _parse_functions(source: str) -> tuple[dict[tuple[str, int], list[ast.AST]], set[Any]]:
    """Return the function nodes of `source` by (name, first line), and the set of (that key, bytecode) pairs.

    Both are empty if `source` does not compile.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            module = compile(tree, "", "exec", dont_inherit=True)
    except SyntaxError, ValueError:
        return {}, set()
    trees: dict[tuple[str, int], list[ast.AST]] = {}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)):
        trees.setdefault((getattr(node, "name", "<lambda>"), get_first_line(node)), []).append(node)
    return trees, {
        ((code.co_name, code.co_firstlineno), _describe_bytecode(code)) for code in _iter_nested_code(module)
    }


def _serialise_node(node: Any, outermost: bool = True) -> Any:
    """Convert the syntax tree `node` to nested tuples and lists.

    Empty fields are omitted, because newer Python versions add them. The outermost decorators are omitted, because they
    have already been applied.
    """
    if isinstance(node, list):
        return [_serialise_node(part, False) for part in node]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = [
        (name, value)
        for name, value in ast.iter_fields(node)
        if value not in (None, []) and not (outermost and name == "decorator_list")
    ]
    return type(node).__name__, [(name, _serialise_node(value, False)) for name, value in fields]
