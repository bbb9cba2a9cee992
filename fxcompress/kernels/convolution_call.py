"""The formats of a quantized convolution, and what they ask of its tensors."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.packing import check_packed
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.formats.windows import Window
from fxcompress.kernels import checks

SCHEMA = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str window, str format, str activations, "
    "float? low, float? high"
)


class Convolution(NamedTuple):
    window: Window
    format: WeightFormat
    activations: ActivationFormat

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parse(window: str, format: str, activations: str) -> "Convolution":
        parsed = Convolution(Window.parse(window), WeightFormat.parse(format), ActivationFormat.parse(activations))
        if parsed.format.columns % parsed.window.taps or parsed.format.rows % parsed.window.groups:
            raise ValueError(f"a '{format}' weight does not divide into the taps and groups of '{window}'")
        parsed.activations.check_fits(parsed.format)
        return parsed

    @property
    def group_channels(self) -> int:
        return self.format.columns // self.window.taps

    def result_shape(self, shape: Sequence[Any], dtype: torch.dtype) -> tuple[Any, ...]:
        """With the channels last, as they are in memory."""
        checks.check_float(dtype)
        axis, channels = self.window.channel_axis, self.group_channels * self.window.groups
        if len(shape) + axis not in (0, 1) or shape[axis] != channels:
            wanted = f"{channels} channels and {len(self.window.kernel)} more axes"
            raise ValueError(f"this convolution takes inputs of {wanted}, not of shape {list(shape)}")
        places = self.window.places(shape[axis + 1 :])
        if any(isinstance(size, int) and size < 1 for size in places):
            raise ValueError(f"an input of shape {list(shape)} is smaller than the window '{self.window}'")
        return *shape[:axis], *places, self.format.rows

    def check_tensors(
        self, out: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, device: torch.device | None
    ) -> None:
        check_packed(weight, self.format, device)
        if bias is not None:
            checks.check_bias(bias, out.dtype, self.format)
        if residual is not None and (residual.dtype != out.dtype or residual.shape != out.shape):
            found = f"{residual.dtype} {list(residual.shape)}"
            raise ValueError(f"the residual must be {out.dtype} {list(out.shape)}, not {found}")
