"""Formulas such as `w + beta1 ~ group * condition`. formulaic runs their terms as Python, so each is vetted first."""

import ast
import re
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from trialwise.util.arrays import Array
from trialwise.util.errors import InputError

ALL = "all"
_CONTRASTS = ("treatment", "sum", "helmert", "diff", "poly")
_MATHS = ("log", "log2", "log10", "exp")
_FUNCTIONS = {"C", "I", "center", "scale", "poly", *_MATHS, *(f"np.{name}" for name in (*_MATHS, "sqrt", "abs"))}
_FUNCTIONS |= {*(f"contr.{name}" for name in _CONTRASTS), *(name.capitalize() for name in _CONTRASTS)}
_QUOTED = re.compile(r"`([\w .-]+)`")
_PLACEHOLDER = "_quoted_"
_MAX_POWER = 5
_MAX_LENGTH = 1000
_MAX_OPERATORS = 10


class Formula(NamedTuple):
    text: str
    parameters: tuple[str, ...]
    """The names on the left of the tilde."""
    columns: tuple[str, ...]
    """The columns that the right side reads."""
    right: Any

    def build_terms(self, columns: Mapping[str, Any]) -> dict[str, Array]:
        """The columns of its design matrix but the intercept, by formulaic's names for them."""
        import pandas as pd
        from formulaic.errors import DataMismatchWarning

        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                frame = pd.DataFrame({name: columns[name] for name in self.columns})
                matrix = self.right.get_model_matrix(frame, context={}, na_action="raise") if self.columns else {}
            terms = {str(name): np.asarray(matrix[name], dtype=float) for name in matrix if name != "Intercept"}
        except Exception as error:
            raise InputError(f"The formula {self.text!r} cannot be worked out: {_get_first_line(error)}") from None
        for warning in caught:
            if issubclass(warning.category, DataMismatchWarning):
                omitted = re.sub(r"(?s)^[^{]*\{|\}[^}]*$|np\.\w+\(([^)]*)\)", r"\1", str(warning.message))
                raise InputError(
                    f"In the formula {self.text!r}, levels= omits {', '.join(sorted(omitted.split(', ')))}, which "
                    "would join the reference level. List every level, or remove those subjects with --drop."
                )
        if faulty := [name for name, values in terms.items() if not np.isfinite(values).all()]:
            raise InputError(f"The term {faulty[0]} of the formula {self.text!r} is not finite for every subject.")
        return terms


@cache
def parse_formula(text: str) -> Formula:
    """Raises `InputError` for anything but columns, arithmetic, contrasts and a few transforms."""
    import formulaic

    left, tilde, right = text.partition("~")
    parameters = tuple(name.strip() for name in left.split("+"))
    if not (tilde and right.strip() and all(name.isidentifier() for name in parameters)):
        raise InputError(
            f"The formula {text!r} needs parameters (or {ALL}), then ~, then terms, as in 'w + k1 ~ group'."
        )
    powers = [int(power) for power in re.findall(r"(?:\*\*|\^)[\s(+]*([0-9]+)", right)]
    if len(text) > _MAX_LENGTH or right.count("*") > _MAX_OPERATORS or np.prod(powers, dtype=float) > 5 * _MAX_POWER:
        raise InputError(f"The formula {text[:60]!r} has too many terms.")
    try:
        parsed = formulaic.Formula(right)
    except Exception as error:
        raise InputError(f"The formula {text!r} cannot be read: {_get_first_line(error)}") from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise InputError(f"The formula {text!r} has a second ~ or a |. Each subject has a deviation already.")
    if "1" not in map(str, parsed):
        raise InputError(f"The formula {text!r} must keep its intercept, which is the group's mean.")
    _require_no_dropped_terms(formulaic.parser.DefaultFormulaParser().get_ast(right), text)
    columns = []
    for factor in (factor for term in parsed for factor in term.factors):
        if factor.eval_method.value == "lookup":
            columns.append(factor.expr)
        elif factor.eval_method.value == "python":
            columns += _validate_term(factor.expr, text)
    return Formula(text, parameters, tuple(dict.fromkeys(columns)), parsed)


def _require_no_dropped_terms(node: Any, text: str) -> None:
    """Raise `InputError` if an operator under `node` of formulaic's syntax tree discards what was written.

    Its operators act on sets of terms, so `x**2`, `x*x` and `x - y` all reduce to `x`.
    """
    operands = getattr(node, "args", ())
    for operand in operands:
        _require_no_dropped_terms(operand, text)
    if len(operands) != 2:
        return
    symbol = node.operator.symbol
    left, right = (list(operand.to_terms()) for operand in operands)
    left_factors, right_factors = ([f.expr for term in side for f in term.factors] for side in (left, right))
    if symbol == "-" and (absent := [term for term in right if term not in left]):
        raise InputError(
            f"The formula {text!r} removes the term {absent[0]}, which it does not have. "
            "For the difference of two columns, write I(a - b)."
        )
    if symbol in ("**", "^") and (power := int(right_factors[0])) > len(left):
        repeated = left_factors[0]
    elif symbol in ("*", ":", "/", "in") and (shared := [name for name in left_factors if name in right_factors]):
        repeated = shared[0]
        power = 2
    else:
        return
    if repeated != "1":
        raise InputError(
            f"The formula {text!r} crosses {repeated} with itself, which gives no new term. For a power, write "
            f"I({repeated}**{power}). For an interaction, name each column once."
        )


def _validate_term(code: str, text: str) -> list[str]:
    """Return the columns that the term `code` of the formula `text` reads. Raise `InputError` if it is unsafe."""
    quoted = iter(_QUOTED.findall(code))
    columns = []

    def build_error(node: ast.AST | str) -> InputError:
        shown = node if isinstance(node, str) else ast.unparse(node)
        return InputError(
            f"The formula {text!r} may not use {shown}. It can have columns, numbers, + - * /, small powers, "
            f"comparisons, and {', '.join(sorted(name for name in _FUNCTIONS if not name.startswith('np.')))}."
        )

    def is_small(node: ast.AST) -> bool:
        return isinstance(node, ast.Constant) and isinstance(node.value, int | float) and node.value <= _MAX_POWER

    def visit_node(node: ast.AST, labels: bool) -> None:
        """Text and lists are allowed only with `labels`, so that none can be multiplied."""
        match node:
            case ast.Name(id=name) if name == _PLACEHOLDER:
                columns.append(next(quoted))
            case ast.Name(id=name):
                columns.extend([] if labels and name in _FUNCTIONS else [name])
            case ast.Attribute() if labels and ast.unparse(node) in _FUNCTIONS:
                pass
            case ast.Constant(value=int() | float()):
                pass
            case ast.Constant(value=str() as label) if labels and _PLACEHOLDER not in label:
                pass
            case ast.List(elts=parts) | ast.Tuple(elts=parts) if labels:
                for part in parts:
                    visit_node(part, True)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                visit_node(operand, False)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
                visit_node(left, False)
                visit_node(right, False)
            case ast.BinOp(left, ast.Pow(), right) if is_small(right):
                visit_node(left, False)
            case ast.Compare(left, [_], [right]):
                visit_node(left, False)
                visit_node(right, True)
            case ast.Call(function, arguments, options) if ast.unparse(function) in _FUNCTIONS:
                given = [*arguments, *(option.value for option in options)]
                if any(option.arg not in ("base", "contrasts", "levels", "degree") for option in options):
                    raise build_error(node)
                if ast.unparse(function) == "poly" and not all(map(is_small, given[1:])):
                    raise build_error(node)
                for index, part in enumerate(given):
                    visit_node(part, index > 0 or ast.unparse(function).lower().endswith("treatment"))
            case _:
                raise build_error(node)

    plain = _QUOTED.sub(_PLACEHOLDER, code)
    if "`" in plain or _PLACEHOLDER in code:
        raise build_error(code)
    try:
        visit_node(ast.parse(plain, mode="eval").body, False)
    except SyntaxError, RecursionError:
        raise build_error(code) from None
    return columns


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
