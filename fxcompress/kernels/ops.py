"""Schemas, shape functions and dispatch."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxcompress.formats.packing import check_packed
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels import checks, convolution_call, gathered, groupwise_call, pruned_call
from fxcompress.kernels.attention_call import SCHEMA, AttentionCall
from fxcompress.kernels.cpu import attention as cpu_attention
from fxcompress.kernels.cpu import convolution as cpu_convolution
from fxcompress.kernels.cpu import embedding as cpu_embedding
from fxcompress.kernels.cpu import groupwise as cpu_groupwise
from fxcompress.kernels.cpu import linear as cpu_linear
from fxcompress.kernels.cpu import pruned as cpu_pruned


@functools.cache
def cuda_module(name: str) -> ModuleType:
    """Triton is optional and slow to import, so it is not loaded until a CUDA tensor needs it."""
    try:
        return importlib.import_module(f"fxcompress.kernels.cuda.{name}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"The CUDA kernels need {error.name}. Install it, or install fxcompress with its 'triton' extra."
        ) from error


# `torch.library.custom_op` would add about 10 microseconds to each call.
_library = torch.library.Library("fxcompress", "DEF")


def _define(schema: str, on_the_cpu: ModuleType) -> Any:
    """The op's kernels have its name, in modules of the same name for each device."""
    name, family = schema.partition("(")[0], on_the_cpu.__name__.rpartition(".")[2]
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, getattr(on_the_cpu, name), "CPU")
    _library.impl(name, lambda *args: getattr(cuda_module(family), name)(*args), "CUDA")
    return getattr(torch.ops.fxcompress, name).default


quantized_linear = _define(
    "quantized_linear(Tensor x, Tensor weight, Tensor? bias, str format, str activations) -> Tensor", cpu_linear
)
quantized_embedding = _define(
    "quantized_embedding(Tensor indices, Tensor weight, str format, ScalarType dtype) -> Tensor", cpu_embedding
)
quantized_convolution = _define(f"quantized_convolution({convolution_call.SCHEMA}) -> Tensor", cpu_convolution)
pruned_linear = _define(f"pruned_linear({pruned_call.SCHEMA}) -> Tensor", cpu_pruned)
sparse_attention = _define(f"sparse_attention({SCHEMA}) -> (Tensor, Tensor)", cpu_attention)
sparse_attention_backward = _define(
    f"sparse_attention_backward(Tensor gradient, Tensor out, Tensor statistics, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
    cpu_attention,
)
quantize = _define("quantize(Tensor x, SymInt groups, int bits, bool symmetric) -> (Tensor, Tensor)", cpu_groupwise)
dequantize = _define("dequantize(Tensor codes, Tensor parameters, int bits, ScalarType dtype) -> Tensor", cpu_groupwise)
fake_quantize = _define(
    "fake_quantize(Tensor x, SymInt groups, int bits, bool symmetric, Tensor? bounds, Tensor? seed) -> Tensor",
    cpu_groupwise,
)

torch.library.register_fake(quantize, groupwise_call.quantize_results, lib=_library)
torch.library.register_fake(dequantize, groupwise_call.dequantize_result, lib=_library)
torch.library.register_fake(fake_quantize, groupwise_call.fake_result, lib=_library)
torch.library.register_autograd(fake_quantize, lambda _, gradient: (gradient, *[None] * 5), lib=_library)


@torch.library.register_fake(quantized_linear, lib=_library)
def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, activations: str) -> Tensor:
    parsed = WeightFormat.parse(format)
    checks.check_linear(x.shape, x.dtype, parsed, ActivationFormat.parse(activations))
    check_packed(weight, parsed)
    if bias is not None:
        checks.check_bias(bias, x.dtype, parsed)
    return x.new_empty((*x.shape[:-1], parsed.rows))


@torch.library.register_fake(quantized_convolution, lib=_library)
def _fake_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any) -> Tensor:
    formats = convolution_call.Convolution.parse(*rest[:3])
    out = x.new_empty(formats.result_shape(x.shape, x.dtype)).movedim(-1, formats.window.channel_axis)
    formats.check_tensors(out, weight, bias, residual, None)
    return out


@torch.library.register_fake(pruned_linear, lib=_library)
def _fake_pruned(x: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None, *texts: str) -> Tensor:
    formats = pruned_call.Formats.parse(*texts)
    formats.check_input(x.shape, x.dtype)
    formats.check_weight(weight, indices, bias, x.dtype)
    return x.new_empty((*x.shape[:-1], formats.sparse.rows))


@torch.library.register_fake(quantized_embedding, lib=_library)
def _fake_embedding(indices: Tensor, weight: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    parsed = WeightFormat.parse(format)
    checks.check_embedding(indices, dtype)
    check_packed(weight, parsed)
    return indices.new_empty((*indices.shape, parsed.columns), dtype=dtype)


@torch.library.register_fake(sparse_attention, lib=_library)
def _fake_attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = AttentionCall(*arguments)
    call.check()
    return call.results()


@torch.library.register_fake(sparse_attention_backward, lib=_library)
def _fake_attention_backward(gradient: Tensor, out: Tensor, statistics: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in arguments[:3])


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.weight, ctx.formats = inputs[1:3], pruned_call.Formats.parse(*inputs[4:])


def _pruned_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Only for the input, which a budget needs to weigh the layers before this one."""
    return gradient @ ctx.formats.dense(*ctx.weight).to(gradient.dtype), *[None] * 6


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])


def _attention_gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, statistics, *tensors = ctx.saved_tensors
    if any(ctx.needs_input_grad[3:5]):
        gradients = gathered.gradients(AttentionCall(*tensors, *ctx.settings), gradient, ctx.needs_input_grad[:5])
    else:
        gradients = *sparse_attention_backward(gradient, out, statistics, *tensors, *ctx.settings), None, None
    return *gradients, *[None] * len(ctx.settings)


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("sparse_attention has no second derivative")


torch.library.register_autograd(pruned_linear, _pruned_gradient, setup_context=_keep_weight, lib=_library)
torch.library.register_autograd(sparse_attention, _attention_gradients, setup_context=_keep_for_backward, lib=_library)
torch.library.register_autograd(sparse_attention_backward, _no_second_derivative, lib=_library)
