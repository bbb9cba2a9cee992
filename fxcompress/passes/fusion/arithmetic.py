"""Gather pointwise ops and norms, however they are spelt, into formulas."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import aliases, arguments, base_of, fake, is_stable, op_of, operands
from fxcompress.graph.patterns import call
from fxcompress.graph.prediction import is_one, same_sizes, static_size
from fxcompress.graph.views import slice_start
from fxcompress.kernels import fused
from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.kernels.formulas import Draft, Symbol

aten = torch.ops.aten

_VECTOR = 16
"""Shorter rows are left to torch. Half of a turned row is a multiple of it."""
_MOST_OPS, _MOST_OPERANDS = 48, 12
_FEWEST_OPS_ALONE = 3
"""Away from other parts, fewer ops do not pay for a native call."""


def _gelu(x: Symbol, approximate: str) -> Symbol:
    if approximate == "tanh":
        return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).apply("sigmoid")
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def _rms_norm(x: Symbol, shape: list[int], weight: Symbol | None, eps: float) -> Symbol:
    x = x * ((x * x).apply("mean") + eps).rsqrt()
    return x * weight if weight else x


def _layer_norm(x: Symbol, shape: list[int], weight: Symbol | None, bias: Symbol | None, eps: float, _: bool) -> Symbol:
    x = _rms_norm(x - x.apply("mean"), shape, weight, eps)
    return x + bias if bias else x


def _clamp(x: Symbol, low: Any = None, high: Any = None) -> Symbol:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


def _unary(op: str) -> Callable[[Symbol], Symbol]:
    return lambda x: x.apply(op)


_SPELLINGS: dict[Any, Callable[..., Symbol]] = {
    **{getattr(aten, name).default: _unary(name) for name in ("sqrt", "tanh", "sigmoid", "erf")},
    **dict.fromkeys((aten.clone.default, aten.contiguous.default, aten.to.dtype), lambda x, *_: x),
    **dict.fromkeys((aten.clamp.default, aten.hardtanh.default, aten.clamp_min.default), _clamp),
    aten.add.Tensor: lambda x, other, alpha: x + (other if alpha == 1 else other * alpha),
    aten.sub.Tensor: lambda x, other, alpha: x - (other if alpha == 1 else other * alpha),
    aten.mul.Tensor: Symbol.__mul__,
    aten.div.Tensor: Symbol.__truediv__,
    aten.neg.default: lambda x: x * -1,
    aten.rsqrt.default: Symbol.rsqrt,
    aten.square.default: lambda x: x * x,
    aten.pow.Tensor_Scalar: lambda x, exponent: x.power(int(exponent)),
    aten.relu.default: lambda x: _clamp(x, 0),
    aten.silu.default: lambda x: x * x.apply("sigmoid"),
    aten.gelu.default: _gelu,
    aten.mean.dim: lambda x, *_: x.apply("mean"),
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: _rms_norm,
}


def has_float_rows(node: Any) -> bool:
    """Whether a kernel can read or write this tensor without changing its layout, at any later point of the graph."""
    value = fake(node) if isinstance(node, Node) else None
    if not isinstance(value, Tensor) or value.dtype not in FLOAT_TYPES or value.ndim > 4 or not is_stable(node):
        return False
    return not value.ndim or static_size(value.stride(-1)) == 1 or is_one(value.shape[-1])


def _width(node: Node) -> int:
    return (static_size(fake(node).shape[-1]) or 0) if fake(node).ndim else 0


def _turned(node: Node) -> Node | None:
    """The x of `cat([-x[..., half:], x[..., :half]], -1)`."""
    if node.target != aten.cat.default or len(parts := operands(node)[0]) != 2 or op_of(parts[0]) != aten.neg:
        return None
    halves, half = (parts[1], parts[0].args[0]), _width(node) // 2
    if any(op_of(each) != aten.slice or (arguments(each)["dim"] + 1) % fake(node).ndim for each in halves):
        return None
    x, starts = halves[0].args[0], [*map(slice_start, halves)]
    is_whole = halves[1].args[0] is x and same_sizes(fake(x).shape, fake(node).shape) and _width(halves[0]) == half
    return (
        x
        if is_whole and all(isinstance(each, int) for each in starts) and starts == [0, half] and not half % _VECTOR
        else None
    )


def _inputs(node: Node) -> list[Node] | None:
    """What a formula would read for this op. None if no formula can hold it."""
    if node.target not in _SPELLINGS and node.target != aten.cat.default:
        return None
    settings, inputs = arguments(node), [turned] if (turned := _turned(node)) else node.all_input_nodes
    if node.target == aten.mean.dim:
        is_known = settings["keepdim"] and settings["dim"] in ([-1], [fake(node).ndim - 1])
    elif "normalized_shape" in settings:
        is_known = len(settings["normalized_shape"]) == 1 and settings["eps"] is not None
    else:
        is_known = settings.get("exponent", 2) in (2, 3) and (turned or node.target in _SPELLINGS)
    return inputs if is_known and all(map(has_float_rows, (node, *inputs))) else None


def _group(root: Node) -> list[Node]:
    """The root, and the ops before it that only it needs, last first. None is computed more often than it was."""
    members, pending, shape = list[Node](), {root}, fake(root).shape
    reads: set[Node] = set()
    while pending and len(members) < _MOST_OPS:
        pending.remove(node := max(pending))
        inputs = _inputs(node)
        if inputs is None or (
            node is not root and not all(user in members and not _turned(user) for user in node.users)
        ):
            continue
        is_mean = node.target == aten.mean.dim
        fits = same_sizes(fake(inputs[0] if is_mean else node).shape, shape)
        fits |= (
            not is_mean and "normalized_shape" not in arguments(node) and same_sizes(fake(node).shape, [*shape[:-1], 1])
        )
        if fits and len(now_read := (reads - {node}).union(inputs)) <= _MOST_OPERANDS:
            members, pending, reads = [*members, node], pending.union(inputs), now_read
    return members


def _is_by_a_part(members: list[Node]) -> bool:
    sources = (base_of(each) for node in members for each in node.all_input_nodes)
    users = [user for alias in aliases(members[0]) for user in alias.users]
    return any(isinstance(each.target, fused.Part) for each in (*sources, *users))


def _as_rows(members: list[Node]) -> Any:
    draft, symbols, read = Draft(), dict[Node, Symbol](), dict[Node, int]()

    def symbol(value: Any, op: str = "input") -> Any:
        if not isinstance(value, Node):
            return value
        return symbols[value] if value in symbols else draft.read(read.setdefault(value, len(read)), op)

    for node in reversed(members):
        if turned := _turned(node):
            symbols[node] = symbol(turned, "turned")
        else:
            given, schema = arguments(node), node.target._schema.arguments  # type: ignore[union-attr]
            symbols[node] = _SPELLINGS[node.target](*(symbol(given[each.name]) for each in schema))
    return call(fused.Rows(draft.finish(symbols[members[0]]), fake(members[0]).dtype), *read)


def gather_formulas(editor: Editor) -> None:
    for root in reversed([*editor.graph.nodes]):
        if not root.users or _inputs(root) is None or _width(root) < _VECTOR:
            continue
        members = _group(root)
        if members and (len(members) >= _FEWEST_OPS_ALONE or _is_by_a_part(members)):
            root.replace_all_uses_with(editor.build(root, _as_rows(members)))
            editor.erase(root)
