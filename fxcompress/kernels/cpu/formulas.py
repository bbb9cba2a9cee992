"""Generate a formula's arithmetic inside another kernel."""

import operator
from collections.abc import Callable, Sequence

from fxcompress.kernels.cpu.floats import MAGNITUDE
from fxcompress.kernels.cpu.matrices import exponential
from fxcompress.kernels.cpu.vector import F32, I32, Code, Value, Variable
from fxcompress.kernels.formulas import Formula

Reader = Callable[[Value, Value | None], Value]
"""A vector of one operand from a column on. Lanes past the count may hold anything."""

_ERF = (0.0000430638, 0.0002765672, 0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1)
"""Formula 7.1.28 of Abramowitz and Stegun. In float32 it is within 2e-6."""
_TANH_SERIES = (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)
_TANH_SERIES_END = 0.25


def _magnitude(x: Value) -> Value:
    return (x.view(I32) & MAGNITUDE).view(F32)


def _signed_like(magnitude: Value, x: Value) -> Value:
    return (magnitude.view(I32) ^ (x.view(I32) & ~MAGNITUDE)).view(F32)


def _one(x: Value) -> Value:
    return x.code.constant(1, F32, x.lanes)


def _sigmoid(x: Value) -> Value:
    small = exponential(_magnitude(x) * -1)
    return (x < 0).where(small, 1) / (small + 1)


def _tanh(x: Value) -> Value:
    """Near zero, the quotient would lose its digits."""
    small = exponential(_magnitude(x) * -2)
    quotient = _signed_like((_one(x) - small) / (small + 1), x)
    return (_magnitude(x) < _TANH_SERIES_END).where((x * x).polynomial(_TANH_SERIES) * x, quotient)


def _erf(x: Value) -> Value:
    power = (_one(x) * 6).min(_magnitude(x)).polynomial(_ERF)
    for _ in range(4):
        power *= power
    return _signed_like(_one(x) - _one(x) / power, x)


def _keeping_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda first, second: first.equals(first).where(choose(first, second), first)


_MEANINGS: dict[str, Callable[..., Value]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv},
    **{"sqrt": Value.sqrt, "tanh": _tanh, "sigmoid": _sigmoid, "erf": _erf},
    **{"max": _keeping_nan(Value.max), "min": _keeping_nan(Value.min)},
}


class RowFormula:
    """One row of a formula's result. Making it takes the row's means, a pass for each."""

    def __init__(self, code: Code, formula: Formula, readers: Sequence[Reader], width: Value, lanes: int) -> None:
        self._code, self._terms, self._readers, self._width, self._lanes = code, formula.terms, readers, width, lanes
        self._uniform: dict[int, Value] = {}
        """The terms that are the same all along the row."""
        for at, (op, terms, number) in enumerate(formula.terms):
            if op == "number":
                self._uniform[at] = code.constant(number, F32, lanes)
            elif op == "mean":
                self._uniform[at] = self._mean(terms[0])
            elif terms and all(each in self._uniform for each in terms):
                self._uniform[at] = _MEANINGS[op](*(self._uniform[each] for each in terms))

    def _mean(self, term: int) -> Value:
        total = Variable(self._code.constant(0, F32, self._lanes))

        def add(column: Value, count: Value | None) -> None:
            values = self._value(term, column, count, {**self._uniform})
            if count is not None:
                values = (self._code.lane_numbers(self._lanes) < count.to(I32)).where(values, 0)
            total.value += values

        self._code.for_vectors(self._width, self._lanes, add)
        return total.value.folded(operator.add) / self._width.to(F32)

    def _value(self, at: int, column: Value, count: Value | None, known: dict[int, Value]) -> Value:
        if at not in known:
            op, terms, number = self._terms[at]
            if op == "input":
                known[at] = self._readers[int(number)](column, count)
            elif op == "turned":
                half = self._width >> 1
                values = self._readers[int(number)]((column < half).where(column + half, column - half), count)
                known[at] = values * (column < half).where(self._code.constant(-1, F32), 1)
            else:
                known[at] = _MEANINGS[op](*(self._value(each, column, count, known) for each in terms))
        return known[at]

    def load(self, offset: Value, lanes: int | None, count: Value | None = None) -> Value:
        """As from `Floats`: lanes past `count` are zero."""
        values = self._value(len(self._terms) - 1, offset, count, {**self._uniform})
        return values if count is None else (self._code.lane_numbers(self._lanes) < count.to(I32)).where(values, 0)
