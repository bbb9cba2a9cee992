"""How axes pass through the ops that compute: elementwise ones, reductions, norms, layers and attention."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from fxcompress.graph.axes.factors import Axis, Mismatch
from fxcompress.graph.axes.flow import Flow, Mark, Shape, Weighted, follows
from fxcompress.graph.nodes import arguments, fake, op_name, op_of, operands

aten = torch.ops.aten

_ALSO_ELEMENTWISE = {
    *("hardswish", "log_sigmoid", "and", "or", "xor", "dropout", "feature_dropout", "alpha_dropout", "copy", "fill"),
    *("zero", "to", "to_copy", "contiguous", "alias", "detach", "lift_fresh_copy", "expand_as", "floor_divide"),
    *("zeros_like", "ones_like", "full_like", "empty_like", "multiply", "divide", "subtract", "negative", "absolute"),
}
_CONVOLUTIONS = ("convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
LAYERS = (aten.linear, *(getattr(aten, name) for name in _CONVOLUTIONS))
_STATISTICS = (aten.mean, aten.var, aten.std, aten.var_mean, aten.std_mean, aten.linalg_vector_norm, aten.norm)
_HEAD_SIZE = "attention multiplies along it"


@functools.cache
def is_elementwise(target: Any) -> bool:
    """torch tags only some overloads, and only some of the forms that work in place."""
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    name = op_name(target).removeprefix("aten.").strip("_")
    if name in ("min", "max", "where"):
        return target._overloadname not in ("default", "dim")
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return name in _ALSO_ELEMENTWISE or any(torch.Tag.pointwise in each.tags for each in overloads)


def elementwise(flow: Flow, node: Node) -> Shape:
    if not isinstance(fake(node), torch.Tensor):
        raise Mismatch
    shapes = [flow.of(each) for each in node.all_input_nodes]
    axes = flow.broadcast(node, fake(node).shape, shapes)
    if op_of(node) in (aten.add, aten.add_) and len(shapes) == 2 and len(shapes[0]) == len(shapes[1]) > 1:
        flow.mark(Mark.RESIDUAL, [one for one, other in zip(*shapes, strict=True) if one.size == other.size])
    return axes


@follows("type_as")
def _same_as_first(flow: Flow, node: Node) -> Shape:
    return flow.first(node)


def _for_each_result(node: Node, axes: Shape) -> Shape | list[Shape]:
    return axes if isinstance(fake(node), torch.Tensor) else [axes] * len(fake(node))


def _along(flow: Flow, node: Node, dimensions: Sequence[int]) -> Shape | list[Shape]:
    """An op that mixes values along these dimensions. The others pass through."""
    reason, axes = f"{op_name(node.target)} works along it", list(flow.first(node))
    result = fake(node) if isinstance(fake(node), torch.Tensor) else fake(node)[0]
    if result.ndim != len(axes):
        raise Mismatch
    for at in dimensions:
        flow.pin(node, reason, [axes[at]])
        axes[at] = flow.pinned(node, reason, result.shape[at])
    return _for_each_result(node, tuple(axes))


@follows("softmax _softmax log_softmax _log_softmax _safe_softmax cumsum cumprod topk sort flip roll")
def _along_named(flow: Flow, node: Node) -> Shape | list[Shape]:
    return _along(flow, node, flow.dimensions(node, "dims" if op_of(node) in (aten.flip, aten.roll) else "dim"))


@follows("index_select gather index_copy index_copy_")
def _along_with_others(flow: Flow, node: Node) -> Shape | list[Shape]:
    settings, [along] = arguments(node), flow.dimensions(node)
    paired = settings["index"] if op_of(node) == aten.gather else settings.get("source")
    if paired is not settings["index"]:
        flow.pin(node, "it holds indices", flow.of(settings["index"]))
    for at, axis in enumerate(flow.of(paired)):
        if at == along:
            flow.pin(node, "it holds indices", [axis])
        else:
            flow.join(node, flow.first(node)[at], axis)
    result = _along(flow, node, [along])
    if op_of(node) == aten.gather:  # an index may be narrower than what it picks from
        return tuple(result[at] if at == along else axis for at, axis in enumerate(flow.of(paired)))  # type: ignore[misc]
    return result


@follows("tril triu")
def _along_matrix(flow: Flow, node: Node) -> Shape | list[Shape]:
    return _along(flow, node, [-2, -1])


@follows("pad constant_pad_nd")
def _pad(flow: Flow, node: Node) -> Shape | list[Shape]:
    amounts = operands(node)[1]
    return _along(flow, node, [-1 - at // 2 for at, amount in enumerate(amounts) if amount != 0])


@follows(
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg", "adaptive_max") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d")),
    "upsample_trilinear3d max_pool2d_with_indices",
)
def _spatial(flow: Flow, node: Node) -> Shape | list[Shape]:
    rank = next(int(letter) for letter in op_name(node.target) if letter.isdigit())
    return _along(flow, node, range(-rank, 0))


@follows("sum mean var std var_mean std_mean linalg_vector_norm norm amax amin max min argmax argmin logsumexp any all")
def _reduce(flow: Flow, node: Node) -> Shape | list[Shape]:
    axes, dimensions, stays = flow.first(node), flow.dimensions(node), arguments(node).get("keepdim")
    reduced = [axes[at] for at in dimensions]
    if stays and op_of(node) in _STATISTICS:  # a norm that is written out
        flow.mark(Mark.NORMALIZED, reduced)
    else:
        flow.pin(node, f"{op_name(node.target)} works along it", reduced)
    kept = (Axis(1) if at in dimensions else axis for at, axis in enumerate(axes) if stays or at not in dimensions)
    return _for_each_result(node, tuple(kept))


def _join_vectors(flow: Flow, node: Node, axis: Axis, *names: str) -> None:
    for name in names:
        flow.join(node, axis, *(each for each in flow.of(arguments(node).get(name)) if each.size == axis.size))


@follows("layer_norm rms_norm")
def _layer_norm(flow: Flow, node: Node) -> Shape:
    settings, axes = arguments(node), flow.first(node)
    normalized = list(axes[-len(settings["normalized_shape"]) :])
    flow.mark(Mark.NORMALIZED, normalized)
    flow.literals[node] = {"normalized_shape": normalized}
    return flow.broadcast(node, fake(node).shape, [axes, flow.of(settings["weight"]), flow.of(settings.get("bias"))])


@follows("batch_norm instance_norm group_norm prelu")
def _per_channel(flow: Flow, node: Node) -> Shape:
    settings, axes = arguments(node), flow.first(node)
    if len(axes) < 2:
        raise Mismatch
    _join_vectors(flow, node, axes[1], "weight", "bias", "running_mean", "running_var")
    if op_of(node) != aten.prelu and settings.get("training", settings.get("use_input_stats", True)):
        flow.pin(node, f"{op_name(node.target)} works along it", [axes[0], axes[2:]])
    if op_of(node) == aten.group_norm:
        flow.mark(Mark.GROUP_NORMALIZED, [axes[1]])
        flow.pin(node, "it counts the groups of a norm", [flow.factors.split(axes[1], settings["num_groups"])[0]])
    return axes


@follows("linear")
def _linear(flow: Flow, node: Node) -> Shape:
    settings, axes = arguments(node), flow.first(node)
    if len(weight := flow.of(settings["weight"])) != 2:
        raise Mismatch
    flow.layers.append(Weighted(node, flow.join(node, axes[-1], weight[1]), weight[0]))
    return flow.broadcast(node, fake(node).shape, [(*axes[:-1], weight[0]), flow.of(settings["bias"])])


@follows("embedding")
def _embedding(flow: Flow, node: Node) -> Shape:
    rows, columns = flow.first(node)
    flow.pin(node, "an embedding indexes it", [rows])
    flow.layers.append(Weighted(node, None, columns))
    return *flow.of(operands(node)[1]), columns


def is_transposed(convolution: Node) -> bool:
    return "transpose" in op_name(convolution.target) or bool(arguments(convolution).get("transposed"))


@follows(*_CONVOLUTIONS)
def _convolution(flow: Flow, node: Node) -> Shape:
    settings, axes, factors = arguments(node), flow.first(node), flow.factors
    leading, within, *kernel = flow.of(settings["weight"])
    groups, each = factors.split(leading, settings["groups"])
    inputs, outputs = (each, within) if is_transposed(node) else (within, each)
    channels = flow.join(node, axes[-1 - len(kernel)], factors.product(groups, inputs))
    is_depthwise = inputs.size == 1 and groups.size > 1
    if is_depthwise:
        flow.literals[node] = {"groups": groups}
    else:
        flow.pin(node, "it counts the groups of a convolution", [groups])
    made, reason = factors.product(groups, outputs), "a convolution slides along it"
    _join_vectors(flow, node, made, "bias")
    flow.layers.append(Weighted(node, None if is_depthwise else channels, made))
    flow.pin(node, reason, [kernel, axes[-len(kernel) :]])
    spatial = (flow.pinned(node, reason, size) for size in fake(node).shape[-len(kernel) :])
    return *axes[: -1 - len(kernel)], made, *spatial


def _attended(flow: Flow, node: Node, heads: Sequence[Axis], matrices: Sequence[Axis]) -> None:
    flow.mark(Mark.HEAD, heads)
    flow.mark(Mark.HEAD_SIZE, matrices if heads else ())
    flow.pin(node, _HEAD_SIZE if heads else f"{op_name(node.target)} multiplies along it", list(matrices))


@follows("matmul bmm baddbmm")
def _product(flow: Flow, node: Node) -> Shape:
    *addend, left, right = map(flow.of, operands(node)[: 3 if op_of(node) == aten.baddbmm else 2])
    if min(len(left), len(right)) < 2:
        raise Mismatch
    heads = flow.broadcast(node, fake(node).shape[:-2], [left[:-2], right[:-2]])
    _attended(flow, node, heads, [*left[-2:], *right[-2:]])
    return flow.broadcast(node, fake(node).shape, [(*heads, left[-2], right[-1]), *addend])


@follows("einsum")
def _einsum(flow: Flow, node: Node) -> Shape:
    sources, arrow, result = operands(node)[0].replace(" ", "").partition("->")
    terms, tensors = sources.split(","), [flow.of(each) for each in operands(node)[1]]
    if not arrow or "." in sources or len(terms) != 2:
        raise Mismatch
    met: dict[str, list[Axis]] = {}
    for letter, axis in zip("".join(terms), (axis for shape in tensors for axis in shape), strict=True):
        met.setdefault(letter, []).append(axis)
    axes = {
        letter: flow.broadcast(node, [size], [(axis,) for axis in met[letter]])[0]
        for letter, size in zip(result, fake(node).shape, strict=True)
    }
    shared = [letter for letter in result if all(letter in term for term in terms)]
    others = [axis for letter, each in met.items() if letter not in shared for axis in each]
    _attended(flow, node, [axes[letter] for letter in shared], others)
    return tuple(axes.values())


@follows("scaled_dot_product_attention")
def _attention(flow: Flow, node: Node) -> Shape:
    settings = arguments(node)
    query, key, value, mask = (flow.of(settings[name]) for name in ("query", "key", "value", "attn_mask"))
    leading = [query[:-2], key[:-2], value[:-2]]
    if settings["enable_gqa"]:
        for at in (1, 2):
            flow.join(node, flow.factors.split(query[-3], leading[at][-1].size)[0], leading[at][-1])
            leading[at] = *leading[at][:-1], query[-3]
    has_heads = len(mask) > 2 and len(query) == 4 and mask[-3].size == query[-3].size > 1
    if has_heads and set(flow.factors.leaves(mask[-3])).isdisjoint(flow.factors.leaves(query[-3])):
        # Layers often share one bias. Each picks its own heads from it, so that they need not all keep the same.
        flow.pin(node, "it is a head of an attention mask", [mask[-3]])
        flow.mark(Mark.HEAD_SIZE, [mask[-3]])
        flow.selections.append((node, "attn_mask", -3, query[-3]))
        mask = *mask[:-3], query[-3], *mask[-2:]
    heads = flow.broadcast(node, fake(node).shape[:-2], [*leading, mask[:-2]])
    _attended(flow, node, heads, [axis for shape in (query, key, value, mask) for axis in shape[-2:]])
    return *heads, query[-2], value[-1]
