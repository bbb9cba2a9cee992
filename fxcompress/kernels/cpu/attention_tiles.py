"""What the attention kernels share: a thread takes a tile of queries, and walks its live tiles of keys.

Scores are held with a key to a row, so a query is a lane: softmax needs no sums across lanes, and keys and values need
no transposing.
"""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fxcompress.formats.quantized import round_up
from fxcompress.kernels.cpu.attention_operands import STRIDES, Operand
from fxcompress.kernels.cpu.matrices import Matrix, multiply, transpose
from fxcompress.kernels.cpu.targets import Target
from fxcompress.kernels.cpu.vector import F32, I1, I32, I64, Code, Pointer, Value

SCALARS = (
    *("task_bytes", "items", "claim", "parts"),
    *("starts", "columns", "period", "first_row", "rows"),
    *("heads", "group", "queries", "keys", "offset", "lowest", "highest", "scale"),
)
LARGEST = torch.finfo(torch.float32).max


class AttentionVariant(NamedTuple):
    """Everything that is compiled into an attention kernel."""

    target: Target
    dtype: torch.dtype
    height: int
    width: int
    size: int
    value_size: int
    padding: torch.dtype | None
    bias: torch.dtype | None
    lone_rows: int = 1
    """For `OneQuery`: up to 4."""


class Tiles:
    """Making one generates its `code`. Threads claim items, and `emit` says what is done for one."""

    tensors: tuple[str, ...] = ("query", "key", "value", "padding", "bias", "out", "statistics")

    def __init__(self, variant: AttentionVariant) -> None:
        self.code = code = Code()
        self.variant, self.lanes = variant, variant.target.lanes
        self.given = given = code.arguments(self.argument_names())
        self.scale = given["scale"].to(I32).view(F32)
        self.size, self.value_size = (round_up(size, self.lanes) for size in (variant.size, variant.value_size))
        self.query, self.key, self.value, self.out = map(self.operand, ("query", "key", "value", "out"))
        self.vectors = range(0, variant.height, self.lanes)
        self.scratch_floats = 0
        with code.tasks() as task, self.items(task) as (scratch, item):
            self._scratch = code.pointer(scratch, F32)
            self.addends = self.matrix(1, variant.width)
            self.emit(item)

    def argument_names(self) -> list[str]:
        strides = (f"{name}.{each}" for name in self.tensors for each in STRIDES)
        return [*self.tensors, "counter", "scratch", *SCALARS, *strides]

    @contextmanager
    def items(self, task: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over a task's items, with the address of its scratch."""
        given = self.given
        with self.code.claims(self.code.pointer(given["counter"], I64), given["items"], given["claim"]) as item:
            yield given["scratch"] + task * given["task_bytes"], item

    def emit(self, item: Value) -> None:
        raise NotImplementedError

    def operand(self, name: str, mask_type: torch.dtype | None = None) -> Operand:
        return Operand(self.code, self.lanes, self.given, name, mask_type or self.variant.dtype, bool(mask_type))

    def floats(self, name: str, batch: Value, head: Value, row: Value | int) -> Pointer:
        """Where a row of a float32 tensor starts."""
        return self.code.pointer(self.given[name], F32) + self.operand(name).place(batch, head, row)

    def matrix(self, rows: int, columns: int) -> Matrix:
        start, self.scratch_floats = self.scratch_floats, self.scratch_floats + round_up(rows * columns, 16)
        return Matrix(self._scratch + start, rows, columns)

    def transposed(self, source: Matrix) -> Matrix:
        out = self.matrix(source.columns, source.rows)
        transpose(self.code, self.lanes, source, out)
        return out

    def multiply(self, out: Matrix, left: Matrix, right: Matrix, **options: Any) -> None:
        multiply(self.code, self.variant.target, out, left, right, **options)

    def filled(self, number: float) -> Value:
        return self.code.constant(number, F32, self.lanes)

    def start_row(self, batch: Value, head: Value, row: Value, height: int) -> Matrix:
        """Returns the scaled queries, in a matrix of this height."""
        given, queries = self.given, self.matrix(height, self.size)
        position = (given["first_row"] + row) * self.variant.height - given["offset"]
        self.batch, self.head, self.key_head, self.row = batch, head, head // given["group"], row
        self.first = position.max(0)
        self.count = (position + self.variant.height).min(given["queries"]) - self.first
        self.query.read(self.at_queries(self.query), self.count, self.variant.size, queries, self.scale)
        return queries

    def at_queries(self, operand: Operand) -> Value:
        return operand.place(self.batch, self.head, self.first)

    @contextmanager
    def key_tiles(self) -> Iterator[tuple[Value, Value]]:
        """A loop that gives the first key of each tile to visit, and of the one after it."""
        code, given = self.code, self.given
        bounds = code.pointer(given["starts"], I64) + self.head % given["period"] * given["rows"] + self.row
        last = (code.pointer(given["starts"], I64) + given["period"] * given["rows"]).load() - 1
        with code.loop(bounds.load(), (bounds + 1).load()) as entry:
            first, following = (
                (code.pointer(given["columns"], I32) + at).load().to(I64) * self.variant.width
                for at in (entry, last.min(entry + 1))
            )
            yield first, following

    @contextmanager
    def live_tiles(self) -> Iterator[None]:
        """Stages each tile's keys, values and addends, and skips one that is all padding."""
        variant, self.is_biased = self.variant, self.code.constant(bool(self.variant.bias), I1)
        with self.key_tiles() as (self.first_key, self._next_key):
            self.key_count = (self.given["keys"] - self.first_key).min(variant.width)
            self._stage_addends()
            with self.code.when(~self._all_addends_are(-math.inf)):
                self.keys, self.values = self._tile(self.key, variant.size), self._tile(self.value, variant.value_size)
                yield

    def _tile(self, operand: Operand, size: int) -> Matrix:
        room = self.matrix(self.variant.width, round_up(size, self.lanes))
        return operand.tile(operand.place(self.batch, self.key_head, self.first_key), self.key_count, size, room)

    def prefetch_key(self, row: Value) -> None:
        for operand, size in ((self.key, self.variant.size), (self.value, self.variant.value_size)):
            operand.prefetch(operand.place(self.batch, self.key_head, self._next_key + row), size)

    def prefetch(self, row: Value) -> None:
        """A row of each tile that is needed next. Softmax leaves the memory idle, so its loop calls this."""
        variant = self.variant
        self.prefetch_key(row)
        for operand, head, token, size in (
            (self.query, self.head, self.first + variant.height + row, variant.size),
            (self.out, self.head, self.first + row, variant.value_size),
        ):
            operand.prefetch(operand.place(self.batch, head, token), size)

    def _stage_addends(self) -> None:
        padding = self.operand("padding", self.variant.padding)
        is_whole = self.key_count.equals(self.variant.width)
        for applies, is_ragged in ((is_whole, False), (~is_whole, True)):  # a masked load of bytes is slow
            with self.code.when(applies):
                for start in range(0, self.variant.width, self.lanes):
                    place, count = (
                        padding.place(self.batch, self.head, 0) + self.first_key + start,
                        self.key_count - start,
                    )
                    addends = (
                        padding.load(place, self.lanes, count if is_ragged else None)
                        if self.variant.padding
                        else self.filled(0)
                    )
                    is_key = self.code.lane_numbers(self.lanes) < count.to(I32)
                    self.addends.at(0, start).store(is_key.where(addends, -math.inf))

    def _all_addends_are(self, number: float) -> Value:
        vectors = (self.addends.at(0, start).load(self.lanes) for start in range(0, self.variant.width, self.lanes))
        return functools.reduce(operator.and_, (vector.equals(number) for vector in vectors)).reduce("and")

    def bias_tile(self, height: int) -> Matrix | None:
        if not self.variant.bias:
            return None
        bias, out = self.operand("bias", self.variant.bias), self.matrix(height, self.variant.width)
        bias.read_strided(
            bias.place(self.batch, self.head, self.first, self.first_key), self.count, self.key_count, out
        )
        return out

    def mask(self, scores: Pointer, addends: Value, bias: Pointer | None, diagonals: Value) -> None:
        """One vector of scores. A hidden one is replaced and not added to, because it may be NaN."""
        is_hidden = (diagonals < self.given["lowest"].to(I32)) | (diagonals > self.given["highest"].to(I32))
        total = scores.load(self.lanes)
        for each in (addends, *([bias.load(self.lanes)] if bias else [])):
            is_hidden, total = is_hidden | each.equals(-math.inf), total + each
        scores.store(is_hidden.where(self.filled(-math.inf), total))

    def masked_scores(self, queries_by_lane: Matrix) -> Matrix:
        code, given, variant = self.code, self.given, self.variant
        scores, distance = self.matrix(variant.width, variant.height), self.first_key - self.first
        self.multiply(scores, self.keys, queries_by_lane)
        is_cut = (distance - variant.height < given["lowest"]) | (distance + variant.width > given["highest"])
        with code.when(is_cut | ~self._all_addends_are(0) | self.is_biased):
            by_query = self.bias_tile(variant.height)
            bias = by_query and self.transposed(by_query)
            with code.loop(0, variant.width) as key:
                for start in self.vectors:
                    diagonals = (distance + key - start).to(I32) - code.lane_numbers(self.lanes)
                    addends = self.addends.at(0, key).load().splat(self.lanes)
                    self.mask(scores.at(key, start), addends, bias.at(key, start) if bias else None, diagonals)
        return scores
