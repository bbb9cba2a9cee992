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
from fxcompress.kernels.cpu.attention_operands import FIELDS
from fxcompress.kernels.cpu.attention_tiles import SCALARS, AttentionVariant, Tiles
from fxcompress.kernels.cpu.jit import Kernel
from fxcompress.kernels.cpu.memory import prefer_huge_pages, scratch
from fxcompress.kernels.cpu.targets import host_target

_LARGEST_TILE = 64
_CLAIMS_PER_THREAD = 32
"""Fewer would leave a thread idle at the end. More would spread neighbouring rows, which share keys, over caches."""

_ABSENT = (0,) * len(FIELDS)

Generator = Callable[[AttentionVariant], Tiles]


def attention_variant(call: AttentionCall) -> AttentionVariant:
    width = math.gcd(call.block, _LARGEST_TILE)
    height = SMALLEST_TILE if call.query.shape[2] <= SMALLEST_TILE else width
    masks = (None if mask is None else mask.dtype for mask in (call.padding, call.bias))
    sizes = call.query.shape[3], call.value.shape[3]
    return AttentionVariant(host_target(), call.query.dtype, height, width, *sizes, *masks)


@functools.cache
def _kernel(generator: Generator, variant: AttentionVariant) -> tuple[Kernel, int]:
    generated = generator(variant)
    return Kernel(generated.code, variant.target), 4 * generated.scratch_floats


def _run(generator: Generator, call: AttentionCall, results: Sequence[Tensor], parts: int | None = None) -> None:
    (batch, heads, queries, _), (_, key_heads, keys, _) = call.query.shape, call.key.shape
    variant = attention_variant(call)
    region = call.region(variant.height, variant.width)
    index = block_index(call.layout, heads, region)
    kernel, task_bytes = _kernel(generator, variant)
    items = batch * (key_heads * parts if parts else heads * region.rows)
    tasks, counter = min(items, torch.get_num_threads()), ctypes.c_int64()
    lowest, highest = call.diagonals
    scalars = {
        "counter": ctypes.addressof(counter),
        "scratch": scratch.reserve(tasks * task_bytes),
        "task_bytes": task_bytes,
        "items": items,
        "claim": 1 if parts else ceil_div(items, tasks * _CLAIMS_PER_THREAD),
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
        "parts": parts or 1,
    }
    numbers = [scalars[name] for name in SCALARS]
    for tensor in (*call[:5], *results):
        numbers += _ABSENT if tensor is None else (tensor.data_ptr(), *tensor.stride())
    kernel.run(tasks, struct.pack(f"{len(numbers)}q", *numbers))


def sparse_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    given = AttentionCall(*arguments)
    call, results = given.for_kernel(), given.results()
    prefer_huge_pages(results[0])
    if call.query.numel():
        _run(OneQuery if call.query.shape[2] == 1 else Forward, call, results)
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
        _run(Backward, call, (out, statistics, gradient, query_gradient, *sums), parts)
    totals = (
        (each.sum(1) if parts > 1 else each[:, 0])[:, :keys, : like.shape[3]]
        .to(like.dtype)
        .contiguous()
        .view(like.shape)
        for each, like in zip(sums, (call.key, call.value), strict=True)
    )
    return query_gradient, *totals
