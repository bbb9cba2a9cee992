"""Random quantized and pruned weights, for the tests and the GPU check."""

import torch
from torch import Tensor

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.algorithms.thinning import Quota, best_mask
from fxcompress.formats.packing import CPU, pack
from fxcompress.formats.pruned import FLOAT, compress, format_for, to_panels
from fxcompress.formats.quantized import Balance, QuantizedWeight, WeightFormat
from fxcompress.formats.tiles import PANEL


def random_weight(format: WeightFormat, device: torch.device = CPU) -> QuantizedWeight:
    rows, columns, balance = format.rows, format.columns, None
    with device:
        if format.balanced:
            balance = Balance(torch.randn(columns), torch.rand(columns) + 0.5, torch.randn(rows))
        values = torch.randn(rows, columns) / columns**0.5
    return round_to_nearest(values, format, balance)


def random_pruned(
    shape: tuple[int, int],
    quota: Quota,
    scheme: str | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device = CPU,
) -> tuple[Tensor, Tensor, str, str]:
    """The weight, indices, sparsity and format that the pruned linear op takes."""
    weight = (torch.randn(shape) / shape[1] ** 0.5).to(dtype)
    mask = best_mask(torch.rand(shape), quota)
    sparse = format_for(mask, quota.block == (PANEL, PANEL), (quota.kept, quota.window) if quota.window else None)
    values, indices = (each.to(device) for each in compress(weight, mask, sparse))
    if scheme is None:
        return to_panels(values), indices, str(sparse), FLOAT
    format = WeightFormat.parse(f"{sparse.rows}x{sparse.slots} {scheme}")
    return pack(round_to_nearest(values, format)), indices, str(sparse), str(format)
