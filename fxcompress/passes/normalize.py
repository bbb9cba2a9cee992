"""Turn every spelling of a linear layer into `aten.linear`, so that later rules are written once."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxcompress.graph.constants import Constant
from fxcompress.graph.nodes import arguments, fake
from fxcompress.graph.patterns import OpCall, call, constant, var
from fxcompress.graph.rewrite import Skip, rule

aten = torch.ops.aten

_X = var("x")
_MATRIX = constant("weight").where(lambda weight: len(weight.shape) == 2)
_BIAS = constant("bias")
_UNBIASED = call(aten.linear, _X, _MATRIX)


@rule(call(aten.to, _X, ...) | call(aten.type_as, _X, ...))
def drop_idle_cast(node: Node, x: Node) -> Node | Skip:
    """A cast such as `weight.to(x.dtype)` would hide a constant from the rules."""
    settings = arguments(node)
    changes = fake(node).dtype != fake(x).dtype or fake(node).device != fake(x).device
    return Skip("it makes a new tensor") if changes or settings.get("copy") or settings.get("memory_format") else x


@rule(call(aten.to, constant("x"), ...) | call(aten.type_as, constant("x"), ...))
def drop_idle_cast_of_constant(node: Node, x: Constant) -> Any:
    return drop_idle_cast.function(node, x.node)


@rule(call(aten.dropout, _X, var(), False))
def drop_idle_dropout(x: Node) -> Node:
    return x


@rule(call(aten.matmul, _X, _MATRIX) | call(aten.mm, _X, _MATRIX))
def matmul_to_linear(x: Node, weight: Constant) -> OpCall:
    return call(aten.linear, x, call(aten.t, weight))


def _as_bias(x: Node, weight: Constant | OpCall, bias: Constant, outputs: int) -> OpCall | Skip:
    if bias.shape != (outputs,) or bias.dtype != fake(x).dtype:
        return Skip("the addend is not one value for each output")
    return call(aten.linear, x, weight, bias)


@rule(call(aten.addmm, _BIAS, _X, _MATRIX))
def addmm_to_linear(x: Node, weight: Constant, bias: Constant) -> OpCall | Skip:
    """GPT-2's Conv1D."""
    return _as_bias(x, call(aten.t, weight), bias, weight.shape[1])


@rule(call(aten.addmm, var("addend"), _X, _MATRIX))
def split_addmm(x: Node, weight: Constant, addend: Node) -> OpCall:
    return call(aten.add, call(aten.linear, x, call(aten.t, weight)), addend)


@rule(call(aten.add, _UNBIASED, _BIAS) | call(aten.add, _BIAS, _UNBIASED) | call(aten.add_, _UNBIASED, _BIAS))
def absorb_bias(x: Node, weight: Constant, bias: Constant) -> OpCall | Skip:
    return _as_bias(x, weight, bias, weight.shape[0])


@rule(call(aten.view, call(aten.linear, call(aten.view, _X, var()).named("rows"), _MATRIX, var("bias")), var()))
def drop_flattening(node: Node, x: Node, rows: Node, weight: Constant, bias: Any) -> OpCall | Skip:
    """`addmm` needs a matrix, but `linear` takes any leading axes."""
    wanted = (*fake(node).shape[:-1], fake(rows).shape[-1]), weight.shape[0]
    if fake(node).ndim == fake(x).ndim and statically_known_true(sym_eq((fake(x).shape, fake(node).shape[-1]), wanted)):
        return call(aten.linear, x, weight, bias)
    return Skip("the views do more than flatten the leading axes")


NORMALIZE = [
    drop_idle_cast,
    drop_idle_dropout,
    matmul_to_linear,
    addmm_to_linear,
    split_addmm,
    absorb_bias,
    drop_flattening,
]
