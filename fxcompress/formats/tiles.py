"""The layout in CPU memory: a quantized weight as one byte tensor, in the order that the kernels read it.

Rows are gathered in panels of 16. In a panel, each 64-byte line holds one 32-bit word per row, and `bit_fields` says
where the codes are in a row's words. Scales, zeros and the balance follow the codes. Any bytes of the right length are
safe to hand to a kernel.
"""

import functools
import math
import operator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.bit_fields import CHUNK, QUAD, Field, in_each_byte, quad_fields
from fxcompress.formats.headroom import HEADROOM, SMALL_PAIRS, can_have_headroom, has_headroom, has_small_pairs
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
    headroom: int
    """A byte that says whether the codes have that, or small pairs."""
    nbytes: int


def chunk_width(format: WeightFormat) -> int:
    """Columns that a kernel consumes between two loop branches. It divides the padded width and the group."""
    return CHUNK if format.bits < 8 and (format.group or CHUNK) % CHUNK == 0 else GROUP_MULTIPLE


def whole_words(bits: int) -> tuple[int, int]:
    """The fewest quads that fill whole words, and those words."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


@functools.lru_cache(maxsize=4096)
def layout_of(format: WeightFormat) -> TileLayout:
    panels = ceil_div(format.rows, PANEL)
    depth = round_up(format.columns, chunk_width(format))
    panel_bytes = PANEL * depth * format.bits // 8
    groups = panels * PANEL * format.groups
    sizes = [panels * panel_bytes, 2 * groups, groups * (not format.symmetric)]
    sizes += [4 * count * format.balanced for count in (depth, depth, panels * PANEL)]
    sizes.append(can_have_headroom(format))
    offsets = [sum(round_up(size, LINE) for size in sizes[: end + 1]) for end in range(len(sizes))]
    return TileLayout(panels, depth, panel_bytes, *offsets)


def _section(packed: Tensor, offset: int, dtype: torch.dtype, count: int) -> Tensor:
    return packed[offset : offset + count * dtype.itemsize].view(dtype)


def _by_row(packed: Tensor, offset: int, dtype: torch.dtype, panels: int, width: int) -> Tensor:
    """A [panels, PANEL, width] view of a section that is stored [panels, width, PANEL]."""
    return _section(packed, offset, dtype, panels * width * PANEL).view(panels, width, PANEL).transpose(1, 2)


def _shifted(words: Tensor, left: int) -> Tensor:
    return words << left if left > 0 else words >> -left if left else words


def _as_words(quads: Tensor, bits: int) -> Tensor:
    count, size = whole_words(bits)
    quads, parts = quads.unflatten(1, (-1, count)), [list[Tensor]() for _ in range(size)]
    for quad, fields in zip(quads.unbind(2), quad_fields(bits), strict=False):
        for field in fields:
            bare = quad & in_each_byte(field) if len(fields) > 1 else quad
            parts[field.word].append(_shifted(bare, field.start - field.place))
    return torch.stack([functools.reduce(operator.or_, each) for each in parts], dim=2).flatten(1)


def _as_quads(words: Tensor, bits: int) -> Tensor:
    count, size = whole_words(bits)
    words = words.unflatten(1, (-1, size))

    def read(field: Field) -> Tensor:
        return _shifted(words[..., field.word], field.place - field.start) & in_each_byte(field)

    return torch.stack([functools.reduce(operator.or_, map(read, each)) for each in quad_fields(bits)[:count]], dim=2)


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
    quads = codes.flatten().view(torch.int32).view(format.rows, layout.depth // QUAD)
    write(0, quads if format.bits == 8 else _as_words(quads, format.bits))
    write(layout.scales, weight.scales)
    if weight.zeros is not None:
        write(layout.zeros, weight.zeros)
    for offset, vector in zip((layout.centre, layout.gain, layout.shift), weight.balance or (), strict=False):
        _section(packed, offset, torch.float32, len(vector)).copy_(vector)
    if has_headroom(weight):
        packed[layout.headroom] = HEADROOM
    elif has_small_pairs(weight):
        packed[layout.headroom] = SMALL_PAIRS
    return packed


def room_of(packed: Tensor, format: WeightFormat) -> int:
    return int(packed[layout_of(format).headroom]) if can_have_headroom(format) else 0


def unpack(packed: Tensor, format: WeightFormat) -> QuantizedWeight:
    layout = layout_of(format)

    def read(offset: int, dtype: torch.dtype, width: int) -> Tensor:
        return _by_row(packed, offset, dtype, layout.panels, width).flatten(0, 1)[: format.rows].contiguous()

    words = read(0, torch.int32, layout.panel_bytes // LINE)
    quads = words if format.bits == 8 else _as_quads(words, format.bits)
    codes = quads.flatten().view(torch.uint8).view(format.rows, -1)[:, : format.columns]
    zeros = None if format.symmetric else read(layout.zeros, torch.uint8, format.groups)
    balance = None
    if format.balanced:
        sections = ((layout.centre, format.columns), (layout.gain, format.columns), (layout.shift, format.rows))
        balance = Balance(*(_section(packed, offset, torch.float32, count) for offset, count in sections))
    return QuantizedWeight(format, codes, read(layout.scales, torch.bfloat16, format.groups), zeros, balance)
