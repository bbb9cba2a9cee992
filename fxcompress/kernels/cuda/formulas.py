"""Work out a formula inside another kernel. Its terms are unrolled when that kernel is compiled.

A kernel gets the formula as constant text, a term to a line, and each operand as its pointer followed by its strides.
`places` are a row's int64 indices on all axes but the last.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxcompress.kernels import checks
from fxcompress.kernels.formulas import COPY, Formula, Term

AXES = 4
_TANH_FRACTION_END = tl.constexpr(0.25)

_broadcast_shapes = functools.lru_cache(maxsize=8192)(torch.broadcast_shapes)


@functools.lru_cache(maxsize=4096)
def text_of(formula: Formula, given: int = 0) -> str:
    """The first `given` operands are values that the kernel holds, and the others are numbered from zero."""

    def line(term: Term) -> str:
        if term.op == "input":
            return f"given {term.number}" if term.number < given else f"input {term.number - given}"
        return " ".join(map(str, (term.op, *(term.terms or [term.number]))))

    return "\n".join(map(line, formula.terms))


def with_strides(tensor: Tensor, axes: int = AXES) -> tuple[Any, ...]:
    strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor, *[0] * (axes - len(strides)), *strides


class Source(NamedTuple):
    """Rows that a kernel works out as it reads them."""

    formula: Formula
    operands: Sequence[Tensor]
    shape: torch.Size

    @classmethod
    def of(cls, formula: Formula, operands: Sequence[Tensor]) -> Self:
        checks.check_same_device(*operands)
        shape = _broadcast_shapes(*[each.shape for each in operands])
        if not 0 < len(shape) <= AXES:
            raise ValueError(f"a formula's result has 1 to {AXES} axes, not the shape {list(shape)}")
        return cls(formula, operands, shape)

    @classmethod
    def copy_of(cls, x: Tensor) -> Self:
        return cls(COPY, (x,), x.shape)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def strided_operands(self) -> tuple[tuple[Any, ...], ...]:
        return tuple(map(with_strides, self.operands))


def inner_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    """What `places_of` takes."""
    return (1, 1, *shape)[-3:-1]


@triton.constexpr_function
def length(formula: str) -> int:
    return len(formula.splitlines())


@triton.constexpr_function
def op_at(formula: str, at: int) -> str:
    return formula.splitlines()[at].split()[0]


@triton.constexpr_function
def number_at(formula: str, at: int) -> float:
    return float(formula.splitlines()[at].split()[1])


@triton.constexpr_function
def index_at(formula: str, at: int, word: int = 1) -> int:
    return int(float(formula.splitlines()[at].split()[word]))


@triton.constexpr_function
def _means_before(formula: str, at: int) -> int:
    return "".join(formula.splitlines()[:at]).count("mean")


@triton.jit
def places_of(rows: tl.tensor, middle: tl.tensor, inner: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return rows // inner // middle, rows // inner % middle, rows % inner


@triton.jit
def read(operand: tl.tuple, places: tl.tuple, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    starts = operand[0]
    for axis in tl.static_range(len(places)):
        starts += places[axis] * operand[1 + axis]
    return tl.load(starts + columns.to(tl.int64) * operand[1 + len(places)], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the sigmoid would lose its digits, and three steps of the continued fraction are within 2e-7."""
    fraction = x * (15 + x * x) / (15 + 6 * x * x)
    return tl.where(tl.abs(x) < _TANH_FRACTION_END, fraction, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def apply(op: tl.constexpr, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    if op == "add":
        return first + last
    elif op == "sub":
        return first - last
    elif op == "mul":
        return first * last
    elif op == "div":
        return first / last
    elif op == "max":
        return tl.maximum(first, last, tl.PropagateNan.ALL)
    elif op == "min":
        return tl.minimum(first, last, tl.PropagateNan.ALL)
    elif op == "sqrt":
        return tl.sqrt_rn(first)
    elif op == "sigmoid":
        return tl.sigmoid(first)
    elif op == "tanh":
        return _tanh(first)
    else:
        tl.static_assert(op == "erf", "a formula has an unknown op")
        return tl.erf(first)


@triton.jit
def evaluate(
    formula: tl.constexpr,
    operands: tl.tuple,
    known: tl.tuple,
    places: tl.tuple,
    columns: tl.tensor,
    inside: tl.tensor,
    width: tl.constexpr,
    last: tl.constexpr = -1,
) -> tl.tensor:
    """A tile of the term `last`, which may hold anything where it is not `inside`. The compiler drops unused terms.

    `known` holds the rows' means, or the given operands of a formula that has none.
    """
    values = ()
    for at in tl.static_range(length(formula) if last < 0 else last + 1):
        if op_at(formula, at) == "number":
            value = tl.full((), number_at(formula, at), tl.float32)
        elif op_at(formula, at) == "given":
            value = known[index_at(formula, at)]
        elif op_at(formula, at) == "mean":
            value = known[_means_before(formula, at)]
        elif op_at(formula, at) == "input":
            value = read(operands[index_at(formula, at)], places, columns, inside)
        elif op_at(formula, at) == "turned":
            value = read(operands[index_at(formula, at)], places, (columns + width // 2) % width, inside)
            value = tl.where(columns < width // 2, -value, value)
        else:
            value = apply(op_at(formula, at), values[index_at(formula, at)], values[index_at(formula, at, -1)])
        values += (value,)  # type: ignore[assignment]
    return value


@triton.jit
def row_means(
    formula: tl.constexpr,
    operands: tl.tuple,
    places: tl.tuple,
    is_row: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Each takes a pass over the rows, `tile` columns at a time. They have the shape of `is_row`, [rows, 1]."""
    means = ()
    for at in tl.static_range(length(formula)):
        if op_at(formula, at) == "mean":
            sums = tl.zeros((is_row.shape[0], tile), tl.float32)
            for start in range(0, width, tile):
                columns = start + tl.arange(0, tile)[None, :]
                inside = is_row & (columns < width)
                values = evaluate(formula, operands, means, places, columns, inside, width, index_at(formula, at))
                sums += tl.where(inside, values, 0.0)
            means += (tl.sum(sums, 1, keep_dims=True) / width,)  # type: ignore[assignment]
    return means
