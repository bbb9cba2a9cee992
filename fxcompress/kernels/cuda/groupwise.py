"""`quantize`, `dequantize` and `fake_quantize` on CUDA. A group is read twice, once from the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fxcompress.formats import quantized
from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels import groupwise_call
from fxcompress.kernels.cuda.results import narrow
from fxcompress.kernels.cuda.tilings import gpu_of
from fxcompress.kernels.groupwise_call import PIECE, Backend, Job, Tensors

_TILE = 2048
_SMALLEST_PEAK = tl.constexpr(quantized.SMALLEST_PEAK)
_TERNARY_THRESHOLD = tl.constexpr(groupwise_call.TERNARY_THRESHOLD)
_FIRST_MIXER, _SECOND_MIXER, _THIRD_MIXER = map(tl.constexpr, groupwise_call.MIXERS)


class _Work(NamedTuple):
    op: str
    half: int
    symmetric: bool
    is_signs: bool
    is_packed: bool
    height: int
    width: int


@triton.jit
def _rounded(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < 2.0**22, values + 1.5 * 2**23 - 1.5 * 2**23, values)


@triton.jit
def _clamped(values: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """A NaN stays."""
    return tl.where(values < low, low, tl.where(values > high, high, values))


@triton.jit
def _sums_above(starts: tl.tensor, size: tl.tensor, bar: tl.tensor, width: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the magnitudes that are not at or below the bar, and how many those are."""
    sums, counts = tl.zeros(starts.shape, tl.float32), tl.zeros(starts.shape, tl.int32)
    for start in range(0, size, width):
        columns = start + tl.arange(0, width)[None, :]
        sizes = tl.abs(tl.load(starts + columns, mask=columns < size, other=0.0).to(tl.float32))
        sums += tl.sum(tl.where(sizes <= bar, 0.0, sizes), 1, keep_dims=True)
        counts += tl.sum((sizes > bar).to(tl.int32), 1, keep_dims=True)
    return sums, counts


@triton.jit
def _statistics(starts: tl.tensor, size: tl.tensor, work: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """As `Scheme.statistics`."""
    width: tl.constexpr = work.width
    if work.is_signs:
        low = tl.zeros(starts.shape, tl.float32)
        high = _sums_above(starts, size, low, width)[0] / size
        if work.half == 2:
            low = high * _TERNARY_THRESHOLD
            sums, counts = _sums_above(starts, size, low, width)
            high = sums / tl.maximum(counts, 1)
    else:
        first = tl.load(starts).to(tl.float32)
        low, high, poison = first, first, first * 0
        for start in range(0, size, width):
            columns = start + tl.arange(0, width)[None, :]
            values = tl.where(columns < size, tl.load(starts + columns, mask=columns < size).to(tl.float32), first)
            low = tl.minimum(low, tl.min(values, 1, keep_dims=True))
            high = tl.maximum(high, tl.max(values, 1, keep_dims=True))
            poison += tl.sum(values * 0, 1, keep_dims=True)
        high += poison
    return low, high


@triton.jit
def _noise(positions: tl.tensor, seed: tl.tensor) -> tl.tensor:
    bits = (positions.to(tl.uint32) * _FIRST_MIXER) ^ tl.load(seed).to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 16)) * _SECOND_MIXER
    bits = (bits ^ (bits >> 16)) * _THIRD_MIXER
    return (bits >> 8).to(tl.float32) * 2.0**-24 - 0.5


@triton.jit
def _fake(
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    reach: tl.tensor,
    positions: tl.tensor,
    seed: tl.tensor,
    work: tl.constexpr,
) -> tl.tensor:
    if work.is_signs:
        signed = tl.where(x < 0, -high, high)
        return (signed if work.half == 1 else tl.where(tl.abs(x) > low, signed, 0.0)) + (low - low + (high - high))
    else:
        lowest: tl.constexpr = -work.half if work.symmetric else 0
        is_flat, step = reach < _SMALLEST_PEAK, reach * (1 / work.half)
        divisor = tl.where(is_flat, 1.0, step)
        zero = 0.0 if work.symmetric else tl.where(is_flat, low, step * _rounded(tl.div_rn(low, divisor)))
        scaled = tl.div_rn(x - zero, divisor)
        if seed is not None:
            scaled += _noise(positions, seed)
        return _rounded(_clamped(scaled, lowest, lowest + 2 * work.half - 1)) * step + zero


@triton.jit(do_not_specialize=["group_count"])
def groupwise_kernel(
    source: tl.tensor,
    out: tl.tensor,
    parameters: tl.tensor,
    statistics: tl.tensor,
    seed: tl.tensor,
    group_count: tl.tensor,
    size: tl.tensor,
    piece: tl.tensor,
    work: tl.constexpr,
) -> None:
    """A program takes one piece of each of a few groups. Past the last group, it repeats that one."""
    height: tl.constexpr = work.height
    width: tl.constexpr = work.width
    program, pieces = tl.program_id(0).to(tl.int64), tl.cdiv(size, piece)
    groups = tl.minimum(program // pieces * height + tl.arange(0, height), group_count - 1)[:, None]
    if work.op != "fake_quantize":
        parameters += groups * (1 if work.symmetric else 2)
    if work.op == "dequantize":
        scale, offset = tl.load(parameters), 0.0 if work.symmetric else tl.load(parameters + 1)
    else:
        if statistics is None:
            low, high = _statistics(source + groups * size, size, work)
        else:
            low, high = tl.load(statistics + 2 * groups), tl.load(statistics + 2 * groups + 1)
        reach = tl.maximum(tl.abs(low), tl.abs(high)) if work.symmetric else high * 0.5 - low * 0.5
        reach += low - low + (high - high)
    if work.op == "quantize":
        ones = tl.full(reach.shape, 1.0, tl.float32)
        multiplier = tl.where(reach < _SMALLEST_PEAK, 1.0, tl.div_rn(ones * work.half, reach))
        offset = 0.0 if work.symmetric else -(low * multiplier) - work.half
        tl.store(parameters, tl.div_rn(ones, multiplier))
        if not work.symmetric:
            tl.store(parameters + 1, offset)

    first = program % pieces * piece
    for start in range(first, tl.minimum(first + piece, size), width):
        columns, pairs = start + tl.arange(0, width)[None, :], start // 2 + tl.arange(0, width // 2)[None, :]
        positions, bytes = groups * size + columns, groups * (size // 2) + pairs
        if work.op == "dequantize" and work.is_packed:
            both = tl.load(source + bytes, mask=pairs < size // 2).to(tl.int32)
            x = tl.join(both >> 4, both << 28 >> 28).reshape(height, width).to(tl.float32)
        else:
            x = tl.load(source + positions, mask=columns < size).to(tl.float32)
        if work.op == "quantize":
            scaled = x * multiplier + offset
            codes = _rounded(_clamped(tl.where(scaled == scaled, scaled, -work.half), -work.half, work.half - 1))
            if work.is_packed:
                even, odd = tl.split(codes.to(tl.int32).reshape(height, width // 2, 2))
                tl.store(out + bytes, ((even << 4) | (odd & 0xF)).to(tl.int8), mask=pairs < size // 2)
            else:
                tl.store(out + positions, codes.to(tl.int8), mask=columns < size)
        else:
            values = (
                (x - offset) * scale if work.op == "dequantize" else _fake(x, low, high, reach, positions, seed, work)
            )
            tl.store(out + positions, narrow(values, out.dtype.element_ty), mask=columns < size)


def run_groupwise(job: Job, tensors: Tensors, groups: int, size: int) -> None:
    width, piece, scheme = min(_TILE, max(2, triton.next_power_of_2(size))), PIECE if job.is_given else size, job.scheme
    work = _Work(job.op, scheme.half, scheme.symmetric, scheme.is_signs, job.is_packed, _TILE // width, width)
    grid = (ceil_div(groups, work.height) * ceil_div(size, piece),)
    # A fused multiply-add would round some values otherwise than the reference does.
    groupwise_kernel[grid](*tensors, groups, size, piece, work, enable_fp_fusion=False)


def _run(job: Job, tensors: Tensors, groups: int, size: int) -> None:
    with torch.cuda.device(tensors.out.device):
        run_groupwise(job, tensors, groups, size)


_backend = Backend(_run, lambda x: 4 * gpu_of(x.device).processors)
quantize, dequantize, fake_quantize = _backend.quantize, _backend.dequantize, _backend.fake_quantize
