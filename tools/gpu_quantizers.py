"""The steps of gpu_check.py for convolutions, 2-bit weights, and `quantize`, `dequantize` and `fake_quantize`."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from gpu_steps import BF16, F16, GPU, Result, require
from random_weights import random_convolution, random_weight

from fxcompress.formats.packing import pack, repack
from fxcompress.formats.quantized import WeightFormat
from fxcompress.formats.windows import Window
from fxcompress.kernels import ops, reference
from fxcompress.kernels.cuda.timing import seconds_per_call
from fxcompress.kernels.cuda.tuning import agrees


def convolution(kernel: int, groups: int, shape: tuple[int, ...]) -> Result:
    window = Window.parse(f"{kernel}x{kernel} stride 1x1 pad 1x1 and 1x1 dilation 1x1 groups {groups}")
    x, codes, bias, _, *settings = random_convolution(window, shape, shape[1], "int8", "int8", F16)
    x, bias = x.to(GPU, memory_format=torch.channels_last), bias.to(GPU)
    codes = repack(codes, WeightFormat.parse(settings[1]), GPU)
    dense = torch.randn(shape[1], shape[1] // groups, kernel, kernel).to(GPU, F16, memory_format=torch.channels_last)

    def run(weight: torch.Tensor) -> torch.Tensor:
        return ops.quantized_convolution(x, weight, bias, None, *settings)

    expected = reference.quantized_convolution(x, codes, bias, None, *settings)
    require(agrees(run(codes).movedim(1, -1), expected.movedim(1, -1)), "wrong")
    theirs = seconds_per_call(lambda weight: F.conv2d(x, weight, bias, padding=1, groups=groups), dense)
    ratio = theirs / seconds_per_call(run, codes)
    return f"{ratio:.2f}x cuDNN float16", "1x", ratio >= 1


def two_bits(width: int) -> Result:
    x, seconds = torch.randn(1, width).to(GPU, BF16), []
    for format in (f"{width}x{width} int{bits}/128" for bits in (4, 2)):
        run = functools.partial(ops.quantized_linear, x, bias=None, format=format, activations="float")
        seconds.append(seconds_per_call(run, pack(random_weight(WeightFormat.parse(format), GPU))))
    return f"{seconds[0] / seconds[1]:.2f}x int4", "1.6x", seconds[0] >= 1.6 * seconds[1]


def quantizers(bits: int, symmetric: bool, groups: int, size: int) -> Result:
    x, seed = torch.randn(groups, size).to(GPU, F16), torch.tensor(5, dtype=torch.int32).to(GPU)
    few = min(groups, 64)
    codes, parameters = ops.quantize(x, groups, bits, symmetric)
    require(torch.equal(codes[:few].cpu(), reference.quantize(x[:few].cpu(), few, bits, symmetric)[0]), "wrong codes")
    restored = ops.dequantize(codes, parameters, bits, F16)
    require(torch.equal(restored, reference.dequantize(codes, parameters, bits, F16)), "wrong values")
    faked = reference.fake_quantize(x[:few].cpu(), few, bits, symmetric, None, seed.cpu())
    require(torch.equal(ops.fake_quantize(x, groups, bits, symmetric, None, seed)[:few].cpu(), faked), "wrong grid")
    least = seconds_per_call(restored.copy_, x) * (x.nbytes + codes.nbytes + parameters.nbytes) / (2 * x.nbytes)
    shares = (
        least / seconds_per_call(lambda each: ops.quantize(each, groups, bits, symmetric), x),
        least / seconds_per_call(lambda each: ops.dequantize(each, parameters, bits, F16), codes),
    )
    return "{:.0%} and {:.0%} of a copy's bandwidth".format(*shares), "70%", min(shares) >= 0.7


def steps(small: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    for kernel, groups, shape in ((3, 1, (32, 64, 56, 56)), (1, 1, (32, 1024, 14, 14)), (3, 2, (32, 512, 14, 14))):
        name = f"convolution {kernel}x{kernel}, {shape[1]} channels in {groups}"
        yield name, functools.partial(convolution, kernel, groups, (1, 16, 1, 1) if small else shape)
    yield "int2, 1 token", functools.partial(two_bits, 64 if small else 16384)
    for bits, symmetric, size in ((8, True, 4096), (4, False, 128)):
        name = f"quantize and dequantize, {bits} bits in groups of {size}"
        yield name, functools.partial(quantizers, bits, symmetric, 2 if small else (1 << 27) // size, size)
