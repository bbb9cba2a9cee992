"""Cut a fused graph into stretches that each run as one native call, with the other ops between them."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from fxcompress.graph.nodes import arguments, attributes, fake, is_pure, is_stable, op_of, operands
from fxcompress.graph.views import swapped_axes
from fxcompress.kernels import fused
from fxcompress.kernels.cpu.native.stretch import Stretch
from fxcompress.passes.fusion.rules import part_of

aten = torch.ops.aten

_WITH_RESULTS = fused.Rows, fused.Product, fused.Attend
_SPLITS = aten.split, aten.split_with_sizes, aten.chunk


def _keeps_rows(node: Node) -> bool:
    """Whether it is a view whose last axis stays in one piece."""
    op, value = op_of(node), fake(node)
    if op in _SPLITS or (op is operator.getitem and op_of(node.args[0]) in _SPLITS):
        return True
    if not isinstance(value, Tensor) or not 0 < value.ndim <= 4:
        return False
    if op in (aten.transpose, aten.permute):
        return (swapped_axes(node) or [0])[-1] == value.ndim - 1
    if node.target == aten.select.int:
        return bool(arguments(node)["dim"] not in (-1, value.ndim))
    return op in (aten.reshape, aten.unsqueeze, aten.unflatten) or (op == aten.slice and arguments(node)["step"] == 1)


class _Cutter:
    """Parts wait until an op needs one's result and a part needs that op's. Ops that need none go first."""

    def __init__(self, module: GraphModule, joins: bool) -> None:
        self._joins = joins
        self._tensors: Mapping[str, Tensor] = attributes(module)
        self.graph, self._copies = Graph(), dict[Node, Node]()
        self._inside: dict[Node, None] = {}
        self._later: dict[Node, None] = {}
        for node in module.graph.nodes:
            self._take(node)

    def _take(self, node: Node) -> None:
        inputs = node.all_input_nodes
        if part_of(node, fused.Product):  # rounded tiles never leave a stretch, so each one rounds what it needs
            inputs = [*inputs[0].all_input_nodes, *inputs[1:]]
        waiting = [each for each in inputs if each in self._inside or each in self._later]
        if part_of(node, fused.Round):
            return
        if part_of(node):
            if not (self._joins and self._can_join(node, waiting)):
                self._flush()
            if part_of(node, fused.Product):
                self._inside[operands(node)[0]] = None
            self._inside[node] = None
        elif node.op == "output" or (node.op == "call_function" and not self._is_movable(node)):
            if waiting or self._later:
                self._flush()
            self._copy(node)
        elif waiting:
            self._later[node] = None
            is_of_a_part = waiting == inputs[:1] and waiting[0] in self._inside
            if is_of_a_part and not part_of(waiting[0], fused.Append) and _keeps_rows(node):
                self._inside[node] = None
        else:
            self._copy(node)

    @staticmethod
    def _is_movable(node: Node) -> bool:
        return is_pure(node) and all(map(is_stable, (node, *node.all_input_nodes)))

    def _is_loose(self, node: Any) -> bool:
        return node not in self._inside or bool(part_of(node, fused.Append))

    def _can_join(self, node: Node, waiting: list[Node]) -> bool:
        if any(each not in self._inside for each in waiting):
            return False
        caches = [each for each in waiting if part_of(each, fused.Append)]
        if part_of(node, fused.Attend) and caches:
            return (
                node.args[0] not in caches
                and node.args[3] not in self._inside
                and all(map(self._is_loose, node.args[1:3]))
            )
        return not caches

    def _copy(self, node: Node) -> None:
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)

    def _flush(self) -> None:
        if self._inside:
            self._emit_stretch()
        for node in self._later:
            if all(each in self._copies for each in node.all_input_nodes):
                self._copy(node)
        self._inside, self._later = {}, {}

    def _is_read_outside(self, node: Node) -> bool:
        def is_needed_again(user: Node) -> bool:
            return (not part_of(user) or bool(part_of(user, fused.Round))) and self._is_read_outside(user)

        return any(user not in self._inside or is_needed_again(user) for user in node.users)

    def _emit_stretch(self) -> None:
        graph, inner = Graph(), dict[Any, Node]()
        constants, sizes, loose, inputs = dict[Node, Tensor](), list[Node](), dict[Node, int](), list[Node]()

        def read(node: Node, role: Any = None) -> Node:
            """An input has a placeholder for each role: the axis of its free length, a cache's past, or none."""
            if node in self._inside:
                return inner[node]
            if (node, role) not in inner:
                if node.op == "get_attr" and role is None and self._tensors[str(node.target)].is_contiguous():
                    inner[node, role] = new = graph.create_node("get_attr", node.name)
                    constants[new] = self._tensors[str(node.target)]
                    return new
                inner[node, role] = new = graph.placeholder(node.name)
                inputs.append(self._copies[node])
                if isinstance(role, int):
                    loose[new] = role
                elif not isinstance(fake(node), Tensor):
                    sizes.append(new)
            return inner[node, role]

        for node in self._inside:
            roles: list[Any] = [node] if part_of(node, fused.Append) else []
            if (
                part_of(node, fused.Attend)
                and all(map(self._is_loose, node.args[1:3]))
                and node.args[3] not in self._inside
            ):
                roles = [None, 2, 2, 3]
            first = [each and read(each, role) for each, role in zip(operands(node), roles, strict=False)]
            rest, kwargs = map_arg((node.args[len(roles) :], node.kwargs), read)
            inner[node] = graph.call_function(node.target, (*first, *rest), kwargs)  # type: ignore[arg-type]
        caches = [node for node in self._inside if part_of(node, fused.Append)]
        results = [
            node for node in self._inside if isinstance(node.target, _WITH_RESULTS) and self._is_read_outside(node)
        ]
        graph.output([inner[node] for node in results])
        stretch = self.graph.call_function(Stretch(graph, constants, sizes, loose), tuple(inputs))
        stretch.meta["part"] = next(filter(part_of, reversed(self._inside)))
        for at, node in enumerate([*results, *caches]):
            self._copies[node] = self.graph.call_function(operator.getitem, (stretch, at))


def _size(tensor: Tensor, axis: int) -> int:
    """Several times quicker than the op."""
    return tensor.size(axis)


def reads_any_strides(node: Node) -> bool:
    return isinstance(node.target, Stretch) or node.target is _size


def in_stretches(module: GraphModule, joins: bool) -> GraphModule:
    graph = _Cutter(module, joins).graph
    graph.eliminate_dead_code(lambda node: node.op != "get_attr" and not is_pure(node))
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        node.target = _size
    return GraphModule(module, graph)
