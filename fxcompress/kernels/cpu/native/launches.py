"""Check the operands of each part, choose its kernel, and cut its work into tasks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxcompress.formats.packing import CPU, check_packed
from fxcompress.formats.quantized import ceil_div, round_up
from fxcompress.formats.tiles import PANEL, layout_of
from fxcompress.kernels import fused
from fxcompress.kernels.checks import check_bias, check_float, check_linear
from fxcompress.kernels.cpu.activations import RUN
from fxcompress.kernels.cpu.attention import attention_kernel
from fxcompress.kernels.cpu.attention_tiles import AttentionVariant
from fxcompress.kernels.cpu.dense_attention import Dense, DenseOneQuery
from fxcompress.kernels.cpu.jit import Kernel, float_bits
from fxcompress.kernels.cpu.linear import TASK_PRODUCTS, linear_variant, most_staged_tokens
from fxcompress.kernels.cpu.linear_kernel import LinearVariant
from fxcompress.kernels.cpu.native.planning import Argument, Buffer, Prelude, Schedule, broadcast_strides
from fxcompress.kernels.cpu.product_kernel import generate_product, scratch_bytes, with_unsigned_inputs
from fxcompress.kernels.cpu.rows_kernel import Reading, generate_round, generate_rows
from fxcompress.kernels.cpu.targets import Target, host_target
from fxcompress.kernels.cpu.vector import Code
from fxcompress.kernels.cpu.weights import weight_arguments
from fxcompress.kernels.formulas import COPY, Formula

Maker = Callable[[Sequence[int], torch.dtype], Buffer]
"""Makes room for a part's result."""

_TASK_ELEMENTS = 1 << 11
_TASKS_PER_THREAD = 8
"""Where work is long, so that a thread that falls behind holds up the others only briefly."""
_LONG_TASK = 64
"""In the least work that pays for a task."""
_FAR = 1 << 30
_LONG_ATTENTION = 512


@functools.cache
def _kernel(target: Target, generate: Callable[..., Code], *settings: Any) -> Kernel:
    return Kernel(generate(*settings), target)


def _tasks(schedule: Schedule, work: int) -> int:
    """`work` counts the least that pays for a task."""
    rounds = min(_TASKS_PER_THREAD, work // (_LONG_TASK * schedule.threads)) if schedule.threads > 1 else 1
    return rounds * schedule.threads if rounds > 1 else max(1, min(schedule.threads, work))


def _four_axes(values: Sequence[int], fill: int) -> list[int]:
    """Of three, the first is the batch and the second the tokens."""
    return [values[0], fill, *values[1:]] if len(values) == 3 else [*[fill] * (4 - len(values)), *values]


def _result_shape(operands: Sequence[Buffer]) -> list[int]:
    rank = max(each.view.ndim for each in operands)
    shape = [1] * rank
    for each in operands:
        for axis, size in enumerate(each.view.shape, rank - each.view.ndim):
            if size != 1 and shape[axis] not in (1, size):
                raise ValueError(f"shapes {[list(each.view.shape) for each in operands]} do not broadcast")
            shape[axis] = shape[axis] if size == 1 else size
    return shape


def _reading(formula: Formula, operands: Sequence[Buffer], shape: list[int]) -> tuple[Reading, list[Argument]]:
    arguments: list[Argument] = [*_four_axes(shape, 1)]
    is_narrow = []
    for each in operands:
        check_float(each.view.dtype)
        *strides, last = _four_axes([0] * (len(shape) - each.view.ndim) + broadcast_strides(each.view), 0)
        arguments += each, *strides
        is_narrow.append(last == 0)
    dtypes = tuple(each.view.dtype for each in operands)
    return Reading(formula, dtypes, tuple(is_narrow), shape[-1] % RUN == 0), arguments


def _write_rows(
    schedule: Schedule, formula: Formula, operands: Sequence[Buffer], out: Buffer, live: Argument
) -> Buffer:
    shape = _result_shape(operands)
    reading, arguments = _reading(formula, operands, shape)
    tasks, rows = _tasks(schedule, math.prod(shape) // _TASK_ELEMENTS), math.prod(shape[:-1])
    place = (*out.strides()[:3], out.length(2)) if out.loose else (*_four_axes(out.view.stride(), 0)[:3], arguments[2])
    kernel, tasks = _kernel(host_target(), generate_rows, reading, out.view.dtype), min(tasks, rows)
    schedule.launch(kernel, tasks, out, [tasks, live, out, *place, *arguments])
    return out


def contiguous(schedule: Schedule, buffer: Buffer) -> Buffer:
    if buffer.view.is_contiguous():
        return buffer
    return _write_rows(schedule, COPY, [buffer], schedule.temporary(buffer.view.shape, buffer.view.dtype), None)


def _rows(schedule: Schedule, make: Maker, part: fused.Rows, *operands: Buffer, live: Argument = None) -> Buffer:
    return _write_rows(schedule, part.formula, operands, make(_result_shape(operands), part.dtype), live)


def _append(schedule: Schedule, make: Maker, part: fused.Append, past: Buffer, *operands: Buffer) -> Buffer:
    shape = _result_shape(operands)
    if len(shape) != 4 or [*past.view.shape[:2], shape[2], past.view.shape[3]] != shape:
        raise ValueError(f"a cache of shape {list(past.view.shape)} cannot take new tokens of shape {shape}")
    return _write_rows(schedule, part.formula, operands, make(shape, past.view.dtype), None)


@functools.lru_cache(maxsize=8192)
def _variant(part: fused.Round | fused.Product, tokens: int, target: Target) -> LinearVariant:
    return with_unsigned_inputs(
        linear_variant(target, part.format, part.activations, part.dtype, tokens), part.has_small_pairs
    )


def _staged_sizes(variant: LinearVariant, part: fused.Round | fused.Product, tokens: int) -> tuple[int, int]:
    """The bytes of a token, and where the signs of the tiles start."""
    token_bytes = variant.inputs.bytes_per_token(layout_of(part.format).depth)
    return token_bytes, round_up(tokens, variant.tile.tokens) * token_bytes


def _round(
    schedule: Schedule, make: Maker, part: fused.Round, weight: Buffer, *operands: Buffer, live: Argument = None
) -> tuple[Buffer | Prelude, list[int]]:
    """Gives the staged bytes or, for a lone tile, the way to them; and the shape that they stand for."""
    shape, target = _result_shape(operands), host_target()
    check_linear(shape, part.dtype, part.format, part.activations)
    check_packed(weight.view, part.format, CPU)
    tokens, (reading, arguments) = math.prod(shape[:-1]), _reading(part.formula, operands, shape)
    variant = _variant(part, tokens, target)
    (token_bytes, signs), tiles = _staged_sizes(variant, part, tokens), ceil_div(tokens, variant.tile.tokens)
    staged = None if variant.lone_tile else schedule.temporary([signs + tiles], torch.uint8)
    tasks, peak = (
        min(tiles, _tasks(schedule, math.prod(shape) // _TASK_ELEMENTS)),
        float_bits(part.activations.peak or 0),
    )
    arguments = [
        tasks,
        staged and live,
        staged,
        token_bytes,
        signs,
        peak,
        weight,
        *weight_arguments(part.format),
        *arguments,
    ]
    kernel, room = (
        _kernel(target, generate_round, reading, variant.for_staging()),
        4 * (layout_of(part.format).depth + RUN),
    )
    if staged is None:
        return Prelude(kernel, arguments, room + signs + tiles), shape
    schedule.launch(kernel, tasks, staged, arguments, room)
    return staged, shape


def _product(
    schedule: Schedule,
    make: Maker,
    part: fused.Product,
    rounded: tuple[Buffer | Prelude, list[int]],
    weight: Buffer,
    bias: Buffer | None,
    *operands: Buffer,
    live: Argument = None,
) -> Buffer:
    (staged, (*leading, _)), format, target = rounded, part.format, host_target()
    check_packed(weight.view, format, CPU)
    if bias is not None:
        check_bias(bias.view, bias.view.dtype, format)
    tokens, shape = math.prod(leading), (*leading, format.rows)
    others: list[Argument] = []
    for each in operands:
        is_whole = each.view.shape[-1:] == shape[-1:] and each.view.numel() == math.prod(shape)
        if not is_whole and (each.view.shape[-1:], each.view.numel()) != (shape[-1:], format.rows):
            raise ValueError(f"a tensor of shape {list(each.view.shape)} cannot join a product of shape {list(shape)}")
        others += contiguous(schedule, each), format.rows * is_whole
    variant, layout = _variant(part, tokens, target), layout_of(format)
    variant = variant._replace(dtype=bias.view.dtype if bias else torch.float32)
    (token_bytes, signs), block_rows = _staged_sizes(variant, part, tokens), variant.tile.vectors * target.lanes
    tasks, blocks = (
        _tasks(schedule, tokens * format.rows * layout.depth // TASK_PRODUCTS),
        ceil_div(format.rows, block_rows),
    )
    token_parts = ceil_div(tokens, most_staged_tokens(variant, format))
    if blocks * token_parts < schedule.threads:
        token_parts = min(tasks, ceil_div(tokens, variant.tile.tokens))
    row_parts, out = min(blocks, ceil_div(tasks, max(1, token_parts))), make(shape, part.dtype)
    prelude, shared = (staged, None) if isinstance(staged, Prelude) else (None, staged)
    places = shared, token_bytes, signs, weight, bias and contiguous(schedule, bias), out
    arguments = [shared and live, (*leading, 1)[0], *places, tokens, token_parts, row_parts]
    dtypes = tuple(each.view.dtype for each in (out, *operands))
    ahead = weight if token_parts == 1 else None, blocks // row_parts * block_rows // PANEL * layout.panel_bytes
    kernel = _kernel(target, generate_product, variant, part.formula, dtypes)
    arguments += *weight_arguments(format), *others
    room = scratch_bytes(variant, layout.depth)
    schedule.launch(kernel, token_parts * row_parts, out, arguments, room, ahead if ahead[0] else (None, 0), prelude)
    return out


def _attend(
    schedule: Schedule,
    make: Maker,
    part: fused.Attend,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    mask: Buffer | None,
    live: Argument = None,
) -> Buffer:
    (batch, heads, queries, size), (_, key_heads, _, value_size) = query.view.shape, value.view.shape
    found = [(*each.view.shape[:2], each.view.shape[3], each.view.dtype) for each in (key, value)]
    fits_mask = not mask or all(
        own in (1, full) for own, full in zip(mask.view.shape[:3], query.view.shape, strict=False)
    )
    if found != [(batch, key_heads, each, query.view.dtype) for each in (size, value_size)] or not fits_mask:
        shapes = [list(each.view.shape) for each in (query, key, value, mask) if each]
        raise ValueError(f"an attention's query, key, value and mask do not fit together: {shapes}")
    for length in (value.length(2), *([mask.length(3)] if mask else [])):
        schedule.require_equal(key.length(2), length)
    masks = (mask, None) if mask and mask.view.shape[2] == 1 else (None, mask)
    out, is_lone = make((batch, queries, heads, value_size), query.view.dtype), queries == 1
    by_head, together = out._replace(view=out.view.transpose(1, 2)), 1
    if is_lone and not part.is_causal and not (mask and mask.view.shape[1] > 1):
        counts = (count for count in (4, 3, 2) if not heads // key_heads % count)
        queries = together = next((count for count in counts if batch * heads // count >= schedule.threads), 1)
        heads //= together
        query, by_head = (
            each._replace(view=each.view[:, :, 0].unflatten(1, (heads, together))) for each in (query, by_head)
        )
    tile = 16 if queries <= 16 else 32 if queries < _LONG_ATTENTION else 64
    types = [each.view.dtype if each else None for each in masks]
    variant = AttentionVariant(
        host_target(), query.view.dtype, tile, max(32, tile), size, value_size, types[0], types[1], together
    )
    kernel, room = attention_kernel(DenseOneQuery if is_lone else Dense, variant)
    rows = ceil_div(queries, tile)
    items = batch * heads * rows
    claim = max(1, ceil_div(items, schedule.threads * (1 if is_lone else 4 * _TASKS_PER_THREAD)))
    scale = float_bits(size**-0.5 if part.scale is None else part.scale)
    arguments: list[Argument] = [
        items,
        claim,
        live if part.skips_queries and not is_lone else None,
        live,
        batch,
        rows,
        heads,
    ]
    arguments += heads // key_heads, queries, key.length(2), -_FAR, 0 if part.is_causal else _FAR, scale
    for each in (query, key, value, *masks, by_head):
        arguments += each, *(each.strides()[:3] if each else [0] * 3), 1
    schedule.launch(kernel, ceil_div(items, claim), out, arguments, room)
    return out


PLANNERS: dict[type[fused.Part], Callable[..., Any]] = {
    fused.Rows: _rows,
    fused.Append: _append,
    fused.Round: _round,
    fused.Product: _product,
    fused.Attend: _attend,
}
