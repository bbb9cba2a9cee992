"""A formula on its own, or after the earlier tokens of a cache. Operands are read once, and again for each mean."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.cuda.formulas import (
    Source,
    evaluate,
    inner_sizes,
    places_of,
    read,
    row_means,
    text_of,
    with_strides,
)
from fxcompress.kernels.cuda.results import narrow

_TILE, _WIDEST_TILE = 1024, 8192
"""Values that a program holds at once. It takes more only where a mean needs the whole row."""


@triton.jit(do_not_specialize=["count", "middle", "inner", "past_tokens"])
def formula_kernel(
    operands: tl.tuple,
    past: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    past_tokens: tl.tensor,
    formula: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    tile: tl.constexpr,
    span: tl.constexpr,
) -> None:
    """A program writes `span` columns of `height` rows."""
    spans: tl.constexpr = (width + span - 1) // span
    program = tl.program_id(0)
    rows = (program // spans).to(tl.int64) * height + tl.arange(0, height)[:, None]
    batch, head, token = places_of(rows, middle, inner)
    places, is_new = (batch, head, token - past_tokens), (rows < count) & (token >= past_tokens)
    means = row_means(formula, operands, places, is_new, width, tile)
    for start in range(0, span, tile):
        columns = program % spans * span + start + tl.arange(0, tile)[None, :]
        inside = (rows < count) & (columns < width)
        values = evaluate(formula, operands, means, places, columns, inside & is_new, width)
        if past is not None:
            values = tl.where(is_new, values, read(past, (batch, head, token), columns, inside & ~is_new))
        tl.store(out + rows * width + columns, narrow(values, out.dtype.element_ty), mask=inside)


def run_rows(source: Source, dtype: torch.dtype, past: Tensor | None = None) -> Tensor:
    """The result is contiguous. `past` differs from the source's shape only in its tokens, the third of four axes."""
    shape, width, past_tokens = [*source.shape], source.shape[-1], 0
    if past is not None:
        past_tokens = past.shape[2]
        shape[2] += past_tokens
    out = source.operands[0].new_empty(shape, dtype=dtype)
    if not out.numel():
        return out
    has_means = any(term.op == "mean" for term in source.formula.terms)
    tile = min(triton.next_power_of_2(width), _WIDEST_TILE if has_means else _TILE)
    count, height, span = math.prod(shape[:-1]), max(1, _TILE // tile), width if has_means else tile
    tensors = source.strided_operands, None if past is None else with_strides(past), out
    settings = text_of(source.formula), width, height, tile, span
    formula_kernel[(ceil_div(count, height) * ceil_div(width, span),)](
        *tensors,
        count,
        *inner_sizes(shape),
        past_tokens,
        *settings,
        num_warps=max(4, tile // 512),
        enable_fp_fusion=True,
    )
    return out
