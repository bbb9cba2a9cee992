"""The first stage of a linear op: balance and round its inputs, into a type that tensor cores take."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxcompress.formats import quantized
from fxcompress.formats.fragments import FragmentLayout
from fxcompress.formats.quantized import ActivationFormat, ceil_div
from fxcompress.formats.windows import Window
from fxcompress.kernels.cuda.formulas import Source, evaluate, inner_sizes, places_of, row_means, text_of
from fxcompress.kernels.cuda.weights import load_floats

_SMALLEST_PEAK = tl.constexpr(quantized.SMALLEST_PEAK)
_TILE = 8192
"""Inputs that a program holds at once."""


class Staged(NamedTuple):
    """Inputs are `values` times a scale for each token."""

    values: Tensor
    scales: Tensor | None = None
    sums: Tensor | None = None
    """Of each token's codes, where int8 inputs meet asymmetric weights."""


class Patches(NamedTuple):
    """A run of the patches of contiguous images [count, height, width, channels]."""

    images: Tensor
    window: Window
    first: int
    count: int  # type: ignore[assignment]


class _Rounding(NamedTuple):
    quantized: bool
    fp8: bool
    limit: float
    is_static: bool
    group: int
    groups: int
    tile_groups: int
    tile_columns: int
    formula: str | None
    """What gives the inputs, unless they are patches."""


class _Taps(NamedTuple):
    kernel_width: int
    stride_y: int
    stride_x: int
    top: int
    left: int
    dilation_y: int
    dilation_x: int
    channels: int
    group_channels: int


@triton.jit
def _load(
    source: tl.tuple,
    weight: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    layout: tl.constexpr,
    rounding: tl.constexpr,
    taps: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Balanced inputs from column `start` of each group from `first` on, with their columns and which are stored."""
    within = start + tl.arange(0, rounding.tile_columns)[None, :]
    columns = (first + tl.arange(0, rounding.tile_groups))[:, None] * rounding.group + within
    inside = (within < rounding.group) & (columns < layout.columns)
    if taps is None:
        operands, means, places = source
        values = evaluate(tl.constexpr(rounding.formula), operands, means, places, columns, inside, layout.columns)
        values = tl.where(inside, values, 0.0)
    else:
        x, top, left, height, width = source
        tap = columns // taps.group_channels
        line, place = top + tap // taps.kernel_width * taps.dilation_y, left + tap % taps.kernel_width * taps.dilation_x
        is_pixel = inside & (line >= 0) & (line < height) & (place >= 0) & (place < width)
        addresses = x + (line * width + place) * taps.channels + columns % taps.group_channels
        values = tl.load(addresses, mask=is_pixel, other=0.0).to(tl.float32)
    if layout.balanced:
        values -= load_floats(weight, layout.centre, columns, inside)
        values *= load_floats(weight, layout.gain, columns, inside)
    return values, columns, (within < rounding.group) & (columns < layout.input_columns)


@triton.jit
def _peaks(
    source: tl.tuple,
    weight: tl.tensor,
    first: tl.tensor,
    layout: tl.constexpr,
    rounding: tl.constexpr,
    taps: tl.constexpr,
) -> tl.tensor:
    """The bits of each group's largest magnitude. As an integer NaN is the largest, so it cannot get lost."""
    peaks = tl.full((tl.constexpr(rounding.tile_groups), 1), _SMALLEST_PEAK, tl.float32).to(tl.int32, bitcast=True)
    for start in range(0, rounding.group, rounding.tile_columns):
        values, _, _ = _load(source, weight, first, start, layout, rounding, taps)
        peaks = tl.maximum(peaks, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True))
    return peaks


@triton.jit
def _rounded(values: tl.tensor, fp8: tl.constexpr) -> tl.tensor:
    """Adding a number next to which floats are spaced as the codes are does the rounding."""
    if fp8:
        exponent = tl.maximum(values.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
        rounder = (exponent + (20 << 23) + (1 << 22)).to(tl.float32, bitcast=True)
    else:
        rounder = 1.5 * 2**23
    return values + rounder - rounder


@triton.jit(do_not_specialize=["first_patch", "height", "width", "out_height", "out_width"])
def _stage_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    staged: tl.tensor,
    scales: tl.tensor,
    sums: tl.tensor,
    static_peak: tl.tensor,
    first_patch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    layout: tl.constexpr,
    rounding: tl.constexpr,
    taps: tl.constexpr,
) -> None:
    """Without `taps`, `x` holds a formula's operands, and `height` and `width` are their `inner_sizes`."""
    token = tl.program_id(0).to(tl.int64)
    if taps is None:
        places, is_row = places_of(token, height, width), tl.full((1, 1), True, tl.int1)
        tile: tl.constexpr = rounding.tile_groups * rounding.tile_columns
        source = x, row_means(tl.constexpr(rounding.formula), x, places, is_row, layout.columns, tile), places
    else:
        line, place, group = (first_patch + token) // out_width, (first_patch + token) % out_width, tl.program_id(1)
        image = x + line // out_height * height * width * taps.channels + group * taps.group_channels
        top, left = line % out_height * taps.stride_y - taps.top, place * taps.stride_x - taps.left
        source = image, top, left, height, width  # type: ignore[assignment]
        token += group * tl.num_programs(0)
    staged += token * layout.input_columns
    bits = tl.zeros((), tl.int32)
    for first in range(0, rounding.groups, rounding.tile_groups):
        bits = tl.maximum(bits, tl.max(_peaks(source, weight, first, layout, rounding, taps)))
    token_peak, limit = bits.to(tl.float32, bitcast=True), tl.full((), rounding.limit, tl.float32)
    nan_if_infinite = token_peak - token_peak
    if rounding.is_static:
        token_peak = tl.cast(static_peak, tl.float32)
    tl.store(scales + token, tl.div_rn(token_peak, limit) + nan_if_infinite)

    total = tl.zeros((), tl.int32)
    for first in range(0, rounding.groups, rounding.tile_groups):
        if rounding.groups == 1:
            peaks = token_peak
        else:
            peaks = _peaks(source, weight, first, layout, rounding, taps).to(tl.float32, bitcast=True)
        for start in range(0, rounding.group, rounding.tile_columns):
            values, columns, inside = _load(source, weight, first, start, layout, rounding, taps)
            if rounding.is_static:
                values = tl.minimum(tl.maximum(values, -peaks), peaks)
            values *= tl.div_rn(limit, peaks)
            if rounding.quantized:
                values = _rounded(values, rounding.fp8)
            if rounding.groups > 1:
                values *= tl.div_rn(peaks, token_peak)
            tl.store(staged + columns, values.to(staged.dtype.element_ty), mask=inside)
            if sums is not None:
                total += tl.sum(values.to(tl.int32))
    if sums is not None:
        tl.store(sums + token, total)


def stage(
    source: Source | Patches, weight: Tensor, layout: FragmentLayout, format: ActivationFormat, dtype: torch.dtype
) -> Staged:
    """Float inputs are scaled like codes, so that float16 holds them at any size."""
    x: Any
    if isinstance(source, Source):
        x, formula, taps = source.strided_operands, text_of(source.formula), None
        grid, places = (source.rows, 1), [0, *inner_sizes(source.shape), 0, 0]
    else:
        x, formula, window, sizes = source.images, None, source.window, source.images.shape[1:3]
        grid, places = (source.count, window.groups), [source.first, *sizes, *window.places(sizes)]
        steps = *window.stride, *window.before, *window.dilation
        taps = _Taps._make((window.kernel[1], *steps, x.shape[3], x.shape[3] // window.groups))
    tokens, depth = grid[0] * grid[1], layout.input_columns
    group = min(format.group or depth, depth)
    groups, tile_columns = ceil_div(depth, group), min(triton.next_power_of_2(group), _TILE)
    tile_groups = min(triton.next_power_of_2(groups), _TILE // tile_columns)
    numbers = format.quantized, format.fp8, float(format.limit), bool(format.peak)
    rounding = _Rounding(*numbers, group, groups, tile_groups, tile_columns, formula)
    sums = weight.new_empty(tokens, dtype=torch.int32) if dtype == torch.int8 and not layout.symmetric else None
    staged = Staged(weight.new_empty((tokens, depth), dtype=dtype), weight.new_empty(tokens, dtype=torch.float32), sums)
    warps = max(1, tile_groups * tile_columns // 512)
    if tokens:
        # A fused multiply-add would round some inputs otherwise than the reference does.
        _stage_kernel[grid](
            x, weight, *staged, format.peak, *places, layout, rounding, taps, num_warps=warps, enable_fp_fusion=False
        )
    return staged
