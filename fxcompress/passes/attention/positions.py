"""Make a model's learned position table longer, with the buffers and limits that go with it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from fxcompress.errors import CaptureError, PlanError
from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured, capture
from fxcompress.graph.nodes import arguments, fake, op_of, operands
from fxcompress.graph.source import Source
from fxcompress.graph.structure import rebuild
from fxcompress.graph.views import BROADCASTS, CASTS, COPIES
from fxcompress.passes.attention.masks import as_band

aten = torch.ops.aten

_SHORT = 8
_LIMIT_NAMES = re.compile(r"max\w*(pos|len|seq)|n_positions|n_ctx|block_size|context_(length|size)")


class _Read(NamedTuple):
    """A run of consecutive indices along one axis of a stored tensor."""

    key: str
    axis: int
    first: int
    length: int


def _capture_short(source: Source, call: Call) -> Captured:
    """The call may be too long for the model as it is, and any of its sizes may be the length."""
    sizes = sorted({size for tensor in call.leaves for size in tensor.shape if size > _SHORT}, reverse=True)
    failures = []
    for length in (None, *sizes):
        cut = [each[tuple(slice(_SHORT if size == length else None) for size in each.shape)] for each in call.leaves]
        try:
            return next(capture(source, Call(rebuild(call.structure, iter(cut)), call.positional)))
        except CaptureError as error:
            failures.append(error)
    raise failures[0]


def _made_up_inputs(graph: Captured, smallest: int) -> list[Tensor]:
    """One token throughout and no padding, so that only positions can count upwards."""
    signature = graph.signature()
    tensors = signature.sample(signature.resized(lambda _, rank: smallest + rank))
    for name, spec, tensor in zip(signature.structure.leaf_names(), signature.tensors, tensors, strict=True):
        if not tensor.is_floating_point():
            counts = "position" in name and tensor.ndim
            tensor.copy_(torch.arange(tensor.shape[-1]) if counts else torch.tensor((spec.vocabulary or 2) // 2))
    return tensors


class _Run:
    """Computes only the nodes that it is asked for."""

    def __init__(self, graph: Captured, smallest: int) -> None:
        self._module = graph.module
        inputs = graph.module.graph.find_nodes(op="placeholder")
        self._values: dict[Node, Any] = dict(zip(inputs, _made_up_inputs(graph, smallest), strict=True))

    def value(self, node: Node) -> Any:
        if node.op == "get_attr":
            return getattr(self._module, str(node.target))
        if node not in self._values:
            args, kwargs = map_arg((node.args, node.kwargs), self.value)
            self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self._values[node]

    def read(self, node: Node) -> _Read | None:
        op, settings = op_of(node), arguments(node)
        if op not in (aten.embedding, aten.index, aten.index_select, aten.gather, aten.slice, aten.narrow):
            return None
        source = stored = operands(node)[0]
        while op_of(stored) in (*COPIES, *BROADCASTS, *CASTS, aten.slice) or _adds_first_axis(stored):
            stored = operands(stored)[0]
        axis, chosen = settings.get("dim", 0), settings.get("index", settings.get("indices"))
        if op == aten.index:
            axis, chosen = len(chosen) - 1, chosen[-1]  # type: ignore[arg-type, index]
        if stored.op != "get_attr":
            return None
        axis = axis % fake(source).ndim - fake(source).ndim
        if chosen is None:
            start = map_arg(settings["start"], self.value) or 0
            return _Read(stored.target, axis, start, self.value(node).shape[axis]) if start >= 0 else None
        indices = self.value(chosen)
        counting = (
            each for each in range(indices.ndim) if indices.shape[each] > 1 and (indices.diff(dim=each) == 1).all()
        )
        along = next(counting, None)
        return None if along is None else _Read(stored.target, axis, int(indices.min()), indices.shape[along])


def _adds_first_axis(node: Node) -> bool:
    return op_of(node) == aten.unsqueeze and operands(node)[1] == 0


def _reads(graph: Captured) -> Iterator[_Read]:
    """Those that grow with the input."""
    runs = _Run(graph, _SHORT // 2), _Run(graph, _SHORT // 2 + 1)
    for node in graph.module.graph.nodes:
        short, long = (run.read(node) for run in runs)
        if short and long and short.length != long.length:
            if short.first != long.first:
                raise PlanError("`positions` needs a first call without a cache, to see where the positions start.")
            yield short


def _repeated(table: Tensor, axis: int, reserved: int, size: int) -> Tensor:
    rows = torch.arange(size)
    cycled = reserved + (rows - reserved) % (table.shape[axis] - reserved)
    return table.index_select(axis, torch.where(rows < reserved, rows, cycled))


def _continued(values: Tensor, axis: int, size: int) -> Tensor | None:
    """A buffer that counts or is constant along an axis, or a causal mask."""
    if values.ndim > 1 and values.shape[-1] == values.shape[-2] and as_band(values):
        matrix, steps = values.reshape(values.shape[-2:]), torch.arange(size)
        edges = matrix[steps.clamp(max=len(matrix) - 1), 0].flip(0), matrix[0, steps[1:].clamp(max=len(matrix) - 1)]
        return torch.cat(edges).unfold(0, size, 1).flip(0).reshape(*values.shape[:-2], size, size)
    steps, repeated = values.double().diff(dim=axis), values.index_select(axis, torch.zeros(size, dtype=torch.long))
    if not steps.any():
        return repeated
    return repeated + torch.arange(size).view(-1, *[1] * (-1 - axis)).to(values.dtype) if (steps == 1).all() else None


def _raise_limits(model: nn.Module, longer: Mapping[int, int]) -> None:
    """A model may check its input against a number that it keeps beside the table."""
    for module in model.modules():
        for holder in (module, *(value for name, value in vars(module).items() if name in ("config", "cfg", "args"))):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if type(value) is int and value in longer and _LIMIT_NAMES.search(name):
                    vars(holder)[name] = longer[value]


def extend_positions(source: Source, call: Call, positions: int) -> list[str]:
    """Returns a line for each table. Rows before the first position's are reserved, and are not repeated."""
    constants = source.constants
    reads = {(read.key, read.axis): read for read in _reads(_capture_short(source, call))}
    tables = [read for read in reads.values() if isinstance(constants.tensors.get(read.key), nn.Parameter)]
    if not tables:
        raise PlanError(
            "`positions` extends a learned position table, and this model has none that grows with its input."
        )
    new: dict[str, Tensor] = {}
    longer: dict[int, int] = {}
    lines, siblings = [], defaultdict(list)
    for key, axis, reserved, _ in tables:
        name, rows = constants.names[key][0], constants.tensors[key].shape[axis]
        if rows - reserved >= positions:
            lines.append(f"{name} holds {rows - reserved} positions already")
            continue
        new[key] = _repeated(constants.tensors[key].detach(), axis, reserved, reserved + positions)
        longer |= {rows - reserved: positions, rows: reserved + positions}
        siblings[name.removesuffix(".weight").rpartition(".")[0]].append(rows)
        lines.append(f"{name} is repeated from {rows - reserved} to {positions} positions")
    for key, axis, reserved, _ in reads.values():
        values = constants.tensors[key]
        if key not in new and not isinstance(values, nn.Parameter) and values.shape[axis] < reserved + positions:
            if (continued := _continued(values, axis, reserved + positions)) is None:
                raise PlanError(
                    f"{constants.names[key][0]} is computed, not learned. Build the model with a longer one."
                )
            new[key] = continued
    for key, values in constants.tensors.items():  # other calls may read buffers that this one does not
        is_sibling = values.ndim and values.shape[-1] in siblings[constants.names[key][0].rpartition(".")[0]]
        if is_sibling and key not in new and not values.is_floating_point():
            continued = _continued(values, -1, longer[values.shape[-1]])
            new |= {} if continued is None else {key: continued}
    for key, values in new.items():
        constants.replace(key, values)
    _raise_limits(source.model, longer)
    return lines
