"""What is kept of the rows that pass through a layer, in memory that does not grow with the data."""

import torch
from torch import Tensor

from fxcompress.algorithms.moments import Moments


class RowSample:
    """Every row that is finite and not zero has the same chance of being kept."""

    def __init__(self, width: int, size: int = 256) -> None:
        self._size = size
        self._generator = torch.Generator().manual_seed(0)
        self._rows, self._lots = torch.empty(0, width, dtype=torch.bfloat16), torch.empty(0)

    def add(self, values: Tensor) -> None:
        rows = values.reshape(-1, values.shape[-1])
        lots, chosen = torch.rand(len(rows), generator=self._generator).topk(min(self._size, len(rows)))
        may_stay = lots > (self._lots[-1] if len(self._lots) == self._size else -1)
        rows, lots = rows[chosen[may_stay]].bfloat16().cpu(), lots[may_stay]
        telling = rows.isfinite().all(1) & rows.any(1)
        rows, lots = torch.cat([self._rows, rows[telling]]), torch.cat([self._lots, lots[telling]])
        self._lots, kept = lots.topk(min(self._size, len(lots)))
        self._rows = rows[kept]

    def rows(self) -> Tensor | None:
        """The distinct rows in random order, or None without any. Repeats would make a fit look better than it is."""
        positions = {row.tobytes(): position for position, row in enumerate(self._rows.view(torch.int16).numpy())}
        return self._rows[list(positions.values())].float() if positions else None


class LayerInputs:
    """A sample, and where they are asked for, the moments and each column's extremes."""

    def __init__(self, width: int) -> None:
        self.sample = RowSample(width)
        self.moments: Moments | None = None
        self.wants_extremes = False
        self.extremes: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        self.sample.add(rows)
        if self.moments is not None and len(rows):
            self.moments.add(rows[None])
        self.widen(rows)

    def widen(self, rows: Tensor) -> None:
        if self.wants_extremes and len(rows):
            low, high = rows.amin(0).float(), rows.amax(0).float()
            if self.extremes is not None:
                low, high = low.minimum(self.extremes[0]), high.maximum(self.extremes[1])
            self.extremes = torch.stack([low, high])
