"""Launch the kernels of one linear op. Nothing here waits for the GPU, or keeps anything between calls."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.fragments import FragmentLayout, layout_of
from fxcompress.formats.quantized import ceil_div
from fxcompress.kernels.cuda.activations import Staged, stage
from fxcompress.kernels.cuda.embedding import float_rows
from fxcompress.kernels.cuda.formulas import Source
from fxcompress.kernels.cuda.product import product_kernel
from fxcompress.kernels.cuda.results import NO_EPILOGUE, Epilogue, finish_kernel
from fxcompress.kernels.cuda.rows import run_rows
from fxcompress.kernels.cuda.tilings import DENSE, Problem, Tiling
from fxcompress.kernels.formulas import COPY

_FINISH_ROWS = 1024


def run_linear(problem: Problem, tiling: Tiling, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The arguments are checked, contiguous and on the current device, and `x` is a matrix with rows."""
    return multiply(problem, tiling, prepare(problem, Source.copy_of(x), weight), weight, bias, x.dtype)


def prepare(problem: Problem, source: Source, weight: Tensor) -> Staged:
    """The inputs as the tensor cores take them. They suit every tiling."""
    layout, x = layout_of(problem.format), source.operands[0]
    if staged_type := problem.staged_type:
        return stage(source, weight, layout, problem.activations, staged_type)
    if source.formula != COPY or x.dtype != problem.dtype:
        x = run_rows(source, problem.dtype)
    x, missing = x.contiguous().view(-1, layout.columns), layout.input_columns - layout.columns
    return Staged(F.pad(x, (0, missing)) if missing else x)


def multiply(
    problem: Problem,
    tiling: Tiling,
    inputs: Staged,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    epilogue: Epilogue = NO_EPILOGUE,
) -> Tensor:
    layout, x = layout_of(problem.format), inputs.values
    if tiling == DENSE and x.dtype == torch.bfloat16:  # it has the range that float16 needs the factors for
        product = F.linear(x[:, : layout.columns], float_rows(weight, layout, x.dtype), bias)
        if epilogue.formula == COPY:
            return product.to(dtype)
        return run_rows(Source(epilogue.formula, (product, *epilogue.operands), product.shape), dtype)
    out = x.new_empty((len(x), layout.rows), dtype=dtype)
    run_product(layout, tiling, inputs, weight, bias, out, epilogue=epilogue)
    return out


def run_product(
    layout: FragmentLayout,
    tiling: Tiling,
    inputs: Staged,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    groups: int = 1,
    epilogue: Epilogue = NO_EPILOGUE,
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
        ending = epilogue if sums is out else NO_EPILOGUE
        product_kernel[grid](*inputs, weight, bias, sums, tokens, *ending.arguments, layout, tiling, groups, **options)
    if sums is not out:
        arguments = (
            sums,
            inputs.scales,
            weight,
            bias,
            out,
            tokens,
            *epilogue.arguments,
            layout,
            tiling.parts,
            _FINISH_ROWS,
        )
        finish_kernel[(tokens * ceil_div(layout.rows, _FINISH_ROWS),)](*arguments, enable_fp_fusion=True)
