"""Arithmetic on the rows of tensors, as data. Kernel generators put it before, after or in place of their own work."""

import ctypes
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Term(NamedTuple):
    """ "input" and "turned" read the operand at `number`, and "number" is that number. Others use earlier terms."""

    op: str
    terms: tuple[int, ...] = ()
    number: float = 0


def _turned(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


_MEANINGS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "sqrt", "tanh", "sigmoid", "erf")},
    "max": torch.maximum,
    "min": torch.minimum,
    "mean": lambda x: x.mean(-1, keepdim=True),
}


class Formula(NamedTuple):
    """Its value is the last term's. All arithmetic is float32, and operands broadcast as in torch.

    "mean" is over a row. "turned" is a row's second half, negated, then its first half, as rotary embeddings need.
    """

    terms: tuple[Term, ...]

    @property
    def arity(self) -> int:
        return 1 + max(int(term.number) for term in self.terms if term.op in ("input", "turned"))

    @property
    def is_pointwise(self) -> bool:
        return not any(term.op in ("mean", "turned") for term in self.terms)

    def with_first(self, operand: int) -> Self:
        """The same, with that operand moved to the front."""
        order = [operand, *(each for each in range(self.arity) if each != operand)]
        reads = ("input", "turned")
        return type(self)(
            tuple(
                each._replace(number=order.index(int(each.number))) if each.op in reads else each for each in self.terms
            )
        )

    def fold(self, meanings: Mapping[str, Callable[..., Any]]) -> Any:
        """Work out each term in turn. The three kinds that use no other term get their number."""
        values: list[Any] = []
        for op, terms, number in self.terms:
            values.append(meanings[op](*(values[at] for at in terms)) if terms else meanings[op](number))
        return values[-1]

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        """The reference."""
        sources = {
            "input": lambda at: operands[int(at)].float(),
            "turned": lambda at: _turned(operands[int(at)].float()),
            "number": lambda number: operands[0].new_full((), number, dtype=torch.float32),
        }
        return self.fold(_MEANINGS | sources)

    def __str__(self) -> str:
        ops = (term.op for term in self.terms if term.op not in ("input", "number"))
        return " ".join(ops) or "copy"


COPY = Formula((Term("input"),))


def _arithmetic(op: str, is_reflected: bool = False) -> Callable[["Symbol", "Symbol | float"], "Symbol"]:
    return lambda self, other: self.draft.apply(op, *((other, self) if is_reflected else (self, other)))


class Symbol:
    """A term of a formula that is being written."""

    def __init__(self, draft: "Draft", position: int) -> None:
        self.draft, self.position = draft, position

    __add__, __sub__, __mul__, __truediv__ = map(_arithmetic, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_arithmetic(op, True) for op in ("add", "sub", "mul", "div"))

    def apply(self, op: str, *others: "Symbol | float") -> "Symbol":
        return self.draft.apply(op, self, *others)

    def power(self, exponent: int) -> "Symbol":
        return math.prod([self] * (exponent - 1), start=self)

    def rsqrt(self) -> "Symbol":
        return operator.truediv(1, self.apply("sqrt"))


class Draft:
    """Writes a formula, each term once."""

    def __init__(self) -> None:
        self._positions: dict[Term, int] = {}

    @property
    def terms(self) -> tuple[Term, ...]:
        return tuple(self._positions)

    def add(self, term: Term) -> Symbol:
        return Symbol(self, self._positions.setdefault(term, len(self._positions)))

    def read(self, operand: int, op: str = "input") -> Symbol:
        return self.add(Term(op, number=operand))

    def symbol(self, value: Symbol | float) -> Symbol:
        return value if isinstance(value, Symbol) else self.add(Term("number", (), ctypes.c_float(value).value))

    def apply(self, op: str, *operands: Symbol | float) -> Symbol:
        return self.add(Term(op, tuple(self.symbol(each).position for each in operands)))

    def finish(self, result: Symbol) -> Formula:
        return Formula(self.terms[: result.position + 1])
