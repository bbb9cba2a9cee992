"""Generate the attention kernels, forward and backward.

A thread takes a tile of queries and walks its live tiles of keys. Scores are held with a key to a row, so a query is a
lane: softmax needs no sums across lanes, and keys and values need no transposing.
"""

import functools
import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fxcompress.formats.quantized import round_up
from fxcompress.kernels.cpu.attention_operands import FIELDS, Operand
from fxcompress.kernels.cpu.matrices import Matrix, exponential, multiply, transpose
from fxcompress.kernels.cpu.targets import Target
from fxcompress.kernels.cpu.vector import F32, I32, I64, Code, Value, Variable

SCALARS = ("counter", "scratch", "task_bytes", "items", "claim", "starts", "columns", "period", "first_row", "rows")
SCALARS += ("heads", "group", "queries", "keys", "offset", "lowest", "highest", "scale", "parts")
TENSORS = ("query", "key", "value", "padding", "bias", "out", "statistics")
GRADIENTS = ("out_gradient", "query_gradient", "key_gradient", "value_gradient")

_LARGEST = torch.finfo(torch.float32).max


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


class _Tiles:
    """What both directions share: the operands, scratch memory, and a tile's masked scores."""

    tensors = TENSORS

    def __init__(self, variant: AttentionVariant) -> None:
        self.code = code = Code()
        self.variant, self.lanes = variant, variant.target.lanes
        names = [*SCALARS, *(f"{tensor}.{field}" for tensor in self.tensors for field in FIELDS)]
        self.given = code.arguments(names)
        self.scale = self.given["scale"].to(I32).view(F32)
        self.size, self.value_size = (round_up(size, self.lanes) for size in (variant.size, variant.value_size))
        self.query, self.key, self.value, self.out = (self.operand(name) for name in ("query", "key", "value", "out"))
        self.scratch_floats = 0
        with code.tasks() as task:
            self._scratch = code.pointer(self.given["scratch"] + task * self.given["task_bytes"], F32)
            self.queries, self.queries_by_lane = self.pair(variant.height, self.size)
            self.keys, self.values = (self.matrix(variant.width, size) for size in (self.size, self.value_size))
            self.scores, self._addends = self.matrix(variant.width, variant.height), self.matrix(1, variant.width)
            with code.claims(
                code.pointer(self.given["counter"], I64), self.given["items"], self.given["claim"]
            ) as item:
                self.emit(item)

    def emit(self, item: Value) -> None:
        raise NotImplementedError

    def operand(self, name: str, mask_type: torch.dtype | None = None) -> Operand:
        return Operand(self.code, self.lanes, self.given, name, mask_type or self.variant.dtype, bool(mask_type))

    def floats(self, name: str, batch: Value, head: Value, row: Value | int) -> "Matrix":
        """Where a row of a float32 tensor starts."""
        place = self.operand(name).place(batch, head, row)
        return Matrix(self.code.pointer(self.given[f"{name}.address"], F32) + place, 1, 0)

    def matrix(self, rows: int, columns: int) -> Matrix:
        start, self.scratch_floats = self.scratch_floats, self.scratch_floats + round_up(rows * columns, 16)
        return Matrix(self._scratch + start, rows, columns)

    def pair(self, rows: int, columns: int) -> tuple[Matrix, Matrix]:
        """A matrix, and room for its transpose."""
        return self.matrix(rows, columns), self.matrix(columns, rows)

    def multiply(self, out: Matrix, left: Matrix, right: Matrix, **options: object) -> None:
        multiply(self.code, self.variant.target, out, left, right, **options)  # type: ignore[arg-type]

    def filled(self, number: float) -> Value:
        return self.code.constant(number, F32, self.lanes)

    @property
    def vectors(self) -> range:
        return range(0, self.variant.height, self.lanes)

    def start_row(self, batch: Value, head: Value, row: Value) -> None:
        given, height = self.given, self.variant.height
        position = (given["first_row"] + row) * height - given["offset"]
        self.batch, self.head, self.key_head, self.row = batch, head, head // given["group"], row
        self.first = position.max(0)
        self.count = (position + height).min(given["queries"]) - self.first
        self.query.read(self.at_queries(self.query), self.count, self.variant.size, self.queries, self.scale)
        transpose(self.code, self.lanes, self.queries, self.queries_by_lane)

    def at_queries(self, operand: Operand) -> Value:
        return operand.place(self.batch, self.head, self.first)

    @contextmanager
    def live_tiles(self) -> Iterator[Value]:
        """Yields a tile's first key, with its keys, values and masked scores in scratch."""
        code, given, variant = self.code, self.given, self.variant
        bounds = code.pointer(given["starts"], I64) + self.head % given["period"] * given["rows"] + self.row
        with code.loop(bounds.load(), (bounds + 1).load()) as entry:
            first = (code.pointer(given["columns"], I32) + entry).load().to(I64) * variant.width
            count = (given["keys"] - first).min(variant.width)
            is_plain, is_hidden = self._stage_addends(first, count)
            with code.when(is_hidden ^ True):
                self.key.read(self.key.place(self.batch, self.key_head, first), count, variant.size, self.keys)
                self.value.read(
                    self.value.place(self.batch, self.key_head, first), count, variant.value_size, self.values
                )
                self.multiply(self.scores, self.keys, self.queries_by_lane)
                self._mask(first, count, is_plain)
                yield first

    def _stage_addends(self, first: Value, count: Value) -> tuple[Value, Value]:
        """What is added to each key's scores, whether all of that is zero, and whether all keys are hidden."""
        code, lanes, padding = self.code, self.lanes, self.variant.padding
        vectors = []
        for start in range(0, self.variant.width, lanes):
            addends = self.filled(0)
            if padding:
                operand = self.operand("padding", padding)
                addends = operand.load(operand.place(self.batch, self.head, 0) + first + start, lanes, count - start)
            vectors.append((code.lane_numbers(lanes) < (count - start).to(I32)).where(addends, -math.inf))
            self._addends.at(0, start).store(vectors[-1])
        is_plain, is_hidden = (
            functools.reduce(operator.and_, (vector.equals(number) for vector in vectors)).reduce("and")
            for number in (0, -math.inf)
        )
        return is_plain, is_hidden

    def _mask(self, first: Value, count: Value, is_plain: Value) -> None:
        code, given, variant, lanes = self.code, self.given, self.variant, self.lanes
        distance = first - self.first
        is_cut = (distance - variant.height < given["lowest"]) | (distance + variant.width > given["highest"])
        if variant.bias:
            bias, (rows, by_lane) = self.operand("bias", variant.bias), self.pair(variant.height, variant.width)
            bias.read_strided(bias.place(self.batch, self.head, self.first, first), self.count, count, rows)
            transpose(code, lanes, rows, by_lane)
        with code.when(is_cut | (is_plain ^ True) | bool(variant.bias)), code.loop(0, variant.width) as key:
            own = self._addends.at(0, key).load().splat(lanes)
            for start in self.vectors:
                diagonals = (distance + key - start).to(I32) - code.lane_numbers(lanes)
                addends = own + by_lane.at(key, start).load(lanes) if variant.bias else own
                is_hidden = own.equals(-math.inf) | addends.equals(-math.inf)
                is_hidden |= (diagonals < given["lowest"].to(I32)) | (diagonals > given["highest"].to(I32))
                scores = self.scores.at(key, start)
                scores.store(is_hidden.where(self.filled(-math.inf), scores.load(lanes) + addends))


class Forward(_Tiles):
    def emit(self, item: Value) -> None:
        given, variant, lanes = self.given, self.variant, self.lanes
        line = item // given["rows"]
        self.start_row(line // given["heads"], line % given["heads"], item % given["rows"])
        sums, factors = self.matrix(variant.height, self.value_size), self.matrix(1, variant.height)
        sums.clear(lanes)
        # A finite first peak keeps a row with no visible key free of NaN.
        peaks, totals = ([Variable(self.filled(number)) for _ in self.vectors] for number in (-_LARGEST, 0))
        with self.live_tiles():
            self._exponentiate(peaks, totals, factors)
            self.multiply(sums, self.scores, self.values, transposed=True, add=True, row_factors=factors.start)
        for start, peak, total in zip(self.vectors, peaks, totals, strict=True):
            inverse = total.value.equals(0).where(self.filled(0), self.filled(1) / total.value)
            factors.at(0, start).store(inverse)
            for row, values in enumerate((peak.value, inverse)):
                statistics = self.floats("statistics", self.batch, self.head, row)
                statistics.at(0, self.first + start).store(values, self.count - start)
        self.out.write(
            self.at_queries(self.out), self.count, variant.value_size, sums, lambda row: factors.at(0, row).load()
        )

    def _exponentiate(self, peaks: list[Variable], totals: list[Variable], factors: Matrix) -> None:
        """Turn scores into weights below the new peaks. `factors` get what brings earlier sums to those peaks."""
        code, lanes, old_peaks = self.code, self.lanes, [peak.value for peak in peaks]
        with code.loop(0, self.variant.width, 4) as key:
            for start, peak in zip(self.vectors, peaks, strict=True):
                a, b, c, d = (self.scores.at(key + step, start).load(lanes) for step in range(4))
                peak.value = a.max(b).max(c.max(d)).max(peak.value)
        for start, old, peak, total in zip(self.vectors, old_peaks, peaks, totals, strict=True):
            factor = exponential(old - peak.value)
            factors.at(0, start).store(factor)
            total.value *= factor
        with code.loop(0, self.variant.width) as key:
            for start, peak, total in zip(self.vectors, peaks, totals, strict=True):
                weights = exponential(self.scores.at(key, start).load(lanes) - peak.value)
                self.scores.at(key, start).store(weights)
                total.value += weights


class Backward(_Tiles):
    """An item is one of `parts` shares of the queries that read one key head. It has its own sums for that head."""

    tensors = (*TENSORS, *GRADIENTS)

    def emit(self, item: Value) -> None:
        code, given = self.code, self.given
        key_heads, parts = given["heads"] // given["group"], given["parts"]
        line, part = item // parts, item % parts
        batch, first_head = line // key_heads, line % key_heads * given["group"]
        with code.loop(first_head, first_head + given["group"]) as head, code.loop(part, given["rows"], parts) as row:
            self.start_row(batch, head, row)
            self._row(line, part)

    def _row(self, line: Value, part: Value) -> None:
        code, variant, lanes = self.code, self.variant, self.lanes
        gradients, gradients_by_lane = self._by_lane(self.operand("out_gradient"))
        means = self._column_products(gradients_by_lane, self._by_lane(self.out)[1])
        peaks, inverses = self._statistics(0, _LARGEST), self._statistics(1, 0)
        sums, slopes = self.matrix(variant.height, self.size), self.matrix(variant.width, variant.height)
        sums.clear(lanes)
        with self.live_tiles() as first:
            self.multiply(slopes, self.values, gradients_by_lane)
            with code.loop(0, variant.width) as key:
                for start, peak, inverse, mean in zip(self.vectors, peaks, inverses, means, strict=True):
                    weights = exponential(self.scores.at(key, start).load(lanes) - peak) * inverse
                    self.scores.at(key, start).store(weights)
                    slopes.at(key, start).store(weights * (slopes.at(key, start).load(lanes) - mean))
            for name, left, right in (("value", self.scores, gradients), ("key", slopes, self.queries)):
                start = self.floats(f"{name}_gradient", line, part, first).start
                self.multiply(Matrix(start, variant.width, right.columns), left, right, add=True)
            self.multiply(sums, slopes, self.keys, transposed=True, add=True)
        out = self.operand("query_gradient")
        out.write(self.at_queries(out), self.count, variant.size, sums, lambda _: self.scale)

    def _by_lane(self, operand: Operand) -> tuple[Matrix, Matrix]:
        rows, by_lane = self.pair(self.variant.height, self.value_size)
        operand.read(self.at_queries(operand), self.count, self.variant.value_size, rows)
        transpose(self.code, self.lanes, rows, by_lane)
        return rows, by_lane

    def _column_products(self, left: Matrix, right: Matrix) -> list[Value]:
        sums = [Variable(self.filled(0)) for _ in self.vectors]
        with self.code.loop(0, left.rows) as row:
            for start, total in zip(self.vectors, sums, strict=True):
                first, second = (matrix.at(row, start).load(self.lanes) for matrix in (left, right))
                total.value = first.multiply_add(second, total.value)
        return [total.value for total in sums]

    def _statistics(self, row: int, past_the_end: float) -> list[Value]:
        stored, numbers = self.floats("statistics", self.batch, self.head, row), self.code.lane_numbers(self.lanes)
        return [
            (numbers < (self.count - start).to(I32)).where(
                stored.at(0, self.first + start).load(self.lanes, self.count - start), past_the_end
            )
            for start in self.vectors
        ]
