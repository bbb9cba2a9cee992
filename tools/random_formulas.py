"""The formulas of a transformer, and random operands for them, for the tests and the GPU check."""

from collections.abc import Callable

import torch
from torch import Tensor

from fxcompress.kernels.formulas import Draft, Formula, Symbol


def written(write: Callable[..., Symbol]) -> Formula:
    draft = Draft()
    return draft.finish(write(*map(draft.read, range(write.__code__.co_argcount))))


def _normalized(x: Symbol) -> Symbol:
    return x * ((x * x).apply("mean") + 1e-5).rsqrt()


RMS_NORM = written(lambda x, gain: _normalized(x) * gain)
LAYER_NORM = written(lambda x, gain, shift: _normalized(x - x.apply("mean")) * gain + shift)
ROTARY = written(lambda x, cos, sin: x * cos + x.draft.read(0, "turned") * sin)
GELU = written(lambda x: x * 0.5 * ((x * 0.5**0.5).apply("erf") + 1))
GATE = written(lambda x, up: x * x.apply("sigmoid") * up)
RESIDUAL = written(lambda x, residual: x + residual)


def random_operands(formula: Formula, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    """A norm's parameters are one row, and a rotation's angles are the same for every head."""
    others = {RMS_NORM: shape[-1:], LAYER_NORM: shape[-1:], ROTARY: shape[-2:]}.get(formula, shape)
    return [torch.randn(each).to(dtype) for each in (shape, *[others] * (formula.arity - 1))]
