"""Fold gains for a layer's input into what makes that input: a norm, a linear layer, or attention's values."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress.graph.channels import makers, reach
from fxcompress.graph.constants import Constants, View
from fxcompress.graph.editing import Editor
from fxcompress.graph.layers import affine_of, weight_of
from fxcompress.graph.nodes import fake, operands
from fxcompress.graph.patterns import call

aten = torch.ops.aten


class Link(NamedTuple):
    """Channels that go from one maker to some linear layers, and nowhere else."""

    maker: object
    """A linear layer's `View`, or a norm's `identity`."""
    channels: Tensor
    """The maker's channel that each column reads."""
    width: int
    nodes: set[Node]

    def gain_of_channels(self, gain: Tensor) -> Tensor:
        return torch.ones(self.width).index_put_((self.channels,), gain)


def find_link(
    readers: Sequence[Node], constants: Constants, calls_of: Callable[[View], Collection[Node]]
) -> Link | None:
    """`calls_of` gives all calls of a linear layer whose rows may be scaled."""

    def identity(node: Node) -> object:
        affine = affine_of(node, constants)
        return affine.identity if affine else weight_of(node, constants, aten.linear.default)

    found = [{identity(node): node for node in makers(operands(reader)[0], constants)} for reader in readers]
    for maker in (each for each in found[0] if each is not None and all(each in others for others in found)):
        nodes = {each[maker] for each in found}
        if isinstance(maker, View) and (nodes != set(calls_of(maker)) or not nodes.isdisjoint(readers)):
            continue
        reaches = [reach(node) for node in nodes]
        arrivals = {reader: channels for each in reaches for reader, channels in each.readers.items()}
        if (channels := arrivals.get(readers[0])) is None or any(each.is_pinned[channels].any() for each in reaches):
            continue
        are_alike = all(reader in arrivals and torch.equal(arrivals[reader], channels) for reader in readers)
        if are_alike and not any(torch.isin(arrivals[other], channels).any() for other in arrivals.keys() - readers):
            return Link(maker, channels, len(reaches[0].is_pinned), nodes)
    return None


class Fold(NamedTuple):
    """The readers' weights expect their input times `gain`. A linear maker's rows have been scaled to give that."""

    link: Link
    readers: frozenset[View]
    gain: Tensor


def apply_folds(module: GraphModule, folds: Sequence[Fold], constants: Constants) -> None:
    """Where a graph also shows the channels to others, as to a cache, they stay as they were. That costs an op."""
    calls: dict[View | None, list[Node]] = {}
    for node in module.graph.find_nodes(op="call_function", target=aten.linear.default):
        calls.setdefault(weight_of(node, constants, aten.linear.default), []).append(node)
    editor, plans = Editor(module, constants), []
    for fold in folds:
        readers = sorted(node for view in fold.readers for node in calls.get(view, ()))
        link = find_link(readers, constants, lambda view: calls[view]) if readers else None
        holds = link and link.maker == fold.link.maker and torch.equal(link.channels, fold.link.channels)
        plans.append((fold, readers, link if holds else None))

    def replace(old: Node, new: Node) -> None:
        old.replace_all_uses_with(new, lambda user: user is not new)

    for fold, readers, link in plans:
        gain = fold.link.gain_of_channels(fold.gain)
        if link is None:
            for node in readers:
                scaled = call(aten.mul.Tensor, operands(node)[0], fold.gain.to(fake(node).dtype))
                node.update_arg(0, editor.build(node, scaled, "gain"))
            for node in calls.get(fold.link.maker, ()) if isinstance(fold.link.maker, View) else ():
                replace(node, editor.build(node.next, call(aten.div.Tensor, node, gain.to(fake(node).dtype)), "gain"))
        for affine in filter(None, (affine_of(node, constants) for node in link.nodes)) if link else ():
            weight, bias = (each and (each.value * gain).to(each.dtype) for each in (affine.weight, affine.bias))
            scaled = affine.with_constants(weight, bias)
            affine.node.args, affine.node.kwargs = tuple(editor.build(affine.node, scaled.args, "scaled")), {}
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            editor.erase(node)
    editor.finish()
