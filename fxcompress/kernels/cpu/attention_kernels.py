"""Generate the attention kernels: forward, forward for one query, and backward."""

from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.cpu.attention_operands import Operand
from fxcompress.kernels.cpu.attention_tiles import LARGEST, Tiles
from fxcompress.kernels.cpu.matrices import Matrix, exponential, row_products
from fxcompress.kernels.cpu.vector import I32, Pointer, Value, Variable


class Forward(Tiles):
    """An item is a tile of queries. Softmax is taken on the way, relative to each query's peak score so far."""

    def emit(self, item: Value) -> None:
        queries = self.transposed(self.start(item, self.variant.height))
        peaks, totals = ([Variable(self.filled(number)) for _ in self.vectors] for number in (-LARGEST, 0))
        with self.live_tiles():
            scores = self.masked_scores(queries)
            self._exponentiate(scores, peaks, totals)
            self.multiply(self.sums, scores, self.values, transposed=True, add=True, row_factors=self.factors.start)
        self.finish([peak.value for peak in peaks], [total.value for total in totals])

    def start(self, item: Value, height: int) -> Matrix:
        given, line = self.given, item // self.given["rows"]
        self.sums, self.factors = self.matrix(height, self.value_size), self.matrix(1, self.variant.height)
        self.sums.clear(self.lanes)
        return self.start_row(line // given["heads"], line % given["heads"], item % given["rows"], height)

    def _raise_peak(self, start: int, peak: Variable, total: Variable, new_peak: Value) -> None:
        """A first peak that is finite keeps a row with no visible key free of NaN."""
        factor = exponential(peak.value - new_peak)
        self.factors.at(0, start).store(factor)
        peak.value, total.value = new_peak, total.value * factor

    def _exponentiate(self, scores: Matrix, peaks: list[Variable], totals: list[Variable]) -> None:
        new_peaks = [Variable(peak.value) for peak in peaks]
        with self.code.loop(0, self.variant.width, 4) as key:
            for start, peak in zip(self.vectors, new_peaks, strict=True):
                a, b, c, d = (scores.at(key + step, start).load(self.lanes) for step in range(4))
                peak.value = a.max(b).max(c.max(d)).max(peak.value)
        for start, peak, total, new_peak in zip(self.vectors, peaks, totals, new_peaks, strict=True):
            self._raise_peak(start, peak, total, new_peak.value)
        with self.code.loop(0, self.variant.width) as key:
            self.prefetch(key)
            for start, peak, total in zip(self.vectors, peaks, totals, strict=True):
                weights = exponential(scores.at(key, start).load(self.lanes) - peak.value)
                scores.at(key, start).store(weights)
                total.value += weights

    def finish(self, peaks: list[Value], totals: list[Value]) -> None:
        for start, peak, total in zip(self.vectors, peaks, totals, strict=False):
            inverse = total.equals(0).where(self.filled(0), self.filled(1) / total)
            self.factors.at(0, start).store(inverse)
            for row, values in enumerate((peak, inverse) if "statistics" in self.tensors else ()):
                (self.floats("statistics", self.batch, self.head, row) + self.first + start).store(
                    values, self.count - start
                )
        place, size = self.at_queries(self.out), self.variant.value_size
        self.out.write(place, self.count, size, self.sums, lambda row: self.factors.at(0, row).load())


class OneQuery(Forward):
    """For decoding. A key is a lane, because a query would fill only one. Heads that share keys come as more rows."""

    def emit(self, item: Value) -> None:
        rows, lanes = self.variant.lone_rows, self.lanes
        queries, scores = self.start(item, rows), self.matrix(rows, self.variant.width)
        peaks, totals = self.matrix(rows, lanes), self.matrix(rows, lanes)
        totals.clear(lanes)
        for line in range(rows):
            peaks.at(line).store(self.filled(-LARGEST))
        with self.live_tiles():
            bias = self.bias_tile(rows)
            with self.code.loop(0, rows) as row:
                with self.code.loop(0, self.variant.width, lanes) as first:
                    scores.at(row, first).store(row_products(lanes, queries.row(row), self.keys, first))
                    for key in range(ceil_div(lanes, rows)):
                        self.prefetch_key(first + row * ceil_div(lanes, rows) + key)
                self._weigh(row, scores.row(row), bias and bias.row(row), peaks.at(row), totals.at(row))
            self.multiply(self.sums, scores, self.values, add=True, row_factors=self.factors.start)
        sums = [totals.at(row).load(lanes).folded(Value.__add__).scalars()[0] for row in range(rows)]
        self.finish([peaks.at(0).load(lanes)], [self.code.vector([*sums, *[sums[0]] * (lanes - rows)])])

    def _weigh(self, row: Value, scores: Matrix, bias: Matrix | None, peak: Pointer, total: Pointer) -> None:
        lanes, starts = self.lanes, range(0, self.variant.width, self.lanes)
        old_peak = new_peak = peak.load(lanes)
        for start in starts:
            diagonals = (self.first_key + start).to(I32) + self.code.lane_numbers(lanes)
            self.mask(
                scores.at(0, start),
                self.addends.at(0, start).load(lanes),
                bias.at(0, start) if bias else None,
                diagonals,
            )
            new_peak = scores.at(0, start).load(lanes).max(new_peak)
        peak.store(new_peak := new_peak.folded(Value.max))
        factor = exponential(old_peak - new_peak)
        self.factors.at(0, row).store(factor.scalars()[0])
        new_total = total.load(lanes) * factor
        for start in starts:
            weights = exponential(scores.at(0, start).load(lanes) - new_peak)
            scores.at(0, start).store(weights)
            new_total += weights
        total.store(new_total)


class Backward(Tiles):
    """An item is one of `parts` shares of the queries that read one key head. It has its own sums for that head."""

    tensors = (*Tiles.tensors, "out_gradient", "query_gradient", "key_gradient", "value_gradient")

    def emit(self, item: Value) -> None:
        code, given = self.code, self.given
        key_heads, parts = given["heads"] // given["group"], given["parts"]
        line, part = item // parts, item % parts
        batch, first_head = line // key_heads, line % key_heads * given["group"]
        with code.loop(first_head, first_head + given["group"]) as head, code.loop(part, given["rows"], parts) as row:
            self._row(self.start_row(batch, head, row, self.variant.height), line, part)

    def _row(self, queries: Matrix, line: Value, part: Value) -> None:
        variant, lanes, gradients = self.variant, self.lanes, self._result_rows(self.operand("out_gradient"))
        queries_by_lane, gradients_by_lane = self.transposed(queries), self.transposed(gradients)
        means = self._column_products(gradients_by_lane, self.transposed(self._result_rows(self.out)))
        peaks, inverses = self._statistics(0, LARGEST), self._statistics(1, 0)
        sums, slopes = self.matrix(variant.height, self.size), self.matrix(variant.width, variant.height)
        sums.clear(lanes)
        with self.live_tiles():
            scores = self.masked_scores(queries_by_lane)
            self.multiply(slopes, self.values, gradients_by_lane)
            with self.code.loop(0, variant.width) as key:
                self.prefetch(key)
                for start, peak, inverse, mean in zip(self.vectors, peaks, inverses, means, strict=True):
                    weights = exponential(scores.at(key, start).load(lanes) - peak) * inverse
                    scores.at(key, start).store(weights)
                    slopes.at(key, start).store(weights * (slopes.at(key, start).load(lanes) - mean))
            for name, left, right in (("value_gradient", scores, gradients), ("key_gradient", slopes, queries)):
                out = Matrix(self.floats(name, line, part, self.first_key), variant.width, right.columns)
                self.multiply(out, left, right, add=True)
            self.multiply(sums, slopes, self.keys, transposed=True, add=True)
        result = self.operand("query_gradient")
        result.write(self.at_queries(result), self.count, variant.size, sums, lambda _: self.scale)

    def _result_rows(self, operand: Operand) -> Matrix:
        rows = self.matrix(self.variant.height, self.value_size)
        operand.read(self.at_queries(operand), self.count, self.variant.value_size, rows)
        return rows

    def _column_products(self, left: Matrix, right: Matrix) -> list[Value]:
        sums = [Variable(self.filled(0)) for _ in self.vectors]
        with self.code.loop(0, left.rows) as row:
            for start, total in zip(self.vectors, sums, strict=True):
                first, second = (matrix.at(row, start).load(self.lanes) for matrix in (left, right))
                total.value = first.multiply_add(second, total.value)
        return [total.value for total in sums]

    def _statistics(self, row: int, past_the_end: float) -> list[Value]:
        stored, numbers = (
            self.floats("statistics", self.batch, self.head, row) + self.first,
            self.code.lane_numbers(self.lanes),
        )
        counts = {start: self.count - start for start in self.vectors}
        return [
            (numbers < count.to(I32)).where((stored + start).load(self.lanes, count), past_the_end)
            for start, count in counts.items()
        ]
