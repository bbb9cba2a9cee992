"""The module that `compile` and `load` return."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fxcompress.errors import CaptureError
from fxcompress.graph.calls import Call, Parameters
from fxcompress.graph.program import Program
from fxcompress.graph.signature import exact_signature
from fxcompress.graph.source import require_cpu
from fxcompress.kernels.cpu.targets import host_target
from fxcompress.plan import Plan
from fxcompress.report import Report

MOST_GRAPHS = 64
_REMEMBERED_SHAPES = 4096
_NOTHING_CAPTURED = "Nothing is captured yet. Call the module once, or compile it with `example_inputs`."

TRACING = threading.RLock()
"""torch.export keeps global state, so one thread traces at a time."""


class Builder(Protocol):
    def build(self, call: Call, calibration: Iterable[Call] | None = None) -> list[Program]: ...

    def report(self) -> Report: ...


class CompiledModule(nn.Module):
    """Takes the model's arguments and returns its output type. It is for inference, so results carry no gradient."""

    def __init__(self, parameters: Parameters, plan: Plan, builder: Builder | None = None) -> None:
        super().__init__()
        self.training = False
        self.call_parameters, self.plan = parameters, plan
        self.graphs = nn.ModuleList()
        self._builder = builder
        self._programs: list[Program] = []
        self._report: Report | None = None
        self._by_shapes: dict[object, Program] = {}

    def add_programs(self, programs: Sequence[Program], report: Report) -> None:
        self.graphs.extend(program.module for program in programs)
        self._report = report
        self._programs = [*self._programs, *programs]

    def build(self, call: Call, calibration: Iterable[Call] | None = None) -> None:
        """Capture and compress the graph for a call."""
        with TRACING:
            if any(program.accepts(call) for program in self._programs):
                return
            if self._builder is None or len(self._programs) >= MOST_GRAPHS:
                raise CaptureError(self._refusal(call))
            self.add_programs(self._builder.build(call, calibration), self._builder.report())

    def _refusal(self, call: Call) -> str:
        cause = (
            "A loaded module cannot capture more graphs: make this call once before saving."
            if self._builder is None
            else f"The limit of {MOST_GRAPHS} graphs is reached. Pass numbers that vary as tensors, and avoid "
            "`int(size)` and `len(tensor)` in the model."
        )
        known = "".join(f"\n  {program.signature}" for program in self._programs[-8:])
        return f"No graph takes {exact_signature(call.structure, call.leaves)}.\n{cause} It takes:{known}"

    def program_for(self, call: Call) -> Program:
        key = call.structure, *[(tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in call.leaves]
        program = self._by_shapes.get(key)
        if program is None:
            for name, tensor in zip(call.structure.leaf_names(), call.leaves, strict=True):
                require_cpu(name, tensor)
            if not any(program.accepts(call) for program in self._programs):
                self.build(call)
            if len(self._by_shapes) >= _REMEMBERED_SHAPES:
                self._by_shapes.clear()
            program = self._by_shapes[key] = next(program for program in self._programs if program.accepts(call))
        return program

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.call_parameters.bind(args, kwargs)
        find = torch.compiler.disable(self.program_for) if torch.compiler.is_dynamo_compiling() else self.program_for
        program = find(call)
        with torch.no_grad():
            if not torch.is_autocast_enabled("cpu"):
                return program(call)
            with torch.autocast("cpu", enabled=False):  # the graph's dtypes were fixed at capture
                return program(call)

    @property
    def programs(self) -> list[Program]:
        if not self._programs:
            raise CaptureError(_NOTHING_CAPTURED)
        return self._programs

    @property
    def graph_module(self) -> GraphModule:
        """The first graph that was captured. It takes the call's tensors sorted by name, and returns flat results."""
        return self.programs[0].module

    @property
    def report(self) -> Report:
        if self._report is None:
            raise CaptureError(_NOTHING_CAPTURED)
        return self._report.model_copy(update={"kernels": host_target().name})

    def train(self, mode: bool = True) -> Self:
        """The graphs are for inference, whatever mode an enclosing module is put in."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        tensors = [*self.parameters(), *self.buffers()] or [torch.empty(0)]
        for dtype in {tensor.dtype for tensor in tensors}:
            moved = fn(torch.empty(0, dtype=dtype))
            if moved.dtype != dtype or not moved.is_cpu:
                raise TypeError(
                    f"A compiled module cannot be changed to {moved.dtype} on {moved.device}. "
                    "It runs on the CPU, in the dtype that the model had when it was compiled."
                )
        return super()._apply(fn, recurse)

    def __repr__(self) -> str:
        return f"CompiledModule({self._report.summary if self._report else 'captures at the first call'})"
