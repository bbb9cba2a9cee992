"""Tell real tokens from padding while a graph runs."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.capture import Captured
from fxcompress.graph.nodes import fake
from fxcompress.graph.observe import Observers
from fxcompress.graph.prediction import Size, example_size, same_sizes

_MARKS_TOKENS = re.compile(r"(.*[._])?attention_mask|(.*\.)?mask")
_MARKS_PADDING = re.compile(r"(.*[._])?key_padding_mask")


class _Mask(NamedTuple):
    marks_padding: bool
    sizes: list[Sequence[Size]]
    """Its batch and length, and those of the input that it is for. The graph need not know that they are equal."""


def common_start(first: str, second: str) -> int:
    return len([*itertools.takewhile(bool, map(str.__eq__, first, second))])


def _mask(name: str, inputs: Mapping[str, Node]) -> _Mask:
    """Of the inputs of its sizes, a mask is for the one whose name starts most like its own, or else is shortest."""
    own, matching = fake(inputs[name]).shape, {}
    for other, node in inputs.items():
        for sizes in (fake(node).shape[:2][::-1], fake(node).shape[:2]) if "mask" not in other else ():
            if [*map(example_size, sizes)] == [*map(example_size, own)]:
                matching[other] = sizes
    nearest = sorted(matching, key=lambda other: (-common_start(name, other), len(other)))
    return _Mask(bool(_MARKS_PADDING.fullmatch(name)), [own, *(matching[other] for other in nearest[:1])])


class Padding:
    """Masks are known by their arguments' names. One belongs to the activations that have its two sizes."""

    def __init__(self, graph: Captured) -> None:
        inputs = dict(zip(graph.arguments.leaf_names(), graph.module.graph.find_nodes(op="placeholder"), strict=True))
        self._masks = {
            node: _mask(name, inputs)
            for name, node in inputs.items()
            if fake(node).ndim == 2 and (_MARKS_TOKENS.fullmatch(name) or _MARKS_PADDING.fullmatch(name))
        }
        self._is_real: dict[Node, Tensor] = {}
        self._mask_of = functools.cache(self._find_mask)

    @property
    def observers(self) -> Observers:
        return {node: [functools.partial(self._see, node)] for node in self._masks}

    def _see(self, node: Node, mask: Tensor) -> None:
        is_added = mask.is_floating_point() and bool((mask < 0).any())
        self._is_real[node] = mask == 0 if self._masks[node].marks_padding or is_added else mask != 0

    def _find_mask(self, node: Node) -> tuple[Node, bool] | None:
        """And whether the activation has its length first."""
        leading = fake(node).shape[:-1]
        for source, mask in self._masks.items():
            for batch, length in itertools.product(*zip(*mask.sizes, strict=True)):
                if same_sizes(leading, [batch, length]) or same_sizes(leading, [batch * length]):
                    return source, False
                if same_sizes(leading, [length, batch]):
                    return source, True
        return None

    def real_rows(self, node: Node, value: Tensor) -> Tensor:
        """The vectors along the last axis of a node's value, without those of padding."""
        rows, found = value.reshape(-1, value.shape[-1]), self._mask_of(node)
        if found is None or (is_real := self._is_real[found[0]]).numel() != len(rows):
            return rows
        return rows[torch.flatten(is_real.T if found[1] else is_real)]
