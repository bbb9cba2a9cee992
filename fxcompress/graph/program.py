"""A graph, with what it takes to call it like the model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from fxcompress.graph.calls import Call
from fxcompress.graph.nodes import is_written
from fxcompress.graph.signature import Signature
from fxcompress.graph.structure import Structure, rebuild, set_contents


class Program:
    """`module` maps flat tensors to flat results.

    `outputs` is the structure of a pair: the model's result, and the new contents of each argument that the model
    changed, by its position among the call's containers.
    """

    def __init__(self, module: GraphModule, signature: Signature, outputs: Structure) -> None:
        self.module, self.signature, self.outputs = module, signature, outputs
        self._written = [is_written(node) for node in module.graph.find_nodes(op="placeholder")]

    def accepts(self, call: Call) -> bool:
        return self.signature.accepts(call.structure, call.leaves)

    def run_flat(self, tensors: Sequence[Tensor]) -> Any:
        # The graph was traced on contiguous inputs, so it lacks the copies that others would need.
        inputs = [tensor.contiguous() for tensor in tensors]
        results = self.module.forward(*inputs)
        for given, used, written in zip(tensors, inputs, self._written, strict=True):
            if written and used is not given:
                given.copy_(used)
        return results

    def __call__(self, call: Call) -> Any:
        result, changed = rebuild(self.outputs, iter(self.run_flat(call.leaves)), call.containers)
        for position, new in changed.items():
            set_contents(call.containers[position], new)
        return result
