"""Generate the first stage of a linear op: balance and quantize input rows into the order that a tile reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from fxcompress.formats.quantized import GROUP_MULTIPLE, SMALLEST_PEAK, ceil_div
from fxcompress.kernels.cpu.floats import MAGNITUDE, nearest_integers, rounded_to_fp8
from fxcompress.kernels.cpu.vector import F32, I8, I32, Code, Pointer, Value, Variable
from fxcompress.kernels.cpu.weights import PackedWeight

RUN = GROUP_MULTIPLE
"""Consecutive columns of one token that are stored together."""

_Scales = tuple[Value, Value] | None


class Source(Protocol):
    def load(self, offset: Value, lanes: int | None, count: Value | None = None) -> Value: ...


class InputCoding(NamedTuple):
    integer: bool
    """Whether inputs are staged as int8 codes, or as float32."""
    fp8: bool
    """Whether the float32 values are rounded to what e4m3 holds."""
    grouped: bool
    """Whether each segment has a scale of its own, or the token has one."""
    segment: int
    """Columns over which neither the weight's nor the input's scale changes."""
    limit: int = 127
    is_static: bool = False
    has_sums: bool = True
    """Of the codes. They make up for a weight's zero, unless the dot product takes it off."""
    is_unsigned: bool = False
    """Whether each byte is 128 above its code."""

    def bytes_per_token(self, depth: int) -> int:
        return depth + 8 * ceil_div(depth, self.segment) if self.integer else 4 * depth


class InputTile:
    """A few tokens, stored [depth / RUN][tokens][RUN], then a scale and a sum of codes for [segments][tokens]."""

    def __init__(self, start: Pointer, tokens: Value | int, depth: Value, coding: InputCoding) -> None:
        self.coding, self.depth, self.tokens = coding, depth, tokens
        self._values = start.cast(I8 if coding.integer else F32)
        self.signs: Variable | None = None
        """If given, it gets the bits of every code that is staged."""
        self._statistics = (start + depth * tokens).cast(I32)

    def run(self, token: Value | int, column: Value) -> Pointer:
        """A token's run, for a column that is a multiple of RUN."""
        return self._values + column * self.tokens + token * RUN

    def place(self, token: int, column: int) -> Value | int:
        """Of an input, from the start of a run."""
        return (self.tokens * (column // RUN) + token) * RUN + column % RUN

    def _statistic(self, token: Value | int, column: Value) -> Pointer:
        return self._statistics + column // self.coding.segment * self.tokens * 2 + token * 2

    def scale(self, token: Value | int, column: Value) -> Pointer:
        return self._statistic(token, column).cast(F32)

    def negated_sum(self, token: Value | int, column: Value) -> Pointer:
        return self._statistic(token, column) + 1


def stage_token(
    code: Code,
    x: Source,
    first: Value,
    width: Value,
    tile: InputTile,
    token: Value,
    row: Pointer,
    balance: PackedWeight | None = None,
    static_peak: Value | None = None,
) -> None:
    """Put the input from element `first` on into a tile. `row` has room for one row of float32, and may be `x`."""
    coding, is_rounded = tile.coding, tile.coding.integer or tile.coding.fp8
    largest = _Peak(code)

    def destination(column: Value) -> Pointer:
        return row + column if is_rounded else tile.run(token, column)

    def widen(column: Value, count: Value | None) -> None:
        values = x.load(first + column, RUN, count)
        if balance and balance.coding.balanced:
            values = (values - balance.centre.load(column, RUN, count)) * balance.gain.load(column, RUN, count)
        if is_rounded and not coding.grouped:
            largest.add(values)
        if coding.is_static and static_peak:
            values = (values > static_peak).where(static_peak.splat(RUN), values).max(static_peak * -1)
        destination(column).store(values)

    code.for_vectors(width, RUN, widen)
    with code.loop((width + (RUN - 1)) & -RUN, tile.depth, RUN) as column:
        destination(column).store(code.constant(0, F32, RUN))
    if is_rounded:
        per_token = None if coding.grouped else largest.scale_and_inverse(coding, static_peak)
        (_quantize if coding.integer else _round_to_fp8)(code, row, tile, token, per_token)


class _Peak:
    """As integers, magnitudes keep their order and NaN is the largest, so it cannot get lost."""

    def __init__(self, code: Code) -> None:
        self._largest = Variable(code.constant(SMALLEST_PEAK, F32, RUN).view(I32))

    def add(self, values: Value) -> None:
        self._largest.value = self._largest.value.max(values.view(I32) & MAGNITUDE)

    def scale_and_inverse(self, coding: InputCoding, static_peak: Value | None = None) -> tuple[Value, Value]:
        found = self._largest.value.reduce("smax").view(F32)
        peak, nan_if_infinite = static_peak if coding.is_static and static_peak else found, found - found
        return peak / coding.limit + nan_if_infinite, peak.code.constant(coding.limit, F32) / peak


@contextmanager
def _segments(code: Code, row: Pointer, tile: InputTile, per_token: _Scales) -> Iterator[tuple[Value, ...]]:
    """A loop that gives each segment's start, stop, scale and inverse scale."""
    with code.loop(0, tile.depth, tile.coding.segment) as start:
        stop, scales = tile.depth.min(start + tile.coding.segment), per_token
        if scales is None:
            largest = _Peak(code)
            with code.loop(start, stop, RUN) as column:
                largest.add((row + column).load(RUN))
            scales = largest.scale_and_inverse(tile.coding)
        yield start, stop, *scales


def _quantize(code: Code, row: Pointer, tile: InputTile, token: Value, per_token: _Scales) -> None:
    with _segments(code, row, tile, per_token) as (start, stop, scale, inverse):
        negated_sum = Variable(code.constant(0, I32, RUN))
        first, place, stride = tile.run(token, start), Variable(code.index(0)), code.index(tile.tokens) * RUN
        with code.loop(start, stop, RUN) as column:
            codes = nearest_integers((row + column).load(RUN) * inverse)
            (first + place.value).store(codes.to(I8) ^ -128 if tile.coding.is_unsigned else codes.to(I8))
            place.value += stride
            if tile.coding.has_sums:
                negated_sum.value = negated_sum.value - codes
            if tile.signs:
                tile.signs.value |= codes.to(I8)
        tile.scale(token, start).store(scale)
        if tile.coding.has_sums:
            tile.negated_sum(token, start).store(negated_sum.value.reduce("add"))


def _round_to_fp8(code: Code, row: Pointer, tile: InputTile, token: Value, per_token: _Scales) -> None:
    with _segments(code, row, tile, per_token) as (start, stop, scale, inverse), code.loop(start, stop, RUN) as at:
        tile.run(token, at).store(rounded_to_fp8((row + at).load(RUN) * inverse) * scale)
