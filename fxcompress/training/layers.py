"""Run one linear layer, convolution or embedding as it will be once it is compressed."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.quantized import ActivationFormat
from fxcompress.formats.windows import Window
from fxcompress.graph.constants import View
from fxcompress.passes.quantization.batch_norm import by_row, norm_factors
from fxcompress.training.masks import Gate, LearnedMask, Mask
from fxcompress.training.rounding import Rounding, rounded_rows, straight_through
from fxcompress.training.schedules import Moment

aten = torch.ops.aten

Fetch = Callable[[str], Tensor]
"""A constant's present value, by its key."""


class Gated(NamedTuple):
    gate: Gate
    units: Tensor
    """Of each channel, or -1."""

    def spread(self, by_unit: Tensor) -> Tensor:
        return F.pad(by_unit, (1, 0), value=1)[self.units + 1]


class FoldedNorm(NamedTuple):
    gain: View | None
    variance: View
    epsilon: float

    def factors(self, fetch: Fetch) -> Tensor:
        gain, variance = (each and each.of(fetch(each.key).detach()) for each in (self.gain, self.variance))
        factors = norm_factors(gain, variance, self.epsilon)  # type: ignore[arg-type]
        return factors.masked_fill(factors == 0, 1)


def _kept(gates: list[Gated], count: int, moment: Moment, device: torch.device) -> Tensor:
    kept = torch.ones(count, dtype=torch.bool, device=device)
    for each in gates:
        kept &= each.spread(each.gate.kept(moment)).to(device)
    return kept


def _on_patches(x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, format: ActivationFormat) -> Tensor:
    """The packed op rounds each patch by itself."""
    patches = rounded_rows(window.as_rows(window.unfolded(x)), format)
    out = torch.einsum("...gc,goc->...go", patches, window.as_matrix(weight).unflatten(0, (window.groups, -1)))
    out = out.reshape(*x.shape[: window.channel_axis], *out.shape[1:-2], -1)
    return (out if bias is None else out + bias).movedim(-1, window.channel_axis).contiguous()


@dataclass
class CompressedLayer:
    """The modules that it refers to belong to the trainable module."""

    rounding: Rounding | None = None
    mask: Mask | LearnedMask | None = None
    inputs: list[Gated] = field(default_factory=list)
    outputs: list[Gated] = field(default_factory=list)
    norm: FoldedNorm | None = None

    def __call__(
        self, op: Any, settings: dict[str, Any], window: Window | None, moment: Moment, fetch: Fetch
    ) -> Tensor:
        rounding = self.rounding
        if op is aten.embedding.default and rounding and rounding.acts_at(moment) and self._rounds_by_row(moment):
            rows = op(**settings)
            matrix = rows.detach().reshape(-1, rows.shape[-1])
            return straight_through(rows, rounding.matrix(matrix, moment).view(rows.shape)) if len(matrix) else rows
        weight = self._weight(settings["weight"], window, moment, fetch)
        if op is aten.embedding.default:
            return op(**{**settings, "weight": weight})
        x = settings["input"]
        for each in self.inputs:
            x = x * each.spread(each.gate(moment)).to(x).view(-1, *[1] * (weight.ndim - 2))
        if format := rounding and rounding.input_format(x, moment):
            if window and not format.peak and not moment.is_training:
                return _on_patches(x, weight, settings["bias"], window, format)
            # Patches take many times the memory, so training rounds each sample whole, which is a little coarser.
            format = dataclasses.replace(format, group=None) if window else format
            x = rounded_rows(x.flatten(1 - weight.ndim), format).view(x.shape)
        return op(**{**settings, "input": x, "weight": weight})

    def _rounds_by_row(self, moment: Moment) -> bool:
        """Then only the rows that are looked up need it."""
        assert self.rounding
        return not (self.rounding.step.groups or (self.rounding.step.rounding == "stochastic" and moment.is_training))

    def _weight(self, weight: Tensor, window: Window | None, moment: Moment, fetch: Fetch) -> Tensor:
        if self.mask and (kept := self.mask(moment)) is not None:
            weight = weight * kept.to(weight.device, weight.dtype if kept.requires_grad else kept.dtype)
        if not (self.rounding and self.rounding.acts_at(moment)):
            return weight
        values = weight.detach()
        if self.norm is None:
            return straight_through(weight, self._rounded_where_kept(values, window, moment))
        factors = by_row(self.norm.factors(fetch), values)
        folded = self._rounded_where_kept((values * factors).to(values.dtype), window, moment)
        return straight_through(weight, folded / factors)

    def _rounded_where_kept(self, weight: Tensor, window: Window | None, moment: Moment) -> Tensor:
        """The groups are those of the weight as it will be cut."""
        if not self.inputs and not self.outputs:
            return self._rounded(weight, window, moment)
        groups, device = window.groups if window else 1, weight.device
        rows = _kept(self.outputs, len(weight), moment, device).nonzero()
        by_group = _kept(self.inputs, groups * weight.shape[1], moment, device).view(groups, -1)
        columns = by_group.byte().argsort(dim=1, descending=True, stable=True)[:, : int(by_group.sum(1).max())]
        places = rows, columns[rows[:, 0] * groups // len(weight)] if groups > 1 else columns
        return weight.index_put(places, self._rounded(weight[places], window, moment).to(weight.dtype))

    def _rounded(self, weight: Tensor, window: Window | None, moment: Moment) -> Tensor:
        assert self.rounding
        if window is None:
            return self.rounding.matrix(weight, moment)
        return window.as_weight(self.rounding.matrix(window.as_matrix(weight), moment)).contiguous()
