"""Choose the scale and zero of each group of weights."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fxcompress.formats.headroom import ADDENDS, LARGEST_PAIR, LARGEST_SUM, largest_pairs, largest_sums
from fxcompress.formats.quantized import FP8, FP8_LIMIT, WeightFormat

_TINY = torch.finfo(torch.float32).tiny
_NARROWEST = {8: 0.93, 4: 0.65, 3: 0.45, 2: 0.25}
"""The share of a group's range down to which the clipping search goes."""
_CLIPPINGS = 8
_HQQ_STEPS, _HQQ_NORM, _HQQ_THRESHOLD = 8, 0.7, 0.2


class Grid(NamedTuple):
    """A level is a code less its zero. The tensors are float32, and broadcast against the values."""

    format: WeightFormat
    scales: Tensor
    zeros: Tensor

    def levels(self, values: Tensor) -> Tensor:
        """The nearest."""
        scaled = values / self.scales
        if self.format.fp8:
            return scaled.clamp_(-FP8_LIMIT, FP8_LIMIT).to(FP8).float()
        if self.format.binary:
            return torch.ones_like(scaled).copysign_(scaled)
        return scaled.round_().add_(self.zeros).clamp_(0, self.format.largest_code).sub_(self.zeros)

    def codes(self, levels: Tensor) -> Tensor:
        return levels.to(FP8).view(torch.uint8) if self.format.fp8 else (levels + self.zeros).to(torch.uint8)

    def unless(self, is_better: Tensor, other: Self) -> Self:
        scales, zeros = (torch.where(is_better, new, old) for new, old in zip(other[1:], self[1:], strict=True))
        return self._replace(scales=scales, zeros=zeros)


def _next_bfloat16(step: Tensor) -> Tensor:
    """Upwards, so that a grid still spans its range."""
    return ((step.clamp(min=_TINY).view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)


def _bounds(groups: Tensor) -> tuple[Tensor, Tensor]:
    return groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)


def _over(low: Tensor, high: Tensor, format: WeightFormat) -> Grid:
    if format.fp8:
        return Grid(format, _next_bfloat16(torch.maximum(high, -low) / FP8_LIMIT), torch.zeros_like(high))
    if format.symmetric:
        scales = _next_bfloat16(torch.maximum(high / (format.largest_code - format.midpoint), low / -format.midpoint))
        return Grid(format, scales, torch.full_like(scales, format.midpoint))
    scales = _next_bfloat16((high / 2 - low / 2) / (format.largest_code / 2))
    return Grid(format, scales, (-low / scales).round())


def spanning_grid(groups: Tensor, format: WeightFormat) -> Grid:
    """No value is more than half a step from it, and it holds zero exactly."""
    return _over(*_bounds(groups), format)


def roomy_grid(groups: Tensor, format: WeightFormat) -> Grid:
    """A spanning grid, a little wider where that gives the codes headroom. Rounding may add half a step to each."""
    grid, sums = spanning_grid(groups, format), largest_sums(groups / ADDENDS)[..., None]
    return grid._replace(scales=grid.scales.maximum(_next_bfloat16(sums / (LARGEST_SUM / ADDENDS - 0.5))))


def paired_grid(groups: Tensor, format: WeightFormat) -> Grid:
    """The same for small pairs."""
    grid, pairs = spanning_grid(groups, format), largest_pairs(groups / 2)[..., None]
    return grid._replace(scales=grid.scales.maximum(_next_bfloat16(pairs / (LARGEST_PAIR / 2 - 0.5))))


def _refitted(grid: Grid, levels: Tensor, values: Tensor, importance: Tensor) -> tuple[Grid, Tensor]:
    """The grid with the least-squares scales for these levels, and by how much they lower the squared error."""
    weighted = levels * importance
    match, power = (torch.linalg.vecdot(weighted, each)[..., None] for each in (values, levels))
    scales = (match / power).nan_to_num(0).bfloat16().float()
    scales = torch.where(scales >= _TINY, scales, grid.scales)
    return grid._replace(scales=scales), scales * (2 * match - scales * power)


def _in_range(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The groups over a power of two, which keeps their squares finite and changes no rounding; and that power."""
    low, high = _bounds(groups)
    unit = (torch.maximum(high, -low).view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=_TINY)
    return groups / unit, unit


def _best(candidates: Iterator[tuple[Grid, Tensor]], unit: Tensor) -> Grid:
    """For each group, the first of those with the highest merit."""
    best, highest = next(candidates)
    for grid, merit in candidates:
        best, highest = best.unless(merit > highest, grid), torch.maximum(merit, highest)
    return best._replace(scales=(best.scales * unit).clamp(_TINY, torch.finfo(torch.bfloat16).max))


def clipped_grid(groups: Tensor, format: WeightFormat, importance: Tensor) -> Grid:
    """The range with the least squared error, where each column's counts by its importance."""
    if format.fp8:  # its steps shrink with the values, so clipping gains nothing
        return spanning_grid(groups, format)
    groups, unit = _in_range(groups)
    low, high = _bounds(groups)
    shares = (
        [1.0] if format.binary else [_NARROWEST[format.bits] ** (at / (_CLIPPINGS - 1)) for at in range(_CLIPPINGS)]
    )
    grids = (_over(low * share, high * share, format) for share in shares)
    return _best((_refitted(grid, grid.levels(groups), groups, importance) for grid in grids), unit)


def hqq_grid(groups: Tensor, format: WeightFormat, importance: Tensor) -> Grid:
    """Badri and Shaji, 2023: least error in a norm below 1, by half-quadratic splitting.

    They move a fractional zero. Ours is an integer, so each step fits the scale as well.
    """
    groups, unit = _in_range(groups)

    def steps(grid: Grid) -> Iterator[tuple[Grid, Tensor]]:
        for _ in range(_HQQ_STEPS):
            levels = grid.levels(groups)
            errors = groups / grid.scales - levels
            sizes = errors.abs().clamp_(min=1e-6)
            powers = sizes.log().mul_(_HQQ_NORM).exp_()
            yield grid, -(powers * importance).sum(-1, keepdim=True) * grid.scales**_HQQ_NORM
            # What is left after shrinking is written off as an outlier's error, and the grid is fitted to the rest.
            outliers = (sizes - _HQQ_THRESHOLD * powers / sizes).clamp_(min=0).copysign_(errors)
            grid = _refitted(grid, levels, groups - outliers * grid.scales, importance)[0]
            if not format.symmetric:
                drift = ((errors - outliers) * importance).sum(-1, keepdim=True) / importance.sum(-1, keepdim=True)
                grid = grid._replace(zeros=(grid.zeros - drift).round().clamp(0, format.largest_code))

    return _best(steps(spanning_grid(groups, format)), unit)
