"""Round, prune and pack one rank's part of a weight, just as that part of the whole weight would be."""

import dataclasses

import torch
from torch import Tensor, nn

from fxcompress import kernels
from fxcompress.algorithms.thinning import best_mask
from fxcompress.errors import PlanError
from fxcompress.formats.packing import pack, unpack
from fxcompress.formats.pruned import FLOAT, compress, format_for, to_panels
from fxcompress.formats.quantized import ActivationFormat, QuantizedWeight
from fxcompress.passes.pruning.sparse import own_quota
from fxcompress.passes.quantization.kept import require_a_zero
from fxcompress.plan import Plan
from fxcompress.steps import Prune, Quantize
from fxcompress.training.masks import GradualMask, LearnedMask, Mask, thinned
from fxcompress.training.rounding import Rounding, straight_through, training_form
from fxcompress.training.schedules import END, Moment, density_at, is_gradual, last_change
from fxcompress.training.shards import Shards


def _steps(plan: Plan) -> tuple[Quantize | None, Prune | None]:
    quantize = [step for step in plan.steps if isinstance(step, Quantize)]
    prune = [step for step in plan.steps if isinstance(step, Prune) and step.is_sparse]
    if plan.compression or max(len(quantize), len(prune)) > 1 or len(quantize) + len(prune) < len(plan.steps):
        raise PlanError(
            "A parallel layer takes one quantize step, and one prune step for sparse weights. "
            "Neurons and heads span several layers: cut them before the model is sharded."
        )
    for step in plan.steps:
        if step.exclude or step.include != ("*",):
            raise PlanError("A parallel layer has no name, so its steps take no include or exclude.")
    for setting in (step.data_needed_by for step in prune if step.data_needed_by):
        raise PlanError(f"{setting} needs data, which a parallel layer does not get.")
    return next(iter(quantize), None), next(iter(prune), None)


class PackedShard(nn.Module):
    weight: Tensor

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.format = weight.format
        self.register_buffer("weight", pack(weight))

    def forward(self, x: Tensor, activations: ActivationFormat) -> Tensor:
        if x.is_cuda != (self.weight.dtype == torch.int32):  # each device has its own layout
            self.weight = pack(unpack(self.weight, self.format))
        return kernels.quantized_linear(x, self.weight, None, str(self.format), str(activations))


class SparseShard(nn.Module):
    values: Tensor
    indices: Tensor

    def __init__(self, weight: Tensor, mask: Tensor, step: Prune) -> None:
        super().__init__()
        self.format = format_for(mask, step.is_tiled, step.window)
        values, indices = compress(weight, mask, self.format)
        self.values, self.indices = nn.Buffer(to_panels(values)), nn.Buffer(indices)

    def forward(self, x: Tensor, activations: ActivationFormat) -> Tensor:
        return kernels.pruned_linear(x, self.values, self.indices, None, str(self.format), FLOAT, FLOAT)


class ShardCompression(nn.Module):
    """Where a choice spans ranks, they gather that one weight and each makes the choice. Only the shard is kept."""

    def __init__(self, weight: Tensor, plan: Plan, shards: Shards) -> None:
        super().__init__()
        self._shards, (quantize, prune) = shards, _steps(plan)
        if not (quantize or prune):
            raise PlanError("The plan of a parallel layer has no step.")
        rows, columns = weight.shape
        self._shape = (rows, columns * shards.ranks) if shards.axis else (rows * shards.ranks, columns)
        self.rounding = quantize and self._rounding(training_form(quantize), weight)
        self.mask = prune and self._mask(prune, weight)
        if prune and quantize:
            require_a_zero(quantize.bits, "A parallel layer")

    def _require_whole_groups(self, group: int | None, width: int, what: str) -> None:
        if group and self._shards.ranks > 1 and width % group:
            raise PlanError(f"Each rank has {width} features, which is no multiple of the {group} in {what}.")

    def _rounding(self, step: Quantize, weight: Tensor) -> Rounding:
        """With no data to choose by, "auto" leaves the inputs in float."""
        activations = ActivationFormat.parse(FLOAT if step.activations == "auto" else step.activations)
        if self._shards.axis == 1:
            self._require_whole_groups(activations.group, weight.shape[1], "a group of activations")
            self._require_whole_groups(step.format_for(*self._shape).group, weight.shape[1], "a group of weights")
        return Rounding(step, activations, str(self._shape))

    def _mask(self, step: Prune, weight: Tensor) -> Mask | LearnedMask:
        axis = self._shards.axis
        self._require_whole_groups(
            step.window[1] if step.window and axis else step.unit_shape[axis], weight.shape[axis], "a block"
        )
        quota = own_quota(step, self._shape[1])
        if step.method == "topk":
            return LearnedMask(step, quota, weight.float(), self._shards)
        if is_gradual(step):
            return GradualMask(step, torch.ones_like(weight, dtype=torch.bool))
        return Mask(step, self._shards.on_whole(lambda whole: best_mask(whole.float().square(), quota), weight))

    def forward(self, weight: Tensor, moment: Moment) -> Tensor:
        rounding = self.rounding
        if self.mask and (kept := self.mask(moment)) is not None:
            weight = weight * kept.to(weight.dtype)
        if not (rounding and rounding.acts_at(moment)):
            return weight
        step, values = rounding.step, weight.detach()
        if (step.group or not self._shards.axis) and not step.groups and step.rounding == "nearest":
            return straight_through(weight, rounding.matrix(values, moment))
        return straight_through(weight, self._shards.on_whole(lambda whole: rounding.matrix(whole, moment), values))

    def _thinned(self, mask: GradualMask, weight: Tensor, density: float) -> Tensor:
        return self._shards.on_whole(
            lambda whole: thinned(mask.step, [whole], density)[0], mask.ranked(weight.detach())
        )

    def after_step(self, weight: Tensor, count: int) -> None:
        if isinstance(mask := self.mask, GradualMask) and count <= last_change(mask.step):
            if weight.grad is not None:
                mask.note(weight.detach(), weight.grad)
            if (density := density_at(mask.step, count)) is not None:
                mask.kept.copy_(self._thinned(mask, weight, density))

    def packed(self, weight: Tensor, count: int) -> nn.Module:
        if mask := self.mask:
            is_unfinished = isinstance(mask, GradualMask) and count < last_change(mask.step)
            kept = self._thinned(mask, weight, mask.step.share) if is_unfinished else mask(END).bool()  # type: ignore[arg-type]
            weight = weight * kept
            if not self.rounding:
                return SparseShard(weight, kept, mask.step)
        assert self.rounding
        step, shards = self.rounding.step, self._shards
        format = step.format_for(*self._shape)
        whole = step.grid_for(format).quantized(shards.whole(weight), format)

        def own(grid: Tensor) -> Tensor:
            return grid if shards.axis and format.groups == 1 else shards.own(grid)

        own_format = dataclasses.replace(format, rows=len(weight), columns=weight.shape[1])
        zeros = None if whole.zeros is None else own(whole.zeros)
        return PackedShard(QuantizedWeight(own_format, shards.own(whole.codes), own(whole.scales), zeros))
