"""Arithmetic on every entry of many tensors in one pass, as data. Optimizers are written in it, once for all devices.

A rule is a function that reads operands from an `Entry`, and stores, packs or totals what it works out from them. Every
read sees what was there before the pass. All arithmetic is float32, with no fused multiply-add.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import torch

from fxcompress.kernels.formulas import Draft, Symbol, Term

Rule = Callable[..., None]

TOTALS = {"sum": 0.0, "least": float("inf")}
"""With the total of nothing."""

HAVE_OPERANDS = ("input", "address", "signs", "lines", "store", "pack")


class Form(NamedTuple):
    """What lies at an operand's address.

    An "array" ends with its tensor, and reads as zero in the padding. A "padded" one goes on. "bits" hold sign bits,
    eight to a byte, the first in the top bit and 1 for plus. A "number" is the same for a whole row.
    """

    kind: Literal["array", "padded", "bits", "number"]
    dtype: torch.dtype = torch.float32


class Sweep(NamedTuple):
    """A term's number is a constant, or the position of its operand or total."""

    terms: tuple[Term, ...]
    names: tuple[str, ...]
    forms: tuple[Form, ...]
    totals: tuple[str, ...]
    lines: int
    """How many evenly spaced copies of the bits and their scales are summed."""


class _FoldingDraft(Draft):
    """Multiplies factors that are the same all along a row with one another first, which a kernel does only once."""

    def __init__(self, forms: Sequence[Form]) -> None:
        super().__init__()
        self._forms = forms

    def apply(self, op: str, *operands: Symbol | float) -> Symbol:
        symbols, terms = list(map(self.symbol, operands)), self.terms
        uniform = uniform_terms(terms, self._forms)
        if op == "mul":
            symbols.sort(key=lambda each: each.position in uniform)
            inner = terms[symbols[0].position]
            if symbols[1].position in uniform and inner.op == "mul" and inner.terms[1] in uniform:
                value, factor = (Symbol(self, at) for at in inner.terms)
                return super().apply(op, value, super().apply(op, factor, symbols[1]))
        return super().apply(op, *symbols)


def uniform_terms(terms: Sequence[Term], forms: Sequence[Form]) -> set[int]:
    uniform: set[int] = set()
    for at, (op, operands, number) in enumerate(terms):
        is_number = op == "number" or (op == "input" and forms[int(number)].kind == "number")
        if is_number or (operands and op not in (*HAVE_OPERANDS, *TOTALS) and uniform.issuperset(operands)):
            uniform.add(at)
    return uniform


class Entry:
    """One entry of every operand. Each is an attribute."""

    def __init__(self, forms: dict[str, Form]) -> None:
        self._forms, self._draft = forms, _FoldingDraft(list(forms.values()))
        self._names = list(forms)
        self._effects: list[Symbol] = []
        self._totals: list[str] = []

    def has(self, name: str) -> bool:
        return name in self._forms

    def __getattr__(self, name: str) -> Symbol:
        return self._draft.read(self._names.index(name))

    @property
    def is_real(self) -> Symbol:
        """1, or 0 in the padding."""
        return self._draft.read(0, "is_real")

    def signs(self, name: str) -> Symbol:
        """The bits of that name as 1 or -1, times the number `<name>_scale`."""
        return self._draft.read(self._names.index(name), "signs") * getattr(self, f"{name}_scale")

    def summed_signs(self, name: str) -> Symbol:
        """The same, over all lines."""
        return self._term("lines", name, self._draft.read(self._names.index(f"{name}_scale"), "address"))

    def store(self, name: str, value: Symbol) -> Symbol:
        """Returns what the operand then holds, which is rounded to its type."""
        self._effects.append(self._term("pack" if self._forms[name].kind == "bits" else "store", name, value))
        return self._effects[-1]

    def total(self, op: Literal["sum", "least"], value: Symbol) -> None:
        """Padding counts. Each call adds a column to the pass's result."""
        self._effects.append(self._draft.add(Term(op, (value.position,), len(self._totals))))
        self._totals.append(op)

    def _term(self, op: str, name: str, operand: Symbol) -> Symbol:
        return self._draft.add(Term(op, (operand.position,), self._names.index(name)))

    def finish(self, lines: int) -> Sweep:
        """Without unused terms and operands, which would cost memory traffic, and with the reads first."""
        terms, used = self._draft.terms, {each.position for each in self._effects}
        for at in reversed(range(len(terms))):
            used.update(terms[at].terms if at in used else ())
        order = sorted(used, key=lambda at: (bool(terms[at].terms) and terms[at].op != "lines", at))
        operands = sorted({int(terms[at].number) for at in used if terms[at].op in HAVE_OPERANDS})

        def renumbered(term: Term) -> Term:
            number = operands.index(int(term.number)) if term.op in HAVE_OPERANDS else term.number
            return Term(term.op, tuple(map(order.index, term.terms)), number)

        names = tuple(self._names[each] for each in operands)
        forms = tuple(self._forms[name] for name in names)
        return Sweep(tuple(renumbered(terms[at]) for at in order), names, forms, tuple(self._totals), lines)


def if_positive(test: Symbol, chosen: Symbol | float, otherwise: Symbol | float) -> Symbol:
    return test.apply("if_positive", chosen, otherwise)


@functools.cache
def traced(rule: Rule, arguments: tuple[Hashable, ...], forms: tuple[tuple[str, Form], ...], lines: int) -> Sweep:
    rule(entry := Entry(dict(forms)), *arguments)
    return entry.finish(lines)
