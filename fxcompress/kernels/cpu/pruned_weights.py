"""Address a pruned weight's values and indices from generated code."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from fxcompress.formats.tiles import LINE, PANEL
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.vector import I32, I64, Code, Pointer, Value
from fxcompress.kernels.cpu.weights import PackedWeight, WeightCoding

STEP = PANEL
"""Slots that a kernel takes at a time."""

_AHEAD = 4096
"""How many bytes ahead the values and indices are fetched."""


class SparseCoding(NamedTuple):
    """The part of a pruned weight's format that is compiled into a kernel."""

    values: WeightCoding | None
    """None for floats."""
    bits: int
    """Of an offset. 0 for tiles."""
    window: tuple[int, int] | None
    """N and M."""


class SparseWeight:
    """Reads the arguments "indices" and "reach", and those of `PackedWeight`. Its columns are the slots."""

    def __init__(self, code: Code, coding: SparseCoding, dtype: torch.dtype, arguments: Mapping[str, Value]) -> None:
        self.code, self.coding = code, coding
        self.rows, self.slots, self.reach = arguments["rows"], arguments["columns"], arguments["reach"]
        self.packed = coding.values and PackedWeight(code, coding.values, arguments)
        self._floats, self._indices = Floats(code, arguments["weight"], dtype), code.pointer(arguments["indices"], I32)
        self._itemsize = dtype.itemsize

    def words(self, row: Value, slot: Value, lanes: int) -> Callable[[int], Value]:
        """The words of a step by number, for a vector of rows."""
        assert self.packed
        first = self.packed.codes(row) + self.packed.line_offset(slot)

        def word_at(line: int) -> Value:
            (first + (line * LINE + _AHEAD)).prefetch(level=1)
            return (first + line * LINE).cast(I32).load(lanes)

        return word_at

    def values(self, row: Value, slot: Value, lanes: int) -> Iterator[Value]:
        """Those of a step in float32, for a vector of rows."""
        if self.packed:
            grid = self.packed.grid(row, slot, lanes)
            singles = self.packed.singles(self.words(row, slot, lanes), STEP)
            yield from (self.packed.dequantized(codes, *grid) for codes in singles)
            return
        first = (row // PANEL * self.slots + slot) * PANEL + row % PANEL
        for step in range(STEP):
            if step * PANEL * self._itemsize % LINE == 0:
                self._floats.prefetch(first + (step * PANEL + _AHEAD // self._itemsize), level=1)
            yield self._floats.load(first + step * PANEL, lanes)

    def index_words(self, row: Value, slot: Value) -> Iterator[Pointer]:
        per_word = 32 // self.coding.bits
        first = self._indices + ((row // PANEL * self.slots + slot) // per_word * PANEL + row % PANEL)
        for line in range(STEP // per_word):
            (first + (line * PANEL + _AHEAD // 4)).prefetch(level=1)
            yield first + line * PANEL

    def offsets(self, row: Value, slot: Value, lanes: int) -> Iterator[Value]:
        bits = self.coding.bits
        for word in (address.load(lanes) for address in self.index_words(row, slot)):
            yield from ((word >> shift) & ((1 << bits) - 1) for shift in range(0, 32, bits))

    def window_starts(self, slot: Value) -> list[Value]:
        """The column from which each offset of a step counts."""
        if self.coding.window is None:
            return [self.code.index(0)] * STEP
        kept, window = self.coding.window
        if STEP % kept:
            return [(slot + step) // kept * window for step in range(STEP)]
        first = slot // kept * window
        return [first + step // kept * window for step in range(STEP)]

    def entries(self, row: Value, slot: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
        """The values of a step with their int32 columns, for a vector of rows."""
        if self.coding.bits:
            pairs = zip(self.offsets(row, slot, lanes), self.window_starts(slot), strict=True)
            columns = ((offset + start.to(I32)).min((self.reach - 1).to(I32)) for offset, start in pairs)
        else:
            first = self.tile_column(row, slot).to(I32).splat(lanes)
            columns = (first + step for step in range(STEP))
        return zip(self.values(row, slot, lanes), columns, strict=True)

    def tile_column(self, row: Value, slot: Value) -> Value:
        index = (self._indices + (row // PANEL * self.slots + slot) // STEP).load().to(I64, signed=False)
        return (index * PANEL).min(self.reach - PANEL)
