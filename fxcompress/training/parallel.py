"""Compressed linear layers whose weight is split among ranks. Their results do not depend on the number of ranks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fxcompress.algorithms.trials import FLOAT
from fxcompress.formats.quantized import SMALLEST_PEAK, ActivationFormat
from fxcompress.plan import Plan, PlanLike
from fxcompress.training.clock import Scheduled
from fxcompress.training.rounding import rounded_rows
from fxcompress.training.sharded_weight import ShardCompression
from fxcompress.training.shards import Shards, exchanged, unchanged

Product = Callable[[Tensor, ActivationFormat], Tensor]
"""Rounds an input, and multiplies it with the shard."""

Result = tuple[Tensor, Tensor | None]


class _Wiring(NamedTuple):
    features: Shards
    splits_inputs: bool
    has_whole_ends: bool
    """Whether the side that is split is whole for the caller."""
    skips_bias: bool

    def own_input(self, x: Tensor) -> Tensor:
        if not self.splits_inputs:
            return exchanged(x, unchanged, self.features.summed)
        return exchanged(x, self.features.own, self.features.whole) if self.has_whole_ends else x

    def _product(self, x: Tensor, format: ActivationFormat, product: Product) -> Tensor:
        if not (self.splits_inputs and format.quantized) or format.group or format.peak:
            return product(x, format)
        # Scaled by its whole token's peak, an input fits a fixed range.
        peak = self.features.largest(x.detach().abs().amax(-1, keepdim=True).float()).clamp(min=SMALLEST_PEAK)
        limit = torch.full_like(peak, format.limit)
        out = product(x * (limit / peak), dataclasses.replace(format, peak=float(format.limit)))
        return (out * (peak / limit)).to(x.dtype)

    def result(self, x: Tensor, format: ActivationFormat, product: Product, bias: Tensor | None) -> Result:
        out = self._product(x, format, product)
        if self.splits_inputs:
            out = exchanged(out, self.features.summed, unchanged)
        if bias is not None and not self.skips_bias:
            out = out + bias.to(out.dtype)
        if self.has_whole_ends and not self.splits_inputs:
            out = exchanged(out, self.features.whole, self.features.own)
        return out, bias if self.skips_bias else None


class PackedParallelLinear(nn.Module):
    """For inference."""

    def __init__(self, shard: nn.Module, bias: Tensor | None, activations: ActivationFormat, wiring: _Wiring) -> None:
        super().__init__()
        self.shard, self.activations, self._wiring = shard, activations, wiring
        self.bias = None if bias is None else nn.Buffer(bias.clone())

    @torch.no_grad()
    def forward(self, x: Tensor) -> Result:
        return self._wiring.result(self._wiring.own_input(x), self.activations, self.shard, self.bias)


class _ParallelLinear(Scheduled):
    _axis: ClassVar[int]

    def __init__(
        self, shard: nn.Linear, plan: PlanLike, group: dist.ProcessGroup | None, has_whole_ends: bool, skips_bias: bool
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(shard.weight.detach().clone(), shard.weight.requires_grad)
        self.bias = None if shard.bias is None else nn.Parameter(shard.bias.detach().clone(), shard.bias.requires_grad)
        self.compression = ShardCompression(self.weight.detach(), Plan.parse(plan), Shards(group, self._axis))
        self._wiring = _Wiring(Shards(group, -1), self._axis == 1, has_whole_ends, skips_bias)

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, plan: PlanLike, *, group: dist.ProcessGroup | None = None, **options: bool
    ) -> Self:
        """From the whole layer, which is the same on every rank."""
        shards, shard = Shards(group, cls._axis), nn.Linear(1, 1, bias=False, device="meta")
        shard.weight = nn.Parameter(shards.own(linear.weight.detach()), linear.weight.requires_grad)
        if linear.bias is not None:
            bias = linear.bias.detach()
            shard.bias = nn.Parameter(bias if cls._axis else shards.own(bias), linear.bias.requires_grad)
        return cls(shard, plan, group=group, **options)

    def _product(self, weight: Tensor, x: Tensor, format: ActivationFormat) -> Tensor:
        x = rounded_rows(x, format) if format.quantized else x
        return F.linear(x, weight.to(x.dtype))

    def forward(self, x: Tensor) -> Result:
        moment, x, rounding = self.moment(), self._wiring.own_input(x), self.compression.rounding
        format = rounding and rounding.input_format(x, moment, self._wiring.features.largest)
        product = functools.partial(self._product, self.compression(self.weight, moment))
        return self._wiring.result(x, format or FLOAT, product, self.bias)

    def advance(self) -> None:
        super().advance()
        self.compression.after_step(self.weight, self.step_count)

    @torch.no_grad()
    def convert(self) -> PackedParallelLinear:
        """Every rank must call this."""
        shard, rounding = self.compression.packed(self.weight, self.step_count), self.compression.rounding
        return PackedParallelLinear(shard, self.bias, rounding.current if rounding else FLOAT, self._wiring)


class ColumnParallelLinear(_ParallelLinear):
    """Each rank's `shard` makes a share of the outputs. It returns the output, and the bias if that is left out."""

    _axis = 0

    def __init__(
        self,
        shard: nn.Linear,
        plan: PlanLike,
        *,
        group: dist.ProcessGroup | None = None,
        gather_output: bool = True,
        skip_bias_add: bool = False,
    ) -> None:
        super().__init__(shard, plan, group, gather_output, skip_bias_add)


class RowParallelLinear(_ParallelLinear):
    """Each rank's `shard` takes a share of the inputs, and has the whole bias."""

    _axis = 1

    def __init__(
        self,
        shard: nn.Linear,
        plan: PlanLike,
        *,
        group: dist.ProcessGroup | None = None,
        input_is_parallel: bool = False,
        skip_bias_add: bool = False,
    ) -> None:
        super().__init__(shard, plan, group, not input_is_parallel, skip_bias_add)
