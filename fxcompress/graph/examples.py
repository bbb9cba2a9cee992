"""Give an example other sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def resized(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeat a tensor along each axis."""
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    return tensor
