"""Small float32 matrices of fixed shape in a task's scratch memory: products, transposes and exponentials."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fxcompress.kernels.cpu.targets import Target
from fxcompress.kernels.cpu.vector import F32, I32, Code, Pointer, Value, Variable

_NEGLIGIBLE = -60.0
"""Weights below e to this power are zero, because subnormal products are very slow on some processors."""

_ROUNDER = 1.5 * 2**23 + 127
"""Adding it leaves the nearest integer, with float32's exponent bias, in the low bits."""

_POWER_OF_TWO = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)
"""2^x between -1/2 and 1/2, to a relative error of 2e-7. The highest power is first."""

_SUMS = 12
"""A product of few rows takes wider tiles, to keep about this many vectors in flight."""


class Matrix(NamedTuple):
    """Stored by rows, whose length is a whole number of vectors."""

    start: Pointer
    rows: int
    columns: int

    def at(self, row: Value | int, column: Value | int = 0) -> Pointer:
        return self.start + self.start.code.index(row) * self.columns + column

    def row(self, row: Value) -> "Matrix":
        return Matrix(self.at(row), 1, self.columns)

    def clear(self, lanes: int, first_row: Value | int = 0) -> None:
        code = self.start.code
        with code.loop(first_row, self.rows) as row:
            for column in range(0, self.columns, lanes):
                self.at(row, column).store(code.constant(0, F32, lanes))


def exponential(power: Value) -> Value:
    """For powers up to 0. NaN stays NaN."""
    shifted = power.multiply_add(math.log2(math.e), _ROUNDER)
    fraction = power.multiply_add(math.log2(math.e), power.code.constant(_ROUNDER, F32) - shifted)
    result = fraction.polynomial(_POWER_OF_TWO)
    zero = power.code.constant(0, F32, power.lanes)
    return (power < _NEGLIGIBLE).where(zero, result * (shifted.view(I32) << 23).view(F32))


def transpose(code: Code, lanes: int, source: Matrix, out: Matrix) -> None:
    half = lanes // 2
    orders = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    with code.loop(0, source.rows, lanes) as row, code.loop(0, source.columns, lanes) as column:
        vectors = [source.at(row + line, column).load(lanes) for line in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            vectors = [vectors[line].shuffled(vectors[line + half], order) for line in range(half) for order in orders]
        for line, vector in enumerate(vectors):
            out.at(column + line, row).store(vector)


def _in_steps(code: Code, total: int, step: int, emit: Callable[[Value, int], None]) -> None:
    whole = total - total % step
    if whole:
        with code.loop(0, whole, step) as start:
            emit(start, step)
    if whole < total:
        emit(code.index(whole), total - whole)


def multiply(
    code: Code,
    target: Target,
    out: Matrix,
    left: Matrix,
    right: Matrix,
    *,
    transposed: bool = False,
    add: bool = False,
    row_factors: Pointer | None = None,
) -> None:
    """`left @ right`, or with `transposed`, `left.T @ right`. With `add`, it is added to `row_factors * out`."""
    lanes, tile = target.lanes, target.matrix_tile

    def emit_tile(row: Value, height: int, column: Value, width: int) -> None:
        def initial(line: int, offset: int) -> Value:
            old = out.at(row + line, column + offset).load(lanes) if add else code.constant(0, F32, lanes)
            return old * (row_factors + row + line).load() if row_factors else old

        offsets = range(0, width, lanes)
        sums = [[Variable(initial(line, offset)) for offset in offsets] for line in range(height)]
        unrolled = math.gcd(right.rows, 4)
        with code.loop(0, right.rows, unrolled) as first:
            factors, operands = left.at(first, row) if transposed else left.at(row, first), right.at(first, column)
            for step in range(unrolled):
                vectors = [(operands + (step * right.columns + offset)).load(lanes) for offset in offsets]
                for line, totals in enumerate(sums):
                    factor = (
                        factors + (step * left.columns + line if transposed else line * left.columns + step)
                    ).load()
                    for total, vector in zip(totals, vectors, strict=True):
                        total.value = vector.multiply_add(factor, total.value)
        for line, totals in enumerate(sums):
            for total, offset in zip(totals, offsets, strict=True):
                out.at(row + line, column + offset).store(total.value)

    def emit_columns(column: Value, width: int) -> None:
        most_rows = max(1, min(16, tile.tokens * tile.vectors * lanes // width))
        # Rows in equal parts where the last part would be too short to hide the latency of its sums.
        is_short = 0 < out.rows % most_rows * width < 8 * lanes
        height = next(rows for rows in range(most_rows, 0, -1) if not is_short or out.rows % rows == 0)
        _in_steps(code, out.rows, height, lambda row, rows: emit_tile(row, rows, column, width))

    _in_steps(code, out.columns, max(tile.vectors, _SUMS // out.rows & -2) * lanes, emit_columns)


def row_products(lanes: int, row: Matrix, others: Matrix, first: Value | int) -> Value:
    """One row times each of `lanes` other rows, as one vector."""
    columns = range(0, row.columns, lanes)
    factors, sums = [row.at(0, column).load(lanes) for column in columns], []
    for line in range(lanes):
        sums.append(row.start.code.constant(0, F32, lanes))
        for factor, column in zip(factors, columns, strict=True):
            sums[-1] = (others.at(first) + (line * others.columns + column)).load(lanes).multiply_add(factor, sums[-1])
    step = 1
    while len(sums) > 1:  # each round halves the vectors, with shuffles that mostly stay within 128 bits
        kept = [lane + lanes * bool(lane & step) for lane in range(lanes)]
        swapped = [(lane ^ step) + lanes * bool(lane & step) for lane in range(lanes)]
        sums = [a.shuffled(b, kept) + a.shuffled(b, swapped) for a, b in zip(sums[::2], sums[1::2], strict=True)]
        step *= 2
    return sums[0]
