"""Rules that leave fewer ways to spell attention and its masks."""

import re
from typing import Any

import torch
from torch.fx import Node

from fxcompress.graph.nodes import base_of, fake, is_written, op_of
from fxcompress.graph.patterns import OpCall, any_of, call, var
from fxcompress.graph.prediction import fake_of, same_size
from fxcompress.graph.rewrite import Skip, rule
from fxcompress.passes.attention.masks import FILLS, fill_value
from fxcompress.passes.attention.sites import holds_scores

aten = torch.ops.aten

_PURE_FORMS = {
    **{
        getattr(aten, f"{name}_"): getattr(aten, name)
        for name in ("add", "sub", "mul", "div", "masked_fill", "fill", "tril", "triu", "clamp", "clamp_min", "detach")
    },
    **{getattr(aten, f"logical_{name}_"): getattr(aten, f"logical_{name}") for name in ("and", "or", "not")},
    **{aten.__iand__: aten.__and__, aten.__ior__: aten.__or__},
}


def _only_reader(node: Node) -> Node | None:
    readers = [user for user in node.users if op_of(user) != aten.sym_size]
    return readers[0] if len(readers) == 1 else None


@rule(any_of(call(op, var("x"), ...) for op in _PURE_FORMS))
def stop_writing_in_place(node: Node, x: Node) -> OpCall | Skip:
    """A mask can be understood, and dropped, only if it is not built by writes."""
    reader: Node | None = base_of(x)
    if op_of(reader) is None or isinstance(reader.target, torch._ops.HigherOrderOperator):  # type: ignore[union-attr]
        return Skip("the tensor lives on after the call")
    while reader is not None and reader < node:
        reader = _only_reader(reader)
    if reader is not node:
        return Skip("other nodes read the tensor")
    pure = call(_PURE_FORMS[op_of(node)], *node.args, **node.kwargs)
    is_promoted = any(getattr(fake(each), "dtype", fake(x).dtype) != fake(x).dtype for each in node.all_input_nodes)
    return call(aten.to, pure, fake(x).dtype) if is_promoted else pure


_SIZED_LIKE = {aten.expand_as: aten.expand, aten.view_as: aten.reshape, aten.reshape_as: aten.reshape}
_MODEL = var("model").where(holds_scores)


@rule(any_of(call(op, var("x"), _MODEL) for op in (*_SIZED_LIKE, aten.type_as)))
def size_without_scores(node: Node, x: Node) -> OpCall:
    """An op that only asks for the shape or the type of the scores would keep all of them in the graph."""
    if op_of(node) == aten.type_as:
        return call(aten.to, x, fake(node).dtype)
    return call(_SIZED_LIKE[op_of(node)], x, list(fake(node).shape))


@rule(any_of(call(op, _MODEL, ...) for op in FILLS if op not in (aten.zeros, aten.ones, aten.full, aten.scalar_tensor)))
def fill_without_scores(node: Node) -> OpCall | Skip:
    if isinstance(fake_of(value := fill_value(node)), torch.Tensor):
        return Skip("its value is a tensor")
    return call(aten.full.default, list(fake(node).shape), value, dtype=fake(node).dtype)


def _letters(subscripts: str, axes: int) -> list[str]:
    """An ellipsis becomes digits that count from its end."""
    first, dots, last = subscripts.partition("...")
    return [*first, *map(str, reversed(range(axes - len(first) - len(last) if dots else 0))), *last]


def _permuted(x: Node | OpCall, given: list[str], wanted: list[str]) -> Node | OpCall:
    return x if given == wanted else call(aten.permute, x, [given.index(letter) for letter in wanted])


@rule(call(aten.einsum, var("equation"), [var("a"), var("b")], ...))
def einsum_to_matmul(node: Node, equation: str, a: Node, b: Node) -> OpCall | Skip:
    parts = re.split("->|,", equation.replace(" ", ""))
    if len(parts) != 3:
        return Skip("it names no result")
    left, right, out = (_letters(part, fake(each).ndim) for part, each in zip(parts, (a, b, node), strict=True))
    batch = [letter for letter in out if letter in left and letter in right]
    rows, columns = ([letter for letter in own if letter in out and letter not in batch] for own in (left, right))
    summed = [letter for letter in left if letter not in out]
    orders = [*batch, *rows, *summed], [*batch, *summed, *columns], [*batch, *rows, *columns]
    is_product = all(sorted(given) == sorted(order) for given, order in zip((left, right, out), orders, strict=True))
    if not is_product or not len(rows) == len(columns) == len(summed) == 1:
        return Skip("it is not a product of matrices")
    if not same_size(fake(a).shape[left.index(summed[0])], fake(b).shape[right.index(summed[0])]):
        return Skip("the summed axis is broadcast")
    product = call(aten.matmul, _permuted(a, left, orders[0]), _permuted(b, right, orders[1]))
    return _permuted(product, orders[2], out)  # type: ignore[return-value]


@rule(call(aten.view.default, var("x"), var("shape")))
def allow_other_strides(node: Node, x: Node, shape: list[Any]) -> OpCall | Skip:
    """The attention op's result may lie in memory in another order than the one that was traced."""
    return Skip("a write must reach its base") if is_written(node) else call(aten.reshape, x, shape)


SPELLINGS = [size_without_scores, fill_without_scores, stop_writing_in_place, einsum_to_matmul]
