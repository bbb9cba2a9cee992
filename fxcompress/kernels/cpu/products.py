"""Generate the inner loops of a linear op: one tile of tokens times one block of weight rows."""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from fxcompress.formats.bit_fields import QUAD
from fxcompress.formats.quantized import ceil_div
from fxcompress.formats.tiles import LINE, PANEL, whole_words
from fxcompress.kernels.cpu.activations import RUN, InputTile
from fxcompress.kernels.cpu.dot import Dot
from fxcompress.kernels.cpu.targets import Target
from fxcompress.kernels.cpu.vector import F32, I32, Code, Pointer, Value, Variable
from fxcompress.kernels.cpu.weights import PackedWeight

_INDEPENDENT_SUMS = 8
"""Accumulators that hide a multiply-add's latency: about 4 cycles on each of 2 units."""

_STREAM_DISTANCE = 8192
"""How far ahead a lone tile of one panel fetches, in bytes. A wider one fetches the next block."""

TILES_PER_FETCH = 4
"""With this many tiles or more, a block's tiles fetch the whole next block between them."""


def chains_for(cells: int) -> int:
    """Into how many sums each of a tile's results is split."""
    return min(4, ceil_div(_INDEPENDENT_SUMS, cells))


@dataclass
class Lookahead:
    """This tile's share of fetching the next block of weights, which hides memory latency behind arithmetic."""

    start: Pointer
    stride: Value


@dataclass
class TileProduct:
    """Leaves the float32 products in `results`, as [tokens][vectors * lanes]."""

    code: Code
    target: Target
    weight: PackedWeight
    panels: list[Value]
    """The first weight row of each panel."""
    inputs: InputTile
    tokens: int
    results: Pointer
    lookahead: Lookahead | None
    """None where this is the only tile, so that it streams the weights once."""
    dot: Dot
    first_sums: Pointer | None = None
    """Where the sums start, for each segment and row, if that does not depend on the token."""

    def __post_init__(self) -> None:
        self._lanes = self.target.lanes
        offsets = range(0, PANEL, self._lanes)
        self._codes = [codes + 4 * row for codes in map(self.weight.codes, self.panels) for row in offsets]
        self._grids = [functools.partial(each, row) for each in map(self.weight.grids, self.panels) for row in offsets]
        self._cells = list(itertools.product(range(self.tokens), range(len(self._codes))))
        self._chains = 1 if self.inputs.coding.integer and self.dot.is_quick else chains_for(len(self._cells))

    def emit(self) -> None:
        for panel in () if self.lookahead else self.panels:
            self.weight.prefetch_grids(panel)
        if self.inputs.coding.integer:
            self._integer_product()
        else:
            self._float_product()

    def _result(self, token: Value | int, vector: int) -> Pointer:
        return self.results + (token * len(self._codes) + vector) * self._lanes

    def _columns(self, start: Value, step: int) -> Any:
        """A loop over one segment."""
        if self.inputs.coding.segment == step:
            return nullcontext(start)
        return self.code.loop(start, self.weight.depth.min(start + self.inputs.coding.segment), step)

    def _words(self, column: Value) -> list[Callable[[int], Value]]:
        """For each vector, its words from a column on. A line's prefetches come with its first load."""
        first, per_panel = self.weight.line_offset(column), PANEL // self._lanes
        panels = len(self._codes) // per_panel

        def word_at(vector: int, line: int) -> Value:
            address = self._codes[vector] + first + line * LINE
            if self.lookahead is None and vector % per_panel == 0:
                ahead = _STREAM_DISTANCE if panels == 1 else self.weight.panel_bytes * panels
                (address + ahead).prefetch(level=1 if panels == 1 else 2)
            elif self.lookahead and vector == 0 and line * panels % TILES_PER_FETCH < panels:
                (self.lookahead.start + (first // LINE + line) * self.lookahead.stride).prefetch(level=2)
            return address.cast(I32).load(self._lanes)

        return [functools.partial(word_at, vector) for vector in range(len(self._codes))]

    def _integer_product(self) -> None:
        code, lanes, coding = self.code, self._lanes, self.weight.coding
        dot = self.dot
        sums = {cell: Variable(code.constant(0, F32, lanes)) for cell in self._cells}
        with code.loop(0, self.weight.depth, self.inputs.coding.segment) as start:
            # Each sum starts at -zero * sum(inputs), which leaves the inner loop with bare codes.
            zeros = [grid(start, lanes)[1] - dot.offset for grid in self._grids]
            totals = {}
            for token, vector in self._cells:
                has_sums = self.inputs.coding.has_sums
                initial = zeros[vector] * (self.inputs.negated_sum(token, start).load() if has_sums else 0)
                if self.first_sums:
                    initial = (
                        self.first_sums + (start // self.inputs.coding.segment * len(zeros) + vector) * lanes
                    ).load(lanes)
                for chain in range(self._chains):
                    totals[token, vector, chain] = Variable(code.constant(0, I32, lanes) if chain else initial)
            with self._columns(start, coding.chunk) as column:
                partials = {key: dot.start(total.value) for key, total in totals.items()}
                run = self.inputs.run(0, column)
                by_vector = (self.weight.quads(words, coding.chunk) for words in self._words(column))
                for step, quads in enumerate(zip(*by_vector, strict=True)):
                    weights = [dot.prepare(quad) for quad in quads]
                    for token in range(self.tokens):
                        inputs = (run + self.inputs.place(token, QUAD * step)).cast(I32).load().splat(lanes)
                        for vector, prepared in enumerate(weights):
                            key = token, vector, step % self._chains
                            partials[key] = dot.step(partials[key], prepared, inputs)
                for key, total in totals.items():
                    total.value = dot.finish(total.value, partials[key])
            scales = [grid(start, lanes)[0] for grid in self._grids]
            for token, vector in self._cells:
                products = self._joined(totals, token, vector).to(F32)
                if self.inputs.coding.grouped:
                    products *= self.inputs.scale(token, start).load()
                sums[token, vector].value = products.multiply_add(scales[vector], sums[token, vector].value)
        for cell in self._cells:
            self._result(*cell).store(sums[cell].value)

    def _joined(self, totals: dict[tuple[int, int, int], Variable], token: int, vector: int) -> Value:
        first, *rest = (totals[token, vector, chain].value for chain in range(self._chains))
        return sum(rest, first)

    def _float_product(self) -> None:
        code, lanes, width = self.code, self._lanes, QUAD * whole_words(self.weight.coding.bits)[0]
        keys = [(*cell, chain) for cell in self._cells for chain in range(self._chains)]
        totals = {key: Variable(code.constant(0, F32, lanes)) for key in keys}
        with code.loop(0, self.weight.depth, self.inputs.coding.segment) as start:
            grids = [grid(start, lanes) for grid in self._grids]
            with self._columns(start, width) as column:
                run = self.inputs.run(0, column & -RUN) + (column & (RUN - 1))
                by_vector = (self.weight.singles(words, width) for words in self._words(column))
                for step, codes in enumerate(zip(*by_vector, strict=True)):
                    weights = [self.weight.dequantized(each, *grid) for each, grid in zip(codes, grids, strict=True)]
                    for token in range(self.tokens):
                        inputs = (run + self.inputs.place(token, step)).load().splat(lanes)
                        for vector, values in enumerate(weights):
                            total = totals[token, vector, step % self._chains]
                            total.value = values.multiply_add(inputs, total.value)
        for cell in self._cells:
            self._result(*cell).store(self._joined(totals, *cell))
