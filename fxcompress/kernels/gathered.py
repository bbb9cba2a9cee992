"""Block-sparse arithmetic as batched dense products over gathered blocks. It is differentiable, on any device.

A sparse tensor is [batch, live blocks, block, block], ordered by head, row and column.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.block_index import BlockIndex, Region, block_index
from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.attention_call import AttentionCall
from fxcompress.kernels.cpu.memory import prefer_huge_pages
from fxcompress.kernels.reference import as_addend, sum_type

_CPU_RUN_BYTES, _GPU_RUN_BYTES = 1 << 19, 1 << 28
"""Of the blocks that are gathered at once: within a cache on the CPU, and worth a launch on a GPU."""


class LiveBlocks(NamedTuple):
    """The coordinates of each live block."""

    heads: Tensor
    rows: Tensor
    columns: Tensor
    block: int

    @classmethod
    def of(cls, index: BlockIndex, heads: int, block: int, device: torch.device) -> Self:
        own_heads, rows, columns = index.coordinates()
        periods = heads // index.heads
        all_heads = (np.arange(periods)[:, None] * index.heads + own_heads).ravel()
        parts = all_heads, np.tile(rows, periods), np.tile(columns, periods)
        head, row, column = (torch.from_numpy(part).to(device) for part in parts)
        return cls(head, row, column, block)

    def transposed(self) -> Self:
        return self._replace(rows=self.columns, columns=self.rows)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The live blocks of `left @ right.mT`. Dense operands are [batch, heads, tokens, size]."""
        return _Sample.apply(left, right, self)

    def apply(self, sparse: Tensor, dense: Tensor, tokens: int) -> Tensor:
        """`sparse @ dense`, which has `tokens` rows."""
        return _Apply.apply(sparse, dense, self, tokens)

    def positions(self) -> tuple[Tensor, Tensor]:
        """The token of each row and of each column, as [live blocks, block, 1] and [live blocks, 1, block]."""
        within = torch.arange(self.block, device=self.rows.device)
        rows, columns = (each[:, None] * self.block + within for each in (self.rows, self.columns))
        return rows[:, :, None], columns[:, None, :]

    def addends(self, mask: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """What a mask adds at these tokens. Its axes of size 1 broadcast, and tokens that it lacks read its edge."""
        mask = mask[(None,) * (4 - mask.ndim)]
        places = self.heads[:, None, None], rows, columns
        head, row, column = (place.clamp(0, size - 1) for place, size in zip(places, mask.shape[1:], strict=True))
        return as_addend(mask[:, head, row, column])

    def softmax(self, scores: Tensor, heads: int, rows: int) -> Tensor:
        """Over each row of tokens, in a layout of so many heads and rows of blocks. Hidden rows give zeros."""
        return _Softmax.apply(scores, self.heads * rows + self.rows, heads * rows)


def _gatherer(live: LiveBlocks, dense: Tensor, which: Tensor) -> Callable[[slice], Tensor]:
    """For a run of live blocks, the tokens of their rows or of their columns."""
    (batch, heads, tokens, size), count = dense.shape, ceil_div(dense.shape[2], live.block)
    whole = F.pad(dense, (0, 0, 0, -tokens % live.block)) if tokens % live.block else dense
    blocks, places = whole.reshape(batch, heads * count, live.block, size), live.heads * count + which
    return lambda run: blocks.index_select(1, places[run])


def _runs(live: LiveBlocks, dense: Tensor) -> Iterator[slice]:
    block_bytes = max(len(dense), 1) * live.block * max(dense.shape[3], live.block) * dense.itemsize
    step = max((_CPU_RUN_BYTES if dense.is_cpu else _GPU_RUN_BYTES) // block_bytes, 1)
    return (slice(first, first + step) for first in range(0, len(live.rows), step))


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(left: Tensor, right: Tensor, live: LiveBlocks) -> Tensor:
        rows, columns = _gatherer(live, left, live.rows), _gatherer(live, right, live.columns)
        out = left.new_empty(len(left), len(live.rows), live.block, live.block)
        prefer_huge_pages(out)
        for run in _runs(live, left):
            out[:, run] = rows(run) @ columns(run).mT
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.live = inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (left, right), live = ctx.saved_tensors, ctx.live
        return (
            live.apply(gradient, right, left.shape[2]),
            live.transposed().apply(gradient.mT, left, right.shape[2]),
            None,
        )


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(sparse: Tensor, dense: Tensor, live: LiveBlocks, tokens: int) -> Tensor:
        (batch, heads, _, size), count = dense.shape, ceil_div(tokens, live.block)
        columns, places = _gatherer(live, dense, live.columns), live.heads * count + live.rows
        sums = dense.new_zeros((batch, heads * count, live.block, size), dtype=sum_type(dense))
        for run in _runs(live, dense):
            sums.index_add_(1, places[run], (sparse[:, run] @ columns(run)).to(sums.dtype))
        return sums.view(batch, heads, count * live.block, size)[:, :, :tokens].to(dense.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Sample.setup_context(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (sparse, dense), live = ctx.saved_tensors, ctx.live
        return live.sample(gradient, dense), live.transposed().apply(sparse.mT, gradient, dense.shape[2]), None, None


def _row_sums(sparse: Tensor, lines: Tensor, count: int) -> Tensor:
    return sparse.new_zeros(len(sparse), count, sparse.shape[2]).index_add(1, lines, sparse.sum(3))[:, lines, :, None]


class _Softmax(torch.autograd.Function):
    """`lines` numbers the row of blocks that each block is in."""

    @staticmethod
    def forward(scores: Tensor, lines: Tensor, count: int) -> Tensor:
        own_peaks, weights = scores.amax(3), torch.empty_like(scores)
        peaks = scores.new_full((len(scores), count, scores.shape[2]), torch.finfo(scores.dtype).min)
        peaks.scatter_reduce_(1, lines[None, :, None].expand_as(own_peaks), own_peaks, "amax")
        prefer_huge_pages(weights)
        totals = _row_sums(torch.sub(scores, peaks[:, lines, :, None], out=weights).exp_(), lines, count)
        return weights.div_(totals.masked_fill_(totals == 0, 1))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(output)
        ctx.rows = inputs[1:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        [weights] = ctx.saved_tensors
        products = gradient * weights
        return products.addcmul(weights, _row_sums(products, *ctx.rows), value=-1), None, None


def _attention(call: AttentionCall) -> Tensor:
    block, (_, heads, queries, _), keys = call.block, call.query.shape, call.key.shape[2]
    # Under torch.compile, sizes may be symbols. The blocks are listed for their present values.
    region = Region._make(size if size is None else int(size) for size in call.region(block, block))
    heads, lead = int(heads), call.offset % block
    live = LiveBlocks.of(block_index(call.layout, heads, region), heads, block, call.query.device)
    key, value = (each.float().repeat_interleave(heads // each.shape[1], 1) for each in (call.key, call.value))
    scores = live.sample(F.pad(call.query.float() * call.factor, (0, 0, lead, 0)), key)
    (rows, columns), (lowest, highest) = live.positions(), call.diagonals
    rows = rows - lead
    for mask in (call.padding, call.bias):
        scores = scores if mask is None else scores + live.addends(mask, rows, columns)
    is_hidden = (columns >= keys) | (columns - rows < lowest) | (columns - rows > highest)
    weights = live.softmax(scores.masked_fill(is_hidden, -math.inf), heads, region.rows)
    return live.apply(weights, value, lead + queries)[:, :, lead:].to(call.query.dtype)


def gradients(call: AttentionCall, gradient: Tensor, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """Those of the attention op's five tensors. This is slower than the kernels, but it reaches the masks."""
    places = [place for place, is_wanted in enumerate(wanted) if is_wanted]

    def of_wanted(*tensors: Tensor) -> Tensor:
        given = dict(zip(places, tensors, strict=True))
        return _attention(AttentionCall._make(given.get(place, argument) for place, argument in enumerate(call)))

    pull_back = torch.func.vjp(of_wanted, *(call[place] for place in places))[1]
    found = dict(zip(places, pull_back(gradient), strict=True))
    return tuple(found.get(place) for place in range(len(wanted)))
