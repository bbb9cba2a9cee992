"""Graphs that can be trained: their tensors, and their compressed layers, come from the context of each call."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress import kernels
from fxcompress.errors import CaptureError
from fxcompress.formats.windows import Window
from fxcompress.graph.axes.arithmetic import LAYERS
from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants, View, as_constant
from fxcompress.graph.devices import on_device
from fxcompress.graph.nodes import arguments, attributes, op_of
from fxcompress.graph.padding import Padding
from fxcompress.graph.program import Program
from fxcompress.graph.tracing import WITHOUT_AUTOCAST, add_input
from fxcompress.module import MOST_GRAPHS
from fxcompress.passes.attention.sites import PRODUCTS
from fxcompress.passes.quantization.convolutions import window_of
from fxcompress.training.layers import CompressedLayer, Fetch
from fxcompress.training.marks import Marker
from fxcompress.training.planning import Planner
from fxcompress.training.schedules import Moment

aten = torch.ops.aten


"""Finds the values that a graph is to return beside its results, by any names."""


class Context(NamedTuple):
    """A graph's last argument."""

    tensor: Fetch
    layers: Sequence[CompressedLayer]
    moment: Moment
    device: torch.device

    def layer(self, number: int, op: Any, window: str | None, settings: dict[str, Any]) -> Tensor:
        return self.layers[number](op, settings, Window.parse(window) if window else None, self.moment, self.tensor)

    def attend(self, args: Sequence[Any]) -> Any:
        """Autocast does this for torch's own attention."""
        if torch.is_autocast_enabled(self.device.type):
            dtype = torch.get_autocast_dtype(self.device.type)
            args = [*(each.to(dtype) for each in args[:3]), *args[3:]]
        return kernels.sparse_attention(*args)

    def without_autocast(self, op: Any, args: Any, kwargs: Any) -> Any:
        with torch.autocast(self.device.type, enabled=False):
            return op(*args, **kwargs)


def _tables(module: GraphModule) -> set[Node]:
    """Products that neither a parameter nor a float input reaches, such as the angles of a rotary embedding.

    Models shield them from autocast, and some do so only while it is on, which a trace does not see.
    """
    learned, tensors = set[Node](), attributes(module)
    for node in module.graph.nodes:
        value = node.meta.get("val")
        is_float_input = node.op == "placeholder" and isinstance(value, Tensor) and value.is_floating_point()
        is_parameter = node.op == "get_attr" and isinstance(tensors.get(node.target), torch.nn.Parameter)
        if (
            is_float_input
            or is_parameter
            or (isinstance(value, Tensor | list | tuple) and learned & {*node.all_input_nodes})
        ):
            learned.add(node)
    return {node for node in module.graph.nodes if op_of(node) in (*PRODUCTS, aten.einsum) and node not in learned}


class TrainingGraph:
    def __init__(self, graph: Captured, constants: Constants, views: Sequence[View], marker: Marker | None) -> None:
        self.signature, self.outputs, self.padding = graph.signature(), graph.outputs, Padding(graph)
        self.keys = set(attributes(graph.module))
        self._module, self._placed = graph.module, dict[torch.device, Program]()
        self.inputs = graph.module.graph.find_nodes(op="placeholder")
        [output], marks = graph.module.graph.find_nodes(op="output"), marker(graph) if marker else {}
        output.args = ((output.args[0], [*marks.values()]),)
        self._redirect(constants, {view: number for number, view in enumerate(views)})
        self.results: Sequence[Node] = output.args[0][0]
        self.marks: dict[Any, Node] = dict(zip(marks, output.args[0][1], strict=True))

    def _redirect(self, constants: Constants, numbers: Mapping[View, int]) -> None:
        graph, tables = self._module.graph, _tables(self._module)
        with graph.inserting_after(self.inputs[-1]) if self.inputs else graph.inserting_before():
            context = add_input(graph, "context")

        def ask(node: Node, method: str, *args: Any) -> None:
            with graph.inserting_before(node):
                new = graph.call_method(method, (context, *args))
            node.replace_all_uses_with(new, propagate_meta=True)
            graph.erase_node(node)

        layers = (node for node in graph.nodes if op_of(node) in (*LAYERS, aten.embedding))
        weights = {node: as_constant(arguments(node)["weight"], constants) for node in layers}
        windows = {node: window_of(node) for node in weights}
        for node in list(graph.nodes):
            if (weight := weights.get(node)) and weight.view in numbers:
                ask(
                    node,
                    "layer",
                    numbers[weight.view],
                    node.target,
                    windows[node] and str(windows[node]),
                    arguments(node),
                )
            elif node in tables or (
                node.meta.get(WITHOUT_AUTOCAST) and op_of(node) in (*PRODUCTS, *LAYERS, aten.einsum)
            ):
                ask(node, "without_autocast", node.target, node.args, node.kwargs)
            elif node.target == kernels.sparse_attention:
                ask(node, "attend", node.args)
            elif node.op == "get_attr" and node.target in self.keys:
                ask(node, "tensor", node.target)

    def on(self, device: torch.device) -> Program:
        if device not in self._placed:
            module = on_device(self._module, device, {})
            self._placed[device] = Program(module, self.signature, self.outputs, device, {len(self.inputs)})
        return self._placed[device]

    def __call__(self, call: Call, context: Context) -> tuple[Any, Sequence[Tensor], dict[Any, Tensor]]:
        """The model's result, its flat tensors, and the marked values."""
        found = []

        def run(program: Program, inputs: Sequence[Tensor]) -> Any:
            found.extend(program.module.forward(*inputs, context))
            return found[0]

        return self.on(context.device)(call, run), found[0], dict(zip(self.marks, found[1], strict=True))


class Graphs:
    """One model's, each captured when a call first needs it."""

    def __init__(self, planner: Planner, views: Collection[View], marker: Marker | None) -> None:
        self._planner, self._views, self._marker = planner, list(views), marker
        self._by_modes: dict[tuple[bool, ...], list[TrainingGraph]] = {}
        self.read: set[str] = set()
        resting = (False,) * len([*planner.source.model.modules()])
        self._add(resting, planner.first_graphs)
        planner.first_graphs = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_modes": {}}

    def _add(self, modes: tuple[bool, ...], graphs: Sequence[Captured]) -> None:
        new = [TrainingGraph(each, self._planner.source.constants, self._views, self._marker) for each in graphs]
        self._by_modes.setdefault(modes, []).extend(new)
        self.read.update(*(each.keys for each in new))

    def find(self, call: Call, modes: tuple[bool, ...]) -> TrainingGraph:
        known = self._by_modes.setdefault(modes, [])
        while True:
            for graph in (each for each in known if each.signature.accepts(call.structure, call.leaves)):
                return graph
            if len(known) >= MOST_GRAPHS:
                raise CaptureError(f"The limit of {MOST_GRAPHS} graphs is reached. Pass numbers that vary as tensors.")
            self._add(modes, self._planner.graphs_for(call, modes))
