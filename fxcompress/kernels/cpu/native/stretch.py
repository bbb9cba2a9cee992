"""A graph of fused parts and views, as a function that runs it in one native call.

A plan is made for each set of shapes. The length of a cache is left out of that, because it is new at every call.
"""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fxcompress.kernels import fused
from fxcompress.kernels.cpu.memory import large_empty, scratch
from fxcompress.kernels.cpu.native.launches import PLANNERS, contiguous
from fxcompress.kernels.cpu.native.planning import ARENA, Buffer, Memory, Schedule, broadcast_strides
from fxcompress.kernels.cpu.native.rooms import grown
from fxcompress.kernels.cpu.native.runner import run_table
from fxcompress.kernels.cpu.targets import host_target

_REMEMBERED_PLANS, _REMEMBERED_WORDS = 1024, 1 << 21
_KEPT_ARENA = 64 << 20
_LOOSE_SLOTS = 4
_shape_of = operator.attrgetter("shape")


def _in_rows(tensor: Tensor) -> Tensor:
    """Kernels load a row's numbers together."""
    return tensor if not tensor.ndim or tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def _stand_in(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _Group(NamedTuple):
    members: list[int]
    added: int
    slot: int


class _Plan(Schedule):
    """Slots hold the addresses of the constants, inputs, results, loose inputs and caches. Then come the strides and
    the length of each loose input, and of each group of caches that have one shape."""

    def __init__(self, stretch: "Stretch", inputs: Sequence[Any]) -> None:
        super().__init__()
        given, values = dict(zip(stretch.inputs, inputs, strict=True)), dict[Node, Any]()
        self._stretch = stretch
        tensors = [*stretch.constants, *(stretch.inputs[at] for at in stretch.fixed), *stretch.results]
        self._slots = {node: at for at, node in enumerate(tensors, ARENA + 1)}
        first_free = ARENA + 1 + len(tensors)
        self._addresses = itertools.count(first_free)
        self._sizes = itertools.count(first_free + len(stretch.loose) + len(stretch.appends), _LOOSE_SLOTS)
        for node, value in (stretch.constants | given).items():
            values[node] = (
                Buffer(_stand_in(value), Memory(self._slots.get(node, 0))) if isinstance(value, Tensor) else value
            )
        for at, _ in stretch.loose:
            values[stretch.inputs[at]] = Buffer(
                values[stretch.inputs[at]].view, Memory(next(self._addresses)), next(self._sizes)
            )
        self.results: list[tuple[Sequence[int], torch.dtype]] = [([], torch.float32)] * len(stretch.results)
        self._given, self._groups = given, dict[object, _Group]()
        for node in stretch.graph.nodes:
            if node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                if isinstance(node.target, fused.Part):
                    make = functools.partial(self._result, node)
                    values[node] = PLANNERS[type(node.target)](self, make, node.target, *args, **kwargs)
                else:
                    values[node] = self._view(node.target, args, kwargs)
        self.finish()
        self.groups = [*self._groups.values()]
        members = [at for group in self.groups for at in group.members]
        self.order = sorted(range(len(members)), key=members.__getitem__)
        """Puts the caches, group after group, back in their own order."""
        del self._given

    def _result(self, node: Node, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        if isinstance(node.target, fused.Append):
            past = self._given[node.all_input_nodes[0]]
            if (kind := (past.shape, shape[2], dtype)) not in self._groups:
                self._groups[kind] = _Group([], shape[2], next(self._sizes))
            self._groups[kind].members.append(self._stretch.appends.index(node))
            return Buffer(
                torch.empty(shape, dtype=dtype, device="meta"), Memory(next(self._addresses)), self._groups[kind].slot
            )
        if node not in self._slots:
            return self.temporary(shape, dtype)
        self.results[self._stretch.results.index(node)] = shape, dtype
        return Buffer(torch.empty(shape, dtype=dtype, device="meta"), Memory(self._slots[node]))

    def _view(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        source, *rest = args
        if op is operator.getitem:
            return source[rest[0]]
        view = op(source.view, *rest, **kwargs)
        if not isinstance(view, Tensor):
            return [source._replace(view=each) for each in view]
        if not torch._C._is_alias_of(view, source.view) or broadcast_strides(view)[-1] > 1:  # type: ignore[attr-defined]
            source = contiguous(self, source)
            view = op(source.view, *rest, **kwargs)
        return source._replace(view=view)


class Stretch:
    """Returns the nodes that the graph outputs, which are `results`, and then what each `Append` gives."""

    __name__ = "stretch"

    def __init__(
        self, graph: Graph, constants: Mapping[Node, Tensor], sizes: Sequence[Node], loose: Mapping[Node, int]
    ) -> None:
        """`sizes` are the inputs that are no tensors. `loose` gives the axis of each one whose length is free."""
        self.graph, self.constants, self._constants = graph, dict(constants), [*constants.values()]
        self.inputs: list[Node] = graph.find_nodes(op="placeholder")
        self.appends = [node for node in graph.nodes if isinstance(node.target, fused.Append)]
        self.results: list[Node] = [*graph.output_node().args[0]]  # type: ignore[misc]
        self._pasts = [self.inputs.index(node.args[0]) for node in self.appends]
        self._sizes = [*map(self.inputs.index, sizes)]
        self.loose = [(self.inputs.index(node), axis) for node, axis in loose.items()]
        others = {*self._pasts, *self._sizes, *(at for at, _ in self.loose)}
        self.fixed = [at for at in range(len(self.inputs)) if at not in others]
        self._plans: dict[object, _Plan] = {}

    def __call__(self, *given: Any) -> list[Tensor]:
        inputs = [*given]
        for at in self.fixed:
            inputs[at] = _in_rows(inputs[at])
        fixed, pasts = [inputs[at] for at in self.fixed], [inputs[at] for at in self._pasts]
        key = [torch.get_num_threads(), host_target().name, *[inputs[at] for at in self._sizes]]
        addresses, sizes = list[int](), list[int]()
        for tensor in fixed:
            key += tensor.shape, tensor.stride()
        for at, axis in self.loose:
            tensor = inputs[at] = _in_rows(inputs[at])
            shape = tensor.shape
            key += shape[:2], shape[5 - axis]
            addresses.append(tensor.data_ptr())
            sizes += *broadcast_strides(tensor)[:3], shape[axis]
        shapes = [*map(_shape_of, pasts)]
        key += (*map(shapes.index, shapes),), *[(shape[0], shape[1], shape[3]) for shape in dict.fromkeys(shapes)]
        plan = self._plans.get(whole_key := tuple(key))
        if plan is None:
            plan = _Plan(self, inputs)
            if len(self._plans) >= min(_REMEMBERED_PLANS, _REMEMBERED_WORDS // max(1, len(plan.table))):
                self._plans.clear()
            self._plans[whole_key] = plan
        results = [large_empty(*each) for each in plan.results]
        caches, places = list[Tensor](), list[int]()
        for members, added, _ in plan.groups:
            tensors, starts = grown([*map(pasts.__getitem__, members)], added)
            caches += tensors
            places += starts
            sizes += *tensors[0].stride()[:3], tensors[0].shape[2]
        addresses += map(places.__getitem__, plan.order)
        nbytes = plan.arena_bytes + plan.threads * plan.scratch_bytes
        own = large_empty([nbytes], torch.uint8) if nbytes > _KEPT_ARENA else None
        arena = scratch.reserve(nbytes) if own is None else own.data_ptr()
        slots = [0, arena, *map(Tensor.data_ptr, (*self._constants, *fixed, *results)), *addresses, *sizes]
        if plan.firsts(slots) != plan.seconds(slots):
            raise ValueError("The keys, values and mask of an attention must have the same length.")
        run_table(
            plan.table.buffer_info()[0], plan.tickets, plan.threads, arena + plan.arena_bytes, plan.scratch_bytes, slots
        )
        return [*results, *map(caches.__getitem__, plan.order)]
