"""Where a module's time goes."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from fxcompress.graph.calls import Batch
from fxcompress.graph.nodes import module_of
from fxcompress.graph.program import Program
from fxcompress.module import CompiledModule

_ROUNDS = 3


class _Timer(Interpreter):
    def __init__(self, module: GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self._device = device
        self.seconds: dict[Node, float] = defaultdict(lambda: float("inf"))

    def run_node(self, n: Node) -> Any:
        start = time.perf_counter()
        result = super().run_node(n)
        if n.op == "call_function":
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            self.seconds[n] = min(self.seconds[n], time.perf_counter() - start)
        return result


@torch.no_grad()
def layer_seconds(module: CompiledModule, batch: Batch) -> dict[str, float]:
    """Of each module's own ops, run one by one. Fusion makes a real call faster than their sum."""
    program = module.program_for(module.bind_batch(batch))
    timer, totals = _Timer(program.module, module.device), defaultdict[str, float](float)

    def run(_: Program, tensors: Sequence[Tensor]) -> Any:
        return timer.run(*tensors)

    for _ in range(_ROUNDS):
        program(module.bind_batch(batch).copy(), run)
    for node, seconds in timer.seconds.items():
        totals[module_of(node)] += seconds
    return dict(totals)
