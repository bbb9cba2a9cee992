"""Rows of a packed weight as floats: the embedding op, and the weights that cuBLAS is given."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxcompress.formats.bit_fields import CHUNK
from fxcompress.formats.fragments import FragmentLayout, layout_of
from fxcompress.formats.packing import check_packed
from fxcompress.formats.quantized import WeightFormat, ceil_div
from fxcompress.kernels.checks import check_embedding, check_same_device
from fxcompress.kernels.cuda.results import narrow
from fxcompress.kernels.cuda.weights import float_tile, load_floats

_HEIGHT, _WIDTH = 16, 256


@triton.jit(do_not_specialize=["count"])
def _rows_kernel(
    indices: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    layout: tl.constexpr,
    with_factors: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    steps: tl.constexpr = (layout.columns + width - 1) // width
    program = tl.program_id(0)
    positions, start = (program // steps).to(tl.int64) * height + tl.arange(0, height), program % steps * width
    if indices is None:
        rows = positions
    else:
        rows = tl.load(indices + positions, mask=positions < count, other=0).to(tl.int64)
        tl.device_assert((rows >= 0) & (rows < layout.rows), "an index is out of range for an embedding")
    rows = tl.minimum(tl.maximum(rows, 0), layout.rows - 1)
    values = float_tile(weight, layout, rows, start, width, with_factors)
    columns = start + tl.arange(0, width)[None, :]
    if with_factors and layout.balanced:
        values *= load_floats(weight, layout.gain, columns, columns < layout.columns)
    inside = (positions < count)[:, None] & (columns < layout.columns)
    tl.store(out + positions[:, None] * layout.columns + columns, narrow(values, out.dtype.element_ty), mask=inside)


def float_rows(
    weight: Tensor, layout: FragmentLayout, dtype: torch.dtype, indices: Tensor | None = None, with_factors: bool = True
) -> Tensor:
    """All rows, without `indices`. Without their factors and gain, they are what the product kernel multiplies by."""
    count = layout.rows if indices is None else indices.numel()
    out = weight.new_empty((count, layout.columns), dtype=dtype)
    width = min(_WIDTH, max(CHUNK, triton.next_power_of_2(layout.columns)))
    grid = (ceil_div(count, _HEIGHT) * ceil_div(layout.columns, width),)
    # `debug` turns the index check on. Like torch's, it fails on the device, so that the host never waits.
    options = {"debug": indices is not None, "sanitize_overflow": False, "enable_fp_fusion": False}
    if count:
        _rows_kernel[grid](indices, weight, out, count, layout, with_factors, _HEIGHT, width, **options)
    return out


def quantized_embedding(indices: Tensor, weight: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    parsed = WeightFormat.parse(format)
    check_embedding(indices, dtype)
    check_same_device(weight, indices)
    check_packed(weight, parsed, weight.device)
    with torch.cuda.device(weight.device):
        rows = float_rows(weight.contiguous(), layout_of(parsed), dtype, indices.contiguous())
    return rows.view(*indices.shape, parsed.columns)
