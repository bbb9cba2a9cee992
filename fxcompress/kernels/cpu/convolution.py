"""Launch the convolution kernel."""

import functools
import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.packing import CPU
from fxcompress.kernels.convolution_call import Convolution
from fxcompress.kernels.cpu.convolution_kernel import ConvolutionVariant, Geometry, generate_convolution
from fxcompress.kernels.cpu.jit import Kernel, float_bits
from fxcompress.kernels.cpu.linear import linear_variant, schedule_for, sizes_of
from fxcompress.kernels.cpu.linear_kernel import POINTERS
from fxcompress.kernels.cpu.memory import prefer_huge_pages, scratch
from fxcompress.kernels.cpu.targets import Target, host_target

_pack_pointers = struct.Struct(f"{1 + len(POINTERS)}Q").pack


def convolution_variant(target: Target, formats: Convolution, dtype: torch.dtype) -> ConvolutionVariant:
    window = formats.window
    linear = linear_variant(target, formats.format, formats.activations, dtype, tokens=0)
    return ConvolutionVariant(linear, window.taps > 1 or any(window.before + window.after))


def _geometry(formats: Convolution, shape: torch.Size) -> Geometry:
    window, channels = formats.window.planar, shape[formats.window.channel_axis]
    sizes = (1, *shape[formats.window.channel_axis + 1 :])[-2:]
    (height, width), are_neighbours = window.kernel, window.groups == window.dilation[1] == 1
    runs = (1, width) if are_neighbours else (width, 1)
    steps = *window.stride, *window.before, *window.dilation
    return Geometry(
        *sizes, channels, *window.places(sizes), height, *runs, *steps, window.groups, formats.group_channels
    )  # type: ignore[call-arg]


@functools.cache
def _kernel(variant: ConvolutionVariant) -> Kernel:
    return Kernel(generate_convolution(variant), variant.linear.target)


class _Launch(NamedTuple):
    kernel: Kernel
    tasks: int
    sizes: bytes
    scratch_bytes: int
    formats: Convolution
    x_strides: tuple[int, ...]
    out_shape: torch.Size
    out_strides: tuple[int, ...]


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


@functools.lru_cache(maxsize=8192)
def _launch(
    shape: torch.Size, dtype: torch.dtype, texts: tuple[str, ...], low: float | None, high: float | None, threads: int
) -> _Launch:
    """All that follows from shapes and formats, worked out once."""
    formats = Convolution.parse(*texts)
    out_shape, variant = formats.result_shape(shape, dtype), convolution_variant(host_target(), formats, dtype)
    schedule = schedule_for(variant.linear, formats.format, math.prod(out_shape[:-1]), threads, formats.window.groups)
    bounds = map(float_bits, (-math.inf if low is None else low, math.inf if high is None else high))
    sizes = (*sizes_of(schedule, formats.format, formats.activations), *_geometry(formats, shape), *bounds)
    tasks, packed = schedule.token_parts * schedule.row_parts, struct.pack(f"{len(sizes)}q", *sizes)
    axis = formats.window.channel_axis
    x_shape = *shape[:axis], *shape[axis + 1 :], shape[axis]
    x, out = (torch.empty(each, device="meta").movedim(-1, axis) for each in (x_shape, out_shape))
    return _Launch(
        _kernel(variant), tasks, packed, tasks * schedule.task_bytes, formats, x.stride(), out.shape, out.stride()
    )


def quantized_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    window: str,
    format: str,
    activations: str,
    low: float | None,
    high: float | None,
) -> Tensor:
    launch = _launch(x.shape, x.dtype, (window, format, activations), low, high, torch.get_num_threads())
    kernel, tasks, sizes, scratch_bytes, formats, x_strides, out_shape, out_strides = launch
    out = x.new_empty_strided(out_shape, out_strides)
    formats.check_tensors(out, weight, bias, residual, CPU)
    prefer_huge_pages(out)
    x, weight, bias = _laid_out(x, x_strides), weight.contiguous(), None if bias is None else bias.contiguous()
    residual = None if residual is None else _laid_out(residual, out_strides)
    addresses = [0 if each is None else each.data_ptr() for each in (residual, x, weight, bias, out)]
    kernel.run(tasks, _pack_pointers(*addresses, scratch.reserve(scratch_bytes)) + sizes)
    return out
