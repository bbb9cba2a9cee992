"""Find the packed weights that a graph reads."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from fxcompress import kernels
from fxcompress.formats.pruned import FLOAT
from fxcompress.formats.quantized import WeightFormat
from fxcompress.graph.nodes import arguments

ROUNDING_INPUTS = kernels.quantized_linear, kernels.quantized_convolution, kernels.pruned_linear
"""The ops that take a packed weight and `activations`."""


class PackedUse(NamedTuple):
    node: Node
    key: str
    format: WeightFormat


def packed_uses(graph: Graph) -> Iterator[PackedUse]:
    for node in graph.nodes:
        if node.target in (*ROUNDING_INPUTS, kernels.quantized_embedding):
            settings = arguments(node)
            if settings["weight"].op == "get_attr" and settings["format"] != FLOAT:
                yield PackedUse(node, settings["weight"].target, WeightFormat.parse(settings["format"]))
