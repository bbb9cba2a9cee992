"""When products of 8-bit weights fit the 16-bit sums of AVX2, which makes it faster.

With headroom, a chunk's do, for inputs that are not negative. With small pairs, two do, for any inputs.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fxcompress.formats.bit_fields import CHUNK, QUAD
from fxcompress.formats.quantized import QuantizedWeight, WeightFormat, in_groups

HEADROOM, SMALL_PAIRS = 1, 2
LARGEST_PAIR = (2**15 - 1) // 255
LARGEST_SUM = (2**15 - 1) // 127
ADDENDS = CHUNK // 2
"""Weights that share a 16-bit sum: the first or the second pair of each quad, in a chunk."""


def can_have_headroom(format: WeightFormat) -> bool:
    return format.bits == 8 and format.symmetric and not format.fp8


def largest_sums(values: Tensor) -> Tensor:
    """Along the last axis, the most that the positive, or the negative, weights of one sum add up to."""
    pairs = in_groups(values, CHUNK).unflatten(-1, (-1, QUAD))
    total, size = (each.sum(-2).unflatten(-1, (2, 2)).sum(-1) for each in (pairs, pairs.abs()))
    return (size / 2 + total.abs() / 2).amax((-2, -1))


def largest_pairs(values: Tensor) -> Tensor:
    pairs = in_groups(values, 2)
    return (pairs[..., 0] + pairs[..., 1]).abs().amax(-1)


def _stays_within(weight: QuantizedWeight, largest: Callable[[Tensor], Tensor], limit: int) -> bool:
    """Most weights that do not show that in their first rows."""
    slabs = weight.codes.tensor_split([1, 16, *range(256, len(weight.codes), 256)])
    sums = (largest(slab.to(torch.float32) - weight.format.midpoint) for slab in slabs)
    return can_have_headroom(weight.format) and all(bool((each <= limit).all()) for each in sums)


def has_headroom(weight: QuantizedWeight) -> bool:
    return _stays_within(weight, largest_sums, LARGEST_SUM)


def has_small_pairs(weight: QuantizedWeight) -> bool:
    return _stays_within(weight, largest_pairs, LARGEST_PAIR)
