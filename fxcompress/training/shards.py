"""Tensors that are spread evenly over the ranks of a process group."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Transfer = Callable[[Tensor], Tensor]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Transfer, back: Transfer) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def exchanged(x: Tensor, there: Transfer, back: Transfer) -> Tensor:
    """`there` for the values, and `back` for their gradient."""
    return _Exchange.apply(x, there, back)


def unchanged(x: Tensor) -> Tensor:
    return x


class Shards(NamedTuple):
    group: dist.ProcessGroup | None
    axis: int

    @property
    def ranks(self) -> int:
        return dist.get_world_size(self.group)

    def own(self, whole: Tensor) -> Tensor:
        if whole.shape[self.axis] % self.ranks:
            raise ValueError(f"{whole.shape[self.axis]} features do not divide evenly among {self.ranks} ranks.")
        part = whole.tensor_split(self.ranks, self.axis)[dist.get_rank(self.group)]
        return part.clone(memory_format=torch.contiguous_format)

    def whole(self, own: Tensor) -> Tensor:
        parts = [own.new_empty(own.shape) for _ in range(self.ranks)]
        dist.all_gather(parts, own.contiguous(), self.group)
        return torch.cat(parts, self.axis)

    def on_whole(self, work: Transfer, own: Tensor) -> Tensor:
        return self.own(work(self.whole(own)))

    def _reduced(self, x: Tensor, op: Any) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, op, self.group)
        return result

    def summed(self, x: Tensor) -> Tensor:
        return self._reduced(x, dist.ReduceOp.SUM)

    def largest(self, x: Tensor) -> Tensor:
        return self._reduced(x, dist.ReduceOp.MAX)
