"""A convolution as a linear layer on patches. A patch's columns go by tap, and within a tap by channel."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

_NUMBERS = r"(\d{1,6}(?:x\d{1,6})?)"


class Window(NamedTuple):
    """Ops take its text form: "3x3 stride 2x2 pad 1x1 and 1x1 dilation 1x1 groups 1"."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    """Zeros at the start and at the end of each axis."""
    dilation: tuple[int, ...]
    groups: int

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> "Window":
        form = r"N stride N pad N and N dilation N groups ([1-9]\d{0,8})".replace("N", _NUMBERS)
        if found := re.fullmatch(form, text):
            kernel, stride, before, after, dilation = (tuple(map(int, each.split("x"))) for each in found.groups()[:5])
            if len({*map(len, (kernel, stride, before, after, dilation))}) == 1 and all(kernel + stride + dilation):
                return Window(kernel, stride, before, after, dilation, int(found[6]))
        raise ValueError(f"{text!r} is not a window such as '3x3 stride 2x2 pad 1x1 and 1x1 dilation 1x1 groups 1'")

    def __str__(self) -> str:
        sizes = ("x".join(map(str, each)) for each in self[:5])
        return "{} stride {} pad {} and {} dilation {} groups {}".format(*sizes, self.groups)

    @property
    def channel_axis(self) -> int:
        return -1 - len(self.kernel)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def spans(self) -> list[int]:
        return [dilation * (size - 1) + 1 for size, dilation in zip(self.kernel, self.dilation, strict=True)]

    @property
    def planar(self) -> "Window":
        """With two axes."""
        if len(self.kernel) == 2:
            return self
        return Window(
            (1, *self.kernel), (1, *self.stride), (0, *self.before), (0, *self.after), (1, *self.dilation), self.groups
        )

    def places(self, sizes: Sequence[Any]) -> list[Any]:
        """The output's sizes, from the input's."""
        axes = zip(sizes, self.before, self.after, self.spans, self.stride, strict=True)
        return [(size + before + after - span) // stride + 1 for size, before, after, span, stride in axes]

    def unfolded(self, x: Tensor) -> Tensor:
        """A view [batch, *places, channels, *kernel] of the padded input."""
        x = x.reshape(math.prod(x.shape[: self.channel_axis]), *x.shape[self.channel_axis :])
        x = F.pad(x, [side for pair in reversed([*zip(self.before, self.after, strict=True)]) for side in pair])
        for axis, (span, stride, dilation) in enumerate(zip(self.spans, self.stride, self.dilation, strict=True), 2):
            x = x.unfold(axis, span, stride)[..., ::dilation]
        return x.movedim(1, -self.channel_axis)

    def as_rows(self, patches: Tensor) -> Tensor:
        """[..., groups, columns], from [..., channels, *kernel]."""
        return self.as_matrix(patches.unflatten(self.channel_axis, (self.groups, -1)))

    def as_matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.channel_axis, -1).flatten(self.channel_axis)

    def as_weight(self, matrix: Tensor) -> Tensor:
        return matrix.unflatten(1, (*self.kernel, -1)).movedim(-1, 1)
