"""What each op asks of its arguments. Kernels work on raw pointers, so nothing reaches one unchecked."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxcompress.formats.pruned import SparseFormat
from fxcompress.formats.quantized import ActivationFormat, WeightFormat

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_float(dtype: torch.dtype) -> None:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"these ops work in float32, float16 and bfloat16, not {dtype}")


def check_input(shape: Sequence[int], dtype: torch.dtype, format: WeightFormat | SparseFormat) -> None:
    check_float(dtype)
    if not shape or shape[-1] != format.columns:
        raise ValueError(f"a '{format}' weight takes inputs of width {format.columns}, not of shape {list(shape)}")


def check_linear(shape: Sequence[int], dtype: torch.dtype, format: WeightFormat, activations: ActivationFormat) -> None:
    check_input(shape, dtype, format)
    activations.check_fits(format)


def check_bias(bias: Tensor, dtype: torch.dtype, format: WeightFormat | SparseFormat) -> None:
    if bias.dtype != dtype or bias.shape != (format.rows,):
        raise ValueError(f"the bias must be {dtype} [{format.rows}], not {bias.dtype} {list(bias.shape)}")


def check_same_device(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.device != first.device:
            raise ValueError(f"one argument is on {first.device}, but another is on {other.device}")


def check_embedding(indices: Tensor, dtype: torch.dtype) -> None:
    check_float(dtype)
    if indices.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"indices must be int64 or int32, not {indices.dtype}")
