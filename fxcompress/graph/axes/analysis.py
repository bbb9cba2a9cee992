"""Follow every axis through a graph."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcompress.graph.axes import arithmetic, moves  # noqa: F401  (importing them registers their rules)
from fxcompress.graph.axes.factors import Mismatch
from fxcompress.graph.axes.flow import RULES, Flow
from fxcompress.graph.nodes import is_written, op_name, op_of, operands


def analyse(graph: Graph, flow: Flow, free_inputs: Collection[int] = (), free_outputs: Collection[int] = ()) -> None:
    """Add a graph to a flow. Inputs and outputs pin their axes, but for those at the given positions."""
    inputs = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.op == "call_function":
            flow.shapes[node] = _result_of(flow, node)
        elif node.op == "output":
            results = (each for position, each in enumerate(operands(node)[0]) if position not in free_outputs)
            flow.pin(node, "it is an output of the model", [flow.of(each) for each in results])
        elif node.op == "placeholder":
            flow.shapes[node] = flow.fresh_like(node, value)
            flow.pin(node, "it is an input of the model", None if inputs[node] in free_inputs else flow.shapes[node])
        elif isinstance(value, torch.Tensor):
            flow.shapes[node] = flow.constants.setdefault(node.target, flow.fresh_like(node, value))
            flow.pin(node, "the model writes to it", flow.shapes[node] if is_written(node) else None)
        else:
            flow.shapes[node] = None


def _result_of(flow: Flow, node: Node) -> Any:
    if node.target is operator.getitem and isinstance(several := flow.shapes[operands(node)[0]], list):
        return several[operands(node)[1]]
    if op_of(node) == torch.ops.aten.sym_size:
        return None
    rule = arithmetic.elementwise if arithmetic.is_elementwise(node.target) else RULES.get(op_of(node))
    try:
        if rule:
            return rule(flow, node)
    except Mismatch:
        flow.literals.pop(node, None)
        flow.respellings.pop(node, None)
    result = flow.fresh_like(node, node.meta.get("val"))
    reason = f"it cannot be followed through {op_name(node.target)}"
    flow.pin(node, reason, [result, *(flow.shapes[each] for each in node.all_input_nodes)])
    return result
