"""Find a model's repeated blocks in its graph, and take some of them out."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fxcompress.graph.axes.arithmetic import LAYERS
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import ancestors, base_of, fake, module_of, op_of, writes
from fxcompress.graph.patterns import OpCall, call
from fxcompress.graph.prediction import same_sizes

aten = torch.ops.aten


class Run(NamedTuple):
    """One call of a block. If the block can be left out, `entry` can stand for `exit`."""

    nodes: list[Node]
    entry: Node | None = None
    exit: Node | None = None
    obstacle: str | None = None


def stacks(model: nn.Module) -> dict[str, list[str]]:
    """Each list of modules of one class, outer ones first, with the names of its members."""
    return {
        name: [f"{name}.{child}".lstrip(".") for child in module._modules]
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1 and len({*map(type, module)}) == 1
    }


def _computes(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.meta.get("val"), Tensor | list | tuple)


def runs(graph: Graph, blocks: list[str]) -> dict[str, list[Run]]:
    """The blocks are those of one stack."""
    names, depth = set(blocks), blocks[0].count(".") + 1
    found = defaultdict(list)
    calls = [*filter(_computes, graph.nodes)]  # fx's own iterator starts again after its end
    for name, nodes in itertools.groupby(calls, lambda node: ".".join(module_of(node).split(".")[:depth])):
        if name in names:
            found[name].append(_run(list(nodes)))
    return found


def _like(first: Node, second: Node) -> bool:
    one, other = fake(first), fake(second)
    return isinstance(one, Tensor) and one.dtype == other.dtype and same_sizes(one.shape, other.shape)


def _run(nodes: list[Node]) -> Run:
    inside = set(nodes)
    leaving = [node for node in nodes if isinstance(fake(node), Tensor) and _outside_users(node, inside)]
    for last in reversed(leaving):
        # With `x + block(x)`, the way round the block is outside it.
        for end in (last, *(user for user in last.users if len(last.users) == 1 and op_of(user) == aten.add)):
            around = ancestors(end, stop=lambda node, end=end: node is not end and _blocks_way(node, inside))  # type: ignore[misc]
            entries = [node for node in around - inside - {end} if node.op != "get_attr" and _like(node, end)]
            if len(entries) == 1:
                return _checked(Run([*nodes, *{end} - inside], entries[0], end), leaving)
    return Run(nodes, obstacle="no residual connection carries its input, in the same shape, to its output")


def _blocks_way(node: Node, inside: set[Node]) -> bool:
    return node not in inside or op_of(node) in LAYERS


def _outside_users(node: Node, inside: set[Node]) -> list[Node]:
    return [user for user in node.users if user not in inside and op_of(user) != aten.sym_size]


def _from_entry(run: Run) -> Iterator[Node]:
    reached = {run.entry}
    for node in run.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
            yield node


def _checked(run: Run, leaving: list[Node]) -> Run:
    inside = set(run.nodes)
    for node in {*_from_entry(run)}.intersection(leaving) - {run.exit}:
        for user in _outside_users(node, inside):
            if user.op != "output":
                return Run(run.nodes, obstacle=f"'{module_of(user) or user.name}' needs a second result of it")
    return run


def leave_out(editor: Editor, run: Run) -> None:
    """What else the block hands to the model's caller, such as its part of a cache, becomes zeros."""
    assert run.entry is not None
    assert run.exit is not None
    [output], inside = editor.graph.find_nodes(op="output"), set(run.nodes)
    for node in run.nodes:
        if node is not run.exit and output in node.users and base_of(node) in inside and reads_a_layer(node, inside):
            output.replace_input_with(node, editor.build(output, _zeros(fake(node))))
    run.exit.replace_all_uses_with(run.entry)
    needed = _still_needed(run)
    for node in reversed(run.nodes):
        if node not in needed and not node._erased and all(op_of(user) == aten.sym_size for user in node.users):
            _erase_with_sizes(editor, node)


def _still_needed(run: Run) -> set[Node]:
    """Such as a position bias that the first block works out for all, and the writes to it or to the model's state."""
    assert run.entry is not None
    inside, needed = set(run.nodes), set[Node]()
    roots = [node for node in run.nodes if _outside_users(node, inside)]
    while True:
        needed.update(*(ancestors(node, stop=lambda each: each not in inside) for node in roots))
        targets = {node: base_of(node) for node in inside - needed if writes(node)}
        roots = [
            node
            for node, base in targets.items()
            if base is not base_of(run.entry) and (base in needed or base not in inside)
        ]
        if not roots:
            return needed


def _erase_with_sizes(editor: Editor, node: Node) -> None:
    for read in list(node.users):
        size = editor.build(read, fake(read))
        if not isinstance(size, Node) or node in size.all_input_nodes:  # nothing else has that size
            return
        read.replace_all_uses_with(size)
        editor.graph.erase_node(read)
    editor.erase(node)


def reads_a_layer(node: Node, inside: set[Node]) -> bool:
    return any(op_of(each) in LAYERS for each in ancestors(node, stop=lambda each: each not in inside) & inside)


def _zeros(like: Tensor) -> OpCall:
    return call(aten.expand, call(aten.zeros, [], dtype=like.dtype, device=like.device), list(like.shape))
