"""A bounded, seeded sample of the rows that pass through a layer."""

import torch
from torch import Tensor


class RowSample:
    """Every finite row that is added has the same chance of being kept."""

    def __init__(self, width: int, size: int = 256) -> None:
        self._size = size
        self._generator = torch.Generator().manual_seed(0)
        self._rows, self._lots = torch.empty(0, width, dtype=torch.bfloat16), torch.empty(0)

    def add(self, values: Tensor) -> None:
        rows = values.reshape(-1, values.shape[-1])
        lots, chosen = torch.rand(len(rows), generator=self._generator).topk(min(self._size, len(rows)))
        rows = rows[chosen].bfloat16()
        finite = rows.isfinite().all(1)
        rows, lots = torch.cat([self._rows, rows[finite]]), torch.cat([self._lots, lots[finite]])
        self._lots, kept = lots.topk(min(self._size, len(lots)))
        self._rows = rows[kept]

    @property
    def rows(self) -> Tensor:
        """The distinct rows, in random order. Repeats would make a fit look better than it is."""
        distinct = self._rows.float().unique(dim=0)
        return distinct[torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))]
