"""The one meaning of each op, in plain PyTorch. Every kernel and ONNX form is tested against it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.block_index import block_index
from fxcompress.formats.packing import unpack
from fxcompress.formats.quantized import SMALLEST_PEAK, ActivationFormat, WeightFormat, narrow
from fxcompress.kernels.attention_call import AttentionCall
from fxcompress.kernels.convolution_call import Convolution
from fxcompress.kernels.groupwise_call import MIXERS, Scheme, nibbles_joined, nibbles_parted
from fxcompress.kernels.pruned_call import Formats


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, format: str, activations: str) -> Tensor:
    product = unpack(weight, WeightFormat.parse(format)).linear(x.float(), ActivationFormat.parse(activations))
    return narrow(product if bias is None else product + bias.float(), x.dtype)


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
    """The linear op on each patch of each group, plus the residual, clamped."""
    formats = Convolution.parse(window, format, activations)
    patches, groups = formats.window.as_rows(formats.window.unfolded(x.float())), formats.window.groups
    products = unpack(weight, formats.format).linear(patches, formats.activations).unflatten(-1, (groups, -1))
    result = products.diagonal(dim1=-3, dim2=-2).mT.reshape(formats.result_shape(x.shape, x.dtype))
    result = (result if bias is None else result + bias.float()).movedim(-1, formats.window.channel_axis)
    result = result if residual is None else result + residual.float()
    return narrow(result if low is None and high is None else result.clamp(low, high), x.dtype)


def pruned_linear(x: Tensor, weight: Tensor, indices: Tensor, bias: Tensor | None, *texts: str) -> Tensor:
    """An input that is NaN or infinite is sure to reach only the rows that keep its column."""
    formats = Formats.parse(*texts)
    product = F.linear(formats.activations.round(x.float()), formats.dense(weight, indices))
    return narrow(product if bias is None else product + bias.float(), x.dtype)


def quantized_embedding(indices: Tensor, weight: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    return narrow(F.embedding(indices, unpack(weight, WeightFormat.parse(format)).dequantize()), dtype)


def _in_groups(x: Tensor, groups: int, scheme: Scheme, bounds: Tensor | None = None) -> tuple[Tensor, ...]:
    """The float32 groups, their two statistics, and half of their grids' widths, or NaN."""
    values = x.float().reshape(groups, -1)
    low, high = (scheme.statistics(values) if bounds is None else bounds).split(1, dim=1)
    reach = torch.maximum(low.abs(), high.abs()) if scheme.symmetric else high / 2 - low / 2
    return values, low, high, reach + (reach - reach)


def quantize(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    (values, low, _, reach), half = _in_groups(x, groups, Scheme(bits, symmetric)), 1 << (bits - 1)
    multiplier = torch.where(reach < SMALLEST_PEAK, 1, torch.full_like(reach, half) / reach)
    offset = torch.zeros_like(low) if symmetric else -half - low * multiplier
    codes = (values * multiplier + offset).nan_to_num(-half).round().clamp(-half, half - 1).to(torch.int8).view(x.shape)
    return codes if bits == 8 else nibbles_joined(codes), torch.cat([1 / multiplier, offset][: 2 - symmetric], dim=1)


def dequantize(codes: Tensor, parameters: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    levels, (scale, *offset) = codes if bits == 8 else nibbles_parted(codes), parameters.split(1, dim=1)
    return narrow((levels.reshape(len(scale), -1) - sum(offset)) * scale, dtype).view(levels.shape)


def _noise(count: int, seed: Tensor) -> Tensor:
    bits = (torch.arange(count, device=seed.device) * MIXERS[0] ^ seed) % 2**32
    for mixer in MIXERS[1:]:
        bits = (bits ^ (bits >> 16)) * mixer % 2**32
    return (bits >> 8) / 2**24 - 0.5


def fake_quantize(
    x: Tensor, groups: int, bits: int, symmetric: bool, bounds: Tensor | None, seed: Tensor | None
) -> Tensor:
    scheme = Scheme(bits, symmetric)
    values, low, high, reach = _in_groups(x, groups, scheme, bounds)
    if scheme.is_signs:
        result = torch.where(values < 0, -high, high) * ((values.abs() > low) | (bits == 1)) + (reach - reach)
        return narrow(result, x.dtype).view(x.shape)
    is_flat, step, lowest = reach < SMALLEST_PEAK, reach / scheme.half, -scheme.half * symmetric
    divisor = torch.where(is_flat, 1, step)
    zero = 0 if symmetric else torch.where(is_flat, low, step * (low / divisor).round())
    scaled = (values - zero) / divisor + (0 if seed is None else _noise(x.numel(), seed).view(groups, -1))
    return narrow(scaled.round().clamp(lowest, lowest + 2**bits - 1) * step + zero, x.dtype).view(x.shape)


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
