"""The parts of a fused graph on CUDA: check their operands, and launch their kernels. None waits for the GPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxcompress.formats.packing import check_packed
from fxcompress.kernels import checks
from fxcompress.kernels.cuda.activations import Staged
from fxcompress.kernels.cuda.dense_attention import attend
from fxcompress.kernels.cuda.formulas import AXES, Source
from fxcompress.kernels.cuda.linear import problem_of
from fxcompress.kernels.cuda.results import Epilogue
from fxcompress.kernels.cuda.routes import multiply, prepare
from fxcompress.kernels.cuda.rows import run_rows
from fxcompress.kernels.cuda.tilings import Problem
from fxcompress.kernels.cuda.tuning import tiling_for
from fxcompress.kernels.fused import Append, Attend, Part, Product, Round, Rows


class Rounded(NamedTuple):
    """A `Round`'s result, with the shape and type of the linear op's input. Tuning knows a layer by those."""

    inputs: Staged
    shape: torch.Size
    dtype: torch.dtype


def _rows(part: Rows, *operands: Tensor) -> Tensor:
    return run_rows(Source.of(part.formula, operands), part.dtype)


def _append(part: Append, past: Tensor, *operands: Tensor) -> Tensor:
    source = Source.of(part.formula, operands)
    checks.check_same_device(past, operands[0])
    if past.ndim != AXES or (*past.shape[:2], past.shape[3]) != (*source.shape[:2], *source.shape[3:]):
        raise ValueError(f"a cache of shape {list(past.shape)} cannot be lengthened by {list(source.shape)}")
    return run_rows(source, past.dtype, past)


def _problem(part: Round | Product, shape: torch.Size, dtype: torch.dtype, weight: Tensor) -> Problem:
    check_packed(weight, part.format, weight.device)
    return problem_of(shape, dtype, weight.device, str(part.format), str(part.activations))


def _round(part: Round, weight: Tensor, *operands: Tensor) -> Rounded:
    source = Source.of(part.formula, operands)
    checks.check_same_device(weight, operands[0])
    problem = _problem(part, source.shape, part.dtype, weight)
    return Rounded(prepare(problem, source, weight.contiguous()), source.shape, part.dtype)


def _product(part: Product, rounded: Rounded, weight: Tensor, bias: Tensor | None, *operands: Tensor) -> Tensor:
    checks.check_same_device(weight, rounded.inputs.values, bias, *operands)
    problem, shape = _problem(part, rounded.shape, rounded.dtype, weight), (*rounded.shape[:-1], part.format.rows)
    if bias is not None:
        checks.check_bias(bias, rounded.dtype, part.format)
        bias = bias.contiguous()
    if not len(rounded.inputs.values):
        return weight.new_empty(shape, dtype=part.dtype)
    epilogue = Epilogue(part.formula, [each.expand(shape).reshape(-1, shape[-1]) for each in operands])
    tiling = tiling_for(problem)
    return multiply(problem, tiling, rounded.inputs, weight.contiguous(), bias, part.dtype, epilogue).view(shape)


_LAUNCHERS: dict[type[Part], Callable[..., Any]] = {
    Rows: _rows,
    Append: _append,
    Round: _round,
    Product: _product,
    Attend: attend,
}


def on_cuda(part: Part) -> Callable[..., Any]:
    """A function of the part's operands, which can take its place as a node's target."""
    launch, first_tensor = functools.partial(_LAUNCHERS[type(part)], part), int(isinstance(part, Product))

    def run(*operands: Any) -> Any:
        with torch.cuda.device(operands[first_tensor].device):
            return launch(*operands)

    run.__name__ = part.__name__
    return run
