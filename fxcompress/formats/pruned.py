"""A weight without its zeros: equally many values for each row, and indices that say which columns they are in.

The values are a narrower matrix [rows, slots]. Quantized, it is an ordinary packed weight. In float it is stored
[panels, slots, 16], a panel being 16 rows. Indices are int32, and the same on every device:

- Single weights: [panels, words, 16]. A word holds the offsets of consecutive slots, the first in its lowest bits. Slot
  s is in column `s // kept * window + offset`.
- Tiles: [panels, slots / 16]. Each 16 slots of a panel are the columns from 16 times their index.

Slots that fill a row up hold zero, and may lie past its end. Any indices are safe to hand to a kernel.
"""

import functools
import math
import re
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.quantized import ceil_div, round_up
from fxcompress.formats.tiles import PANEL

FLOAT = "float"
"""Stands for a weight format where the values are not quantized."""

LARGEST_WINDOW = 256
MOST_COLUMNS = 1 << 16
"""For single weights, whose offsets have at most 16 bits."""


@dataclass(frozen=True)
class SparseFormat:
    """Ops take its text form: "768x3072 2:4", "768x3072 320:3072" or "768x3072 320:3072 tiles"."""

    rows: int
    columns: int
    kept: int
    window: int
    """Each row stores `kept` of every `window` columns."""
    tiled: bool = False

    def __post_init__(self) -> None:
        if self.is_windowed and (self.tiled or self.window > LARGEST_WINDOW):
            raise ValueError(f"a window is a whole row, or up to {LARGEST_WINDOW} single weights, unlike in '{self}'")
        if self.kept > round_up(self.window, PANEL) or (not self.is_windowed and self.kept % PANEL):
            raise ValueError(f"a row stores a multiple of {PANEL} weights, and no more than it has, unlike in '{self}'")
        if not self.tiled and self.columns > MOST_COLUMNS:
            raise ValueError(f"single weights can be indexed in up to {MOST_COLUMNS} columns, unlike in '{self}'")

    @classmethod
    @functools.lru_cache(maxsize=4096)
    def parse(cls, text: str) -> Self:
        found = re.fullmatch("{0}x{0} {0}:{0}( tiles)?".format(r"([1-9]\d{0,9})"), text)
        if not found:
            raise ValueError(f"{text!r} is not a sparse format such as '768x3072 2:4'")
        rows, columns, kept, window = map(int, found.groups()[:4])
        return cls(rows, columns, kept, window, bool(found[5]))

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} {self.kept}:{self.window}" + " tiles" * self.tiled

    @property
    def is_windowed(self) -> bool:
        return self.window != self.columns

    @property
    def panels(self) -> int:
        return ceil_div(self.rows, PANEL)

    @property
    def slots(self) -> int:
        return round_up(ceil_div(self.columns, self.window) * self.kept, PANEL)

    @property
    def density(self) -> float:
        return self.slots / self.columns

    @property
    def reach(self) -> int:
        """The columns that slots can be in."""
        return round_up(ceil_div(self.slots, self.kept) * self.window, PANEL)

    @property
    def bits(self) -> int:
        """Of an offset."""
        return next((bits for bits in (2, 4, 8) if (self.window if self.is_windowed else self.reach) <= 1 << bits), 16)

    @property
    def float_shape(self) -> tuple[int, int, int]:
        return self.panels, self.slots, PANEL

    @property
    def index_shape(self) -> tuple[int, ...]:
        return (self.panels, self.slots // PANEL) if self.tiled else (self.panels, self.slots * self.bits // 32, PANEL)

    @property
    def index_bytes(self) -> int:
        return 4 * math.prod(self.index_shape)

    def float_bytes(self, dtype: torch.dtype) -> int:
        return self.index_bytes + dtype.itemsize * math.prod(self.float_shape)


def to_panels(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, 0, 0, -len(matrix) % PANEL)).unflatten(0, (-1, PANEL)).mT.contiguous()


def from_panels(panels: Tensor, rows: int) -> Tensor:
    return panels.mT.flatten(0, 1)[:rows]


def _tile_mask(mask: Tensor) -> Tensor:
    return to_panels(F.pad(mask, (0, -mask.shape[1] % PANEL))).any(2).unflatten(1, (-1, PANEL)).any(2)


def format_for(mask: Tensor, tiled: bool, window: tuple[int, int] | None) -> SparseFormat:
    """The narrowest that holds the weights of a mask. `window` is its N:M, if it has one."""
    rows, columns = mask.shape
    if window and window[1] < columns:
        return SparseFormat(rows, columns, *window)
    most = int(PANEL * _tile_mask(mask).sum(1).max() if tiled else mask.sum(1).max())
    return SparseFormat(rows, columns, round_up(max(1, most), PANEL), columns, tiled)


def _first_true(mask: Tensor, count: int) -> Tensor:
    return mask.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


def _shifts(format: SparseFormat, device: torch.device) -> Tensor:
    return torch.arange(0, 32, format.bits, device=device)


def slot_columns(indices: Tensor, format: SparseFormat) -> Tensor:
    """int64 [rows, slots]."""
    slots = torch.arange(format.slots, device=indices.device)
    if format.tiled:
        return (indices.long()[:, slots // PANEL] * PANEL + slots % PANEL).repeat_interleave(PANEL, 0)[: format.rows]
    offsets = from_panels(indices, format.rows)[..., None] >> _shifts(format, indices.device)
    return (offsets.flatten(1) & ((1 << format.bits) - 1)) + slots // format.kept * format.window


def compress(weight: Tensor, mask: Tensor, format: SparseFormat) -> tuple[Tensor, Tensor]:
    """The values [rows, slots], and the indices."""
    padding = 0, format.reach - format.columns
    if format.tiled:
        indices = _first_true(_tile_mask(mask), format.slots // PANEL).int()
    else:
        window = format.window if format.is_windowed else format.reach
        windows = F.pad(mask, padding)[:, : format.reach // window * window].unflatten(1, (-1, window))
        offsets = _first_true(windows, format.kept).flatten(1)[:, : format.slots]
        shifts = _shifts(format, mask.device)
        indices = to_panels((offsets.unflatten(1, (-1, len(shifts))) << shifts).sum(2).int())
    return F.pad(weight.masked_fill(~mask, 0), padding).gather(1, slot_columns(indices, format)), indices


def expand(values: Tensor, indices: Tensor, format: SparseFormat) -> Tensor:
    """The dense weight, from values [rows, slots]."""
    columns = slot_columns(indices, format).clamp_(0, format.reach - 1)
    return values.new_zeros(format.rows, format.reach).scatter_add_(1, columns, values)[:, : format.columns]
