"""The collectives that the optimizers use."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_LARGEST_MESSAGE = 1 << 23
"""Entries of small gradients that are copied together to be averaged."""


class Workers:
    """The ranks of a data-parallel group, or with None, this process alone."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())

    def scattered(self, lines: Tensor) -> Tensor:
        """Line j goes to rank j, and line j of the result came from there."""
        received = torch.empty_like(lines)
        dist.all_to_all_single(received, lines, group=self.group)
        return received

    def gathered(self, line: Tensor) -> Tensor:
        """Every rank's."""
        lines = line.new_empty(self.count, *line.shape)
        dist.all_gather(list(lines), line, group=self.group)
        return lines

    def collected(self, value: Any, to: int) -> list[Any]:
        """Every rank's on rank `to`, and nothing on the others."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count * (self.rank == to)
        dist.gather_object(value, values or None, group=self.group, group_dst=to)
        return values

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Exactly, and in place."""
        batch: list[Tensor] = []
        size = 0
        for tensor, following in zip(tensors, [*tensors[1:], None], strict=False):
            batch.append(tensor)
            size += tensor.numel()
            if following is None or size + following.numel() > _LARGEST_MESSAGE or following.dtype != tensor.dtype:
                flat = torch.cat([each.flatten() for each in batch]).div_(self.count)
                dist.all_reduce(flat, group=self.group)
                for each, mean in zip(batch, flat.split([each.numel() for each in batch]), strict=True):
                    each.copy_(mean.view(each.shape))
                batch, size = [], 0
