"""Schemas, shape functions and dispatch."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from fxcompress.formats.packing import check_packed
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.kernels import checks
from fxcompress.kernels.cpu import embedding as cpu_embedding
from fxcompress.kernels.cpu import linear as cpu_linear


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
_library.define(
    "quantized_linear(Tensor x, Tensor weight, Tensor? bias, str format, str activations) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.define(
    "quantized_embedding(Tensor indices, Tensor weight, str format, ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("quantized_linear", cpu_linear.quantized_linear, "CPU")
_library.impl("quantized_embedding", cpu_embedding.quantized_embedding, "CPU")
_library.impl("quantized_linear", lambda *args: cuda_module("linear").quantized_linear(*args), "CUDA")
_library.impl("quantized_embedding", lambda *args: cuda_module("embedding").quantized_embedding(*args), "CUDA")

quantized_linear = torch.ops.fxcompress.quantized_linear.default
quantized_embedding = torch.ops.fxcompress.quantized_embedding.default


@torch.library.register_fake(quantized_linear, lib=_library)
def _fake_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, activations: str) -> Tensor:
    parsed = WeightFormat.parse(format)
    checks.check_linear(x.shape, x.dtype, parsed, ActivationFormat.parse(activations))
    check_packed(weight, parsed)
    if bias is not None:
        checks.check_bias(bias, x.dtype, parsed)
    return x.new_empty((*x.shape[:-1], parsed.rows))


@torch.library.register_fake(quantized_embedding, lib=_library)
def _fake_embedding(indices: Tensor, weight: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    parsed = WeightFormat.parse(format)
    checks.check_embedding(indices, dtype)
    check_packed(weight, parsed)
    return indices.new_empty((*indices.shape, parsed.columns), dtype=dtype)
