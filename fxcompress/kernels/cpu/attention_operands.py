"""Move tiles between the attention op's tensors, of any type and strides, and float32 scratch."""

import math
from collections.abc import Callable, Mapping

import torch

from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.matrices import Matrix
from fxcompress.kernels.cpu.vector import F32, I8, Code, Pointer, Value

STRIDES = ("batch", "head", "row", "column")


class Operand:
    """A tensor of four axes. As a mask, it reads as what is added to a score."""

    def __init__(
        self, code: Code, lanes: int, arguments: Mapping[str, Value], name: str, dtype: torch.dtype, is_mask: bool
    ) -> None:
        self._code, self._lanes, self._dtype, self._is_mask = code, lanes, dtype, is_mask
        self._batch, self._head, self._row, self._column = (arguments[f"{name}.{each}"] for each in STRIDES)
        self._floats, self._flags = Floats(code, arguments[name], dtype), code.pointer(arguments[name], I8)

    def place(self, batch: Value, head: Value, row: Value | int, column: Value | int = 0) -> Value:
        return batch * self._batch + head * self._head + self._row * row + self._column * column

    def load(self, place: Value, lanes: int | None, count: Value | None = None) -> Value:
        hidden = self._code.constant(-math.inf, F32, lanes)
        if self._dtype == torch.bool:
            return (self._flags + place).load(lanes, count).equals(0).where(hidden, 0)
        values = self._floats.load(place, lanes, count)
        return values.equals(torch.finfo(self._dtype).min).where(hidden, values) if self._is_mask else values

    def _each_vector(self, columns: int | Value, body: Callable[[Value | int, Value | None], None]) -> None:
        if isinstance(columns, Value):
            return self._code.for_vectors(columns, self._lanes, body)
        for column in range(0, columns, self._lanes):
            body(column, self._code.index(columns - column) if columns - column < self._lanes else None)

    def read(self, place: Value, rows: Value, columns: int | Value, out: Matrix, factor: Value | None = None) -> None:
        """The rows of `out` past `rows` become zero."""
        code, lanes = self._code, self._lanes
        with code.loop(0, rows) as row:

            def copy(column: Value | int, count: Value | None) -> None:
                values = self.load(place + row * self._row + column, lanes, count)
                out.at(row, column).store(values if factor is None else values * factor)

            self._each_vector(columns, copy)
        out.clear(lanes, rows)

    def tile(self, place: Value, rows: Value, columns: int, room: Matrix) -> Matrix:
        """The tensor's own memory, where it lies just as a copy in `room` would."""
        code, is_alike = self._code, self._dtype == torch.float32 and columns == room.columns
        is_usable = self._row.equals(columns) & rows.equals(room.rows) & is_alike
        with code.when(~is_usable):
            self.read(place, rows, columns, room)
        start = code.builder.select(is_usable.raw, (self._flags.cast(F32) + place).raw, room.start.raw)
        return room._replace(start=Pointer(code, start, F32))

    def read_strided(self, place: Value, rows: Value, columns: Value, out: Matrix) -> None:
        """For columns that may be broadcast or spread out."""
        code = self._code
        with code.when(self._column.equals(1)):
            self.read(place, rows, columns, out)
        with code.when(~self._column.equals(1)):
            with code.loop(0, rows) as row, code.loop(0, columns) as column:
                out.at(row, column).store(self.load(place + row * self._row + column * self._column, None))
            out.clear(self._lanes, rows)

    def write(self, place: Value, rows: Value, columns: int, source: Matrix, factor: Callable[[Value], Value]) -> None:
        """`factor` gives the one for each row."""
        with self._code.loop(0, rows) as row:
            scale = factor(row)

            def copy(column: Value | int, count: Value | None) -> None:
                values = source.at(row, column).load(self._lanes) * scale
                self._floats.store(place + row * self._row + column, values, count)

            self._each_vector(columns, copy)

    def prefetch(self, place: Value, columns: int) -> None:
        for column in range(0, columns, 64 // self._dtype.itemsize):
            self._floats.prefetch(place + column, level=2)
