"""The one meaning of each op, in plain PyTorch. Every kernel and ONNX form is tested against it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.packing import unpack
from fxcompress.formats.quantized import ActivationFormat, WeightFormat, narrow


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, activations: str) -> Tensor:
    product = unpack(weight, WeightFormat.parse(format)).linear(x.float(), ActivationFormat.parse(activations))
    return narrow(product if bias is None else product + bias.float(), x.dtype)


def quantized_embedding(indices: Tensor, weight: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return narrow(F.embedding(indices, unpack(weight, WeightFormat.parse(format)).dequantize()), dtype)
