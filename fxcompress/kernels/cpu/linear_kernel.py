"""Generate the linear kernel: the loops over tasks, blocks and tiles, and the epilogue.

A task owns a range of tokens and a range of weight rows. It stages a cache-sized batch of its tokens in private
scratch, then walks its weights once for that batch. Tasks share nothing, so they never wait for each other.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fxcompress.formats.headroom import HEADROOM
from fxcompress.formats.tiles import LINE, PANEL
from fxcompress.kernels.cpu.activations import RUN, InputCoding, InputTile, stage_token
from fxcompress.kernels.cpu.dot import Operands
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.products import TILES_PER_FETCH, Lookahead, TileProduct
from fxcompress.kernels.cpu.targets import Target, Tile
from fxcompress.kernels.cpu.vector import F32, I8, Code, Pointer, Value, Variable
from fxcompress.kernels.cpu.weights import WEIGHT_ARGUMENTS, PackedWeight, WeightCoding

_MOST_STREAMED_TOKENS = 4

POINTERS = ("x", "weight", "bias", "out", "scratch")


class Schedule(NamedTuple):
    """How one call is cut into tasks."""

    tokens: int
    token_parts: int
    row_parts: int
    batch_tokens: int
    token_bytes: int
    task_bytes: int


LINEAR_ARGUMENTS = (*POINTERS, *Schedule._fields, *WEIGHT_ARGUMENTS, "peak")


class LinearVariant(NamedTuple):
    """Everything that is compiled into a linear kernel."""

    target: Target
    weight: WeightCoding
    inputs: InputCoding
    dtype: torch.dtype
    lone_tile: int | None
    """The number of tokens, where they all fit one tile. None takes any number."""

    @property
    def operands(self) -> Operands:
        return Operands(self.weight.bits, self.inputs.limit, has_small_pairs=self.inputs.is_unsigned)

    @property
    def looks_for_headroom(self) -> bool:
        is_arithmetic_bound = self.inputs.integer and self.weight.symmetric and not self.lone_tile
        return is_arithmetic_bound and not self.inputs.is_unsigned and self.target.gains_from_headroom(self.operands)

    @property
    def tile(self) -> Tile:
        tile = self.target.integer_tile if self.inputs.integer else self.target.float_tile
        # With few tokens, memory is the limit, and one panel at a time reads it as a single stream.
        streams = self.lone_tile is not None and self.lone_tile <= _MOST_STREAMED_TOKENS
        return tile._replace(vectors=PANEL // self.target.lanes) if streams else tile

    def for_staging(self) -> "LinearVariant":
        """Without what only the product needs, so that more layers share a kernel."""
        return self._replace(dtype=torch.float32, lone_tile=None)


def generate_linear(variant: LinearVariant) -> Code:
    code = Code()
    arguments = code.arguments(LINEAR_ARGUMENTS)
    with code.tasks() as task:
        LinearTask(code, variant, arguments, task).emit()
    return code


def share_of(total: Value, unit: int, part: Value, parts: Value) -> tuple[Value, Value]:
    """The bounds of one of `parts` near-equal shares of `total`, cut at multiples of `unit`."""
    units = (total + (unit - 1)) // unit
    return units * part // parts * unit, total.min(units * (part + 1) // parts * unit)


class Products:
    """Multiplies the tokens at `staged` by a range of weight rows."""

    staged: Pointer
    first_sums: Pointer | None = None

    def __init__(self, code: Code, variant: LinearVariant, arguments: Mapping[str, Value]) -> None:
        self.code, self.variant, self.arguments = code, variant, arguments
        self.weight = PackedWeight(code, variant.weight, arguments)
        self.bias, self.out = (Floats(code, arguments[name], variant.dtype) for name in ("bias", "out"))
        self.height, self.lanes = variant.tile.tokens, variant.target.lanes
        self.block_rows = variant.tile.vectors * self.lanes
        self.results = code.stack(F32, (self.height + 1) * self.block_rows)

    def prefetch_results(self, token: Value, row: Value) -> None:
        self.out.prefetch(token * self.weight.rows + row, level=2)

    def finish(self, token: Value, row: Value, values: Value, count: Value | None) -> None:
        self.out.store(token * self.weight.rows + row, values, count)

    def start_block(self, panels: list[Value]) -> None:
        """Before the tiles that read these panels."""

    def multiply_tile(
        self, panels: list[Value], inputs: InputTile, height: int, lookahead: Lookahead | None, has_headroom: bool
    ) -> None:
        target = self.variant.target
        dot = target.dot(self.variant.operands._replace(has_headroom=has_headroom))
        TileProduct(
            self.code, target, self.weight, panels, inputs, height, self.results, lookahead, dot, self.first_sums
        ).emit()

    def multiply(self, first_token: Value, count: Value, first_row: Value, end_row: Value, signs: Value) -> None:
        """`signs` is negative if a staged code is."""
        looks = self.variant.looks_for_headroom
        self._has_headroom = (signs >= 0) & self.weight.headroom.load().equals(HEADROOM) if looks else None
        with self.code.loop(first_row & -PANEL, end_row, self.block_rows) as block:
            self._block(block, first_token, count, (first_row.max(block), end_row.min(block + self.block_rows)))

    def _inputs(self, offset: Value, tokens: Value | int) -> InputTile:
        start = self.staged + offset * self.arguments["token_bytes"]
        return InputTile(start, tokens, self.weight.depth, self.variant.inputs)

    def _cases(self, tokens: Value) -> Iterator[tuple[int, bool, Value]]:
        """The tiles that are generated: a height, whether it uses headroom, and when it runs."""
        for height in [self.variant.lone_tile] if self.variant.lone_tile else range(1, self.height + 1):
            if self._has_headroom:
                yield height, True, tokens.equals(height) & self._has_headroom
            yield (
                height,
                False,
                tokens.equals(height) & ~self._has_headroom if self._has_headroom else tokens.equals(height),
            )

    def _block(self, block: Value, batch: Value, count: Value, wanted: tuple[Value, Value]) -> None:
        code, weight, lone_tile = self.code, self.weight, self.variant.lone_tile
        # A ragged last block repeats the last panel, and the epilogue drops those results.
        panels = [(block + row).min((weight.rows - 1) & -PANEL) for row in range(0, self.block_rows, PANEL)]
        self.start_block(panels)
        tiles = ((count + (self.height - 1)) // self.height).max(TILES_PER_FETCH)
        stride = code.index(LINE * len(panels)) // tiles
        share = weight.panel_bytes // LINE * stride
        with code.loop(0, count, self.height) as offset:
            tokens = (count - offset).min(self.height)
            with code.loop(0, tokens) as token:
                for row in range(0, self.block_rows, PANEL):
                    self.prefetch_results(batch + offset + token, block + row)
            next_block = weight.codes(block + self.block_rows)
            lookahead = None if lone_tile else Lookahead(next_block + offset // self.height * share, stride)
            for height, has_headroom, applies in self._cases(tokens):
                with code.when(applies):
                    self.multiply_tile(panels, self._inputs(offset, height), height, lookahead, has_headroom)
            self._epilogue(self._inputs(offset, tokens), tokens, batch + offset, block, *wanted)

    def _epilogue(
        self, inputs: InputTile, tokens: Value, first_token: Value, block: Value, first_row: Value, end_row: Value
    ) -> None:
        code, lanes, weight = self.code, self.block_rows, self.weight
        addend: Pointer = code.stack(F32, lanes)

        def finish(offset: Value, count: Value | None) -> None:
            row, is_balanced = first_row + offset, weight.coding.balanced
            addend.store(weight.shift.load(row, lanes, count) if is_balanced else code.constant(0, F32, lanes))
            with code.when(self.arguments["bias"] > 0):
                addend.store(addend.load(lanes) + self.bias.load(row, lanes, count))
            with code.loop(0, tokens) as token:
                values = (self.results + token * self.block_rows + (row - block)).load(lanes)
                if inputs.coding.integer and not inputs.coding.grouped:
                    values *= inputs.scale(token, code.index(0)).load()
                self.finish(first_token + token, row, values + addend.load(lanes), count)

        code.for_vectors(end_row - first_row, lanes, finish)


class LinearTask(Products):
    def __init__(self, code: Code, variant: LinearVariant, arguments: Mapping[str, Value], task: Value) -> None:
        super().__init__(code, variant, arguments)
        self.task, self.x = task, Floats(code, arguments["x"], variant.dtype)
        scratch = code.pointer(arguments["scratch"], I8) + task * arguments["task_bytes"]
        self.row, self.staged = scratch.cast(F32), scratch + (self.weight.depth + RUN) * 4

    @contextmanager
    def row_ranges(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the rows that have the same inputs: the first, and how many."""
        yield self.code.index(0), self.weight.rows

    def source(self, token: Value) -> tuple[Floats, Value]:
        """Where a token's inputs start."""
        return self.x, token * self.weight.columns

    def emit(self) -> None:
        code, arguments, row_parts = self.code, self.arguments, self.arguments["row_parts"]
        first_token, end_token = share_of(arguments["tokens"], 1, self.task // row_parts, arguments["token_parts"])
        with code.loop(first_token, end_token, arguments["batch_tokens"]) as batch, self.row_ranges() as (base, rows):
            first_row, end_row = (
                base + each for each in share_of(rows, self.block_rows, self.task % row_parts, row_parts)
            )
            count, signs = arguments["batch_tokens"].min(end_token - batch), Variable(code.constant(0, I8, RUN))
            with code.loop(0, count, self.height) as offset:
                tokens = (count - offset).min(self.height)
                with code.loop(0, tokens) as token:
                    source, tile = self.source(batch + offset + token), self._inputs(offset, tokens)
                    peak, tile.signs = arguments["peak"].as_float(), signs if self.variant.looks_for_headroom else None
                    stage_token(code, *source, self.weight.columns, tile, token, self.row, self.weight, peak)
            self.multiply(batch, count, first_row, end_row, signs.value.reduce("smin"))
