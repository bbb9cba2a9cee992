"""Arithmetic on every entry of many tensors in one pass, as data. Optimizers are written in it, once for all devices.

A rule is a function that reads operands from an `Entry`, and stores, packs or totals what it works out from them. Every
read sees what was there before the pass. All arithmetic is float32, with no fused multiply-add.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple

import torch

from fxcompress.kernels.formulas import Draft, Symbol, Term

Rule = Callable[..., None]

PIECE = 1 << 14
"""The most entries that a kernel takes at a time. It is fixed, so that totals do not depend on the threads."""

TOTALS = {"sum": 0.0, "least": float("inf")}
"""With the total of nothing."""


class Form(NamedTuple):
    """What lies at an operand's address.

    An "array" ends with its tensor, and reads as zero in the padding. A "padded" one goes on. "bits" hold signs, eight
    to a byte, the first in the top bit and 1 for plus. A "number" is the same for a whole row.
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


class Entry:
    """One entry of every operand. Each is an attribute."""

    def __init__(self, forms: dict[str, Form]) -> None:
        self._forms, self._draft = forms, Draft()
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
        """The bits of that name, times the number `<name>_scale`."""
        return self._term("signs", name, self._draft.read(self._names.index(f"{name}_scale"), "address"))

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
        order = sorted(used, key=lambda at: (bool(terms[at].terms) and terms[at].op != "signs", at))
        operands = sorted({int(terms[at].number) for at in used if terms[at].op in HAVE_OPERANDS})

        def renumbered(term: Term) -> Term:
            number = operands.index(int(term.number)) if term.op in HAVE_OPERANDS else term.number
            return Term(term.op, tuple(map(order.index, term.terms)), number)

        names = tuple(self._names[each] for each in operands)
        forms = tuple(self._forms[name] for name in names)
        return Sweep(tuple(renumbered(terms[at]) for at in order), names, forms, tuple(self._totals), lines)


HAVE_OPERANDS = ("input", "address", "signs", "store", "pack")


def if_negative(test: Symbol, chosen: Symbol | float, otherwise: Symbol | float) -> Symbol:
    return test.apply("if_negative", chosen, otherwise)


def if_positive(test: Symbol, chosen: Symbol | float, otherwise: Symbol | float) -> Symbol:
    return if_negative(test * -1, chosen, otherwise)


@functools.cache
def traced(rule: Rule, arguments: tuple[Hashable, ...], forms: tuple[tuple[str, Form], ...], lines: int) -> Sweep:
    rule(entry := Entry(dict(forms)), *arguments)
    return entry.finish(lines)
