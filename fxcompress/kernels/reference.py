"""The one meaning of each op, in plain PyTorch. Every kernel and ONNX form is tested against it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.block_index import block_index
from fxcompress.formats.packing import unpack
from fxcompress.formats.quantized import ActivationFormat, WeightFormat, narrow
from fxcompress.kernels.attention_call import AttentionCall
from fxcompress.kernels.pruned_call import Formats


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, activations: str) -> Tensor:
    product = unpack(weight, WeightFormat.parse(format)).linear(x.float(), ActivationFormat.parse(activations))
    return narrow(product if bias is None else product + bias.float(), x.dtype)


def pruned_linear(x: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None, *texts: str) -> Tensor:
    """An input that is NaN or infinite is sure to reach only the rows that keep its column."""
    formats = Formats.parse(*texts)
    product = F.linear(formats.activations.round(x.float()), formats.dense(weight, indices))
    return narrow(product if bias is None else product + bias.float(), x.dtype)


def quantized_embedding(indices: Tensor, weight: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return narrow(F.embedding(indices, unpack(weight, WeightFormat.parse(format)).dequantize()), dtype)


def sum_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def as_addend(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -math.inf)
    return mask.masked_fill(mask == torch.finfo(mask.dtype).min, -math.inf)


def sparse_attention(*arguments: Any) -> Tensor:
    """The op's first result."""
    call = AttentionCall(*arguments)
    query, key, value = (each.to(sum_type(each)) for each in call[:3])
    (_, heads, queries, _), keys, block = query.shape, key.shape[2], call.block
    region = call.region(block, block)._replace(before=None, after=None)
    index = block_index(call.layout, heads, region)
    blocks = torch.zeros(index.heads, region.rows, region.columns, dtype=torch.bool, device="cpu")
    blocks[tuple(map(torch.from_numpy, index.coordinates()))] = True
    rows, columns = torch.arange(queries, device=query.device)[:, None], torch.arange(keys, device=query.device)
    is_live = blocks.to(query.device)[:, (rows + call.offset) // block - region.first_row, columns // block]
    lowest, highest = call.diagonals
    is_visible = is_live.repeat(heads // index.heads, 1, 1) & (columns - rows >= lowest) & (columns - rows <= highest)
    scores = query @ key.repeat_interleave(heads // key.shape[1], 1).mT * call.factor
    for addend in (as_addend(mask) for mask in (call.padding, call.bias) if mask is not None):
        scores, is_visible = scores + addend, is_visible & (addend != -math.inf)
    sees_any = is_visible.any(-1, keepdim=True)
    weights = scores.masked_fill(~is_visible, -math.inf).masked_fill(~sees_any, 0).softmax(3) * sees_any
    return (weights @ value.repeat_interleave(heads // value.shape[1], 1)).to(call.query.dtype)
