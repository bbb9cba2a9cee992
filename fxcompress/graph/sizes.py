"""Expressions over tensor sizes, as plain data that can be saved and evaluated without `eval`."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy

from fxcompress.errors import CaptureError

Expression: TypeAlias = int | float | str | tuple[Any, ...]
"""A number, a size's name, or (function name, *operands). Functions have the names of their sympy classes."""

_INFIX: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "Add": ("+", operator.add),
    "Mul": ("*", operator.mul),
    "And": ("and", operator.and_),
    "Or": ("or", operator.or_),
    "Equality": ("==", operator.eq),
    "Unequality": ("!=", operator.ne),
    "LessThan": ("<=", operator.le),
    "StrictLessThan": ("<", operator.lt),
    "GreaterThan": (">=", operator.ge),
    "StrictGreaterThan": (">", operator.gt),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ("//", operator.floordiv)),
    **dict.fromkeys(("Mod", "PythonMod"), ("%", operator.mod)),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ("/", operator.truediv)),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), ("**", math.pow)),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Max": max,
    "Min": min,
    "Abs": abs,
    "Not": operator.not_,
    "ToFloat": float,
    "TruncToInt": math.trunc,
    "RoundToInt": round,
    "OpaqueUnaryFn_sqrt": math.sqrt,
    "OpaqueUnaryFn_log2": math.log2,
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
}


def from_sympy(expression: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> Expression:
    """Raises CaptureError for a symbol or a function that has no plain form."""
    if expression in names:
        return names[expression]
    if expression in (sympy.true, sympy.false):
        return int(bool(expression))
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    function = type(expression).__name__
    if function not in _INFIX and function not in _FUNCTIONS:
        raise CaptureError(f"The size expression {expression} is not supported.")
    return (function, *(from_sympy(operand, names) for operand in expression.args))


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if not isinstance(expression, tuple):
        return sizes[expression] if isinstance(expression, str) else expression
    function, operands = expression[0], [evaluate(operand, sizes) for operand in expression[1:]]
    return functools.reduce(_INFIX[function][1], operands) if function in _INFIX else _FUNCTIONS[function](*operands)


def holds(condition: Expression, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(condition, sizes))
    except ZeroDivisionError:
        return False


def names_in(expression: Expression) -> set[str]:
    if isinstance(expression, tuple):
        return set().union(*map(names_in, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def describe(expression: Expression, nested: bool = False) -> str:
    if not isinstance(expression, tuple):
        return str(expression)
    function, *operands = expression
    if function not in _INFIX:
        return f"{function.lower()}({', '.join(map(describe, operands))})"
    text = f" {_INFIX[function][0]} ".join(describe(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text
