"""Where a module's time or bytes go."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from fxcompress.graph.calls import Batch
from fxcompress.graph.devices import plain_inference
from fxcompress.graph.nodes import base_of, module_of, op_name
from fxcompress.graph.program import Program
from fxcompress.graph.tracing import TRACING
from fxcompress.module import CompiledModule
from fxcompress.passes.fusion.fuse import fuse, runnable
from fxcompress.passes.quantization.quantizer import layer_name
from fxcompress.report import Layer

_ROUNDS = 6


class Item(NamedTuple):
    """The work on one weight, or one module's attention, or the rest of a module's own work."""

    name: str
    kind: Literal["weight", "attention", "other"] = "weight"


Costs = Mapping[Item, float]


def item_of(layer: Layer) -> Item:
    """The parts of one tensor are numbered, and are one item."""
    return Item(layer.name.rpartition("[")[0] if layer.name.endswith("]") else layer.name)


def _item_of_call(node: Node) -> Item:
    node = node.meta.get("part", node)
    if op_name(node.target).endswith(("attend", "attention")):
        return Item(module_of(node), "attention")
    names = [each.meta["name"] for each in map(base_of, node.all_input_nodes) if "name" in each.meta]
    return Item(layer_name(names[0])) if names else Item(module_of(node), "other")


class _Timer(Interpreter):
    def __init__(self, module: GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self._device = device
        self.seconds: dict[Node, float] = defaultdict(lambda: float("inf"))

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        start = time.perf_counter()
        result = target(*args, **kwargs)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds[self._node] = min(self.seconds[self._node], time.perf_counter() - start)
        return result

    def run_node(self, n: Node) -> Any:
        self._node = n
        return super().run_node(n)


@torch.no_grad()
def seconds_by_item(module: CompiledModule, batch: Batch, total: float) -> Costs:
    """Each kernel is timed in its place in the model. Alone they are slower, so their sum is scaled to `total`."""
    program = module.program_for(module.bind_batch(batch))
    with TRACING, plain_inference():
        program = runnable(fuse(program), program, joins=False)
    timer, seconds = _Timer(program.module, module.device), defaultdict[Item, float](float)

    def run(_: Program, tensors: Sequence[Tensor]) -> Any:
        return timer.run(*tensors)

    for _ in range(_ROUNDS):
        program(module.bind_batch(batch).copy(), run)
    whole = sum(timer.seconds.values())
    for node, own in timer.seconds.items():
        seconds[_item_of_call(node)] += own * total / whole
    return dict(seconds)


def bytes_by_item(module: CompiledModule) -> Costs:
    sizes = defaultdict[Item, float](float)
    for layer in module.report.layers:
        sizes[item_of(layer)] += layer.bytes
    return {**sizes, Item("", "other"): module.report.bytes - sum(sizes.values())}
