"""Which convolutions are worth quantizing, what is fused into them, and the layout that they leave behind."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress import kernels
from fxcompress.formats.windows import Window
from fxcompress.graph.constants import Constants
from fxcompress.graph.editing import Editor
from fxcompress.graph.layers import call_like, geometry_of
from fxcompress.graph.nodes import changes_after, fake, op_of
from fxcompress.graph.patterns import OpCall, any_of, call, var
from fxcompress.graph.rewrite import Skip, rule, same_shape_and_type
from fxcompress.graph.views import RESHAPES
from fxcompress.steps import Quantize

aten = torch.ops.aten

CONVOLUTIONS = aten.conv1d, aten.conv2d, aten.convolution

_STAGING_COSTS = {"cpu": (2000, 25), "cuda": (0, 512)}
"""Of rounding a patch, and of each input in it, in multiply-adds that must be made faster to pay for that."""

_PLAIN_RESULTS = aten.linear.default, kernels.quantized_linear, kernels.pruned_linear, aten.contiguous.default


def window_of(node: Node) -> Window | None:
    """For a convolution that has a quantized form."""
    if op_of(node) not in CONVOLUTIONS:
        return None
    geometry = geometry_of(node)
    return None if geometry.is_transposed or len(geometry.kernel) > 2 else geometry.window


def convolution_obstacle(shape: Sequence[int], window: Window, step: Quantize, device: torch.device) -> str | None:
    outputs, columns = shape[0] // window.groups, shape[1] * window.taps
    if step.convolutions == "never":
        return "the plan leaves convolutions in float"
    per_patch, per_input = _STAGING_COSTS[device.type]
    if step.convolutions == "auto" and outputs * columns < per_patch + per_input * columns:
        return f"with {columns} inputs to {outputs} outputs at a time, a float convolution is faster"
    return None


def _unclamped(residual: Any) -> Any:
    return call(kernels.quantized_convolution, var(), var(), var(), residual, var(), var(), var(), None, None).named(
        "inner"
    )


_BARE, _UNCLAMPED, _OTHER = _unclamped(None), _unclamped(var()), var("other")
_LOW, _HIGH = (var(name).where(lambda bound: bound is None or type(bound) in (int, float)) for name in ("low", "high"))


@rule(call(aten.add, _BARE, _OTHER) | call(aten.add, _OTHER, _BARE) | call(aten.add_, _BARE, _OTHER))
def fuse_residual(inner: Node, other: Any) -> OpCall | Skip:
    if other is inner or not isinstance(other, Node) or not same_shape_and_type(fake(inner), fake(other)):
        return Skip("the addend is not another tensor like the result")
    return call_like(inner, residual=other)


@rule(any_of(call(op, _UNCLAMPED) for op in (aten.relu, aten.relu_, aten.relu6, aten.relu6_)))
def fuse_relu(node: Node, inner: Node) -> OpCall:
    return call_like(inner, low=0.0, high=6.0 if op_of(node) in (aten.relu6, aten.relu6_) else None)


@rule(any_of(call(op, _UNCLAMPED, _LOW, _HIGH) for op in (aten.hardtanh, aten.hardtanh_, aten.clamp, aten.clamp_)))
def fuse_clamp(inner: Node, low: float | None, high: float | None) -> OpCall:
    return call_like(inner, low=low, high=high)


FUSIONS = [fuse_residual, fuse_relu, fuse_clamp]


def mend_layouts(module: GraphModule, constants: Constants) -> None:
    """The op puts channels last in memory, and other ops pass that on. The graph was traced with them first."""
    convolutions = module.graph.find_nodes(op="call_function", target=kernels.quantized_convolution)
    affected = dict.fromkeys(convolutions)
    for node in module.graph.nodes if convolutions else ():
        if node.target not in _PLAIN_RESULTS and not affected.keys().isdisjoint(node.all_input_nodes):
            affected |= {} if isinstance(node.meta.get("val"), torch.SymInt) else {node: None}
    editor = Editor(module, constants)

    def make_contiguous(node: Node, users: list[Node]) -> None:
        plain = editor.build(min(users), call(aten.contiguous.default, node))
        for user in users:
            user.replace_input_with(node, plain)

    def needs_its_strides(node: Node) -> bool:
        """A reshape may now copy, so a write would no longer reach both tensors."""
        op = op_of(node)
        reads_strides = op in (aten.as_strided, aten.sym_stride, aten.view_as_complex) or node.target == aten.view.dtype
        return reads_strides or op == aten.view_as or (op in RESHAPES and changes_after(node, node))

    if any(needs_its_strides(node) or isinstance(node.target, torch._ops.HigherOrderOperator) for node in affected):
        for node in (each for each in convolutions if each.users):
            make_contiguous(node, list(node.users))
    else:
        for node in affected:
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
            for result in node.all_input_nodes if node.op == "output" else ():
                if result in affected and isinstance(fake(result), Tensor):
                    make_contiguous(result, [node])
    editor.finish()
