"""Turn arguments in the manner of `scaled_dot_product_attention` into a call of the attention op."""

import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from fxcompress.kernels.attention_call import AttentionCall


def as_mask(mask: Tensor) -> Tensor:
    """Integers, as a tokenizer gives them, are flags."""
    return mask if mask.is_floating_point() or mask.dtype == torch.bool else mask != 0


def batch_shape(*tensors: Tensor) -> Sequence[int]:
    """The axes before the heads."""
    shapes = [tensor.shape[:-3] for tensor in tensors]
    return shapes[0] if all(shape == shapes[0] for shape in shapes) else torch.broadcast_shapes(*shapes)


def _in_four_axes(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    if tensor.ndim == 4 and tensor.shape[:1] == batch:
        return tensor
    last = (1, 1, 1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *last).reshape(math.prod(batch), *last)


def _causal_offset(mask: object) -> int | None:
    """Where the queries start, if the mask is torch's `causal_lower_right` or `causal_upper_left`."""
    bias = sys.modules.get("torch.nn.attention.bias")  # slow to import, and whoever has such a mask has done so
    if bias is None or not isinstance(mask, bias.CausalBias):
        return None
    return int(mask.seq_len_kv - mask.seq_len_q) if mask.variant == bias.CausalVariant.LOWER_RIGHT else 0


def attention_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: str,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    offset: int = 0,
) -> AttentionCall:
    tensors = query, key, value
    if not all(isinstance(each, Tensor) and each.ndim >= 2 for each in tensors):
        raise ValueError("query, key and value must be tensors of [..., heads, tokens, size]")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(query.device.type)) for each in tensors)
    if (causal_offset := _causal_offset(attn_mask)) is not None:
        attn_mask, is_causal, offset = None, True, causal_offset
    batch = batch_shape(*tensors)
    padding = None if key_mask is None else as_mask(key_mask)[..., None, None, :]
    bias = None if attn_mask is None else as_mask(attn_mask)
    if padding is None and bias is not None and bias.shape[-2:-1] in ((), (1,)):
        padding, bias = bias, None
    masks = (mask if mask is None or len(batch) <= 1 else _in_four_axes(mask, batch) for mask in (padding, bias))
    operands = (_in_four_axes(each, batch) for each in (query, key, value))
    return AttentionCall(*operands, *masks, layout, offset, None, 0 if is_causal else None, scale)  # type: ignore[call-arg, arg-type]
