"""Run a graph in float, and show chosen values to an observer."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from fxcompress.formats.packing import CPU
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants
from fxcompress.graph.devices import on_device
from fxcompress.graph.examples import resized
from fxcompress.graph.nodes import attributes, is_written
from fxcompress.graph.tracing import copies

Observers = Mapping[Node, Sequence[Callable[[Tensor], None]]]
Taps = Mapping[Node, Callable[..., None]]
"""These get a call's arguments, where observers get its result."""

_PROBE_BATCH, _PROBE_LENGTH = 4, 64
_INDEX_TYPES = (torch.int64, torch.int32)


class AllSeen(Exception):
    """The rest of the graph need not run."""


class Observed(Interpreter):
    """Neither the inputs nor the model's state change when it runs. `masks` observe inputs, before all others do."""

    def __init__(
        self,
        module: GraphModule,
        constants: Constants,
        observers: Observers,
        taps: Taps,
        masks: Observers,
        device: torch.device,
    ) -> None:
        # Weights are fetched one at a time, as the run reaches them.
        copy = module if device == CPU else on_device(module, device, attributes(module))
        super().__init__(copy)
        self.extra_traceback = False
        self._constants, self._device = constants, device
        copied = dict(zip(module.graph.nodes, copy.graph.nodes, strict=True))
        self.observers = {copied[node]: each for node, each in observers.items()}
        self._taps = {copied[node]: each for node, each in taps.items()}
        inputs = module.graph.find_nodes(op="placeholder")
        self._masks = {position: masks[node] for position, node in enumerate(inputs) if node in masks}
        self._last = max([*self.observers, *self._taps], default=None)

    def run_node(self, node: Node) -> Any:
        if node.op == "get_attr" and node.target in self._constants.tensors:
            value = self._constants.value(node.target, self._device)
            value = value.clone() if is_written(node) else value
        else:
            value = super().run_node(node)
        for observer in self.observers.get(node, ()):
            observer(value)
        if node in self._taps:
            self._taps[node](*self.fetch_args_kwargs_from_env(node)[0])
        if node is self._last:
            raise AllSeen
        return value

    def show_masks(self, inputs: Sequence[Tensor] | Mapping[int, Tensor]) -> None:
        for position, observers in self._masks.items():
            for observer in observers:
                observer(inputs[position])

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if self._rehearses and any(getattr(each, "dtype", None) in _INDEX_TYPES for each in tree_leaves(args)):
            target(*tree_map_only(Tensor, lambda tensor: tensor.to(CPU, copy=True), args), **kwargs)
        return target(*args, **kwargs)

    def observe(self, tensors: Sequence[Tensor], may_fail: bool = False) -> None:
        """On a GPU, an index out of range cannot be recovered from. With `may_fail`, the CPU tries each one first."""
        self._rehearses = may_fail and self._device != CPU
        if self._last:
            self.show_masks(inputs := copies(tensors, self._device))
            with contextlib.suppress(AllSeen):
                self.run(*inputs)
            self.env.clear()


def probes(graph: Captured) -> Iterator[list[Tensor]]:
    """Variations on the example with random tokens, largest first. There are none for a model without token inputs.

    A model's outlier channels are much the same for any text, so these show them even if the example is one token.
    """
    signature = graph.signature()
    shapes = [spec.shape for spec in signature.tensors if spec.vocabulary]
    hints = {name: signature.sizes[name] for shape in shapes for name in shape if isinstance(name, str)}
    batches = {hints[shape[0]] for shape in shapes if len(shape) > 1 and shape[0] in hints}
    lengths = {hints[shape[-1]] for shape in shapes if shape and shape[-1] in hints}
    # Sizes that were equal in the example stay equal, because a model may need that without a guard saying so.
    by_length = dict.fromkeys(batches, _PROBE_BATCH) | dict.fromkeys(lengths, _PROBE_LENGTH)
    by_batch = dict.fromkeys(batches - lengths, max(2, _PROBE_BATCH * _PROBE_LENGTH // max(lengths | {1})))
    for growth in (by_length, by_batch, {}) if shapes else ():
        sizes = {name: growth.get(size, size) for name, size in signature.sizes.items()}
        if signature.admits(sizes) and all(tensor.numel() for tensor in graph.example):
            made_up = signature.sample(sizes)
            yield [
                resized(given, sample.shape) if given.is_floating_point() else sample
                for given, sample in zip(graph.example, made_up, strict=True)
            ]
