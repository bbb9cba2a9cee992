"""Dense attention is torch's. Its flash kernel takes grouped heads; calls that it refuses are put in ungrouped form."""

import torch
from torch import Tensor

from fxcompress.kernels.fused import Attend


def attend(part: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    batch, heads, queries, size = query.shape
    shared = key.shape[1]
    if shared == heads or _suits_flash(query, key, value, mask, part.is_causal):
        return part(query, key, value, mask)
    group = heads // shared
    if part.is_causal or (mask is not None and mask.shape[1:3] != (1, 1)):
        return part(query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), mask)
    # All queries see the same keys, so a group's heads can pass for more queries, and the cache is not copied.
    out = part(query.reshape(batch, shared, group * queries, size), key, value, mask)
    return out.unflatten(1, (group, queries)).permute(0, 2, 3, 1, 4).contiguous().flatten(2, 3)


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    call = torch.backends.cuda.SDPAParams(query, key, value, mask, 0.0, is_causal, True)
    return torch.backends.cuda.can_use_flash_attention(call)
