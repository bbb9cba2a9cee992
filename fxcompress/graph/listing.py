"""A graph as text, one call to a line."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from fxcompress.graph.nodes import module_of, op_name
from fxcompress.graph.signature import dtype_name
from fxcompress.selection import matches


def _type(value: Any) -> str:
    if isinstance(value, Tensor):
        return f": {dtype_name(value.dtype)}[{', '.join(map(str, value.shape))}]"
    return ""


def _line(node: Node) -> str:
    if node.op == "placeholder":
        return f"input {node.name}{_type(node.meta['val'])}"
    if node.op == "output":
        return f"return {node.args[0]}"
    arguments = [*map(repr, node.args), *(f"{name}={value!r}" for name, value in node.kwargs.items())]
    origin = f"  # {module_of(node)}" if module_of(node) else ""
    name = str(node.target) if dataclasses.is_dataclass(node.target) else op_name(node.target)
    return f"{node.name}{_type(node.meta['val'])} = {name}({', '.join(arguments)}){origin}"


def listing(graph: Graph, modules: Sequence[str] = ()) -> list[str]:
    """Weights appear by name where they are used. `modules` are patterns that choose which calls to show."""
    return [
        _line(node)
        for node in graph.nodes
        if node.op != "get_attr" and (not modules or any(matches(pattern, module_of(node)) for pattern in modules))
    ]
