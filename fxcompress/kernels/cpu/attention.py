"""Launch the attention kernels."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcompress.formats.block_index import block_index
from fxcompress.formats.quantized import ceil_div, round_up
from fxcompress.kernels.attention_call import SMALLEST_TILE, AttentionCall
from fxcompress.kernels.cpu.attention_kernels import Backward, Forward, OneQuery
from fxcompress.kernels.cpu.attention_operands import STRIDES
from fxcompress.kernels.cpu.attention_tiles import SCALARS, AttentionVariant, Tiles
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.memory import prefer_huge_pages, scratch
from fxcompress.kernels.cpu.targets import host_target

_LARGEST_TILE = 64
_CLAIMS_PER_THREAD = 32
"""Fewer would leave a thread idle at the end. More would spread neighbouring rows, which share keys, over caches."""

_REMEMBERED_LAUNCHES = 128

Generator = Callable[[AttentionVariant], Tiles]


def attention_variant(call: AttentionCall) -> AttentionVariant:
    width = math.gcd(call.block, _LARGEST_TILE)
    height = SMALLEST_TILE if call.query.shape[2] <= SMALLEST_TILE else width
    padding, bias = (None if mask is None else mask.dtype for mask in (call.padding, call.bias))
    sizes = call.query.shape[3], call.value.shape[3]
    return AttentionVariant(host_target(), call.query.dtype, height, width, *sizes, padding, bias)


@functools.cache
def attention_kernel(generator: Generator, variant: AttentionVariant) -> tuple[Kernel, int]:
    generated = generator(variant)
    return Kernel(generated.code, variant.target), 4 * generated.scratch_floats


class _Launch:
    """All that follows from shapes, strides and settings."""

    def __init__(self, generator: Generator, call: AttentionCall, results: Sequence[Tensor], parts: int = 0) -> None:
        (batch, heads, queries, _), (_, key_heads, keys, _) = call.query.shape, call.key.shape
        variant, (lowest, highest) = attention_variant(call), call.diagonals
        region = call.region(variant.height, variant.width)
        self._index = index = block_index(call.layout, heads, region)  # kept alive for its addresses
        self._kernel, task_bytes = attention_kernel(generator, variant)
        items = batch * (key_heads * parts if parts else heads * region.rows)
        self._tasks = min(items, torch.get_num_threads())
        self._scratch_bytes = self._tasks * task_bytes
        scalars = {
            "task_bytes": task_bytes,
            "items": items,
            "claim": 1 if parts else ceil_div(items, self._tasks * _CLAIMS_PER_THREAD),
            "parts": parts,
            "starts": index.starts.ctypes.data,
            "columns": index.columns.ctypes.data,
            "period": index.heads,
            "first_row": region.first_row,
            "rows": region.rows,
            "heads": heads,
            "group": heads // key_heads,
            "queries": queries,
            "keys": keys,
            "offset": call.offset,
            "lowest": lowest,
            "highest": highest,
            "scale": int.from_bytes(ctypes.c_float(call.factor), "little"),
        }
        numbers = [scalars[name] for name in SCALARS]
        for tensor in (*call[:5], *results):
            numbers += [0] * len(STRIDES) if tensor is None else tensor.stride()
        self._numbers = struct.pack(f"{len(numbers)}q", *numbers)

    def run(self, *tensors: Tensor | None) -> None:
        counter = ctypes.c_int64()
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        addresses += ctypes.addressof(counter), scratch.reserve(self._scratch_bytes)
        self._kernel.run(self._tasks, struct.pack(f"{len(addresses)}q", *addresses) + self._numbers)


_launches: dict[object, _Launch] = {}
"""The layers of a model repeat one call, and at short lengths its checks take longer than its arithmetic."""


def sparse_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*arguments)
    tensors = [tensor if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype) for tensor in call[:5]]
    key = *tensors, *call[5:], torch.get_num_threads(), host_target().name
    launch = _launches.get(key)
    checked = call if launch else call.for_kernel()
    results = call.results()
    if not call.query.numel():
        return results
    if not launch:
        launch = _Launch(OneQuery if call.query.shape[2] == 1 else Forward, checked, results)
        if len(_launches) >= _REMEMBERED_LAUNCHES:
            _launches.clear()
        if all(
            new is None or new.data_ptr() == old.data_ptr() for new, old in zip(checked[:5], arguments, strict=False)
        ):
            _launches[key] = launch
    prefer_huge_pages(results[0])
    launch.run(*checked[:5], *results)
    return results


def sparse_attention_backward(gradient: Tensor, out: Tensor, statistics: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = AttentionCall(*arguments).for_kernel()
    gradient, out, statistics = call.checked_results(gradient, out, statistics)
    variant, threads = attention_variant(call), torch.get_num_threads()
    batch, key_heads, keys, _ = call.key.shape
    lines = batch * key_heads
    parts = ceil_div(2 * threads, lines) if lines % threads else 1
    rows, lanes = round_up(keys, variant.width), variant.target.lanes
    shapes = [(lines, parts, rows, round_up(size, lanes)) for size in (variant.size, variant.value_size)]
    query_gradient, sums = out.new_empty(call.query.shape), [statistics.new_empty(shape) for shape in shapes]
    for tensor in (query_gradient, *sums):
        prefer_huge_pages(tensor)
    sums = [each.zero_() for each in sums]
    if call.query.numel():
        tensors = out, statistics, gradient, query_gradient, *sums
        _Launch(Backward, call, tensors, parts).run(*call[:5], *tensors)
    totals = (
        (each.sum(1) if parts > 1 else each[:, 0])[:, :keys, : like.shape[3]]
        .to(like.dtype)
        .contiguous()
        .view(like.shape)
        for each, like in zip(sums, (call.key, call.value), strict=True)
    )
    return query_gradient, *totals
