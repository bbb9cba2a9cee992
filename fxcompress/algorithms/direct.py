"""DeepSpeed's grids, which follow directly from a group's statistics. That is cheap enough for every training step.

Their scales are rounded to bfloat16 first, so that the values that training sees are just those of the packed weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fxcompress.algorithms.grids import Grid, spanning_grid
from fxcompress.formats.bit_fields import CHUNK
from fxcompress.formats.quantized import (
    GROUP_MULTIPLE,
    LARGEST_GROUP,
    SMALLEST_PEAK,
    QuantizedWeight,
    WeightFormat,
    ceil_div,
    in_groups,
    round_up,
)
from fxcompress.kernels import ops


class _Rounded(NamedTuple):
    values: Tensor
    scales: Tensor
    zeros: Tensor


def _side_by_side(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def _on_integers(groups: Tensor, bits: int, format: WeightFormat, seed: Tensor | None) -> _Rounded:
    low, high, half = groups.amin(1, True).clamp(max=0), groups.amax(1, True).clamp(min=0), 1 << (bits - 1)
    reach = torch.maximum(high, -low) if format.symmetric else high / 2 - low / 2
    scales = (reach / half).clamp(min=SMALLEST_PEAK).bfloat16().float()
    below = torch.full_like(scales, half) if format.symmetric else (-low / scales).round().clamp(max=2 * half - 1)
    bounds = torch.cat([-below, 2 * half - below], 1) * scales
    # The op's symmetric grid of 2 bits is ternary. These bounds give the same grid at any width.
    values = ops.fake_quantize(groups, len(groups), bits, False, bounds, seed)
    return _Rounded(values, scales, torch.full_like(scales, format.midpoint) if format.symmetric else below)


def _on_signs(groups: Tensor, format: WeightFormat, bits: int) -> _Rounded:
    values = ops.fake_quantize(groups, len(groups), bits, True, None, None).bfloat16().float()
    scales = torch.maximum(values.amax(1, True), -values.amin(1, True))
    return _Rounded(values, scales, torch.full_like(scales, format.midpoint))


def _on_grid(groups: Tensor, bits: int, format: WeightFormat, seed: Tensor | None) -> _Rounded:
    if format.fp8:
        grid = spanning_grid(groups, format)
        return _Rounded(grid.levels(groups).mul_(grid.scales), grid.scales, grid.zeros)
    if bits <= 2 and (format.ternary or format.binary):
        return _on_signs(groups, format, bits)
    return _on_integers(groups, bits, format, seed)


class DirectGrid(NamedTuple):
    bits: int
    """A format of 8 bits also holds 5, 6 and 7."""
    groups: int | None = None
    """Of the whole weight. Where they are fewer than its rows, runs of whole rows share a scale."""

    def column_group(self, rows: int, columns: int) -> int | None:
        """The nearest that a packed weight can have."""
        width = ceil_div(rows * columns, self.groups or rows)
        width = min(round_up(width, CHUNK if self.bits < 4 else GROUP_MULTIPLE), LARGEST_GROUP)
        return width if (self.groups or 0) > rows and width < columns else None

    def run_heights(self, rows: int) -> list[tuple[int, int]]:
        """The rows that share a scale, and how many such runs there are: taller ones first."""
        runs = min(self.groups or rows, rows)
        height, taller = divmod(rows, runs)
        return [(each, count) for each, count in ((height + 1, taller), (height, runs - taller)) if count]

    def _rounded(self, matrix: Tensor, format: WeightFormat, seed: Tensor | None) -> _Rounded:
        """The scales and zeros are [rows, groups]."""
        matrix, (rows, columns), width = matrix.float(), matrix.shape, format.group_width
        if format.groups == 1:
            heights, axis = self.run_heights(rows), 0
            parts = zip(matrix.split([height * count for height, count in heights]), heights, strict=True)
            shaped = [(part, height, columns) for part, (height, _) in parts]
        else:
            whole, ragged = matrix.tensor_split([columns - columns % width], 1)
            shaped, axis = [(whole, 1, width), (ragged, 1, columns % width)][: 1 + bool(columns % width)], 1
        found = []
        for part, height, size in shaped:
            values, *grid = _on_grid(part.reshape(-1, height * size), self.bits, format, seed)
            found.append([values.view(part.shape), *(each.expand(-1, height).reshape(len(part), -1) for each in grid)])
        return _Rounded(*(_side_by_side(list(each), axis) for each in zip(*found, strict=True)))

    def values(self, matrix: Tensor, format: WeightFormat, seed: Tensor | None = None) -> Tensor:
        """In float32. With a seed, integers are rounded stochastically."""
        return self._rounded(matrix, format, seed).values

    def quantized(self, matrix: Tensor, format: WeightFormat) -> QuantizedWeight:
        values, scales, zeros = self._rounded(matrix, format, None)
        grid = Grid(format, torch.where(scales == 0, 1, scales)[..., None], zeros[..., None])
        codes = grid.codes(grid.levels(in_groups(values, format.group_width))).flatten(1)[:, : format.columns]
        return QuantizedWeight(format, codes, scales.bfloat16(), None if format.symmetric else zeros.to(torch.uint8))

    def describe(self, format: WeightFormat) -> str:
        parts = ["deepspeed grid", *[f"of {self.bits} bits"] * (self.bits != format.bits)]
        if self.groups:
            is_even = format.rows % self.groups == 0 or self.groups * format.group_width == format.rows * format.columns
            parts.append(f"in {'about ' * (not is_even)}{self.groups} group{'s' * (self.groups > 1)}")
        return " ".join(parts)
