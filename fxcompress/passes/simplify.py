"""Remove work that does not change the result: idle ops, repeated ones, and those on constants."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcompress.graph.constants import Constants, as_constant
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import arguments, fake, is_pure, is_returned, is_stable, is_view, op_of
from fxcompress.graph.patterns import OpCall, any_of, call, var
from fxcompress.graph.prediction import Size, fake_of, is_one, long_axes, same_sizes
from fxcompress.graph.rewrite import Skip, rewrite, rule, same_shape_and_type
from fxcompress.graph.views import BROADCASTS, COPIES, RESHAPES
from fxcompress.passes.narrowing import skip_unread_tokens

aten = torch.ops.aten

_LARGEST_FOLD = 1 << 16
"""Elements. A larger constant would add to the model's size."""

_X = var("x")
_MOVES = RESHAPES | BROADCASTS | COPIES | {aten.slice}


def _is_made_by(*ops: Any) -> Callable[[Any], bool]:
    return lambda node: op_of(node) in ops


@rule(any_of(call(op, _X, ...) for op in (*RESHAPES, *BROADCASTS, aten.slice, aten.alias)))
def drop_idle_view(node: Node, x: Node) -> Node | Skip:
    return x if same_shape_and_type(fake(node), fake(x)) else Skip("it changes the shape")


@rule(call(aten.detach_, _X))
def drop_detach(x: Node) -> Node:
    """It counts as a write, and graphs carry no gradient."""
    return x


@rule(call(aten.squeeze.dim, var("x").where(_is_made_by(aten.unsqueeze)), var("axis")))
def drop_undone_axis(x: Node, axis: int) -> Any:
    return x.args[0] if (arguments(x)["dim"] - axis) % fake(x).ndim == 0 else Skip("it is another axis")


@rule(call(aten.unsqueeze, var("x").where(_is_made_by(aten.unsqueeze, aten.reshape)), var()))
def merge_new_axes(node: Node, x: Node) -> OpCall | Skip:
    if len(axes := long_axes(node)) > 1 or not is_stable(node):
        return Skip("it is no vector, or it is written to")
    return call(aten.reshape, x.args[0], [-1 if axis in axes else 1 for axis in range(-fake(node).ndim, 0)])


@rule(call(aten.add, _X, 0) | call(aten.sub, _X, 0) | call(aten.mul, _X, 1) | call(aten.div, _X, 1))
def drop_idle_arithmetic(node: Node, x: Node) -> Node | Skip:
    is_same = same_shape_and_type(fake(node), fake(x)) and is_stable(x) and not is_returned(node)
    return x if is_same else Skip("it makes a new tensor")


@rule(call(aten.cat, var("parts"), ...))
def drop_empty_parts(node: Node, parts: list[Node]) -> OpCall | Skip:
    """An empty key-value cache is a vector of no elements."""
    kept = [each for each in parts if not same_sizes(fake(each).shape, [0]) or fake(each).dtype != fake(node).dtype]
    if len(kept) in (0, len(parts)):
        return Skip("no part is empty, or all are")
    if len(kept) == 1 and fake(kept[0]).dtype == fake(node).dtype:
        return call(aten.clone, *kept, memory_format=torch.contiguous_format)
    return call(aten.cat, kept, arguments(node)["dim"])


def _origin(node: Any) -> Any:
    """The tensor whose values a node only moves about."""
    while op_of(node) in _MOVES and is_stable(node):
        node = node.args[0]
    return node


def _bounds(value: Any) -> tuple[Size, Size] | None:
    """Of a size, or of a tensor of positions."""
    value = _origin(value)
    if isinstance(fake_of(value), int | torch.SymInt):
        return fake_of(value), fake_of(value)
    if op_of(value) is None or getattr(fake(value), "dtype", None) != torch.int64 or not is_stable(value):
        return None
    if value.target == aten.arange.default:
        return 0, fake(value).shape[0] - 1
    if value.target == aten.add.Tensor and arguments(value)["alpha"] == 1:
        first, second = map(_bounds, value.args[:2])
        return first and second and (first[0] + second[0], first[1] + second[1])
    return None


def _is_true(node: Any) -> bool:
    """Everywhere, for every input. So is the causal mask of one new token."""
    node = _origin(node)
    if op_of(node) is None or not isinstance(fake(node), Tensor) or not is_stable(node):
        return False
    if op_of(node) in (aten.ge, aten.le):
        low, high = map(_bounds, node.args if op_of(node) == aten.le else node.args[::-1])
        return low is not None and high is not None and statically_known_true(low[1] <= high[0])
    if op_of(node) in (aten.__and__, aten.logical_and):
        return all(map(_is_true, node.args))
    return op_of(node) in (aten.ones, aten.new_ones, aten.ones_like) and fake(node).dtype == torch.bool


_TRUE = var().where(_is_true)


@rule(any_of(call(op, *pair) for op in (aten.__and__, aten.logical_and) for pair in ((_TRUE, _X), (_X, _TRUE))))
def drop_true_condition(node: Node, x: Any) -> OpCall | Skip:
    if (
        not isinstance(x, Node)
        or fake(x).dtype != torch.bool
        or is_returned(node)
        or not all(map(is_stable, (node, x)))
    ):
        return Skip("it makes a new tensor")
    return call(aten.expand, x, list(fake(node).shape))


@rule(call(aten.scaled_dot_product_attention, var(), var(), var(), var("mask").where(bool), ...))
def shrink_mask(node: Node, mask: Node) -> OpCall | Skip:
    """Attention broadcasts its mask, and one that is the same for all queries shows which tokens are padding."""
    source: Any = mask.args[0] if op_of(mask) == aten.expand else None
    is_broadcast = (
        source
        and fake(source).ndim == fake(mask).ndim
        and is_one(fake(source).shape[-1]) <= is_one(fake(mask).shape[-1])
    )
    if not is_broadcast and not _is_true(mask):
        return Skip("the mask is as small as it gets")
    return call(node.target, *node.args[:3], None if _is_true(mask) else source, *node.args[4:], **node.kwargs)


IDLE = [
    drop_idle_view,
    drop_detach,
    drop_undone_axis,
    merge_new_axes,
    drop_idle_arithmetic,
    drop_empty_parts,
    drop_true_condition,
    shrink_mask,
]


def _can_share(node: Node) -> bool:
    """Whether one tensor may stand for each run of this call. A result must be the caller's own."""
    return (
        is_pure(node)
        and all(map(is_stable, (node, *node.all_input_nodes)))
        and (is_view(node) or not is_returned(node))
    )


def merge_repeats(module: GraphModule, identity: Callable[[Node], Hashable] | None = None) -> None:
    """Common subexpressions. A node for which `identity` gives None is left alone."""
    first_of: dict[Hashable, Node] = {}
    for node in module.graph.nodes:
        key = (
            identity(node) if identity else (node.target, repr((node.args, node.kwargs))) if _can_share(node) else None
        )
        if key is not None and first_of.setdefault(key, node) is not node:
            node.replace_all_uses_with(first_of[key])
            module.graph.erase_node(node)


def drop_unused(module: GraphModule) -> None:
    module.graph.eliminate_dead_code(lambda node: node.op != "get_attr" and not is_pure(node))


def _fold_constants(module: GraphModule, constants: Constants) -> None:
    def is_small(node: Node) -> bool:
        value = fake(node)
        return isinstance(value, Tensor) and isinstance(value.numel(), int) and value.numel() <= _LARGEST_FOLD

    def is_foldable(node: Node) -> bool:
        inputs = node.all_input_nodes
        is_known = inputs and all(is_small(each) and as_constant(each, constants) for each in inputs)
        return bool(is_known) and is_small(node) and not is_view(node) and _can_share(node)

    ops = {node.target for node in module.graph.nodes if getattr(node.target, "namespace", None) == "aten"}

    @rule(any_of(call(op, ...) for op in {aten.add.Tensor, *ops}).where(is_foldable))
    def folded(node: Node) -> Tensor:
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: as_constant(each, constants).value)  # type: ignore[union-attr]
        return node.target(*args, **kwargs)  # type: ignore[operator]

    rewrite(module, [*IDLE, folded], constants)


def simplify(module: GraphModule, constants: Constants) -> None:
    drop_unused(module)
    _fold_constants(module, constants)
    skip_unread_tokens(module, constants)
    merge_repeats(module)
    drop_unused(module)
    Editor(module, constants).finish()
