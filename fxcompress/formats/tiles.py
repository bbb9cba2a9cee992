"""The layout in CPU memory: a quantized weight as one byte tensor, in the order that the kernels read it.

Rows are gathered in panels of 16. In a panel, each 64-byte line holds one 32-bit word per row, and a word holds
4 consecutive 8-bit codes, or 8 consecutive 4-bit codes with the first 4 in the low nibbles. Scales, zeros and
the balance follow the codes. Any bytes of the right length are safe to hand to a kernel.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.quantized import GROUP_MULTIPLE, Balance, QuantizedWeight, WeightFormat, ceil_div, round_up

PANEL = 16
LINE = 64


@dataclass(frozen=True)
class TileLayout:
    """Padded sizes, and the byte offset of each section. The codes start at 0."""

    panels: int
    depth: int
    """Columns, padded."""
    panel_bytes: int
    scales: int
    zeros: int
    centre: int
    gain: int
    shift: int
    nbytes: int


def chunk_width(format: WeightFormat) -> int:
    """Columns that a kernel consumes between two loop branches. It divides the padded width and the group."""
    wide = 2 * GROUP_MULTIPLE
    return wide if format.bits == 4 and (format.group or wide) % wide == 0 else GROUP_MULTIPLE


@functools.lru_cache(maxsize=4096)
def layout_of(format: WeightFormat) -> TileLayout:
    panels = ceil_div(format.rows, PANEL)
    depth = round_up(format.columns, chunk_width(format))
    panel_bytes = PANEL * depth * format.bits // 8
    groups = panels * PANEL * format.groups
    sizes = [panels * panel_bytes, 2 * groups, groups * (not format.symmetric)]
    sizes += [4 * count * format.balanced for count in (depth, depth, panels * PANEL)]
    offsets = [sum(round_up(size, LINE) for size in sizes[: end + 1]) for end in range(len(sizes))]
    return TileLayout(panels, depth, panel_bytes, *offsets)


def _section(packed: Tensor, offset: int, dtype: torch.dtype, count: int) -> Tensor:
    return packed[offset : offset + count * dtype.itemsize].view(dtype)


def _by_row(packed: Tensor, offset: int, dtype: torch.dtype, panels: int, width: int) -> Tensor:
    """A [panels, PANEL, width] view of a section that is stored [panels, width, PANEL]."""
    return _section(packed, offset, dtype, panels * width * PANEL).view(panels, width, PANEL).transpose(1, 2)


def pack(weight: QuantizedWeight) -> Tensor:
    format, layout = weight.format, layout_of(weight.format)
    packed = weight.codes.new_zeros(layout.nbytes)

    def write(offset: int, rows: Tensor) -> None:
        whole, ragged = divmod(format.rows, PANEL)
        section = _by_row(packed, offset, rows.dtype, layout.panels, rows.shape[1])
        section[:whole] = rows[: whole * PANEL].unflatten(0, (whole, PANEL))
        section[whole:, :ragged] = rows[whole * PANEL :]

    missing = layout.depth - format.columns
    codes = (F.pad(weight.codes, (0, missing)) if missing else weight.codes).contiguous()
    words = codes.flatten().view(torch.int32).view(format.rows, -1)
    write(0, words if format.bits == 8 else words[:, 0::2] | (words[:, 1::2] << 4))
    write(layout.scales, weight.scales)
    if weight.zeros is not None:
        write(layout.zeros, weight.zeros)
    for offset, vector in zip((layout.centre, layout.gain, layout.shift), weight.balance or (), strict=False):
        _section(packed, offset, torch.float32, len(vector)).copy_(vector)
    return packed


def unpack(packed: Tensor, format: WeightFormat) -> QuantizedWeight:
    layout = layout_of(format)

    def read(offset: int, dtype: torch.dtype, width: int) -> Tensor:
        return _by_row(packed, offset, dtype, layout.panels, width).flatten(0, 1)[: format.rows].contiguous()

    words = read(0, torch.int32, layout.panel_bytes // LINE)
    if format.bits == 4:
        words = torch.stack([words, words >> 4], dim=2).bitwise_and_(0x0F0F0F0F)
    codes = words.flatten().view(torch.uint8).view(format.rows, -1)[:, : format.columns]
    zeros = None if format.symmetric else read(layout.zeros, torch.uint8, format.groups)
    balance = None
    if format.balanced:
        sections = ((layout.centre, format.columns), (layout.gain, format.columns), (layout.shift, format.rows))
        balance = Balance(*(_section(packed, offset, torch.float32, count) for offset, count in sections))
    return QuantizedWeight(format, codes, read(layout.scales, torch.bfloat16, format.groups), zeros, balance)
