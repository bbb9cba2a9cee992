"""Random quantized and pruned weights, for the tests and the GPU check."""

from typing import Any

import torch
from torch import Tensor

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.algorithms.thinning import Quota, best_mask
from fxcompress.formats.packing import CPU, pack
from fxcompress.formats.pruned import FLOAT, compress, format_for, to_panels
from fxcompress.formats.quantized import Balance, QuantizedWeight, WeightFormat
from fxcompress.formats.tiles import PANEL
from fxcompress.formats.windows import Window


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


def random_convolution(
    window: Window,
    shape: tuple[int, ...],
    outputs: int,
    scheme: str,
    activations: str,
    dtype: torch.dtype = torch.float32,
    is_fused: bool = False,
) -> tuple[Any, ...]:
    """The arguments of a quantized convolution. A fused one has a residual and a clamp."""
    axis = window.channel_axis
    format = WeightFormat.parse(f"{outputs}x{shape[axis] // window.groups * window.taps} {scheme}")
    x, bias = torch.randn(shape).to(dtype), torch.randn(outputs).to(dtype)
    residual = torch.randn(*shape[:axis], outputs, *window.places(shape[axis + 1 :])).to(dtype) if is_fused else None
    bounds = (0.0, 2.0) if is_fused else (None, None)
    return x, pack(random_weight(format)), bias, residual, str(window), str(format), activations, *bounds
