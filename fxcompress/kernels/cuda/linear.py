"""The linear op on CUDA: check the arguments, and run them in the chosen way."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxcompress.formats.packing import check_packed
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels import checks
from fxcompress.kernels.cuda.routes import run_linear
from fxcompress.kernels.cuda.tilings import Problem, gpu_of, token_class
from fxcompress.kernels.cuda.tuning import tiling_for, tune


@functools.lru_cache(maxsize=8192)
def problem_of(shape: torch.Size, dtype: torch.dtype, device: torch.device, format: str, activations: str) -> Problem:
    formats = WeightFormat.parse(format), ActivationFormat.parse(activations)
    checks.check_linear(shape, dtype, *formats)
    return Problem(gpu_of(device), *formats, dtype, token_class(math.prod(shape[:-1])))


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, activations: str) -> Tensor:
    checks.check_same_device(weight, x, bias)
    problem = problem_of(x.shape, x.dtype, x.device, format, activations)
    check_packed(weight, problem.format, x.device)
    if bias is not None:
        checks.check_bias(bias, x.dtype, problem.format)
        bias = bias.contiguous()
    shape = *x.shape[:-1], problem.format.rows
    if not x.numel():
        return x.new_empty(shape)
    with torch.cuda.device(x.device):
        matrix = x.contiguous().view(-1, x.shape[-1])
        return run_linear(problem, tiling_for(problem), matrix, weight.contiguous(), bias).view(shape)


class Tuning(TorchFunctionMode):
    """Tunes each linear op before it runs."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.ops.fxcompress.quantized_linear.default and args[0].numel():
            x, weight, bias, *formats = args
            with torch.cuda.device(x.device):
                problem = problem_of(x.shape, x.dtype, x.device, *formats)
                tune(problem, weight, None if bias is None else bias.contiguous())
        return func(*args, **kwargs or {})
