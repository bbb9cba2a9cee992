"""Round a weight to a grid: each value to the nearest point, or by GPTQ."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fxcompress.algorithms.compensation import compensation_for, sweep
from fxcompress.algorithms.grids import Grid, clipped_grid, hqq_grid, paired_grid, roomy_grid, spanning_grid
from fxcompress.formats.quantized import Balance, QuantizedWeight, WeightFormat, in_groups

_SLAB, _GPTQ_SLAB = 1 << 17, 1 << 24
"""Elements rounded at a time: the temporaries stay in the cache, and never double the model's memory."""

_DAMPING_OF_FEW_LEVELS = {1: 0.1, 2: 0.03}
"""With few levels, making up for an error soon pushes a value off its grid."""

GridSearch = Literal["span", "roomy", "paired", "clip", "hqq"]


def _fit(groups: Tensor, format: WeightFormat, search: GridSearch, importance: Tensor) -> Grid:
    if search == "hqq":
        return hqq_grid(groups, format, importance)
    # With so few levels, a grid that spans the range would be no use.
    if search == "clip" or format.binary or format.ternary:
        return clipped_grid(groups, format, importance)
    return {"roomy": roomy_grid, "paired": paired_grid, "span": spanning_grid}[search](groups, format)


class _Rounded(NamedTuple):
    grid: Grid
    codes: Tensor


def _by_slabs(
    weight: Tensor, format: WeightFormat, balance: Balance | None, size: int, round_slab: Callable[[Tensor], _Rounded]
) -> QuantizedWeight:
    codes = weight.new_empty(format.rows, format.columns, dtype=torch.uint8)
    scales = weight.new_empty(format.rows, format.groups, dtype=torch.bfloat16)
    zeros = weight.new_empty(format.rows, format.groups, dtype=torch.uint8)
    height = max(1, size // format.columns)
    for start in range(0, format.rows, height):
        rows = slice(start, start + height)
        slab = weight[rows].float().contiguous()
        grid, rounded = round_slab(slab if balance is None else slab / balance.gain)
        codes[rows], scales[rows], zeros[rows] = rounded[:, : format.columns], grid.scales[..., 0], grid.zeros[..., 0]
    return QuantizedWeight(format, codes, scales, None if format.symmetric else zeros, balance)


def _grouped_importance(importance: Tensor, format: WeightFormat) -> Tensor:
    """In a range in which sums stay finite. The padding of a ragged group has none."""
    return in_groups((importance / importance.max()).nan_to_num(1).clamp(min=1e-12), format.group_width)


def round_to_nearest(
    weight: Tensor,
    format: WeightFormat,
    balance: Balance | None = None,
    search: GridSearch = "span",
    importance: Tensor | None = None,
) -> QuantizedWeight:
    """`importance` is what a squared error in each column of the weight costs."""
    importance = weight.new_ones(format.columns, dtype=torch.float32) if importance is None else importance
    grouped = _grouped_importance(importance if balance is None else importance * balance.gain**2, format)

    def round_slab(slab: Tensor) -> _Rounded:
        groups = in_groups(slab, format.group_width)
        grid = _fit(groups, format, search, grouped)
        return _Rounded(grid, grid.codes(grid.levels(groups)).flatten(1))

    return _by_slabs(weight, format, balance, _SLAB, round_slab)


def gptq(
    weight: Tensor,
    format: WeightFormat,
    hessian: Tensor,
    balance: Balance | None = None,
    search: GridSearch = "span",
    keeps_zeros: bool = False,
) -> QuantizedWeight:
    """Frantar and others, 2022, with the loudest inputs first. Groups stay runs of neighbours."""
    if balance is not None:
        hessian = hessian * balance.gain * balance.gain[:, None]
    order = hessian.diagonal().argsort(descending=True, stable=True)
    hessian = hessian[order][:, order]
    hessian.diagonal().mul_(1 + _DAMPING_OF_FEW_LEVELS.get(format.bits, 0))
    shares, costs = compensation_for(hessian)
    back, groups_of = order.argsort(), (order // format.group_width).cpu().tolist()
    importance = _grouped_importance(costs[back], format)

    def round_slab(slab: Tensor) -> _Rounded:
        parts = slab.split(max(1, _SLAB // format.columns))
        fits = [_fit(in_groups(part, format.group_width), format, search, importance) for part in parts]
        grid = Grid(format, torch.cat([each.scales for each in fits]), torch.cat([each.zeros for each in fits]))
        scales, zeros = (each[..., 0].T.contiguous() for each in grid[1:])
        by_group = [Grid(format, *pair) for pair in zip(scales, zeros, strict=True)]
        columns = slab.T[order]
        is_kept = columns != 0

        def error_of(at: int, _: Tensor) -> Tensor:
            own, values = by_group[groups_of[at]], columns[at]
            levels = own.levels(values)
            return values.addcmul(levels * is_kept[at] if keeps_zeros else levels, own.scales, value=-1)

        sweep(columns, shares, error_of)
        return _Rounded(grid, grid.codes(grid.levels(in_groups(columns[back].T, format.group_width))).flatten(1))

    return _by_slabs(weight, format, balance, _GPTQ_SLAB, round_slab)
