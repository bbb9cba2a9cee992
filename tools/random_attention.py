"""Random calls of the attention op, and how far its results are from the reference's."""

import math
from typing import Any

import torch
from torch import Tensor

from fxcompress import kernels
from fxcompress.formats.block_patterns import BlockPattern
from fxcompress.formats.block_spans import Sparsity
from fxcompress.kernels import reference
from fxcompress.kernels.attention_call import AttentionCall

BIGBIRD = {"mode": "bigbird", "num_random_blocks": 1}


def _mask(kind: str | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
    if kind is None:
        return None
    keeps = torch.rand(shape) > 0.3
    if kind == "float":
        hiding = torch.where(torch.rand(shape) > 0.5, -math.inf, torch.finfo(dtype).min)
        return torch.where(keeps, torch.randn(shape), hiding).to(dtype)
    return keeps


def random_call(
    queries: int,
    keys: int | None = None,
    *,
    config: dict[str, Any] = BIGBIRD,
    block: int = 16,
    batch: int = 1,
    heads: tuple[int, int] = (2, 2),
    sizes: tuple[int, int] = (32, 32),
    dtype: torch.dtype = torch.float32,
    padding: str | None = None,
    bias: str | None = None,
    reach: tuple[int, int | None, int | None] = (0, None, None),
    device: torch.device | str = "cpu",
) -> AttentionCall:
    """Masks are "bool" or "float". Heads are interleaved in memory, as a model's are."""
    keys = queries if keys is None else keys
    shapes = (queries, heads[0], sizes[0]), (keys, heads[1], sizes[0]), (keys, heads[1], sizes[1])
    tensors = [torch.randn(batch, *shape).to(device, dtype).transpose(1, 2) for shape in shapes]
    masks = _mask(padding, (batch, 1, 1, keys), dtype), _mask(bias, (heads[0], queries, keys), dtype)
    layout = str(Sparsity(BlockPattern(**config, block=block)))
    return AttentionCall(*tensors, *(each if each is None else each.to(device) for each in masks), layout, *reach, None)  # type: ignore[call-arg, arg-type]


def error_in_tolerances(call: AttentionCall, backward: bool = True) -> float:
    """The worst row of the output and the gradients, against the reference in float64. Up to 1 is rounding."""
    with torch.no_grad():
        out, statistics = kernels.sparse_attention(*call)
        gradient = torch.randn(out.shape).to(out.device, out.dtype)
        found = [out, *(kernels.sparse_attention_backward(gradient, out, statistics, *call) if backward else ())]
    masks = [each if each is None else each.cpu() for each in call[3:5]]
    with torch.enable_grad():
        exact = [each.detach().cpu().double().requires_grad_() for each in call[:3]]
        result = reference.sparse_attention(*exact, *masks, *call[5:])
        expected = [result, *(torch.autograd.grad(result, exact, gradient.cpu().double()) if backward else ())]
    tolerance = max(2e-5, 4 * torch.finfo(out.dtype).eps)
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, out.dtype)
        errors, sizes = (ours.cpu() - theirs.detach()).norm(dim=-1), theirs.detach().norm(dim=-1)
        shares = (errors / (tolerance * sizes.clamp(min=1))).nan_to_num(math.inf)
        worst = max(worst, float(shares.max()) if shares.numel() else 0)
    return worst
