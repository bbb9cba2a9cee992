"""Generate the product of narrow, grouped weights for processors that sum in 16 bits, as AVX2 does.

There, unpacking codes and allowing for each group's zero take a fifth of the time. So a panel is unpacked once for all
the tiles of a task, with its zeros taken off. Inputs are then the unsigned operand, 128 above their codes.
"""

import functools
import operator

from fxcompress.formats.bit_fields import CHUNK, QUAD
from fxcompress.formats.tiles import LINE, PANEL
from fxcompress.kernels.cpu.activations import InputTile
from fxcompress.kernels.cpu.dot import Dot
from fxcompress.kernels.cpu.products import Lookahead
from fxcompress.kernels.cpu.vector import F32, I8, I16, I32, Code, Pointer, Value, Variable
from fxcompress.kernels.cpu.weights import PackedWeight

_STEPS = CHUNK // QUAD
_FIRST_SUMS, _SCALES, _LINES = _STEPS, _STEPS + 1, _STEPS + 2
"""A chunk has a line for each step, then these."""


def unpacked_bytes(depth: int) -> int:
    return depth // CHUNK * _LINES * LINE


class UnpackedPanel:
    def __init__(self, code: Code, weight: PackedWeight, dot: Dot, lanes: int, room: Pointer) -> None:
        self._code, self._weight, self._dot, self._lanes, self._room = code, weight, dot, lanes, room.cast(I32)
        self._rows = range(0, PANEL, lanes)

    def _line(self, column: Value, line: int, row: int) -> Pointer:
        return self._room + column * (_LINES * PANEL // CHUNK) + (line * PANEL + row)

    def fill(self, panel: Value) -> None:
        code, weight, lanes = self._code, self._weight, self._lanes
        codes, grid = weight.codes(panel), weight.grids(panel)
        with code.loop(0, weight.depth, CHUNK) as column:
            for row in self._rows:
                (scale, zero), words = grid(row, column, lanes), (codes + weight.line_offset(column)).cast(I32) + row
                quads = weight.quads(lambda line, words=words: (words + line * PANEL).load(lanes), CHUNK)  # type: ignore[misc]
                signed = [quad.view(I8) - (zero * 0x01010101).view(I8) for quad in quads]
                for step, values in enumerate(signed):
                    self._line(column, step, row).store(values)
                # The sums start below zero by what the 128s will add. They may wrap on the way, but end in range.
                negated, start = functools.reduce(operator.add, signed) * -1, code.constant(0, I16, 2 * lanes)
                self._line(column, _FIRST_SUMS, row).store(
                    self._dot.step(start, (code.constant(-128, I8, 4 * lanes),), negated)
                )
                self._line(column, _SCALES, row).store(scale)

    def multiply(self, inputs: InputTile, tokens: int, results: Pointer, lookahead: Lookahead) -> None:
        code, dot, lanes = self._code, self._dot, self._lanes
        cells = [(token, row) for token in range(tokens) for row in self._rows]
        sums = {cell: Variable(code.constant(0, F32, lanes)) for cell in cells}
        with code.loop(0, self._weight.depth, CHUNK) as column:
            (lookahead.start + self._weight.line_offset(column) // LINE * lookahead.stride).prefetch(level=2)
            starts = {row: self._line(column, _FIRST_SUMS, row).load(lanes).view(I16) for row in self._rows}
            partials, run = {cell: starts[cell[1]] for cell in cells}, inputs.run(0, column)
            for step in range(_STEPS):
                weights = {row: self._line(column, step, row).load(lanes) for row in self._rows}
                for token in range(tokens):
                    quad = (run + inputs.place(token, QUAD * step)).cast(I32).load().splat(lanes)
                    for row, values in weights.items():
                        partials[token, row] = dot.step(partials[token, row], (quad,), values)
            for token, row in cells:
                products = dot.finish(code.constant(0, I32, lanes), partials[token, row]).to(F32)
                if inputs.coding.grouped:
                    products *= inputs.scale(token, column).load()
                scale = self._line(column, _SCALES, row).cast(F32).load(lanes)
                sums[token, row].value = products.multiply_add(scale, sums[token, row].value)
        for token, row in cells:
            (results + (token * PANEL + row)).store(sums[token, row].value)
