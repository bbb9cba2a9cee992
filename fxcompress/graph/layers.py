"""What a linear layer, a convolution or a norm does, read from its call."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxcompress.algorithms.patches import Geometry
from fxcompress.graph.axes.arithmetic import is_transposed
from fxcompress.graph.constants import Constant, Constants, View, as_constant
from fxcompress.graph.nodes import arguments, fake, op_of, operands
from fxcompress.graph.patterns import OpCall, call
from fxcompress.graph.prediction import static_size

aten = torch.ops.aten

FUSED_NORMS = aten.layer_norm, aten.rms_norm


def geometry_of(layer: Node) -> Geometry:
    if op_of(layer) == aten.linear:
        return Geometry()
    settings, kernel = arguments(layer), tuple(map(int, fake(operands(layer)[1]).shape[2:]))
    padding = settings["padding"]
    padding = {"valid": [0], "same": None}[padding] if isinstance(padding, str) else padding
    stride, padding, dilation = (
        None if each is None else tuple(each * len(kernel))[: len(kernel)]
        for each in (settings["stride"], padding, settings["dilation"])
    )
    return Geometry(kernel, stride, padding, dilation, settings["groups"], is_transposed(layer))  # type: ignore[arg-type]


def call_like(node: Node, **changes: Any) -> OpCall:
    """The same call with other arguments."""
    settings = arguments(node) | changes
    return call(node.target, *(settings[each.name] for each in node.target._schema.arguments))  # type: ignore[union-attr]


def weight_of(node: Node, constants: Constants, *layers: Any) -> View | None:
    """For a call of one of these ops."""
    weight = as_constant(arguments(node)["weight"], constants) if node.target in layers else None
    return weight.view if weight else None


def width_of(node: Any) -> int | None:
    """The length of a tensor's last axis, if that is fixed."""
    shape = getattr(node.meta.get("val"), "shape", ()) if isinstance(node, Node) else ()
    return static_size(shape[-1]) if shape else None


class Affine(NamedTuple):
    """A norm's last step: a constant factor, and maybe an addend, for each channel of the last axis."""

    node: Node
    source: Node
    weight: Constant
    bias: Constant | None

    @property
    def identity(self) -> tuple[object, ...]:
        """The same in every graph of a model."""
        return self.weight.view, self.bias and self.bias.view

    def with_constants(self, weight: Any, bias: Any) -> Any:
        """The same call with others, or with None for both."""
        if op_of(self.node) == aten.mul:
            return self.source if weight is None else call(aten.mul.Tensor, self.source, weight)
        return call_like(self.node, weight=weight, **({"bias": bias} if self.bias else {}))


def affine_of(node: Node, constants: Constants) -> Affine | None:
    def vector(argument: Any) -> Constant | None:
        found = as_constant(argument, constants)
        return found if found and found.shape == (width_of(node),) and found.dtype == fake(node).dtype else None

    if op_of(node) in FUSED_NORMS:
        settings = arguments(node)
        weight, bias = vector(settings["weight"]), vector(settings.get("bias"))
        return Affine(node, operands(node)[0], weight, bias) if weight and (bias or not settings.get("bias")) else None
    for source, factor in (operands(node), operands(node)[::-1]) if node.target == aten.mul.Tensor else ():
        if (weight := vector(factor)) and width_of(source) == width_of(node) and fake(source).dtype == weight.dtype:
            return Affine(node, source, weight, None)
    return None
