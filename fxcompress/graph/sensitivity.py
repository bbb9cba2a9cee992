"""How much a model's result depends on each output channel of its layers."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants
from fxcompress.graph.nodes import fake, operands
from fxcompress.graph.observe import Observed
from fxcompress.graph.padding import Padding
from fxcompress.graph.tracing import copies

_MOST_CONFIDENT = 0.75
_TEMPERATURES = 1, 2, 4, 8


def _temperature(logits: Tensor) -> int:
    """A sure prediction has next to no gradient, and the few unsure ones would decide everything."""
    softest = (each for each in _TEMPERATURES if (logits / each).softmax(1).amax(1).mean() <= _MOST_CONFIDENT)
    return next(softest, _TEMPERATURES[-1])


class Sensitivity(Observed):
    """Sums squared gradients for made-up targets around the model's own result: the diagonal of its Fisher matrix.

    `layers` gives the dimension of each layer's channels. The result is the model's first float tensor.
    """

    def __init__(
        self, graph: Captured, layers: Mapping[Node, int], padding: Padding, constants: Constants, device: torch.device
    ) -> None:
        super().__init__(graph.module, constants, {}, {}, padding.observers, device)
        self._last = None
        pairs = zip(graph.module.graph.nodes, self.graph.nodes, strict=True)
        self._layers = {copy: (node, layers[node]) for node, copy in pairs if node in layers}
        [output] = graph.module.graph.find_nodes(op="output")
        self._results = [
            (position, node, name.endswith("logits"))
            for position, (node, name) in enumerate(zip(operands(output)[0], graph.outputs.leaf_names(), strict=True))
            if isinstance(node, Node) and isinstance(fake(node), Tensor) and fake(node).is_floating_point()
        ]
        self._padding, self._generator = padding, torch.Generator().manual_seed(0)
        self.sums: dict[Node, Tensor] = {}

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node in self._layers:
            value = (value if value.requires_grad else value.detach().requires_grad_()).clone()
            value.register_hook(functools.partial(self._add, *self._layers[node]))
        return value

    def _add(self, layer: Node, dimension: int, gradient: Tensor) -> None:
        squares = gradient.float().movedim(dimension, -1).square()
        self.sums[layer] = self.sums.get(layer, 0) + squares.reshape(-1, squares.shape[-1]).sum(0).cpu()

    def observe(self, tensors: Any, may_fail: bool = False) -> None:
        self._rehearses = False
        with torch.enable_grad(), torch.autograd.graph.allow_mutation_on_saved_tensors():
            self.show_masks(inputs := copies(tensors, self._device))
            results = self.run(*inputs)
            # A loss may come before the logits.
            for position, node, is_logits in [each for each in self._results if results[each[0]].ndim][:1]:
                rows = self._padding.real_rows(node, results[position]).float()
                if is_logits and rows.shape[1] > 1:
                    rows = rows / (temperature := _temperature(rows.detach()))
                    likely = torch.multinomial(rows.detach().softmax(1).cpu(), 1, generator=self._generator)
                    loss = F.cross_entropy(rows, likely[:, 0].to(rows.device), reduction="sum") * temperature
                else:
                    loss = (rows * torch.randn(rows.shape, generator=self._generator).to(rows.device)).sum()
                if loss.requires_grad:
                    loss.backward()
