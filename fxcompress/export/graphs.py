"""Graphs as JSON. fx turns a graph into Python source, so every name in a file is checked before it gets there."""

import math
import operator
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, JsonValue
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node

from fxcompress.errors import SaveError
from fxcompress.export.values import Record, SavedStructure, decode, encode
from fxcompress.graph import sizes
from fxcompress.graph.constants import is_free_name
from fxcompress.graph.nodes import module_of
from fxcompress.graph.program import Program
from fxcompress.graph.signature import Signature, TensorSpec
from fxcompress.graph.tracing import add_input

_SIZE_ARITHMETIC = "getitem add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift"
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _SIZE_ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.{name}": getattr(torch, name) for name in ("sym_float", "sym_int", "sym_ite", "sym_max", "sym_min")},
    **{f"torch.{name}": getattr(torch, name) for name in ("sym_not", "sym_sum", "_sym_sqrt")},
    **{
        f"higher_order.{name}": getattr(torch.ops.higher_order, name)
        for name in ("cond", "while_loop", "wrap_with_autocast", "wrap_with_set_grad_enabled")
    },
    "round": round,
}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}

NAMESPACES = ("aten", "prims", "fxcompress")
_TOUCH_THE_OUTSIDE = ("aten.from_file", "aten._print")

Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


def _target_name(target: Any) -> str:
    if not isinstance(target, OpOverload) and target not in _FUNCTION_NAMES:
        raise SaveError(f"The graph calls {target}, which is not a registered op and cannot be saved.")
    return _FUNCTION_NAMES.get(target) or str(target)


def _find_target(name: str, namespaces: Collection[str]) -> Any:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    namespace, op, overload = name.split(".")
    if namespace not in namespaces:
        raise ValueError(f"it uses the op {name}. If you trust that, register it and pass allow_ops=[{namespace!r}]")
    target = getattr(getattr(getattr(torch.ops, namespace), op, None), overload, None)
    if not isinstance(target, OpOverload):
        raise ValueError(f"it uses the op {name}, which is not registered in this process")
    # TorchScript's builtins share the aten namespace but have no dispatcher entry. Some of them write files.
    if not torch._C._dispatch_has_kernel(target.name()) or name.startswith(_TOUCH_THE_OUTSIDE):
        raise ValueError(f"it uses {name}, which is not a tensor op")
    return target


class SavedNode(Record):
    name: Identifier
    op: Literal["placeholder", "get_attr", "call_function", "output"]
    target: str = ""
    args: list[JsonValue] = []
    kwargs: dict[Identifier, JsonValue] = {}
    module: str = ""

    @classmethod
    def of(cls, node: Node) -> Self:
        target = (
            _target_name(node.target) if node.op == "call_function" else node.target if node.op == "get_attr" else ""
        )
        args, kwargs = [*map(encode, node.args)], {name: encode(value) for name, value in node.kwargs.items()}
        return cls(name=node.name, op=node.op, target=target, args=args, kwargs=kwargs, module=module_of(node))  # type: ignore[arg-type]

    def add_to(self, graph: Graph, nodes: Mapping[str, Node], namespaces: Collection[str]) -> Node:
        if self.op == "placeholder":
            return add_input(graph, self.name)
        if self.op == "get_attr":
            if not is_free_name(self.target):
                raise ValueError(f"{self.target!r} cannot name a tensor")
            return graph.create_node("get_attr", self.target, name=self.name)
        args = tuple(decode(self.args, nodes))
        if self.op == "output":
            return graph.output(*args[:1])
        kwargs = {name: decode(value, nodes) for name, value in self.kwargs.items()}
        node = graph.create_node("call_function", _find_target(self.target, namespaces), args, kwargs, self.name)
        node.meta["module"] = self.module
        return node


class SavedGraph(Record):
    nodes: list[SavedNode]
    subgraphs: dict[str, "SavedGraph"] = {}

    @classmethod
    def of(cls, module: GraphModule) -> "SavedGraph":
        subgraphs = {name: cls.of(child) for name, child in module.named_children() if isinstance(child, GraphModule)}
        return cls(nodes=[*map(SavedNode.of, module.graph.nodes)], subgraphs=subgraphs)

    def restore(self, tensors: Mapping[str, Tensor], namespaces: Collection[str]) -> GraphModule:
        graph = Graph()
        nodes: dict[str, Node] = {}
        for saved in self.nodes:
            nodes[saved.name] = saved.add_to(graph, nodes, namespaces)
        subgraphs = {name: subgraph.restore({}, namespaces) for name, subgraph in self.subgraphs.items()}
        return GraphModule({**tensors, **subgraphs}, graph)


class SavedTensorSpec(Record):
    dtype: JsonValue
    shape: list[JsonValue]
    vocabulary: int | None = None
    fill: int = 0


def _expression(data: Any) -> sizes.Expression:
    return tuple(map(_expression, data)) if isinstance(data, list) else data


def _nested_lists(expression: Any) -> Any:
    return [*map(_nested_lists, expression)] if isinstance(expression, tuple) else expression


class SavedProgram(Record):
    arguments: SavedStructure
    tensors: list[SavedTensorSpec]
    conditions: list[JsonValue]
    sizes: dict[str, int]
    outputs: SavedStructure
    graph: SavedGraph

    @classmethod
    def of(cls, program: Program) -> Self:
        signature = program.signature
        specs = [
            SavedTensorSpec(
                dtype=encode(spec.dtype), shape=_nested_lists(spec.shape), vocabulary=spec.vocabulary, fill=spec.fill
            )
            for spec in signature.tensors
        ]
        return cls(
            arguments=SavedStructure.of(signature.structure),
            tensors=specs,
            conditions=_nested_lists(signature.conditions),
            sizes=dict(signature.sizes),
            outputs=SavedStructure.of(program.outputs),
            graph=SavedGraph.of(program.module),
        )

    def restore(self, tensors: Mapping[str, Tensor], namespaces: Collection[str]) -> Program:
        specs = tuple(
            TensorSpec(decode(spec.dtype), tuple(map(_expression, spec.shape)), spec.vocabulary, spec.fill)
            for spec in self.tensors
        )
        signature = Signature(self.arguments.restore(), specs, tuple(map(_expression, self.conditions)), self.sizes)
        return Program(self.graph.restore(tensors, namespaces), signature, self.outputs.restore())
