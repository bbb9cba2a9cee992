"""The kernels of the pruned linear op. `layout` is the values' `FragmentLayout`, or None where they are floats."""

from typing import NamedTuple

import triton
import triton.language as tl

from fxcompress.formats import tiles
from fxcompress.kernels.cuda.results import narrow
from fxcompress.kernels.cuda.weights import float_tile

_PANEL = tl.constexpr(tiles.PANEL)


class Sparsity(NamedTuple):
    """A `SparseFormat` as plain numbers."""

    rows: int
    columns: int
    slots: int
    kept: int
    window: int
    bits: int
    tiled: bool


@triton.jit
def _step(
    weight: tl.tensor,
    indices: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    sparsity: tl.constexpr,
    layout: tl.constexpr,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A panel's float32 values [16, width] from slot `start`, their columns, and which of those exist.

    A tile's rows share their columns, which are then [1, width].
    """
    lanes, slots = tl.arange(0, _PANEL)[:, None], start + tl.arange(0, width)[None, :]
    is_slot = slots < sparsity.slots
    if layout is None:
        values = tl.load(weight + (panel * sparsity.slots + slots) * _PANEL + lanes, mask=is_slot, other=0.0)
    else:
        rows = tl.minimum(panel * _PANEL + tl.arange(0, _PANEL), sparsity.rows - 1)
        values = tl.where(is_slot, float_tile(weight, layout, rows, start, width, True), 0.0)
    if sparsity.tiled:
        tile = tl.load(indices + (panel * sparsity.slots + slots) // _PANEL, mask=is_slot, other=0)
        columns = tile * _PANEL + slots % _PANEL
    else:
        per_word: tl.constexpr = 32 // sparsity.bits
        words = tl.load(indices + (panel * sparsity.slots + slots) // per_word * _PANEL + lanes, mask=is_slot, other=0)
        offsets = (words >> (slots % per_word * sparsity.bits)) & ((1 << sparsity.bits) - 1)
        columns = slots // sparsity.kept * sparsity.window + offsets
    return values.to(tl.float32), columns, is_slot & (columns >= 0) & (columns < sparsity.columns)


@triton.jit(do_not_specialize=["token_count"])
def product_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    indices: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    sparsity: tl.constexpr,
    layout: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A panel for `height` tokens. Tiles meet the tensor cores; single weights each fetch their own input."""
    panels: tl.constexpr = (sparsity.rows + _PANEL - 1) // _PANEL
    program = tl.program_id(0).to(tl.int64)
    panel, tokens = program % panels, program // panels * height + tl.arange(0, height)
    inputs = x + tl.minimum(tokens, token_count - 1) * sparsity.columns
    if sparsity.tiled:
        sums = tl.zeros((_PANEL, height), tl.float32)
        for start in range(0, sparsity.slots, width):
            values, columns, exists = _step(weight, indices, panel, start, sparsity, layout, width)
            gathered = tl.load(inputs[None, :] + tl.trans(columns), mask=tl.trans(exists), other=0.0)
            sums = tl.dot(values.to(gathered.dtype), gathered, sums, input_precision="tf32x3")
    else:
        products = tl.zeros((_PANEL, height, width), tl.float32)
        for start in range(0, sparsity.slots, width):
            values, columns, exists = _step(weight, indices, panel, start, sparsity, layout, width)
            gathered = tl.load(inputs[None, :, None] + columns[:, None, :], mask=exists[:, None, :], other=0.0)
            products += values[:, None, :] * gathered.to(tl.float32)
        sums = tl.sum(products, 2)
    rows = panel * _PANEL + tl.arange(0, _PANEL)[:, None]
    if bias is not None:
        sums += tl.load(bias + rows, mask=rows < sparsity.rows, other=0.0).to(tl.float32)
    inside = (rows < sparsity.rows) & (tokens < token_count)[None, :]
    tl.store(out + tokens[None, :] * sparsity.rows + rows, narrow(sums, out.dtype.element_ty), mask=inside)


@triton.jit
def expansion_kernel(
    weight: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    sparsity: tl.constexpr,
    layout: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Write the values into a dense weight that holds zeros."""
    steps: tl.constexpr = (sparsity.slots + width - 1) // width
    panel, start = (tl.program_id(0) // steps).to(tl.int64), tl.program_id(0) % steps * width
    values, columns, exists = _step(weight, indices, panel, start, sparsity, layout, width)
    rows = panel * _PANEL + tl.arange(0, _PANEL)[:, None]
    tl.store(
        out + rows * sparsity.columns + columns,
        narrow(values, out.dtype.element_ty),
        mask=exists & (rows < sparsity.rows),
    )
