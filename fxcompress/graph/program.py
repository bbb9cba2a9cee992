"""A graph, with what it takes to call it like the model."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Call
from fxcompress.graph.nodes import is_written
from fxcompress.graph.signature import Signature
from fxcompress.graph.structure import Structure, Update, rebuild

Runner = Callable[["Program", Sequence[Tensor]], Any]
"""Another way than `module.forward` to get a program's flat results."""


class Program:
    """`module` maps flat tensors to flat results.

    `outputs` is the structure of a pair: the model's result, and the new contents of each argument that the model
    changed, by its position among the call's containers. `strided` are the positions of the inputs that need no
    copy, however they lie in memory.
    """

    def __init__(
        self,
        module: GraphModule,
        signature: Signature,
        outputs: Structure,
        device: torch.device = CPU,
        strided: Collection[int] = (),
    ) -> None:
        self.module, self.signature, self.outputs, self.device = module, signature, outputs, device
        self.written = [is_written(node) for node in module.graph.find_nodes(op="placeholder")]
        self._copied = [at for at in range(len(self.written)) if at not in strided]
        self._result, changed = outputs.children
        self._updates = [(at, Update(new, device)) for at, new in zip(changed.keys, changed.children, strict=True)]

    def accepts(self, call: Call) -> bool:
        return self.signature.accepts(call.structure, call.leaves)

    def run_flat(self, tensors: Sequence[Tensor], runner: Runner | None = None) -> Any:
        # The graph was traced on contiguous inputs, so it lacks the copies that others would need.
        inputs = [*tensors]
        for at in self._copied:
            inputs[at] = inputs[at].to(self.device).contiguous()
        results = runner(self, inputs) if runner else self.module.forward(*inputs)
        for at in self._copied:
            if self.written[at] and inputs[at] is not tensors[at]:
                tensors[at].copy_(inputs[at])
        return results

    def __call__(self, call: Call, runner: Runner | None = None) -> Any:
        results, containers = iter(self.run_flat(call.leaves, runner)), call.containers
        result = rebuild(self._result, results, containers, self.device)
        for position, update in self._updates:
            update.apply(containers[position], results, containers)
        return result
