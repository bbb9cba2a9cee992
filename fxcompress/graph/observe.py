"""Run a graph in float, and show chosen values to an observer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from fxcompress.graph.capture import Captured, resized
from fxcompress.graph.constants import Constants
from fxcompress.graph.nodes import is_written
from fxcompress.graph.tracing import copies

Observers = Mapping[Node, Sequence[Callable[[Tensor], None]]]

_PROBE_BATCH, _PROBE_LENGTH = 4, 64


class _Observed(Interpreter):
    def __init__(self, module: GraphModule, constants: Constants, observers: Observers) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._constants, self._observers = constants, observers

    def run_node(self, node: Node) -> Any:
        if node.op == "get_attr" and node.target in self._constants.tensors:
            value = self._constants.value(node.target)
            value = value.clone() if is_written(node) else value
        else:
            value = super().run_node(node)
        for observer in self._observers.get(node, ()):
            observer(value)
        return value


def observe(module: GraphModule, constants: Constants, tensors: Sequence[Tensor], observers: Observers) -> None:
    """Neither the inputs nor the model's state change."""
    _Observed(module, constants, observers).run(*copies(tensors))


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
