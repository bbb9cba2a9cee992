"""Generate the inner loops of a pruned linear op: one tile of tokens times one panel of rows.

Each route stages the tokens in its own way, and leaves float32 results as [tokens][16].
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from fxcompress.formats.quantized import LARGEST_GROUP, ceil_div
from fxcompress.formats.tiles import PANEL
from fxcompress.kernels.cpu.activations import RUN, InputCoding, InputTile, stage_token
from fxcompress.kernels.cpu.dot import Operands
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.matrices import Matrix, transpose
from fxcompress.kernels.cpu.products import chains_for
from fxcompress.kernels.cpu.pruned_weights import STEP, SparseWeight
from fxcompress.kernels.cpu.targets import Target
from fxcompress.kernels.cpu.vector import F32, I8, I32, I64, Code, Pointer, Value, Variable

_DECODED = 64
"""Slots that the spread route decodes at a time."""


@dataclass
class Route:
    code: Code
    target: Target
    weight: SparseWeight
    tokens: int
    width: Value
    """Of the input."""
    scratch: Pointer
    results: Matrix

    def stage(self, x: Floats, start_of: Callable[[Value], Value]) -> None:
        """`start_of` gives the first element of each token of the tile."""
        raise NotImplementedError

    def multiply(self, panel: Value) -> None:
        raise NotImplementedError

    def _vectors(self, panel: Value) -> list[Value]:
        return [panel + lane for lane in range(0, PANEL, self.target.lanes)]

    def _sum_floats(self, panel: Value, inputs_at: Callable[[Value], Callable[[int, int, int], Value]]) -> None:
        """With a lane for each row. For a step, `inputs_at` gives the inputs by slot, token and vector of rows."""
        code, lanes, rows = self.code, self.target.lanes, self._vectors(panel)
        cells = list(itertools.product(range(self.tokens), range(len(rows))))
        sums = {cell: [Variable(code.constant(0, F32, lanes)) for _ in range(chains_for(len(cells)))] for cell in cells}
        with code.loop(0, self.weight.slots, STEP) as slot:
            inputs = inputs_at(slot)
            for step, values in enumerate(zip(*(self.weight.values(row, slot, lanes) for row in rows), strict=True)):
                for (token, vector), chains in sums.items():
                    total = chains[step % len(chains)]
                    total.value = values[vector].multiply_add(inputs(step, token, vector), total.value)
        for (token, vector), (first, *rest) in sums.items():
            self.results.at(token, vector * lanes).store(sum((each.value for each in rest), first.value))


class FloatTiles(Route):
    """As the dense kernel, with the inputs of each step found through the index."""

    coding = InputCoding(integer=False, fp8=False, grouped=False, segment=1 << 40)

    @property
    def inputs(self) -> InputTile:
        return InputTile(self.scratch + self.weight.reach * 4, self.tokens, self.weight.reach, self.coding)

    def stage(self, x: Floats, start_of: Callable[[Value], Value]) -> None:
        with self.code.loop(0, self.tokens) as token:
            stage_token(self.code, x, start_of(token), self.width, self.inputs, token, self.scratch.cast(F32))

    def multiply(self, panel: Value) -> None:
        def inputs_at(slot: Value) -> Callable[[int, int, int], Value]:
            run = self.inputs.run(0, self.weight.tile_column(panel, slot))
            return lambda step, token, _: (run + (token * RUN + step)).load()

        self._sum_floats(panel, inputs_at)


class IntegerTiles(FloatTiles):
    coding = FloatTiles.coding._replace(integer=True)

    def multiply(self, panel: Value) -> None:
        code, lanes, rows, packed = self.code, self.target.lanes, self._vectors(panel), self.weight.packed
        assert packed
        dot, segment = self.target.dot(Operands(packed.coding.bits)), packed.coding.group or LARGEST_GROUP
        cells = list(itertools.product(range(self.tokens), range(len(rows))))
        chains, zero = min(2, chains_for(len(cells))), code.constant(0, I32, lanes)
        ones = dot.prepare(code.constant(dot.offset + 1, I8, 4 * lanes).view(I32))
        input_sums = code.stack(I32, ceil_div(4 * self.tokens, lanes) * lanes)
        self.results.clear(lanes)
        with code.loop(0, self.weight.slots, segment) as start:
            totals = {(*cell, chain): Variable(zero) for cell in cells for chain in range(chains)}
            # The zero point needs the sum of just those inputs that the panel reads. Each token takes 4 lanes of these.
            seen = {lane: Variable(zero) for lane in range(0, 4 * self.tokens, lanes)}
            with code.loop(start, self.weight.slots.min(start + segment), STEP) as slot:
                run = self.inputs.run(0, self.weight.tile_column(panel, slot)).cast(I32)
                partials = {key: dot.start(total.value) for key, total in totals.items()}
                quads = [packed.quads(self.weight.words(row, slot, lanes), STEP) for row in rows]
                for step, codes in enumerate(zip(*quads, strict=True)):
                    weights = [dot.prepare(each) for each in codes]
                    for token, vector in cells:
                        key, inputs = (token, vector, step % chains), (run + (4 * token + step)).load().splat(lanes)
                        partials[key] = dot.step(partials[key], weights[vector], inputs)
                for key, total in totals.items():
                    total.value = dot.finish(total.value, partials[key])
                for lane, total in seen.items():
                    total.value = dot.finish(
                        total.value, dot.step(dot.start(total.value), ones, (run + lane).load(lanes))
                    )
            for lane, total in seen.items():
                (input_sums + lane).store(total.value.folded(Value.__add__, 4))
            grids = [packed.grid(row, start, lanes) for row in rows]
            for token, vector in cells:
                (scale, zeros), result = grids[vector], self.results.at(token, vector * lanes)
                products = (zeros - dot.offset) * -1 * (input_sums + 4 * token).load()
                products = sum((totals[token, vector, chain].value for chain in range(chains)), products)
                scale = scale * self.inputs.scale(token, code.index(0)).load()
                result.store(products.to(F32).multiply_add(scale, result.load(lanes)))


class Lookup(Route):
    """For few tokens: each lane is a row, and looks up its own input."""

    def _row(self, token: Value | int) -> Pointer:
        return self.scratch.cast(F32) + self.weight.reach * token

    def stage(self, x: Floats, start_of: Callable[[Value], Value]) -> None:
        with self.code.loop(0, self.tokens) as token, self.code.loop(0, self.weight.reach, RUN) as column:
            (self._row(token) + column).store(x.load(start_of(token) + column, RUN, self.width - column))

    def multiply(self, panel: Value) -> None:
        code, weight, lanes, rows = self.code, self.weight, self.target.lanes, self._vectors(panel)

        def from_window(slot: Value) -> Callable[[int, int, int], Value]:
            starts, offsets = weight.window_starts(slot), [list(weight.offsets(row, slot, lanes)) for row in rows]
            return lambda step, token, vector: (
                (self._row(token) + starts[step]).load(lanes).permuted(offsets[vector][step])
            )

        def from_anywhere(slot: Value) -> Callable[[int, int, int], Value]:
            starts, bits = weight.window_starts(slot), weight.coding.bits
            words = [list(weight.index_words(row, slot)) for row in rows]

            def inputs(step: int, token: int, vector: int) -> Value:
                line, shift = divmod(step * bits, 32)
                offsets = (((words[vector][line] + lane).load() >> shift) & ((1 << bits) - 1) for lane in range(lanes))
                row = self._row(token) + starts[step]
                return code.vector([(row + offset.to(I64, signed=False)).load() for offset in offsets])

            return inputs

        self._sum_floats(
            panel, from_window if weight.coding.window and weight.coding.window[1] <= lanes else from_anywhere
        )


class Spread(Route):
    """For many tokens: each lane is a token, so a weight multiplies whole vectors of one column of the input."""

    def stage(self, x: Floats, start_of: Callable[[Value], Value]) -> None:
        code = self.code
        with code.loop(0, self.weight.reach, PANEL) as column:
            with code.loop(0, self.tokens) as token:
                self.results.at(token).store(x.load(start_of(token) + column, PANEL, self.width - column))
            by_column = Matrix(self.scratch.cast(F32) + column * self.tokens, PANEL, self.tokens)
            transpose(code, self.target.lanes, self.results, by_column)

    def multiply(self, panel: Value) -> None:
        code, lanes = self.code, self.target.lanes
        values, places = (Matrix(code.stack(kind, _DECODED * PANEL), _DECODED, PANEL) for kind in (F32, I32))
        sums = Matrix(code.stack(F32, PANEL * self.tokens), PANEL, self.tokens)
        sums.clear(lanes)
        vectors = range(0, self.tokens, lanes)
        height = min(PANEL, (16 if lanes == 16 else 8) // len(vectors))
        with code.loop(0, self.weight.slots, _DECODED) as start:
            count = (self.weight.slots - start).min(_DECODED)
            with code.loop(0, count, STEP) as done:
                self._decode(
                    panel, start + done, Matrix(values.at(done), STEP, PANEL), Matrix(places.at(done), STEP, PANEL)
                )
            with code.loop(0, PANEL, height) as top:
                totals = {
                    (row, at): Variable(sums.at(top + row, at).load(lanes)) for row in range(height) for at in vectors
                }
                with code.loop(0, count) as slot:
                    for row in range(height):
                        value = (values.at(slot, top) + row).load()
                        inputs = (self.scratch + (places.at(slot, top) + row).load().to(I64, signed=False)).cast(F32)
                        for at in vectors:
                            totals[row, at].value = (inputs + at).load(lanes).multiply_add(value, totals[row, at].value)
                for (row, at), total in totals.items():
                    sums.at(top + row, at).store(total.value)
        transpose(code, lanes, sums, self.results)

    def _decode(self, panel: Value, slot: Value, values: Matrix, places: Matrix) -> None:
        lanes = self.target.lanes
        for vector, row in enumerate(self._vectors(panel)):
            for step, (value, column) in enumerate(self.weight.entries(row, slot, lanes)):
                values.at(step, vector * lanes).store(value)
                places.at(step, vector * lanes).store(column * (4 * self.tokens))
