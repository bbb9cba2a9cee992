"""The small edits that every change to a graph is made of. Each keeps the nodes' shapes and types up to date."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch._ops import OpOverloadPacket
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from fxcompress.graph.constants import Constant, Constants
from fxcompress.graph.nodes import fake, module_of, op_name
from fxcompress.graph.patterns import OpCall
from fxcompress.graph.prediction import Predictions, Size, predict, size_as_call


class InvalidCall(Exception):
    """An op does not take the arguments that it was given."""


def _outline(value: Any) -> list[Any]:
    """Comparing two of these adds no guard."""
    sizes = (size for each in tree_leaves(value) for size in (each.shape if isinstance(each, Tensor) else [each]))
    return [size.node.expr if hasattr(size, "node") else size for size in sizes]


class Editor:
    def __init__(self, module: GraphModule, constants: Constants) -> None:
        self._module, self.graph, self.constants = module, module.graph, constants
        self._fake_mode = detect_fake_mode([node.meta.get("val") for node in self.graph.nodes]) or FakeTensorMode()
        self._rooms = Predictions()

    def build(self, before: Node, part: Any, purpose: str = "constant") -> Any:
        """Put calls over nodes, sizes, tensors and literals into the graph. New tensors are named for `purpose`."""
        if isinstance(part, Constant):
            return part.node
        if isinstance(part, list | tuple):
            return [self.build(before, item, purpose) for item in part]
        if isinstance(part, torch.SymInt):
            return self.build(before, size_as_call(part.node.expr, self.graph))
        if isinstance(part, Tensor):
            return self._constant(before, part, purpose)
        if not isinstance(part, OpCall):
            return part
        kwargs = {name: self.build(before, value, purpose) for name, value in part.kwargs.items()}
        return self._insert(before, part.op, tuple(self.build(before, part.args, purpose)), kwargs)

    def _insert(self, before: Node, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), fake)
        try:
            if isinstance(op, OpOverloadPacket):
                op = getattr(op, torch._C._jit_resolve_packet(op._qualified_op_name, *fake_args, **fake_kwargs))
            if room := getattr(op, "room_for_result", None):
                value = self._rooms(self._fake_mode, room.__func__, (op, *fake_args), fake_kwargs)
            else:
                value = predict(self._fake_mode, op, fake_args, fake_kwargs)
        except Exception as error:
            raise InvalidCall(f"an invalid call of {op_name(op)} for {before.name}: {error}") from error
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs, name=op_name(op).rpartition(".")[2])
        node.meta.update(val=value, module=module_of(before))
        return node

    def _constant(self, before: Node, tensor: Tensor, purpose: str) -> Node:
        key = self.constants.intern(tensor, f"{module_of(before)}.{purpose}".lstrip("."))
        with self.graph.inserting_before(before):
            node = self.graph.create_node("get_attr", key)
        self.read_instead(node, key)
        return node

    def read_instead(self, node: Node, key: str) -> None:
        tensor, node.target = self.constants.tensors[key], key
        if isinstance(tensor, nn.Parameter):
            self._module.register_parameter(key, tensor)
        elif not hasattr(self._module, key):
            self._module.register_buffer(key, tensor)
        self.reshape_source(node, tensor.shape, tensor.dtype)

    def reshape_source(self, node: Node, shape: Sequence[Size], dtype: torch.dtype) -> None:
        node.meta["val"] = predict(self._fake_mode, torch.empty, [list(shape)], {"dtype": dtype})

    def predict_from(self, nodes: Iterable[Node]) -> None:
        """Work out the results of these nodes again, and of all that they change."""
        changed = set(nodes)
        for node in self.graph.nodes:
            if node.op == "call_function" and (node in changed or not changed.isdisjoint(node.all_input_nodes)):
                value = predict(self._fake_mode, node.target, *map_arg((node.args, node.kwargs), fake))
                if _outline(value) != _outline(fake(node)):
                    node.meta["val"] = value
                    changed.add(node)

    def erase(self, root: Node) -> None:
        """Remove a node, and whatever only it needed."""
        pending = [root]
        while pending:
            node = pending.pop()
            inputs = node.all_input_nodes
            self.graph.erase_node(node)
            pending += [each for each in inputs if not each.users and not each.is_impure()]

    def finish(self) -> None:
        used = {node.target for node in self.graph.find_nodes(op="get_attr")}
        for key in [*self._module._parameters, *self._module._buffers]:
            if key not in used:
                delattr(self._module, key)
        self._module.recompile()
