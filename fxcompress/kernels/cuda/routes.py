"""Launch the kernels of one linear op. Nothing here waits for the GPU, or keeps anything between calls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.fragments import FragmentLayout, layout_of
from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.cuda.activations import Staged, stage
from fxcompress.kernels.cuda.embedding import float_rows
from fxcompress.kernels.cuda.product import product_kernel
from fxcompress.kernels.cuda.results import finish_kernel
from fxcompress.kernels.cuda.tilings import DENSE, Problem, Tiling

_FINISH_ROWS = 1024


def run_linear(problem: Problem, tiling: Tiling, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The arguments are checked, contiguous and on the current device, and `x` is a matrix with rows."""
    layout, staged_type, tokens = layout_of(problem.format), problem.staged_type, len(x)
    if staged_type:
        inputs = stage(x, weight, layout, problem.activations, staged_type)
    elif tiling == DENSE and x.dtype == torch.bfloat16:  # it has the range that float16 needs the factors for
        return F.linear(x, float_rows(weight, layout, x.dtype), bias)
    else:
        missing = layout.input_columns - layout.columns
        inputs = Staged(F.pad(x, (0, missing)) if missing else x)
    out = x.new_empty((tokens, layout.rows))
    run_product(layout, tiling, inputs, weight, bias, out)
    return out


def run_product(
    layout: FragmentLayout,
    tiling: Tiling,
    inputs: Staged,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    groups: int = 1,
) -> None:
    """With `groups`, each share of the rows has its own share of the inputs, and the columns are not split."""
    tokens = len(out)
    if tiling == DENSE:
        dense = float_rows(weight, layout, torch.float16, with_factors=False)
        sums = torch.mm(inputs.values[:, : layout.columns], dense.T, out_dtype=torch.float32)
    else:
        sums = out if tiling.parts == 1 else out.new_empty((tokens, tiling.parts, layout.rows), dtype=torch.float32)
        grid = ceil_div(layout.rows // groups, tiling.rows) * ceil_div(tokens, tiling.tokens), tiling.parts, groups
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": True}
        product_kernel[grid](*inputs, weight, bias, sums, tokens, layout, tiling, groups, **options)
    if sums is not out:
        arguments = sums, inputs.scales, weight, bias, out, tokens, layout, tiling.parts, _FINISH_ROWS
        finish_kernel[(tokens * ceil_div(layout.rows, _FINISH_ROWS),)](*arguments, enable_fp_fusion=True)
