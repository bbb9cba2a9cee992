"""Fit a layout to the attention that a layer really pays.

Each head gets whole columns and whole diagonals of blocks. Unlike single blocks, those carry over to other texts and
other lengths.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from fxcompress import kernels
from fxcompress.formats.block_patterns import BlockPattern
from fxcompress.formats.block_spans import Sparsity
from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.attention_call import HIDING, AttentionCall
from fxcompress.kernels.reference import as_addend
from fxcompress.settings import Settings

MOST_FITTED_BLOCKS = 512
_BLOCKS_AT_ONCE = 64
_DENSE = str(Sparsity(BlockPattern(mode="dense", block=64)))

Share = Annotated[float, Field(gt=0, le=1)]


class FitTarget(Settings):
    density: Share | None = None
    """The most blocks that may be live, as a share of all, at the longest sample."""
    mass: Share | None = None
    """The least share of its attention that each head keeps."""

    @property
    def is_fitted(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if (self.density is not None) + (self.mass is not None) != self.is_fitted:
            raise ValueError("a fitted layout takes one of density and mass, and other modes take neither")
        return self


class _Line(NamedTuple):
    is_diagonal: bool
    place: int
    mass: float
    blocks: int
    """Like the mass, without what earlier lines cover."""


class Fitted(NamedTuple):
    pattern: BlockPattern
    mass: float
    """The share of the samples' attention that the pattern keeps."""


def _best_lines(mass: np.ndarray, is_open: np.ndarray) -> Iterator[_Line]:
    """The main diagonal, so that every query sees a key; then always the line with the most new mass per new block."""
    count, is_open = len(mass), is_open.copy()
    rows, columns = np.indices(mass.shape)
    # Columns are numbered first, then diagonals.
    lines_through = np.stack([columns, 2 * count - 1 + columns - rows])
    masses, blocks = (np.bincount(lines_through.ravel(), np.tile(each.ravel(), 2)) for each in (mass, is_open))
    line, steps = 2 * count - 1, np.arange(count)
    while True:
        place = line if line < count else line - (2 * count - 1)
        cells = (steps, np.full(count, place)) if line < count else (steps[max(-place, 0) : count - place],) * 2
        cells = cells[0], cells[1] + place * (line >= count)
        cells = cells[0][is_open[cells]], cells[1][is_open[cells]]
        yield _Line(line >= count, place, float(mass[cells].sum()), len(cells[0]))
        is_open[cells] = False
        for crossing in lines_through[:, cells[0], cells[1]]:
            np.subtract.at(masses, crossing, mass[cells])
            np.subtract.at(blocks, crossing, 1)
        if not blocks.any():
            return
        line = int(np.where(blocks > 0, masses / np.maximum(blocks, 1), -np.inf).argmax())


class AttentionMass:
    """For each head, the attention weights that fall in each block, summed over samples."""

    def __init__(self, block: int) -> None:
        self._block, self._is_causal = block, True
        self._mass = torch.zeros(1, 0, 0, device="cpu")

    def add(self, call: AttentionCall, padded_queries: bool) -> None:
        """With `padded_queries`, the padding mask also says which queries are not real."""
        call = call._replace(layout=_DENSE).for_kernel()
        (_, heads, queries, _), keys, block = call.query.shape, call.key.shape[2], self._block
        count = ceil_div(max(call.offset + queries, keys), block)
        if count > MOST_FITTED_BLOCKS:
            most = MOST_FITTED_BLOCKS * block
            raise ValueError(f"a layout with blocks of {block} is fitted on at most {most} tokens. Use larger blocks.")
        growth = max(count - self._mass.shape[1], 0)
        self._mass = F.pad(self._mass.expand(heads, -1, -1), (0, growth, 0, growth)).contiguous()
        self._is_causal &= call.after is not None and call.after <= 0
        rows = (call.offset + torch.arange(queries, device="cpu")) // block
        for first in range(0, ceil_div(keys, block), _BLOCKS_AT_ONCE):
            shares = self._shares(call, first).nan_to_num(0)
            if padded_queries and call.padding is not None and call.offset + queries <= keys:
                shares *= as_addend(call.padding[..., call.offset : call.offset + queries]).mT > HIDING
            columns = self._mass[:, :, first : first + _BLOCKS_AT_ONCE]
            columns.index_add_(1, rows, shares.sum(0, dtype=torch.float32)[..., : columns.shape[2]].cpu())

    def _shares(self, call: AttentionCall, first: int) -> Tensor:
        """Each query's weight on some blocks: its result, where a key's value is a flag for the block that it is in."""
        blocks = torch.arange(call.key.shape[2], device=call.key.device) // self._block - first
        flags = (blocks[:, None] == torch.arange(_BLOCKS_AT_ONCE, device=blocks.device)).to(call.key.dtype)
        return kernels.sparse_attention(*call._replace(value=flags.expand(*call.key.shape[:2], -1, -1)))[0]

    @property
    def is_empty(self) -> bool:
        return not self._mass.any()

    def fit(self, target: FitTarget) -> Fitted:
        mass = self._mass.double().numpy()
        mass = mass / np.maximum(mass.sum((1, 2), keepdims=True), 1e-300)
        is_open = np.tri(mass.shape[1], dtype=bool) | (not self._is_causal)
        ranked = [list(_best_lines(head, is_open)) for head in mass]
        if target.mass is not None:
            counts = [int(np.searchsorted(np.cumsum([each.mass for each in head]), target.mass)) + 1 for head in ranked]
        else:
            counts = _within_budget(ranked, (target.density or 1) * mass.size)
        kept = [lines[:count] for lines, count in zip(ranked, counts, strict=True)]
        columns, diagonals = (
            [sorted(line.place for line in lines if line.is_diagonal == kind) for lines in kept]
            for kind in (False, True)
        )
        settings: dict[str, Any] = {"columns": columns, "diagonals": diagonals}
        pattern = BlockPattern(
            mode="lines", block=self._block, attention="unidirectional" if self._is_causal else None, **settings
        )
        return Fitted(pattern, sum(line.mass for lines in kept for line in lines) / len(kept))


def _within_budget(ranked: list[list[_Line]], budget: float) -> list[int]:
    """How many lines each head gets, when the heads share a number of blocks."""
    counts = [1] * len(ranked)
    budget -= sum(lines[0].blocks for lines in ranked)
    while True:
        offers = [
            (lines[count], head)
            for head, (lines, count) in enumerate(zip(ranked, counts, strict=True))
            if lines[count:]
        ]
        affordable = [(line.mass / line.blocks, line.blocks, head) for line, head in offers if line.blocks <= budget]
        if not affordable:
            return counts
        _, blocks, head = max(affordable)
        counts[head] += 1
        budget -= blocks
