"""Graphs are traced on the CPU, whatever device the model is on. These take a model there, and a graph anywhere."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from fxcompress.errors import CaptureError
from fxcompress.formats.packing import CPU
from fxcompress.graph.nodes import arguments

aten = torch.ops.aten


def require_dense(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise CaptureError(f"'{name}' is on {tensor.device}. The kernels run on the CPU and on CUDA: move it first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CaptureError(f"'{name}' is sparse or nested. The kernels take dense tensors: convert it first.")


@contextlib.contextmanager
def plain_inference() -> Iterator[None]:
    """Whatever modes and default device the caller has set, graphs and weights come out the same."""
    default_device = contextlib.nullcontext() if torch.get_default_device() == CPU else CPU
    no_autocast = torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast[0], no_autocast[1], default_device:
        yield


class StayOnTheCpu(TorchFunctionMode):
    """For model code that names its GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], torch.device | str | int):
            args = args[0], CPU, *args[2:]
        if kwargs and kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": CPU}
        return func(*args, **kwargs or {})


def edited_copy(module: GraphModule, edit: Callable[[Node], None], tensors: Mapping[str, Tensor]) -> GraphModule:
    """A copy, nested graphs included, that reads `tensors`. Its nodes keep their order."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        edit(node)
    nested = {
        name: edited_copy(each, edit, {}) for name, each in module.named_children() if isinstance(each, GraphModule)
    }
    return GraphModule({**tensors, **nested}, graph)


def map_arguments(node: Node, convert: Callable[[Any], Any]) -> None:
    node.args, node.kwargs = map_aggregate((node.args, node.kwargs), convert)


def on_device(module: GraphModule, device: torch.device, tensors: Mapping[str, Tensor]) -> GraphModule:
    """A copy that makes its tensors on `device`."""

    def edit(node: Node) -> None:
        map_arguments(node, lambda value: device if isinstance(value, torch.device) else value)
        if node.target == aten.view.default:  # another device's kernels may give other strides than the trace saw
            node.target = aten.reshape.default
        elif node.target is torch.ops.higher_order.wrap_with_autocast:
            node.update_arg(0, device.type)
        elif "device" in arguments(node) and arguments(node)["device"] is None:
            node.update_kwarg("device", device)

    return edited_copy(module, edit, tensors)
