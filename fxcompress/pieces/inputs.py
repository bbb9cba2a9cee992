"""Dynamo passes a piece its weights and sizes as inputs. Here they become constants and dynamic axes again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_fixed_statistic(node: Node) -> bool:
    """A buffer of a batch norm in inference, which folds into a convolution's weight."""
    return all(
        user.target is F.batch_norm and node in user.args[1:3] and user.args[5:6] == (False,) for user in node.users
    )


def _is_float(node: Node) -> bool:
    is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped and all(user.target == "item" for user in node.users)


class Inputs:
    """Sorts the inputs of a graph, by their positions."""

    def __init__(self, graph: GraphModule, examples: Sequence[Any]) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        used = {at: node for at, node in enumerate(nodes) if node.users}
        self._graph, self._count = graph, len(nodes)
        self.weights = [
            at for at, node in used.items() if isinstance(examples[at], nn.Parameter) or _is_fixed_statistic(node)
        ]
        self._floats = {at for at, node in used.items() if _is_float(node)}
        axes = {
            size.node.expr: (at, axis)
            for at, node in used.items()
            if isinstance(_example(node), Tensor)
            for axis, size in enumerate(_example(node).shape)
            if isinstance(size, torch.SymInt)
        }
        numbers = {
            at: _example(node).node.expr for at, node in used.items() if isinstance(_example(node), torch.SymInt)
        }
        self._sizes = {at: axes[number] for at, number in numbers.items() if number in axes}
        self._counts = numbers.keys() - self._sizes.keys()
        self._others = sorted(used.keys() - self._sizes.keys() - {*self.weights})

    def others(self, arguments: Sequence[Any]) -> list[Any]:
        """A count goes as the length of an empty tensor, so that one graph takes all of its values."""
        others = [arguments[at] for at in self._others]
        for number, at in enumerate(self._others) if self._floats or self._counts else ():
            if at in self._floats:
                others[number] = float(arguments[at])
            elif at in self._counts and arguments[at] > 1:
                others[number] = torch.empty(arguments[at], 0)
        return others

    def run(self, weights: list[Tensor], others: Sequence[Any]) -> Any:
        values = dict(zip([*self.weights, *self._others], [*weights, *others], strict=True))
        values |= {at: np.float64(values[at]) for at in self._floats}  # the graph calls .item()
        values |= {at: values[at].shape[0] for at in self._counts if isinstance(values[at], Tensor)}
        values |= {at: values[tensor].shape[axis] for at, (tensor, axis) in self._sizes.items()}
        return self._graph.forward(*map(values.get, range(self._count)))
