"""The layout in GPU memory: a quantized weight as one int32 tensor, in the order that tensor cores read it.

Codes are stored row by row. 8-bit integers are signed, so that they can enter a tensor core as they are. Narrower codes
are stored by plane, in chunks of 4 words: column 8 * step + 2 * word + half is in field `step` of that word's low or
high 16 bits. One shift and mask then gives a pair of neighbours, and a word is just what one thread of a matrix
instruction holds.

Then come the shifts of each plane's steps; a grid word for each [group, row], with a bfloat16 scale above the zero; a
float32 factor for each row, which completes its scales; and the balance. Any bytes of the right length are safe to hand
to a kernel.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.bit_fields import CHUNK, planes
from fxcompress.formats.quantized import GROUP_MULTIPLE, Balance, QuantizedWeight, WeightFormat, in_groups, round_up

HALF = 16
"""Bits in half a word, and words of shifts for a plane."""

_VECTOR = 4
"""Words in the widest load. The tensor is [vectors, 4], so that it is never taken for another layout."""

_LARGEST_SCALE_EXPONENT = 7
"""Grid scales stay below 2 ** 7. A code times its scale is then finite in float16, with the most room below."""


class FragmentLayout(NamedTuple):
    """Sizes, and the offset of each section in words. The codes start at 0."""

    rows: int
    columns: int
    bits: int
    fp8: bool
    symmetric: bool
    balanced: bool
    midpoint: int
    groups: int
    group: int
    input_columns: int
    """Columns, padded so that each token's inputs start on a 16-byte boundary."""
    row_words: int
    first_plane_words: int
    second_plane_bits: int
    last_place: int
    """Of the last plane's bits in a code."""
    shifts: int
    grid: int
    factors: int
    centre: int
    gain: int
    shift: int
    words: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.words // _VECTOR, _VECTOR


@functools.lru_cache(maxsize=4096)
def layout_of(format: WeightFormat) -> FragmentLayout:
    rows, columns, parts = format.rows, format.columns, planes(format.bits)
    words = [round_up(columns, max(CHUNK, 8 * HALF // width)) * width // 32 for width, _ in parts]
    sizes = [rows * sum(words), HALF * len(words), rows * format.groups, rows]
    sizes += [count * format.balanced for count in (columns, columns, rows)]
    offsets = itertools.accumulate(round_up(size, _VECTOR) for size in sizes)
    coding = format.bits, format.fp8, format.symmetric, format.balanced, format.midpoint
    widths = format.group_width, round_up(columns, GROUP_MULTIPLE), sum(words), words[0]
    return FragmentLayout(
        rows, columns, *coding, format.groups, *widths, format.bits - parts[0][0], parts[-1][1], *offsets
    )


def _sign_flip(format: WeightFormat) -> int:
    return 0x80 if format.bits == 8 and not format.fp8 else 0


def _sections(packed: Tensor, layout: FragmentLayout) -> tuple[Tensor, Tensor, Tensor, Balance]:
    """Views of the codes as bytes, the grid as [rows, groups, 2] of int16, the factors and the balance."""
    words, rows = packed.flatten(), layout.rows

    def floats(offset: int, count: int) -> Tensor:
        return words[offset : offset + count].view(torch.float32)

    codes = words[: rows * layout.row_words].view(torch.uint8).view(rows, -1)
    grid = words[layout.grid : layout.grid + rows * layout.groups].view(torch.int16).view(-1, rows, 2).transpose(0, 1)
    places = (layout.centre, layout.columns), (layout.gain, layout.columns), (layout.shift, rows)
    balance = Balance(*(floats(offset, count * layout.balanced) for offset, count in places))
    return codes, grid, floats(layout.factors, rows), balance


def _row_factors(scales: Tensor) -> Tensor:
    """A lone scale is applied after the sum. Group scales give up only a power of two, so they stay exact."""
    if scales.shape[1] == 1:
        return scales[:, 0]
    powers = (scales.abs().amax(1).view(torch.int32) & 0x7F800000).view(torch.float32)
    return (powers * 2.0 ** (1 - _LARGEST_SCALE_EXPONENT)).clamp(min=torch.finfo(torch.float32).tiny)


def _planes(stored: Tensor, layout: FragmentLayout) -> Iterator[tuple[Tensor, int, int]]:
    """Each plane's bytes as [rows, chunks, column of a step, byte], with the width and place of its bits."""
    parts = stored.tensor_split([4 * layout.first_plane_words], dim=1)
    for part, (width, place) in zip(parts, planes(layout.bits), strict=False):
        yield part.unflatten(1, (-1, 8, 2)), width, place


def pack(weight: QuantizedWeight) -> Tensor:
    format, layout = weight.format, layout_of(weight.format)
    packed = weight.codes.new_zeros(layout.shape, dtype=torch.int32)
    stored, grid, factors, balance = _sections(packed, layout)
    shifts = packed.flatten()[layout.shifts : layout.grid].view(-1, HALF)
    if format.bits == 8:
        stored[:, : format.columns] = weight.codes ^ _sign_flip(format)
    for number, (plane, width, place) in enumerate(_planes(stored, layout) if format.bits < 8 else ()):
        fields = in_groups((weight.codes >> place) & ((1 << width) - 1), 8 * HALF // width)
        for position, field in enumerate(fields.unflatten(2, (2, -1, 8)).transpose(2, 4).unbind(3)):
            plane |= field << (width * position)
        shifts[number] = width * torch.arange(HALF, device=packed.device)
    factors.copy_(_row_factors(weight.scales.float()))
    grid[..., 0] = weight.all_zeros()
    grid[..., 1] = (weight.scales / factors[:, None]).nan_to_num(1).bfloat16().view(torch.int16)
    for section, vector in zip(balance, weight.balance or (), strict=False):
        section.copy_(vector)
    return packed


def unpack(packed: Tensor, format: WeightFormat) -> QuantizedWeight:
    codes, grid, factors, balance = _sections(packed, layout_of(format))
    if format.bits < 8:
        stored, codes = codes, codes.new_zeros(format.rows, format.columns)
        for plane, width, place in _planes(stored, layout_of(format)):
            fields = torch.stack([(plane >> start) & ((1 << width) - 1) for start in range(0, 8, width)], dim=3)
            codes |= fields.transpose(2, 4).flatten(1)[:, : format.columns] << place
    return QuantizedWeight(
        format,
        codes[:, : format.columns] ^ _sign_flip(format),
        (grid[..., 1].contiguous().view(torch.bfloat16) * factors[:, None]).bfloat16(),
        None if format.symmetric else grid[..., 0].contiguous().to(torch.uint8),
        balance if format.balanced else None,
    )
