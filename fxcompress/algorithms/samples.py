"""A bounded, seeded sample of the rows that pass through a layer."""

import torch
from torch import Tensor


class RowSample:
    """Every row that is finite and not zero has the same chance of being kept."""

    def __init__(self, width: int, size: int = 256) -> None:
        self._size = size
        self._generator = torch.Generator().manual_seed(0)
        self._rows, self._lots = torch.empty(0, width, dtype=torch.bfloat16), torch.empty(0)

    def add(self, values: Tensor) -> None:
        rows = values.reshape(-1, values.shape[-1])
        lots, chosen = torch.rand(len(rows), generator=self._generator).topk(min(self._size, len(rows)))
        rows = rows[chosen].bfloat16().cpu()
        telling = rows.isfinite().all(1) & rows.any(1)
        rows, lots = torch.cat([self._rows, rows[telling]]), torch.cat([self._lots, lots[telling]])
        self._lots, kept = lots.topk(min(self._size, len(lots)))
        self._rows = rows[kept]

    def rows(self) -> Tensor | None:
        """The distinct rows in random order, or None without any. Repeats would make a fit look better than it is."""
        positions = {row.tobytes(): position for position, row in enumerate(self._rows.view(torch.int16).numpy())}
        return self._rows[list(positions.values())].float() if positions else None
