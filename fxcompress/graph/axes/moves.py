"""How axes pass through the ops that rearrange, cut, join or make tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fxcompress.graph.axes.factors import Axis, Mismatch
from fxcompress.graph.axes.flow import Flow, Shape, follows
from fxcompress.graph.nodes import arguments, fake, op_name, op_of, operands
from fxcompress.graph.prediction import Size, example_size, fake_of, same_size, static_size
from fxcompress.graph.views import swapped_axes

aten = torch.ops.aten


def _respell(flow: Flow, node: Node, target: Any, *settings: Any) -> None:
    def respell() -> None:
        node.target, node.args, node.kwargs = target, (node.args[0], *settings), {}

    flow.respellings[node] = respell


def _static(argument: Any) -> int | None:
    value = fake_of(argument)
    return static_size(value) if isinstance(value, int | torch.SymInt) else None


def _matching_runs(before: Sequence[Size], after: Sequence[Size]) -> list[tuple[int, int]]:
    """The numbers of dimensions, on each side, of the shortest runs that hold the same elements."""
    runs, start, end = [], (0, 0), [0, 0]
    while end != [len(before), len(after)]:
        sides = before[start[0] : end[0]], after[start[1] : end[1]]
        counts = [math.prod(map(example_size, side)) for side in sides]
        side = 0 if end[1] == len(after) or (end[0] < len(before) and counts[0] <= counts[1]) else 1
        end[side] += 1
        sides = before[start[0] : end[0]], after[start[1] : end[1]]
        is_level = math.prod(map(example_size, sides[0])) == math.prod(map(example_size, sides[1]))
        if (is_level and _same_count(*sides)) or end == [len(before), len(after)]:
            runs.append((len(sides[0]), len(sides[1])))
            start = end[0], end[1]
    return runs


def _same_count(before: Sequence[Size], after: Sequence[Size]) -> bool:
    """Not only in the example. Comparing the symbols first saves nearly all the algebra."""
    symbols = [[size.node.expr for size in side if not isinstance(size, int)] for side in (before, after)]
    return symbols[0] == symbols[1] or same_size(math.prod(before), math.prod(after))


def _regrouped(flow: Flow, node: Node, axes: Shape, sizes: Sequence[Size]) -> list[Axis]:
    rest, result = flow.factors.product(*axes), []
    try:
        for size in sizes:
            axis, rest = flow.factors.split(rest, example_size(size))
            if axis.size != 1 and axis.is_dynamic != (static_size(size) is None):
                raise Mismatch
            result.append(axis)
    except Mismatch:
        reason = f"{op_name(node.target)} mixes it with another axis"
        flow.pin(node, reason, axes)
        return [flow.pinned(node, reason, size) for size in sizes]
    return result


@follows("view reshape _unsafe_view unsqueeze squeeze flatten unflatten view_as reshape_as")
def _reshape(flow: Flow, node: Node) -> Shape:
    source, settings, axes, result = fake(operands(node)[0]), arguments(node), flow.first(node), list[Axis]()
    if not all(axis.size for axis in axes) or source.dtype != fake(node).dtype:
        raise Mismatch
    for taken, made in _matching_runs(source.shape, fake(node).shape):
        result += _regrouped(flow, node, axes[:taken], fake(node).shape[len(result) : len(result) + made])
        axes = axes[taken:]
    if op_of(node) == aten.unflatten:
        first = flow.dimensions(node)[0]
        flow.literals[node] = {"sizes": result[first : first + len(settings["sizes"])]}
    elif op_of(node) == aten.squeeze:  # an axis that is cut down to 1 must stay
        ones = [at for at in flow.dimensions(node) if static_size(source.shape[at]) == 1]
        _respell(flow, node, aten.squeeze.dims, ones)
    elif "other" in settings:
        return flow.broadcast(node, fake(node).shape, [tuple(result), flow.of(settings["other"])])
    else:
        flow.literals[node] = {name: result for name in ("size", "shape") if name in settings}
    return tuple(result)


@follows("t transpose permute swapaxes mT numpy_T")
def _transpose(flow: Flow, node: Node) -> Shape:
    axes = flow.first(node)
    return tuple(axes[at] for at in swapped_axes(node) or range(len(axes)))


@follows("movedim moveaxis")
def _move(flow: Flow, node: Node) -> Shape:
    # On a tensor whose strides number its dimensions, the op itself shows the order.
    axes = flow.first(node)
    numbered = torch.empty_strided([2] * len(axes), [*range(len(axes))], device="meta")
    return tuple(axes[at] for at in numbered.movedim(*operands(node)[1:]).stride())


@follows("expand broadcast_to zeros ones empty full new_zeros new_ones new_empty new_full")
def _filled(flow: Flow, node: Node) -> Shape:
    sources = [flow.first(node)] if op_of(node) in (aten.expand, aten.broadcast_to) else []
    axes = flow.broadcast(node, fake(node).shape, sources)
    flow.literals[node] = {"size": list(axes)}
    return axes


@follows("arange")
def _count(flow: Flow, node: Node) -> Shape:
    """Such as the numbers of the heads, from which ALiBi makes their slopes."""
    axis = flow.sequences[node] = flow.fresh(node, fake(node).shape[0])
    return (axis,)


@follows("repeat")
def _repeat(flow: Flow, node: Node) -> Shape:
    counts, axes = operands(node)[1], flow.first(node)
    axes = *(Axis(1) for _ in range(len(counts) - len(axes))), *axes
    copies = [flow.fresh(node, fake_of(count)) for count in counts]
    flow.literals[node] = {"repeats": copies}
    return tuple(map(flow.factors.product, copies, axes))


@follows("repeat_interleave")
def _repeat_each(flow: Flow, node: Node) -> Shape:
    settings, axes = arguments(node), list(flow.first(node))
    if (count := _static(settings["repeats"])) is None or settings["dim"] is None or settings["output_size"]:
        raise Mismatch
    copies = Axis(count)
    flow.literals[node] = {"repeats": copies}
    axes[settings["dim"]] = flow.factors.product(axes[settings["dim"]], copies)
    return tuple(axes)


@follows("cat concat concatenate")
def _concatenate(flow: Flow, node: Node) -> Shape:
    sizes = fake(node).shape
    along = arguments(node)["dim"] % len(sizes)
    # An empty vector may be joined to a tensor of any rank, which is how a cache starts.
    shapes = [shape for shape in map(flow.of, operands(node)[0]) if len(shape) == len(sizes)]
    axes = [None if at == along else flow.join(node, *each) for at, each in enumerate(zip(*shapes, strict=True))]
    parts = [shape[along] for shape in shapes]
    if static_size(sizes[along]) is None:
        flow.pin(node, "it is joined to an axis whose size follows the input's", parts)
        whole = flow.fresh(node, sizes[along])
    else:
        whole = flow.factors.concatenation(*parts)
    return tuple(axis or whole for axis in axes)


@follows("stack")
def _stack(flow: Flow, node: Node) -> Shape:
    axes = [flow.join(node, *each) for each in zip(*map(flow.of, operands(node)[0]), strict=True)]
    along = arguments(node)["dim"] % fake(node).ndim
    axes.insert(along, flow.pinned(node, "it counts stacked tensors", fake(node).shape[along]))
    return tuple(axes)


@follows("select unbind")
def _pick(flow: Flow, node: Node) -> Shape | list[Shape]:
    axes = list(flow.first(node))
    flow.pin(node, "the model picks from it by index", [axes.pop(arguments(node)["dim"])])
    return tuple(axes) if op_of(node) == aten.select else [tuple(axes)] * len(fake(node))


def _pieces(flow: Flow, axis: Axis, sizes: Sequence[int]) -> list[Axis]:
    """Pieces of these sizes from the start of an axis."""
    pieces = []
    for size in sizes:
        piece, axis = flow.factors.divide(axis, size)
        pieces.append(piece)
    return pieces


def _static_slice(flow: Flow, node: Node, axis: Axis) -> Axis:
    settings = arguments(node)
    given = [settings.get(name) for name in ("start", "end", "step", "length")]
    start, end, step, length = numbers = [None if each is None else _static(each) for each in given]
    if axis.is_dynamic or numbers.count(None) != given.count(None):
        raise Mismatch
    taken = range(axis.size)[start:end:step][:length]
    if len(taken) > 1 and taken.step > 1:  # such as every second column, of gates and values that alternate
        outer, inner = flow.factors.split(axis, len(taken))
        if inner.size != taken.step or taken.start >= taken.step or (start or 0) < 0:
            raise Mismatch
        flow.pin(node, "the model picks from it by index", [inner])
        _respell(flow, node, aten.slice.Tensor, settings["dim"], taken.start, None, taken.step)
        return outer
    before, piece = _pieces(flow, axis, [min(taken.start, axis.size), len(taken)])
    _respell(flow, node, aten.slice.Tensor, settings["dim"], before.size, before.size + piece.size)
    flow.literals[node] = {"start": before, "end": flow.factors.concatenation(before, piece)}
    return piece


@follows("slice narrow")
def _slice(flow: Flow, node: Node) -> Shape:
    axes, [along], settings = list(flow.first(node)), flow.dimensions(node), arguments(node)
    is_all = settings["start"] in (0, None) and settings.get("step") == 1
    if is_all and (settings["end"] is None or (_static(settings["end"]) or 0) >= 2**62):
        return tuple(axes)
    try:
        axes[along] = _static_slice(flow, node, axes[along])
    except Mismatch:
        reason = "the model takes a part of it that would not shrink with it"
        flow.pin(node, reason, [axes[along]])
        axes[along] = flow.pinned(node, reason, fake(node).shape[along])
    return tuple(axes)


@follows("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk")
def _split(flow: Flow, node: Node) -> list[Shape]:
    axes, [along] = flow.first(node), flow.dimensions(node)
    sizes = [piece.shape[along] for piece in fake(node)]
    if any(static_size(size) is None for size in sizes):
        flow.pin(node, "it is split at a size that follows the input's", [axes[along]])
        pieces = [flow.pinned(node, "it is split at a size that follows the input's", size) for size in sizes]
    else:
        pieces = _pieces(flow, axes[along], [*map(example_size, sizes)])
        _respell(flow, node, aten.split_with_sizes.default, [piece.size for piece in pieces], along)
        flow.literals[node] = {"split_sizes": pieces}
    return [(*axes[:along], piece, *axes[along + 1 :]) for piece in pieces]


@follows("glu")
def _gate(flow: Flow, node: Node) -> Shape:
    axes, [along] = list(flow.first(node)), flow.dimensions(node)
    axes[along] = flow.join(node, *_pieces(flow, axes[along], [axes[along].size // 2] * 2))
    return tuple(axes)


@follows("index")
def _index(flow: Flow, node: Node) -> Shape:
    """The axes after the last index pass through."""
    reason, axes, indices = "the model picks from it by index", flow.first(node), operands(node)[1]
    is_mask = [index is not None and fake(index).dtype in (torch.bool, torch.uint8) for index in indices]
    used = sum(fake(index).ndim if mask else 1 for index, mask in zip(indices, is_mask, strict=True))
    flow.pin(node, reason, [axes[:used], *map(flow.of, indices)])
    made = fake(node).shape[: fake(node).ndim - len(axes[used:])]
    return *(flow.pinned(node, reason, size) for size in made), *axes[used:]
