"""The error-compensated 1-bit all-reduce.

Each rank sends the signs of its values plus its error. Each then averages one chunk of every bucket, adds its error as
a server, and sends those signs to all. An error is kept as the values whose signs were sent: taking off the scale,
which is known only after the pass, waits for the next pass.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fxcompress.kernels.cpu.memory import prefer_huge_pages
from fxcompress.kernels.formulas import Symbol
from fxcompress.kernels.sweep_call import Lines, Operand, Rows, folded
from fxcompress.kernels.sweeps import Entry, Form
from fxcompress.optim.arithmetic import Values
from fxcompress.optim.layout import Layout
from fxcompress.optim.workers import Workers

Buffers = dict[str, Tensor]


def _compress(at: Entry, values: Values, *arguments: Hashable) -> None:
    total = values(at, *arguments) + (at.rounded - at.signs("sent"))
    at.store("rounded", total)
    at.store("sent", total)
    at.total("sum", total * total)


def _mean(at: Entry, workers: int) -> Symbol:
    return at.summed_signs("received") * (1 / workers)


class _Side:
    """A rank as a worker, over all segments, or as the server of some."""

    def __init__(self, layout: Layout, sizes: Sequence[int], device: torch.device, server: int | None) -> None:
        chosen = layout.segments.server == (layout.segments.server if server is None else server)
        segments = layout.segments.where(chosen)
        self.rows = rows = Rows(sizes, segments.member, segments.start, segments.length, device)
        lines = segments.server * layout.line * (server is None)
        self._scale_at, self._signs_at = lines + layout.scale_at[chosen], lines + layout.signs_at[chosen]
        self._offsets, self.length = segments.offset, int(segments.length.sum())
        self._buckets = rows.on_device(layout.buckets)
        bucket_of = np.repeat(np.arange(len(layout.buckets)), layout.buckets)[segments.member]
        self._lengths = np.bincount(segments.member, segments.length, len(sizes))
        self._scale_places = np.stack([self._scale_at // 4, bucket_of])

    def signs(self, name: str, message: Tensor) -> dict[str, Operand]:
        start = message.data_ptr()
        return {
            name: Operand(Form("bits"), start + self._signs_at, message),
            f"{name}_scale": Operand(Form("number"), start + self._scale_at, message),
        }

    def compress(
        self,
        rounded: Tensor,
        message: Tensor,
        arguments: tuple[Hashable, ...],
        operands: Mapping[str, Operand],
        chosen: np.ndarray,
        lines: Lines,
    ) -> None:
        """The other members keep their error, signs and scale."""
        rows = self.rows
        own = self.signs("sent", message)
        own["rounded"] = Operand(Form("padded"), rounded.data_ptr() + 4 * self._offsets, rounded)
        [squares] = rows.sweep(_compress, arguments, {**operands, **own}, chosen, lines)
        lengths = folded(rows.on_device(self._lengths * chosen), self._buckets)
        scales = folded(squares, self._buckets).div_(lengths).sqrt_().float()
        places, buckets = rows.on_device(self._scale_places[:, chosen[rows.members]].copy())
        message.view(-1).view(torch.float32).index_copy_(0, places, scales.index_select(0, buckets))


class Exchange:
    def __init__(self, layout: Layout, sizes: Sequence[int], device: torch.device, workers: Workers) -> None:
        self._workers, self._line = workers, layout.line
        self._worker, self._server = (_Side(layout, sizes, device, server) for server in (None, workers.rank))
        self.rows = self._worker.rows
        self.shapes = {
            "worker_values": ((self._worker.length,), torch.float32),
            "worker_message": ((workers.count, layout.line), torch.uint8),
            "server_values": ((self._server.length,), torch.float32),
            "server_message": ((layout.line,), torch.uint8),
            "result": ((workers.count, layout.line), torch.uint8),
        }
        """Of the buffers that last from one call to the next."""

    def new_buffers(self) -> Buffers:
        device = self.rows.device
        buffers = {name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, dtype) in self.shapes.items()}
        for each in buffers.values():
            prefer_huge_pages(each)
            each.zero_()
        return buffers

    def result(self, name: str, buffers: Buffers) -> dict[str, Operand]:
        """The last call's, for `Entry.signs`. Kernels follow bare addresses, so this also checks the buffers."""
        for key, expected in self.shapes.items():
            found = buffers[key]
            if (found.shape, found.dtype) != expected or found.device != self.rows.device or not found.is_contiguous():
                raise ValueError(f"The optimizer's buffer {key!r} does not fit its parameters and their device.")
        return self._worker.signs(name, buffers["result"])

    def all_reduce(
        self,
        buffers: Buffers,
        values: Values,
        arguments: tuple[Hashable, ...],
        operands: Mapping[str, Operand],
        chosen: np.ndarray,
    ) -> None:
        """`values` gives what an entry sends. The result is the same on all ranks."""
        workers, sent, served = self._workers, buffers["worker_message"], buffers["server_message"]
        self._worker.compress(buffers["worker_values"], sent, (values, *arguments), operands, chosen, Lines())
        received, lines = self._server.signs("received", workers.scattered(sent)), Lines(workers.count, self._line)
        self._server.compress(buffers["server_values"], served, (_mean, workers.count), received, chosen, lines)
        buffers["result"] = workers.gathered(served)
