"""Questions about fx nodes."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node


def op_name(target: Any) -> str:
    """Such as "aten.linear" or "getitem"."""
    packet = getattr(target, "overloadpacket", target)
    return str(packet) if isinstance(packet, OpOverloadPacket) else getattr(target, "__name__", str(target))


def op_of(node: Any) -> Any:
    """A call's op, whichever overload it is. None for anything that is not a call."""
    is_call = isinstance(node, Node) and node.op == "call_function"
    return getattr(node.target, "overloadpacket", node.target) if is_call else None


def fake(node: Node) -> Any:
    """The node's result without data: its `shape`, `dtype` and `ndim`. Sizes that vary are symbols."""
    return node.meta["val"]


def module_of(node: Node) -> str:
    """The name of the module whose code made this node."""
    return str(node.meta.get("module", ""))


def by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str | int, Any]:
    """Arguments by the names in the op's schema, or by position where there is no name."""
    names = [argument.name for argument in target._schema.arguments] if isinstance(target, OpOverload) else []
    keys: list[str | int] = [*names[: len(args)], *range(len(names), len(args)), *kwargs]
    return dict(zip(keys, [*args, *kwargs.values()], strict=True))


def defaults(target: Any) -> dict[str | int, Any]:
    arguments = target._schema.arguments if isinstance(target, OpOverload) else []
    return {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}


def arguments(node: Node) -> dict[str | int, Any]:
    """Every argument of a call, with defaults filled in."""
    return defaults(node.target) | by_name(node.target, node.args, node.kwargs)


def set_argument(node: Node, name: str, value: Any) -> None:
    position = list(by_name(node.target, node.args, {}))
    if name in position:
        node.update_arg(position.index(name), value)
    else:
        node.update_kwarg(name, value)


def operands(node: Node) -> Sequence[Any]:
    """The positional arguments, for code that knows from the op which of them are nodes."""
    return node.args


def writes(node: Node) -> bool:
    """Whether a node may change a tensor in place."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return any(writes(inner) for body in subgraphs(node) for inner in body.graph.nodes)
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def subgraphs(node: Node) -> list[torch.fx.GraphModule]:
    """The branches or body of a control-flow node."""
    owner = node.graph.owning_module
    attributes = (getattr(owner, str(each.target)) for each in node.all_input_nodes if each.op == "get_attr")
    return [attribute for attribute in attributes if isinstance(attribute, torch.fx.GraphModule)]


def _aliasing(user: Node, node: Node) -> Iterator[Any]:
    """The schema's alias annotations on the arguments through which `user` receives `node`."""
    if isinstance(user.target, OpOverload):
        given = by_name(user.target, user.args, user.kwargs)
        for argument in user.target._schema.arguments:
            value = given.get(argument.name)
            if argument.alias_info and (value is node or (isinstance(value, list | tuple) and node in value)):
                yield argument.alias_info


def aliases(node: Node) -> Iterator[Node]:
    """The node, and every node that may be a view of it."""
    pending = [node]
    while pending:
        current = pending.pop()
        yield current
        pending += [user for user in current.users if user.target is operator.getitem or any(_aliasing(user, current))]


def base_of(node: Node) -> Node:
    """The node that made the memory of which this one may be a view."""
    while sources := [
        each for each in node.all_input_nodes if node.target is operator.getitem or any(_aliasing(node, each))
    ]:
        node = sources[0]
    return node


def writers(node: Node) -> list[Node]:
    """The calls that may change this tensor in place, directly or through a view of it."""
    return [
        user
        for alias in aliases(node)
        for user in alias.users
        if writes(user) and (not isinstance(user.target, OpOverload) or any(a.is_write for a in _aliasing(user, alias)))
    ]


def changes_after(node: Node, reader: Node) -> bool:
    """Whether a tensor's memory may be written to once `reader` has run."""
    return any(writer > reader for writer in writers(base_of(node)))


def ancestors(node: Node, stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The node, and the tensors that it is computed from. The inputs of a node that meets `stop` are left out."""
    found, pending = {node}, [node]
    while pending:
        current = pending.pop()
        inputs = [] if stop(current) else current.all_input_nodes
        new = [each for each in inputs if each not in found and not isinstance(fake(each), torch.SymInt)]
        found.update(new)
        pending += new
    return found


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Also for tensors without data."""
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def is_written(node: Node) -> bool:
    return bool(writers(node))


def is_stable(node: Node) -> bool:
    """Whether a tensor's memory is never written to, so that it can be read or made at any point."""
    return not _has_writes(node.graph) or not is_written(base_of(node))


def _has_writes(graph: torch.fx.Graph) -> bool:
    """From the graph's table of targets, because most graphs have none and this is asked for every node."""
    table = graph._find_nodes_lookup_table.table
    return any(nodes and _may_write(target) for (_, target), nodes in table.items())


def _may_write(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator) or (
        isinstance(target, OpOverload) and target._schema.is_mutable
    )


def is_view(node: Node) -> bool:
    return base_of(node) is not node


def is_returned(node: Node) -> bool:
    return any(user.op == "output" for alias in aliases(node) for user in alias.users)


def is_pure(node: Node) -> bool:
    """Whether a call only works out a result, which is the same each time. Other people's ops may do anything."""
    target = node.target
    if not isinstance(target, OpOverload):
        return node.op == "call_function" and not isinstance(target, torch._ops.HigherOrderOperator)
    is_random = torch.Tag.nondeterministic_seeded in target.tags and arguments(node).get("dropout_p") != 0
    is_known = target.namespace in ("aten", "prims", "fxcompress") and bool(target._schema.returns)
    return is_known and not (is_random or target._schema.is_mutable or "empty" in target.name())


def attributes(module: torch.fx.GraphModule) -> dict[str, torch.Tensor]:
    """The tensors that a graph reads, by attribute name."""
    found = {node.target: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
    return {key: value for key, value in found.items() if isinstance(value, torch.Tensor)}
