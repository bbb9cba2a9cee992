"""Tell real tokens from padding while a graph runs."""

import functools
import re

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.capture import Captured
from fxcompress.graph.nodes import fake
from fxcompress.graph.observe import Observers
from fxcompress.graph.prediction import same_size, same_sizes

_MARKS_TOKENS = re.compile(r"(.*[._])?attention_mask|(.*\.)?mask")
_MARKS_PADDING = re.compile(r"(.*[._])?key_padding_mask")


class Padding:
    """Masks are known by their arguments' names. One belongs to the activations that have its two sizes."""

    def __init__(self, graph: Captured) -> None:
        names = zip(graph.module.graph.find_nodes(op="placeholder"), graph.arguments.leaf_names(), strict=True)
        self._marks_padding = {
            node: bool(_MARKS_PADDING.fullmatch(name))
            for node, name in names
            if fake(node).ndim == 2 and (_MARKS_TOKENS.fullmatch(name) or _MARKS_PADDING.fullmatch(name))
        }
        self._is_real: dict[Node, Tensor] = {}
        self._mask_of = functools.cache(self._find_mask)

    @property
    def observers(self) -> Observers:
        return {node: [functools.partial(self._see, node)] for node in self._marks_padding}

    def _see(self, node: Node, mask: Tensor) -> None:
        is_added = mask.is_floating_point() and bool((mask < 0).any())
        self._is_real[node] = mask == 0 if self._marks_padding[node] or is_added else mask != 0

    def _find_mask(self, node: Node) -> tuple[Node, bool] | None:
        """And whether the activation has its length first."""
        leading = fake(node).shape[:-1]
        for mask in self._marks_padding:
            sizes = fake(mask).shape
            if same_sizes(leading, sizes) or (len(leading) == 1 and same_size(leading[0], sizes[0] * sizes[1])):
                return mask, False
            if same_sizes(leading, sizes[::-1]):
                return mask, True
        return None

    def real_rows(self, node: Node, value: Tensor) -> Tensor:
        """The vectors along the last axis of a node's value, without those of padding."""
        rows = value.reshape(-1, value.shape[-1])
        if (found := self._mask_of(node)) is None:
            return rows
        is_real = self._is_real[found[0]]
        return rows[torch.flatten(is_real.T if found[1] else is_real)]
