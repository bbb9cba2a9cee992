"""Block-sparse arithmetic as batched dense products over gathered blocks. Autograd differentiates it, on any device.

A sparse tensor is [batch, live blocks, block, block], ordered by head, row and column.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.block_index import BlockIndex, block_index
from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.attention_call import AttentionCall
from fxcompress.kernels.reference import as_addend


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

    def gather(self, dense: Tensor, which: Tensor) -> Tensor:
        """[batch, live blocks, block, size] from [batch, heads, tokens, size], by the rows or by the columns."""
        count = ceil_div(dense.shape[2], self.block)
        if missing := count * self.block - dense.shape[2]:
            dense = F.pad(dense, (0, 0, 0, missing))
        blocks = dense.reshape(dense.shape[0], dense.shape[1] * count, self.block, dense.shape[3])
        return blocks.index_select(1, self.heads * count + which)

    def sample(self, left: Tensor, right: Tensor) -> Tensor:
        """The live blocks of `left @ right.mT`."""
        return self.gather(left, self.rows) @ self.gather(right, self.columns).mT

    def apply(self, sparse: Tensor, dense: Tensor, tokens: int) -> Tensor:
        """`sparse @ dense`, which has `tokens` rows."""
        (batch, heads, _, size), count = dense.shape, ceil_div(tokens, self.block)
        products = (sparse @ self.gather(dense, self.columns)).to(self.sum_type(dense))
        sums = products.new_zeros(batch, heads * count, self.block, size)
        sums.index_add_(1, self.heads * count + self.rows, products)
        return sums.view(batch, heads, count * self.block, size)[:, :, :tokens].to(dense.dtype)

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
        line, shape = self.heads * rows + self.rows, (len(scores), heads * rows, self.block)
        own_peaks, peaks = scores.detach().amax(3), scores.new_full(shape, torch.finfo(scores.dtype).min)
        peaks = peaks.scatter_reduce(1, line[None, :, None].expand_as(own_peaks), own_peaks, "amax")
        weights = (scores - peaks[:, line, :, None]).exp_()
        totals = scores.new_zeros(shape).index_add(1, line, weights.sum(3))
        return weights * totals.masked_fill(totals == 0, 1).reciprocal()[:, line, :, None]

    @staticmethod
    def sum_type(tensor: Tensor) -> torch.dtype:
        return torch.promote_types(tensor.dtype, torch.float32)


def _attention(call: AttentionCall) -> Tensor:
    block, (_, heads, queries, _), keys = call.block, call.query.shape, call.key.shape[2]
    region, lead = call.region(block, block), call.offset % block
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
