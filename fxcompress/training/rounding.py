"""Round one weight and its layers' inputs as the packed op will, and let the gradient pass straight through."""

import dataclasses
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from fxcompress.errors import PlanError
from fxcompress.formats.quantized import SMALLEST_PEAK, ActivationFormat, WeightFormat
from fxcompress.steps import Quantize
from fxcompress.training.schedules import Moment, activation_start, width_at
from fxcompress.training.shards import Transfer, unchanged

_RANGE_MOMENTUM = 0.95


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, original: Tensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(original: Tensor, values: Tensor) -> Tensor:
    """`original + (values - original).detach()` would take two more passes, and round."""
    return _StraightThrough.apply(original, [values.to(original.dtype)])  # in a list, autograd takes them as new


def training_form(step: Quantize) -> Quantize:
    for setting in step.one_shot_settings:
        raise PlanError(f"Training rounds the weights anew at every step, so it takes no {setting}. Leave that out.")
    is_open = step.ranges == "static" and step.activations == "auto"
    activations = ("fp8" if step.type == "fp8" else "int8") if is_open else step.activations
    return step.model_copy(update={"method": "deepspeed", "activations": activations})


class Rounding(nn.Module):
    bounds: Tensor

    def __init__(self, step: Quantize, activations: ActivationFormat, name: str) -> None:
        super().__init__()
        self.step, self.activations, self._name = step, activations, name
        if step.ranges == "static":
            self.register_buffer("bounds", torch.zeros(2))

    def get_extra_state(self) -> Tensor:
        """The format may have been chosen on a batch that a resumed run does not see."""
        return torch.tensor([self.activations.quantized, self.activations.group or 0])

    def set_extra_state(self, state: Tensor) -> None:
        quantized, group = state.tolist()
        is_fp8 = bool(quantized) and self.step.type == "fp8"
        self.activations = dataclasses.replace(
            self.activations, quantized=bool(quantized), group=group or None, fp8=is_fp8
        )

    def format_for(self, matrix: Tensor) -> WeightFormat:
        return self.step.format_for(*matrix.shape)

    def acts_at(self, moment: Moment) -> bool:
        return width_at(self.step, moment.step)[1] < 1

    def seed(self, moment: Moment, device: torch.device) -> Tensor | None:
        """Every rank, and a resumed run, draws the same noise."""
        if self.step.rounding == "nearest" or not moment.is_training:
            return None
        return torch.tensor(zlib.crc32(f"{self._name} {moment.step}".encode()) >> 1, dtype=torch.int32, device=device)

    def matrix(self, matrix: Tensor, moment: Moment) -> Tensor:
        (bits, share), format = width_at(self.step, moment.step), self.format_for(matrix)
        grid = self.step.grid_for(format)._replace(bits=bits)
        values = grid.values(matrix, format, self.seed(moment, matrix.device))
        return values.lerp_(matrix.float(), share) if share else values

    @property
    def current(self) -> ActivationFormat:
        """Until training has seen a batch, a static range is dynamic."""
        if self.step.ranges == "dynamic" or not self.activations.quantized:
            return self.activations
        peak = float(self.bounds.abs().max())
        return dataclasses.replace(self.activations, peak=peak if peak >= SMALLEST_PEAK else None)

    def _follow(self, extremes: Tensor) -> None:
        """A batch that overflowed leaves the range as it is."""
        moved = torch.where(self.bounds[0] == self.bounds[1], extremes, extremes.lerp(self.bounds, _RANGE_MOMENTUM))
        self.bounds.copy_(torch.where(extremes.isfinite().all(), moved, self.bounds))

    def input_format(self, x: Tensor, moment: Moment, largest: Transfer = unchanged) -> ActivationFormat | None:
        """None where `x` stays as it is. `largest` takes the maximum over the ranks that share it."""
        if self.step.ranges == "static" and moment.is_training and x.numel():
            signs = x.new_tensor([-1, 1], dtype=torch.float32)
            self._follow((largest(torch.stack([*x.detach().aminmax()]) * signs) * signs).to(self.bounds.device))
        is_rounded = self.activations.quantized and moment.step >= activation_start(self.step) and x.numel()
        return self.current if is_rounded else None


def rounded_rows(x: Tensor, format: ActivationFormat) -> Tensor:
    return straight_through(x, format.round(x.detach().float()))
