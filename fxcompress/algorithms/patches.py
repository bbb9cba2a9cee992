"""Linear layers and convolutions, both as matrices that multiply rows of inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.windows import Window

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

    @property
    def window(self) -> Window:
        """A transposed convolution reads one position at a time."""
        ones, zeros = (1,) * len(self.kernel), (0,) * len(self.kernel)
        if self.is_transposed:
            return Window(ones, ones, zeros, zeros, ones, self.groups)
        window = Window(
            self.kernel, self.stride, self.padding or zeros, self.padding or zeros, self.dilation, self.groups
        )
        if self.padding is not None:
            return window
        return window._replace(
            before=tuple((span - 1) // 2 for span in window.spans), after=tuple(span // 2 for span in window.spans)
        )

    def patches(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """[groups, rows, columns], from a convolution's input."""
        rows = some_patches(self.window, x, generator)
        return rows.reshape(len(rows), self.groups, -1).transpose(0, 1)


def some_patches(window: Window, x: Tensor, generator: torch.Generator, most: int = _MOST_PATCHES) -> Tensor:
    """[patches, channels, *kernel]."""
    x = window.unfolded(x)
    places = x.shape[: window.channel_axis]
    chosen = torch.randperm(math.prod(places), generator=generator)[: most * len(x)]
    return x[torch.unravel_index(chosen.sort().values, places)]
