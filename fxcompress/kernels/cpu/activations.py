"""Generate the first stage of a linear op: balance and quantize input rows into the order that a tile reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fxcompress.formats.quantized import FP8_LIMIT, GROUP_MULTIPLE, INT8_LIMIT, SMALLEST_PEAK, ceil_div
from fxcompress.kernels.cpu.floats import MAGNITUDE, Floats, rounded_to_fp8
from fxcompress.kernels.cpu.vector import F32, I8, I32, Code, Pointer, Value, Variable
from fxcompress.kernels.cpu.weights import PackedWeight

RUN = GROUP_MULTIPLE
"""Consecutive columns of one token that are stored together."""

_ROUNDER = 1.5 * 2**23
"""Adding this to a small float32 leaves the nearest integer in its low bits."""


class InputCoding(NamedTuple):
    integer: bool
    """Whether inputs are staged as int8 codes, or as float32."""
    fp8: bool
    """Whether the float32 values are rounded to what e4m3 holds."""
    grouped: bool
    """Whether each segment has a scale of its own, or the token has one."""
    segment: int
    """Columns over which neither the weight's nor the input's scale changes."""

    def bytes_per_token(self, depth: int) -> int:
        return depth + 8 * ceil_div(depth, self.segment) if self.integer else 4 * depth


class InputTile:
    """A few tokens, stored [depth / RUN][tokens][RUN], then a scale and a sum of codes for [segments][tokens]."""

    def __init__(self, start: Pointer, tokens: Value | int, depth: Value, coding: InputCoding) -> None:
        self.coding, self.depth, self._tokens = coding, depth, tokens
        self._values = start.cast(I8 if coding.integer else F32)
        self._statistics = (start + depth * tokens).cast(I32)

    def run(self, token: Value | int, column: Value) -> Pointer:
        """A token's run, for a column that is a multiple of RUN."""
        return self._values + column * self._tokens + token * RUN

    def _statistic(self, token: Value | int, column: Value) -> Pointer:
        return self._statistics + column // self.coding.segment * self._tokens * 2 + token * 2

    def scale(self, token: Value | int, column: Value) -> Pointer:
        return self._statistic(token, column).cast(F32)

    def negated_sum(self, token: Value | int, column: Value) -> Pointer:
        return self._statistic(token, column) + 1


def stage_token(
    code: Code,
    x: Floats,
    first: Value,
    width: Value,
    tile: InputTile,
    token: Value,
    row: Pointer,
    balance: PackedWeight | None = None,
) -> None:
    """Put the input that starts at element `first` into a tile. `row` has room for one row of float32."""

    def destination(column: Value) -> Pointer:
        return row + column if tile.coding.integer or tile.coding.fp8 else tile.run(token, column)

    def widen(column: Value, count: Value | None) -> None:
        values = x.load(first + column, RUN, count)
        if balance and balance.coding.balanced:
            values = (values - balance.centre.load(column, RUN, count)) * balance.gain.load(column, RUN, count)
        destination(column).store(values)

    with code.loop(width & -RUN, tile.depth, RUN) as column:
        destination(column).store(code.constant(0, F32, RUN))
    code.for_vectors(width, RUN, widen)
    if tile.coding.integer:
        _quantize(code, row, tile.depth, tile, token)
    elif tile.coding.fp8:
        _round_to_fp8(code, row, tile.depth, tile, token)


def _scale_and_inverse(code: Code, row: Pointer, start: Value, stop: Value, limit: int) -> tuple[Value, Value]:
    # As integers, magnitudes keep their order and NaN is the largest, so it cannot get lost.
    largest = Variable(code.constant(SMALLEST_PEAK, F32, RUN).view(I32))
    with code.loop(start, stop, RUN) as column:
        largest.value = largest.value.max((row + column).load(RUN).view(I32) & MAGNITUDE)
    peak = largest.value.reduce("smax").view(F32)
    nan_if_infinite = peak - peak
    return peak / limit + nan_if_infinite, code.constant(limit, F32) / peak


@contextmanager
def _segments(code: Code, row: Pointer, depth: Value, coding: InputCoding) -> Iterator[tuple[Value, ...]]:
    """A loop that gives each segment's start, stop, scale and inverse scale."""
    limit = FP8_LIMIT if coding.fp8 else INT8_LIMIT
    per_token = None if coding.grouped else _scale_and_inverse(code, row, code.index(0), depth, limit)
    with code.loop(0, depth, coding.segment) as start:
        stop = depth.min(start + coding.segment)
        yield start, stop, *(per_token or _scale_and_inverse(code, row, start, stop, limit))


def _quantize(code: Code, row: Pointer, depth: Value, tile: InputTile, token: Value) -> None:
    with _segments(code, row, depth, tile.coding) as (start, stop, scale, inverse):
        negated_sum = Variable(code.constant(0, I32, RUN))
        with code.loop(start, stop, RUN) as column:
            rounded = (row + column).load(RUN) * inverse + _ROUNDER
            codes = rounded.view(I32) - code.constant(_ROUNDER, F32).view(I32)
            tile.run(token, column).store(codes.to(I8))
            negated_sum.value = negated_sum.value - codes
        tile.scale(token, start).store(scale)
        tile.negated_sum(token, start).store(negated_sum.value.reduce("add"))


def _round_to_fp8(code: Code, row: Pointer, depth: Value, tile: InputTile, token: Value) -> None:
    with _segments(code, row, depth, tile.coding) as (start, stop, scale, inverse), code.loop(start, stop, RUN) as at:
        tile.run(token, at).store(rounded_to_fp8((row + at).load(RUN) * inverse) * scale)
