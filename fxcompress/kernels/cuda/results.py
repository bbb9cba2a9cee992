"""Turn sums into results: the step that every route of the linear op ends with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fxcompress.kernels.cuda.formulas import evaluate, text_of
from fxcompress.kernels.cuda.weights import load_floats
from fxcompress.kernels.formulas import COPY, Formula

_LARGEST_HALF = tl.constexpr(65504.0)


class Epilogue(NamedTuple):
    """A pointwise formula of a product and these matrices [tokens, rows], which never takes the product to memory."""

    formula: Formula
    operands: Sequence[Tensor]

    @property
    def arguments(self) -> tuple[Any, str | None]:
        """The kernels' `operands` and `formula`."""
        text = None if self.formula == COPY else text_of(self.formula, given=1)
        return tuple((each, *each.stride()) for each in self.operands), text


NO_EPILOGUE = Epilogue(COPY, ())


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """As `formats.quantized.narrow`."""
    if dtype == tl.float16:
        is_finite = tl.abs(values) < float("inf")
        values = tl.where(is_finite, tl.minimum(tl.maximum(values, -_LARGEST_HALF), _LARGEST_HALF), values)
    return values.to(dtype)


@triton.jit
def store_results(
    sums: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    token_count: tl.tensor,
    token_scales: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    operands: tl.tuple,
    formula: tl.constexpr,
    layout: tl.constexpr,
) -> None:
    """`sums` is float32 [rows, tokens]. Both may run past their ends. Scales, bias and formula may be None."""
    real_rows = tl.minimum(rows, layout.rows - 1)[:, None]
    values = sums * load_floats(weight, layout.factors, real_rows)
    if token_scales is not None:
        values *= tl.load(token_scales + tl.minimum(tokens, token_count - 1))[None, :]
    if layout.balanced:
        values += load_floats(weight, layout.shift, real_rows)
    if bias is not None:
        values += tl.load(bias + real_rows).to(tl.float32)
    inside = (rows < layout.rows)[:, None] & (tokens < token_count)[None, :]
    if formula is not None:
        values = evaluate(formula, operands, (values,), (tokens[None, :],), rows[:, None], inside, layout.rows)
    tl.store(out + tokens[None, :] * layout.rows + rows[:, None], narrow(values, out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["token_count"])
def finish_kernel(
    partials: tl.tensor,
    token_scales: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    operands: tl.tuple,
    formula: tl.constexpr,
    layout: tl.constexpr,
    parts: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """Add up float32 partial sums [tokens, parts, rows] in a fixed order, so that results are the same at each call."""
    blocks: tl.constexpr = (layout.rows + height - 1) // height
    program = tl.program_id(0).to(tl.int64)
    rows, tokens = program % blocks * height + tl.arange(0, height), program // blocks + tl.arange(0, 1)
    sums = tl.zeros((height, 1), tl.float32)
    for part in tl.static_range(parts):
        addresses = partials + (tokens[None, :] * parts + part) * layout.rows + rows[:, None]
        sums += tl.load(addresses, mask=(rows < layout.rows)[:, None], other=0.0)
    store_results(sums, rows, tokens, token_count, token_scales, weight, bias, out, operands, formula, layout)
