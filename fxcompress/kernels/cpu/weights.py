"""Address a packed weight from generated code."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

import torch

from fxcompress.formats.bit_fields import QUAD, Field, in_each_byte, quad_fields
from fxcompress.formats.quantized import WeightFormat
from fxcompress.formats.tiles import LINE, PANEL, chunk_width, layout_of
from fxcompress.kernels.cpu.floats import Floats, from_fp8
from fxcompress.kernels.cpu.vector import F32, I8, I32, Code, Pointer, Value

_GRID_DISTANCE = 2 * PANEL


class WeightCoding(NamedTuple):
    """The part of a weight's format that is compiled into a kernel. Layers of any shape share that kernel."""

    bits: int
    group: int | None
    symmetric: bool
    balanced: bool
    fp8: bool
    midpoint: int
    chunk: int

    @classmethod
    def of(cls, format: WeightFormat) -> Self:
        group = format.group if format.groups > 1 else None
        flags = format.symmetric, format.balanced, format.fp8
        return cls(format.bits, group, *flags, format.midpoint, chunk_width(format))


WEIGHT_ARGUMENTS = (
    "rows",
    "columns",
    "groups",
    "depth",
    "panel_bytes",
    "scales",
    "zeros",
    "centre",
    "gain",
    "shift",
    "headroom",
)


def weight_arguments(format: WeightFormat) -> list[int]:
    sizes = vars(layout_of(format)) | {"rows": format.rows, "columns": format.columns, "groups": format.groups}
    return [sizes[name] for name in WEIGHT_ARGUMENTS]


class PackedWeight:
    """Reads the arguments "weight" and `WEIGHT_ARGUMENTS`. A vector of rows must lie in one panel."""

    def __init__(self, code: Code, coding: WeightCoding, arguments: Mapping[str, Value]) -> None:
        self.code, self.coding = code, coding
        self.rows, self.columns, self.depth = arguments["rows"], arguments["columns"], arguments["depth"]
        self.panel_bytes, self._groups = arguments["panel_bytes"], arguments["groups"]
        start = arguments["weight"]
        self._codes = code.pointer(start, I8)
        self._scales = Floats(code, start + arguments["scales"], torch.bfloat16)
        self.headroom = code.pointer(start + arguments["headroom"], I8)
        self._zeros = code.pointer(start + arguments["zeros"], I8)
        self.centre, self.gain, self.shift = (
            Floats(code, start + arguments[name], torch.float32) for name in ("centre", "gain", "shift")
        )

    def codes(self, row: Value) -> Pointer:
        """The first word of a row."""
        return self._codes + (row // PANEL * self.panel_bytes + row % PANEL * 4)

    def line_offset(self, column: Value) -> Value:
        """Bytes from a row's first word to the word that begins with this column."""
        return column * (LINE * self.coding.bits // 32)

    def quads(self, word_at: Callable[[int], Value], columns: int) -> Iterator[Value]:
        """Four consecutive codes per lane, a byte each, from a row's words by number. Each word is asked for once."""
        words = functools.cache(word_at)

        def read(field: Field) -> Value:
            word, right = words(field.word), field.start - field.place
            return (word >> right if right >= 0 else word << -right) & in_each_byte(field)

        for fields in quad_fields(self.coding.bits)[: columns // QUAD]:
            yield functools.reduce(operator.or_, map(read, fields))

    def singles(self, word_at: Callable[[int], Value], columns: int) -> Iterator[Value]:
        """As `quads`, with each code in turn in the low byte."""
        return (quad >> shift for quad in self.quads(word_at, columns) for shift in range(0, 32, 8))

    def dequantized(self, codes: Value, scale: Value, zero: Value) -> Value:
        """The float32 values of the codes in the low bytes of 32-bit lanes."""
        if self.coding.fp8:
            return from_fp8(codes) * scale
        # A bfloat16 scale times an 8-bit integer is exact, so code * scale + offset is too.
        return (codes & 0xFF).to(F32).multiply_add(scale, scale * (zero * -1).to(F32))

    def grid(self, row: Value, column: Value, lanes: int | None) -> tuple[Value, Value]:
        """The float32 scales and int32 zeros of a vector of rows, at one column."""
        return self.grids(row & -PANEL)(row % PANEL, column, lanes)

    def grids(self, panel: Value) -> Callable[[Value | int, Value, int | None], tuple[Value, Value]]:
        """`grid` for the rows from a panel's first on. What a loop over columns need not repeat is done now."""
        scales = Floats.at(self._scales.start + panel * self._groups, torch.bfloat16)
        zeros = self._zeros + panel * self._groups

        def grid(row: Value | int, column: Value, lanes: int | None) -> tuple[Value, Value]:
            position = (column // self.coding.group if self.coding.group else self.code.index(0)) * PANEL + row
            if self.coding.symmetric:
                return scales.load(position, lanes), self.code.constant(self.coding.midpoint, I32, lanes)
            return scales.load(position, lanes), (zeros + position).load(lanes).to(I32, signed=False)

        return grid

    def prefetch_grids(self, panel: Value) -> None:
        """Those of a later panel. They are two more streams, which are too slow for the processor to notice."""
        start = (panel + _GRID_DISTANCE) * self._groups
        with self.code.loop(start, start + self._groups * PANEL, LINE // 2) as position:
            self._scales.prefetch(position, level=1)
            if not self.coding.symmetric:
                (self._zeros + position).prefetch(level=1)
