"""Cut a layout into the work of GPU programs. A long row is split, or its one program would outlast all the rest."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from fxcompress.formats.block_index import BlockIndex, Region, block_index, expanded, starts_of
from fxcompress.kernels.attention_call import SMALLEST_TILE, AttentionCall
from fxcompress.kernels.cuda.tilings import Gpu

_FEWEST_STEPS = 8
"""Of a piece of a row. Fewer would not pay for merging the pieces."""

_MANY_ROWS = 16


class Tiling(NamedTuple):
    """A program owns `own` tokens, and at each step meets `step` others, which it gathers from tiles of `other`."""

    own: int
    other: int
    step: int
    warps: int
    stages: int


def padded_size(size: int) -> int:
    return max(SMALLEST_TILE, int(triton.next_power_of_2(size)))


def default_tiling(call: AttentionCall, gpu: Gpu, is_backward: bool) -> Tiling:
    """The largest that stays in registers. `load` counts the doublings from a forward pass on 64 halves a head."""
    row_bytes = padded_size(max(call.query.shape[3], call.value.shape[3])) * call.query.itemsize
    load = (
        max(row_bytes // 128, 1).bit_length() - 1 + (call.query.itemsize == 4) + is_backward + (call.bias is not None)
    )
    is_decoding = call.query.shape[2] <= SMALLEST_TILE and not is_backward
    most = (
        128 if load <= 1 and gpu.has_warpgroups and not is_backward else 64 if load <= 2 else 64 // call.query.itemsize
    )
    own = SMALLEST_TILE if is_decoding or (load and call.block % 64) else math.gcd(call.block, most)
    step = max(SMALLEST_TILE, (64 if own >= 64 else 512 // own) >> max(load - (own == 128), 0))
    # Below 64 tokens Triton would give each warp some of the columns, and softmax would need shared memory.
    warps = own // 16 if own >= 64 else 1 if own << load <= 32 else 4
    return Tiling(own, math.gcd(call.block, step), step, warps, 3 if load <= 1 else 2)


class Work(NamedTuple):
    period: int
    slots: int
    """Room for the results of pieces."""
    tiles: Tensor
    items: Tensor
    """For each program: head, row, first and end place in `tiles`, and its slot, or -1 if it has the whole row."""
    merges: Tensor
    """For each row that is split: head, row, first and end slot."""


def _split(index: BlockIndex, tiles_per_step: int) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.diff(index.starts)
    usual = 2 * lengths.mean() if index.rows >= _MANY_ROWS else 0
    longest = max(_FEWEST_STEPS, math.ceil(usual / tiles_per_step)) * tiles_per_step
    pieces = np.maximum(-(-lengths // longest), 1)
    lines = np.repeat(np.arange(len(lengths)), pieces)
    firsts = index.starts[lines] + longest * expanded(0 * pieces, pieces)
    slots = np.where(pieces[lines] > 1, np.cumsum(pieces[lines] > 1) - 1, -1)
    items = *np.divmod(lines, index.rows), firsts, np.minimum(firsts + longest, index.starts[lines + 1]), slots
    [split] = (pieces > 1).nonzero()
    bounds = starts_of(pieces[split])
    return np.stack(items, 1), np.stack([*np.divmod(split, index.rows), bounds[:-1], bounds[1:]], 1)


@functools.lru_cache(maxsize=256)
def _work(layout: str, heads: int, region: Region, by_key: bool, tiles_per_step: int, device: torch.device) -> Work:
    index = block_index(layout, heads, region)
    index = index.transposed(region.columns) if by_key else index
    items, merges = _split(index, tiles_per_step)
    arrays = np.append(index.columns, 0), items, merges  # a kernel's argument needs memory, even for no tiles
    with torch.inference_mode(False):
        tensors = [torch.from_numpy(each.astype(np.int32)).to(device) for each in arrays]
    return Work(index.heads, int(items[:, 4].max()) + 1, *tensors)


_recorded: dict[int, Work] = {}
"""A CUDA graph holds only addresses, so what one reads must outlive the cache."""


def work_for(call: AttentionCall, tiling: Tiling, by_key: bool) -> Work:
    region = call.region(*((tiling.other, tiling.own) if by_key else (tiling.own, tiling.other)))
    work = _work(call.layout, call.query.shape[1], region, by_key, tiling.step // tiling.other, call.query.device)
    if torch.cuda.is_current_stream_capturing():
        _recorded[id(work)] = work
    return work
