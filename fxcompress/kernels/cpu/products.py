"""Generate the inner loops of a linear op: one tile of tokens times one block of weight rows."""

import itertools
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from fxcompress.formats.quantized import ceil_div
from fxcompress.formats.tiles import LINE, PANEL
from fxcompress.kernels.cpu.activations import RUN, InputTile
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
    rows: list[Value]
    """The first weight row of each vector."""
    inputs: InputTile
    tokens: int
    results: Pointer
    lookahead: Lookahead | None
    """None where this is the only tile, so that it streams the weights once."""

    def __post_init__(self) -> None:
        self._lanes, self._per_word = self.target.lanes, 32 // self.weight.coding.bits
        self._cells = list(itertools.product(range(self.tokens), range(len(self.rows))))
        self._chains = chains_for(len(self._cells))
        self._codes = [self.weight.codes(row) for row in self.rows]

    def emit(self) -> None:
        if self.inputs.coding.integer:
            self._integer_product()
        else:
            self._float_product()

    def _result(self, token: int, vector: int) -> Pointer:
        return self.results + (token * len(self.rows) + vector) * self._lanes

    def _lines(self, start: Value, step: int) -> Any:
        """A loop over one segment's lines of codes."""
        if self.inputs.coding.segment == step * self._per_word:
            return nullcontext(start // self._per_word)
        end = self.weight.depth.min(start + self.inputs.coding.segment)
        return self.code.loop(start // self._per_word, end // self._per_word, step)

    def _words(self, first: Value, line: int) -> list[Value]:
        """One line of each vector's codes, with the prefetches that are due there."""
        addresses = [codes + first * LINE + line * LINE for codes in self._codes]
        panels = addresses[:: PANEL // self._lanes]
        if self.lookahead is None and len(panels) == 1:
            (panels[0] + _STREAM_DISTANCE).prefetch(level=1)
        elif self.lookahead is None:
            for address in panels:
                (address + self.weight.panel_bytes * len(panels)).prefetch(level=2)
        elif line * len(panels) % TILES_PER_FETCH < len(panels):
            (self.lookahead.start + (first + line) * self.lookahead.stride).prefetch(level=2)
        return [address.cast(I32).load(self._lanes) for address in addresses]

    def _integer_product(self) -> None:
        code, lanes, coding = self.code, self._lanes, self.weight.coding
        dot, lines = self.target.dot(coding.bits), coding.chunk // self._per_word
        sums = {cell: Variable(code.constant(0, F32, lanes)) for cell in self._cells}
        with code.loop(0, self.weight.depth, self.inputs.coding.segment) as start:
            # Each sum starts at -zero * sum(inputs), which leaves the inner loop with bare codes.
            zeros = [self.weight.grid(row, start, lanes)[1] - dot.offset for row in self.rows]
            totals = {}
            for token, vector in self._cells:
                negated_sum = self.inputs.negated_sum(token, start).load()
                initial = negated_sum * zeros[vector]
                for chain in range(self._chains):
                    totals[token, vector, chain] = Variable(code.constant(0, I32, lanes) if chain else initial)
            with self._lines(start, lines) as first:
                partials = {key: dot.start(total.value) for key, total in totals.items()}
                run = self.inputs.run(0, first * self._per_word)
                step = 0
                for line in range(lines):
                    for quads in zip(*map(self.weight.quads, self._words(first, line)), strict=True):
                        weights = [dot.prepare(quad) for quad in quads]
                        for token in range(self.tokens):
                            at = run + ((4 * step // RUN * self.tokens + token) * RUN + 4 * step % RUN)
                            inputs = at.cast(I32).load().splat(lanes)
                            for vector, prepared in enumerate(weights):
                                key = token, vector, step % self._chains
                                partials[key] = dot.step(partials[key], prepared, inputs)
                        step += 1
                for key, total in totals.items():
                    total.value = dot.finish(total.value, partials[key])
            scales = [self.weight.grid(row, start, lanes)[0] for row in self.rows]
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
        code, lanes = self.code, self._lanes
        keys = [(*cell, chain) for cell in self._cells for chain in range(self._chains)]
        totals = {key: Variable(code.constant(0, F32, lanes)) for key in keys}
        with code.loop(0, self.weight.depth, self.inputs.coding.segment) as start:
            grids = [self.weight.grid(row, start, lanes) for row in self.rows]
            with self._lines(start, 1) as first:
                words, column = self._words(first, 0), first * self._per_word
                run = self.inputs.run(0, column & -RUN) + (column & (RUN - 1))
                for step, codes in enumerate(zip(*map(self.weight.singles, words), strict=True)):
                    weights = [self.weight.dequantized(each, *grid) for each, grid in zip(codes, grids, strict=True)]
                    for token in range(self.tokens):
                        inputs = (run + (token * RUN + step)).load().splat(lanes)
                        for vector, values in enumerate(weights):
                            total = totals[token, vector, step % self._chains]
                            total.value = values.multiply_add(inputs, total.value)
        for cell in self._cells:
            self._result(*cell).store(self._joined(totals, *cell))
