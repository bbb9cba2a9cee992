"""The convolution on CUDA: the linear op's kernels, on a cache-sized run of patches at a time."""

import torch
from torch import Tensor

from fxcompress.formats.fragments import layout_of
from fxcompress.kernels.checks import check_same_device
from fxcompress.kernels.convolution_call import Convolution
from fxcompress.kernels.cuda.activations import Patches, stage
from fxcompress.kernels.cuda.routes import run_product
from fxcompress.kernels.cuda.tilings import DENSE, Problem, candidates, gpu_of, token_class

_STAGED_BYTES, _FEWEST_STAGED = 16 << 20, 1024


def run_convolution(
    problem: Problem, formats: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    """`x` is [images, height, width, channels], and `out` is [patches, channels]. Both are contiguous."""
    layout, groups, dtype = layout_of(formats.format), formats.window.groups, problem.staged_type or torch.float16
    tiling = next(each for each in candidates(problem) if each != DENSE)
    tiling = tiling._replace(parts=1) if groups > 1 else tiling
    count = max(_FEWEST_STAGED, _STAGED_BYTES // (groups * layout.input_columns * dtype.itemsize))
    for first in range(0, len(out), count):
        results = out[first : first + count]
        inputs = stage(
            Patches(x, formats.window.planar, first, len(results)), weight, layout, formats.activations, dtype
        )
        run_product(layout, tiling, inputs, weight, bias, results, groups)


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
    check_same_device(weight, x, bias, residual)
    formats = Convolution.parse(window, format, activations)
    axis, results = formats.window.channel_axis, x.new_empty(formats.result_shape(x.shape, x.dtype))
    out, matrix = results.movedim(-1, axis), results.view(-1, formats.format.rows)
    formats.check_tensors(out, weight, bias, residual, x.device)
    if out.numel():
        images = x.movedim(axis, -1).contiguous().view(-1, *(1, *x.shape[axis + 1 :])[-2:], x.shape[axis])
        problem = Problem(gpu_of(x.device), formats.format, formats.activations, x.dtype, token_class(len(matrix)))
        with torch.cuda.device(x.device):
            run_convolution(
                problem, formats, images, weight.contiguous(), None if bias is None else bias.contiguous(), matrix
            )
    if residual is not None:
        out += residual
    return out if low is None and high is None else out.clamp_(low, high)
