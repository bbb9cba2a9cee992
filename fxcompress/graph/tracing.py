"""Run torch.export on a model, and turn its result into a plain GraphModule over the shared constants."""

import contextlib
import io
import logging
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config as shape_config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Call
from fxcompress.graph.constants import free_name
from fxcompress.graph.devices import StayOnTheCpu
from fxcompress.graph.nodes import subgraphs
from fxcompress.graph.source import Source
from fxcompress.graph.structure import Flattened, Structure, contents, rebuild

SUBMODULE, DECODING = "<submodule>", "<decoding>"
"""Arguments that the model does not get: the part of it to call, and that a graph is for one new token only."""

TRACING = threading.RLock()
"""torch.export and its shape functions keep global state, so one thread uses them at a time."""

WITHOUT_AUTOCAST = "without_autocast"
"""In the meta of a call for which the model turns autocast off."""

_PREFIX = "model."
_attention = F.scaled_dot_product_attention


class FlatModel(nn.Module):
    """The model as a function from flat tensors to flat tensors, for one way of calling it."""

    def __init__(self, source: Source, call: Call, record: Callable[[Structure], None]) -> None:
        super().__init__()
        self.model = source.model
        self._mode = contextlib.nullcontext if source.device == CPU else StayOnTheCpu
        self._structure, self._positional = call.structure, call.positional
        self._record = record  # a callback, because export undoes changes to attributes

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        named = rebuild(self._structure, iter(tensors))
        containers = Flattened(named).containers
        before = [Flattened(contents(container), containers) for container in containers]
        kwargs = {name: value for name, value in named.items() if name not in self._positional}
        kwargs.pop(DECODING, None)
        entry = self.model.get_submodule(kwargs.pop(SUBMODULE, ""))
        with self._mode():
            result = entry(*map(named.get, self._positional), **kwargs)
        changed = {}
        for position, (container, old) in enumerate(zip(containers, before, strict=True)):
            new = Flattened(contents(container), containers)
            if new.structure != old.structure or not all(map(operator.is_, new.leaves, old.leaves)):
                changed[position] = contents(container)
        flat = Flattened((result, changed), containers)
        self._record(flat.structure)
        return tuple(flat.leaves)


def copies(tensors: Sequence[Tensor], device: torch.device = CPU) -> tuple[Tensor, ...]:
    """Inputs that a model may write to, and that export cannot mistake for one another."""
    return tuple(tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format) for tensor in tensors)


def size_oblivious() -> Any:
    """Outside this context, torch takes every size to be 2 or more and records no guard for `if size == 1`."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def _attention_with_plain_flag(*args: Any, is_causal: Any = False, **kwargs: Any) -> Tensor:
    """Models pass `length > 1 and ...`, which can be a symbol here, and torch takes only a bool."""
    return _attention(*args, **(kwargs | {"is_causal": True} if is_causal else kwargs))


def export_dynamic(module: nn.Module, tensors: Sequence[Tensor]) -> torch.export.ExportedProgram:
    """Export a module whose forward is `*tensors`, with every axis dynamic that can be and is longer than 1."""
    axes = tuple({axis: Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1} for tensor in tensors)
    # On failure export prints the whole partial graph, which would bury our message.
    plain_flag = mock.patch.object(F, "scaled_dot_product_attention", _attention_with_plain_flag)
    quiet = mock.patch.object(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "disabled", True)
    with size_oblivious(), plain_flag, quiet, contextlib.redirect_stderr(io.StringIO()):
        return torch.export.export(module, copies(tensors), dynamic_shapes=(axes,) if axes else None, strict=False)


def add_input(graph: Graph, name: str) -> Node:
    node = graph.placeholder(free_name(name, ()))
    node.target = node.name  # fx has made this one unique, and no builtin's
    return node


def trace(source: Source, call: Call, tensors: Sequence[Tensor]) -> tuple[GraphModule, Structure]:
    outputs: list[Structure] = []
    flat = FlatModel(source, call, outputs.append)
    with torch.set_grad_enabled(source.keeps_gradients):
        exported = export_dynamic(flat, tensors)
    return _Unlifter(source, exported, call).module, outputs[-1]


class _Unlifter:
    """Export passes weights as inputs. This makes them attributes, and drops what only export needs."""

    def __init__(self, source: Source, exported: torch.export.ExportedProgram, call: Call) -> None:
        self._source, self._exported = source, exported
        self._graph = Graph()
        self._attributes: dict[str, Any] = {}
        self._nodes: dict[Node, Node] = {}
        self._lifted: dict[Node, str] = {}
        self._readers: dict[str, Node] = {}
        names = iter(call.structure.leaf_names())
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self._nodes[node] = add_input(self._graph, next(names))
                self._nodes[node].meta["val"] = node.meta["val"]
            else:
                self._lifted[node] = str(spec.target)
        self._copy(exported.graph, {})
        self.module = GraphModule(self._attributes, self._graph)

    def _read(self, node: Node) -> Node:
        """Constants are fetched where they are first needed, and tied ones through one node."""
        if node in self._nodes:
            return self._nodes[node]
        constants = self._source.constants
        if node.op == "get_attr":
            key = free_name(f"subgraph_{node.target}", constants.tensors.keys() | self._attributes.keys())
            self._attributes[key] = getattr(node.graph.owning_module, str(node.target))
        else:
            key = self._key(self._lifted[node])
            self._attributes[key] = constants.tensors[key]
        if key not in self._readers:
            self._readers[key] = self._graph.create_node("get_attr", key)
            self._readers[key].meta["val"] = node.meta.get("val")
        self._nodes[node] = self._readers[key]
        return self._readers[key]

    def _key(self, target: str) -> str:
        name, constants = target.removeprefix(_PREFIX), self._source.constants
        if name in self._source.keys:
            return self._source.keys[name]
        tensor: Any = self._exported.constants[target]
        return constants.key_of(tensor) or constants.add(tensor, name, foreign=True)

    def _inline(self, node: Node, operands: Any, region: dict[str, bool]) -> Any:
        [body] = subgraphs(node)
        inputs = body.graph.find_nodes(op="placeholder")
        self._nodes.update(zip(inputs, torch.fx.map_arg(operands, self._read), strict=True))
        return self._copy(body.graph, region)

    def _detached(self, node: Node) -> Node:
        if not (isinstance(node.meta["val"], Tensor) and node.meta["val"].is_floating_point()):
            return node
        detached = self._graph.call_function(torch.ops.aten.detach.default, (node,))
        detached.meta = dict(node.meta)
        return detached

    def _copy(self, graph: Graph, region: dict[str, bool]) -> Any:
        """Copy the calls of a graph. A nested graph's results are returned; the outer graph's end the copy."""
        for node in graph.nodes:
            if node.op == "output" and graph is not self._exported.graph:
                return torch.fx.map_arg(node.args[0], self._read)
            if node.op in ("placeholder", "get_attr") or node.target == torch.ops.aten._assert_tensor_metadata.default:
                continue
            if node.target is operator.getitem and isinstance(self._nodes.get(node.args[0]), tuple | list):
                self._nodes[node] = self._nodes[node.args[0]][node.args[1]]  # type: ignore[index]
            elif node.target is torch.ops.higher_order.wrap_with_autocast and not node.args[2]:
                # Graphs run with autocast off, so a region that turns it off is plain code.
                self._nodes[node] = self._inline(node, node.args[5:], {**region, WITHOUT_AUTOCAST: True})
            elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and self._source.keeps_gradients:
                results = self._inline(node, node.args[2:], region)
                self._nodes[node] = results if node.args[0] else torch.fx.map_arg(results, self._detached)
            else:
                self._nodes[node] = copied = self._graph.node_copy(node, self._read)
                path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
                copied.meta = {"val": node.meta.get("val"), "module": path[len(_PREFIX) :], **region}
                copied.type = None
        return None
