"""Generate the convolution kernel: the linear kernel, with patches gathered as they are staged."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fxcompress.kernels.cpu.activations import RUN
from fxcompress.kernels.cpu.floats import Floats
from fxcompress.kernels.cpu.linear_kernel import LINEAR_ARGUMENTS, LinearTask, LinearVariant
from fxcompress.kernels.cpu.vector import F32, Code, Value, Variable


class Geometry(NamedTuple):
    """Of an input with its channels last. A run is `taps` neighbours in a row that are one stretch of memory."""

    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    kernel_height: int
    runs: int
    taps: int
    stride_y: int
    stride_x: int
    top: int
    left: int
    dilation_y: int
    dilation_x: int
    channel_groups: int
    group_channels: int


class ConvolutionVariant(NamedTuple):
    linear: LinearVariant
    gathers: bool
    """False where a patch is one pixel, so that it can be read in place."""


def generate_convolution(variant: ConvolutionVariant) -> Code:
    code = Code()
    arguments = code.arguments(("residual", *LINEAR_ARGUMENTS, *Geometry._fields, "low", "high"))
    with code.tasks() as task:
        each = _ConvolutionTask(code, variant.linear, arguments, task)
        each.gathers = variant.gathers
        each.emit()
    return code


class _ConvolutionTask(LinearTask):
    gathers: bool

    @contextmanager
    def row_ranges(self) -> Iterator[tuple[Value, Value]]:
        count = self.weight.rows // self.arguments["channel_groups"]
        with self.code.loop(0, self.arguments["channel_groups"]) as self._group:
            yield self._group * count, count

    def source(self, token: Value) -> tuple[Floats, Value]:
        code, at = self.code, self.arguments
        line, channels = token // at["out_width"], at["group_channels"]
        image, top = line // at["out_height"], line % at["out_height"] * at["stride_y"] - at["top"]
        left = token % at["out_width"] * at["stride_x"] - at["left"]

        def pixel(y: Value, x: Value) -> Value:
            return ((image * at["height"] + y) * at["width"] + x) * at["channels"] + self._group * channels

        if not self.gathers:
            return self.x, pixel(top, left)
        length = at["taps"] * channels
        with code.loop(0, at["kernel_height"]) as row, code.loop(0, at["runs"]) as run:
            y, x = top + row * at["dilation_y"], left + run * at["dilation_x"]
            start = (x * -1).max(0).min(at["taps"]) * channels
            stop = ((y >= 0) & (y < at["height"])).where((at["width"] - x).min(at["taps"]) * channels, 0).max(start)
            self._copy_run(pixel(y, x), (row * at["runs"] + run) * length, start, stop, length)
        return Floats.at(self.row, torch.float32), code.index(0)

    def _copy_run(self, source: Value, place: Value, start: Value, stop: Value, length: Value) -> None:
        """Zeros stand before `start` and from `stop` on. A store may run past its end, since later ones mend that."""
        code, run, zeros = self.code, self.row + place, self.code.constant(0, F32, RUN)
        with code.loop(0, start, RUN) as column:
            (run + column).store(zeros)
        code.for_vectors(
            stop - start,
            RUN,
            lambda offset, count: (run + start + offset).store(self.x.load(source + start + offset, RUN, count)),
        )
        with code.loop(stop, length, RUN) as column:
            (run + column).store(zeros)

    def prefetch_results(self, token: Value, row: Value) -> None:
        super().prefetch_results(token, row)
        with self.code.when(self.arguments["residual"] > 0):
            self._residual.prefetch(token * self.weight.rows + row, level=2)

    @property
    def _residual(self) -> Floats:
        return Floats(self.code, self.arguments["residual"], self.variant.dtype)

    def finish(self, token: Value, row: Value, values: Value, count: Value | None) -> None:
        total = Variable(values)
        with self.code.when(self.arguments["residual"] > 0):
            total.value = values + self._residual.load(token * self.weight.rows + row, self.block_rows, count)
        low, high = (self.arguments[name].as_float().splat(self.block_rows) for name in ("low", "high"))
        super().finish(token, row, high.min(low.max(total.value)), count)  # in this order, a NaN stays
