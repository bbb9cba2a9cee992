"""Linear layers and convolutions, both as matrices that multiply rows of inputs."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_PATCHES = 1024
"""From one image or signal. Neighbouring ones are much alike."""


class Geometry(NamedTuple):
    """A linear layer has no kernel."""

    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] | None = ()
    """None is "same"."""
    dilation: tuple[int, ...] = ()
    groups: int = 1
    is_transposed: bool = False

    @property
    def columns_per_channel(self) -> int:
        return 1 if self.is_transposed else math.prod(self.kernel)

    def matrices(self, weight: Tensor) -> Tensor:
        """[groups, outputs, columns]. A transposed convolution maps one position's channels to a whole patch."""
        grouped = weight.reshape(self.groups, len(weight) // self.groups, -1)
        return grouped.mT if self.is_transposed else grouped

    def weight(self, matrices: Tensor, shape: tuple[int, ...]) -> Tensor:
        return (matrices.mT if self.is_transposed else matrices).reshape(shape)

    def patches(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """[groups, rows, columns], from a convolution's input."""
        rank = len(self.kernel)
        x = x.reshape(-1, *x.shape[-1 - rank :])
        if not self.is_transposed:
            spans = [dilation * (size - 1) for size, dilation in zip(self.kernel, self.dilation, strict=True)]
            same = [(span // 2, span - span // 2) for span in spans]
            edges = same if self.padding is None else [(each, each) for each in self.padding]
            x = F.pad(x, [side for pair in reversed(edges) for side in pair])
            for at, span in enumerate(spans):
                x = x.unfold(2 + at, span + 1, self.stride[at])[..., :: self.dilation[at]]
        x = x.movedim(1, 1 + rank)
        places = x.shape[: 1 + rank]
        chosen = torch.randperm(math.prod(places), generator=generator)[: _MOST_PATCHES * len(x)]
        rows = x[torch.unravel_index(chosen.sort().values, places)]
        return rows.reshape(len(rows), self.groups, -1).transpose(0, 1)
