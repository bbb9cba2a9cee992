"""Launch the linear kernel: check the arguments, cut the work into tasks, and call it."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.bit_fields import CHUNK
from fxcompress.formats.packing import check_packed
from fxcompress.formats.quantized import LARGEST_GROUP, ActivationFormat, WeightFormat, ceil_div, round_up
from fxcompress.formats.tiles import LINE, layout_of
from fxcompress.kernels.checks import check_bias, check_linear
from fxcompress.kernels.cpu.activations import RUN, InputCoding
from fxcompress.kernels.cpu.dot import Operands
from fxcompress.kernels.cpu.jit import Kernel, float_bits
from fxcompress.kernels.cpu.linear_kernel import POINTERS, LinearVariant, Schedule, generate_linear
from fxcompress.kernels.cpu.memory import prefer_huge_pages, scratch
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.weights import WeightCoding, weight_arguments

_STAGED_BYTES = 256 << 10
"""Staged tokens per task: with a block of weights, they stay in a level 2 cache."""

_SMALLEST_BATCH = 48
"""Tokens that share one pass over the weights, however wide they are."""

TASK_PRODUCTS = 1 << 17
"""Multiply-adds that pay for waking a thread."""

_STAGING_COST, _STREAMING_COST = 32, 16
"""Staging one input, and fetching one weight, in multiply-adds."""

_pack_pointers = struct.Struct(f"{len(POINTERS)}Q").pack


def linear_variant(
    target: Target, format: WeightFormat, activations: ActivationFormat, dtype: torch.dtype, tokens: int
) -> LinearVariant:
    weight = WeightCoding.of(format)
    grouped = activations.group is not None and activations.group < format.columns
    segment = weight.group or (activations.group if grouped else None) or LARGEST_GROUP
    weight = weight._replace(chunk=math.gcd(weight.chunk, segment))
    is_integer, is_static = activations.quantized and not activations.fp8, activations.peak is not None
    needs_sums = not format.symmetric or target.dot(Operands(format.bits, activations.limit)).offset != format.midpoint
    inputs = InputCoding(is_integer, activations.fp8, grouped, segment, activations.limit, is_static, needs_sums)
    variant = LinearVariant(target, weight, inputs, dtype, None)
    if 0 < tokens <= variant.tile.tokens:
        return variant._replace(lone_tile=tokens)
    has_whole_chunks = segment % CHUNK == layout_of(format).depth % CHUNK == 0
    return (
        variant._replace(weight=weight._replace(chunk=CHUNK))
        if variant.looks_for_headroom and has_whole_chunks
        else variant
    )


def most_staged_tokens(variant: LinearVariant, format: WeightFormat) -> int:
    return max(_STAGED_BYTES // variant.inputs.bytes_per_token(layout_of(format).depth), _SMALLEST_BATCH)


def schedule_for(variant: LinearVariant, format: WeightFormat, tokens: int, threads: int, groups: int = 1) -> Schedule:
    """The rows are in `groups` that each have their own inputs."""
    tile, depth = variant.tile, layout_of(format).depth
    block_rows = tile.vectors * variant.target.lanes
    blocks = ceil_div(format.rows // groups, block_rows)
    tasks = max(1, min(threads, tokens * format.rows * depth // TASK_PRODUCTS))
    token_bytes, most_tokens = variant.inputs.bytes_per_token(depth), most_staged_tokens(variant, format)

    def task_cost(split: tuple[int, int]) -> int:
        task_tokens, task_rows = ceil_div(tokens, split[0]), ceil_div(blocks, split[1]) * block_rows
        passes = ceil_div(task_tokens, most_tokens)
        return task_tokens * (task_rows + _STAGING_COST) + passes * task_rows * _STREAMING_COST

    most_token_parts = 1 if variant.lone_tile else tasks
    splits = [(parts, min(blocks, tasks // parts)) for parts in range(1, most_token_parts + 1)]
    token_parts, row_parts = min(splits, key=task_cost)
    task_tokens = max(1, ceil_div(tokens, token_parts))
    batch_tokens = round_up(ceil_div(task_tokens, ceil_div(task_tokens, most_tokens)), tile.tokens)
    task_bytes = round_up(4 * (depth + RUN) + batch_tokens * token_bytes, 2 * LINE)
    return Schedule(tokens, token_parts, row_parts, batch_tokens, token_bytes, task_bytes)


def sizes_of(schedule: Schedule, format: WeightFormat, activations: ActivationFormat) -> tuple[int, ...]:
    """The kernel's arguments that follow its pointers."""
    return *schedule, *weight_arguments(format), float_bits(activations.peak or 0)


@functools.cache
def _kernel(variant: LinearVariant) -> Kernel:
    return Kernel(generate_linear(variant), variant.target)


class _Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    sizes: bytes
    scratch_bytes: int
    format: WeightFormat
    weight_shape: tuple[int]
    bias_shape: tuple[int]
    out_shape: tuple[int, ...]


@functools.lru_cache(maxsize=8192)
def _launch(shape: torch.Size, dtype: torch.dtype, format_text: str, activations_text: str, threads: int) -> _Launch:
    """All that follows from shapes and formats, worked out once."""
    format, activations = WeightFormat.parse(format_text), ActivationFormat.parse(activations_text)
    check_linear(shape, dtype, format, activations)
    tokens = math.prod(shape[:-1])
    variant = linear_variant(host_target(), format, activations, dtype, tokens)
    schedule = schedule_for(variant, format, tokens, threads)
    sizes = sizes_of(schedule, format, activations)
    tasks = schedule.token_parts * schedule.row_parts
    shapes = (layout_of(format).nbytes,), (format.rows,), (*shape[:-1], format.rows)
    packed_sizes = struct.pack(f"{len(sizes)}q", *sizes)
    return _Launch(_kernel(variant), tasks, packed_sizes, tasks * schedule.task_bytes, format, *shapes)


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, activations: str) -> Tensor:
    dtype = x.dtype
    launch = _launch(x.shape, dtype, format, activations, torch.get_num_threads())
    kernel, tasks, sizes, scratch_bytes, parsed, weight_shape, bias_shape, out_shape = launch
    if weight.shape != weight_shape or weight.dtype is not torch.uint8:
        check_packed(weight, parsed, x.device)
    bias_address = 0
    if bias is not None:
        if bias.shape != bias_shape or bias.dtype is not dtype:
            check_bias(bias, dtype, parsed)
        bias = bias.contiguous()
        bias_address = bias.data_ptr()
    x, weight, out = x.contiguous(), weight.contiguous(), x.new_empty(*out_shape)
    prefer_huge_pages(out)
    addresses = x.data_ptr(), weight.data_ptr(), bias_address, out.data_ptr(), scratch.reserve(scratch_bytes)
    kernel.run(tasks, _pack_pointers(*addresses) + sizes)
    return out
