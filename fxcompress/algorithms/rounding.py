"""Round a weight to the nearest point of its grid."""

import torch
from torch import Tensor

from fxcompress.formats.quantized import FP8, FP8_LIMIT, Balance, QuantizedWeight, WeightFormat, in_groups

_SLAB = 1 << 19
"""Elements rounded at a time: the temporaries stay in the cache, and never double the model's memory."""


def _stored_scale(step: Tensor) -> Tensor:
    """The next bfloat16 up, so that the grid still spans its group."""
    bits = step.clamp(min=torch.finfo(torch.float32).tiny).view(torch.int32)
    return ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32)


def _grid(groups: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """The scale and zero of each group. Every grid holds zero exactly."""
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    if format.fp8:
        return _stored_scale(torch.maximum(high, -low) / FP8_LIMIT), torch.zeros_like(high)
    if format.symmetric:
        scales = _stored_scale(torch.maximum(high / (format.midpoint - 1), low / -format.midpoint))
        return scales, torch.full_like(scales, format.midpoint)
    steps = 2 * format.midpoint - 1
    scales = _stored_scale((high / 2 - low / 2) / (steps / 2))
    return scales, (-low / scales).round()


def round_to_nearest(weight: Tensor, format: WeightFormat, balance: Balance | None = None) -> QuantizedWeight:
    """No value moves by more than half a step of its grid."""
    codes = weight.new_empty(format.rows, format.columns, dtype=torch.uint8)
    scales = weight.new_empty(format.rows, format.groups, dtype=torch.bfloat16)
    zeros = weight.new_empty(format.rows, format.groups, dtype=torch.uint8)
    height = max(1, _SLAB // format.columns)
    for start in range(0, format.rows, height):
        rows = slice(start, start + height)
        slab = weight[rows].float().contiguous()
        groups = in_groups(slab if balance is None else slab / balance.gain, format.group_width)
        scale, zero = _grid(groups, format)
        scaled = groups / scale[..., None]
        if format.fp8:
            rounded = scaled.to(FP8).view(torch.uint8)
        else:
            rounded = scaled.round_().add_(zero[..., None]).clamp_(0, 2 * format.midpoint - 1)
        codes[rows], scales[rows], zeros[rows] = rounded.flatten(1)[:, : format.columns], scale, zero
    return QuantizedWeight(format, codes, scales, None if format.symmetric else zeros, balance)
