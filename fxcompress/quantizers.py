"""Quantize any tensor in groups. It is flattened and cut into equal runs, so a group may straddle rows."""

import torch
from torch import Tensor

from fxcompress.kernels import ops


def quantize(x: Tensor, groups: int = 1, bits: int = 8, symmetric: bool = True) -> tuple[Tensor, Tensor]:
    """int8 codes in the shape of `x`, and float32 parameters [groups, 1], or [groups, 2] if not symmetric.

    At 4 bits the last axis halves, with the first of each pair in the high nibble.
    """
    return ops.quantize(x.detach(), groups, bits, symmetric)


def dequantize(codes: Tensor, parameters: Tensor, bits: int = 8, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values that the results of `quantize` stand for: (code - offset) * scale."""
    return ops.dequantize(codes, parameters.detach(), bits, dtype)


def fake_quantize(
    x: Tensor,
    groups: int = 1,
    bits: int = 8,
    symmetric: bool = True,
    *,
    stochastic: bool = False,
    bounds: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A new tensor with the values of `x` on a grid. The gradient passes straight through.

    Args:
        bits: 1 to 16. Where symmetric, 2 is ternary and 1 is binary.
        stochastic: Round up or down at random, so that the mean is kept.
        bounds: float32 [groups, 2], a low and a high value that take the place of each group's own extremes.
        generator: For stochastic rounding. Without it, torch's own is used.
    """
    seed = torch.randint(2**31, (), dtype=torch.int32, device=x.device, generator=generator) if stochastic else None
    return ops.fake_quantize(x, groups, bits, symmetric, bounds, seed)
