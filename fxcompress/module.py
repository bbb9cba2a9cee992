"""The module that `compile` and `load` return."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fxcompress.dispatch import Dispatch, can_run_fused
from fxcompress.errors import CaptureError, GenerationError
from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Batch, Call, Parameters
from fxcompress.graph.program import Program
from fxcompress.graph.signature import exact_signature
from fxcompress.graph.tracing import TRACING
from fxcompress.kernels.cpu.targets import host_target
from fxcompress.kernels.ops import cuda_module
from fxcompress.placement import placed, tensors_of
from fxcompress.plan import Plan
from fxcompress.replay import Replays
from fxcompress.report import Report

MOST_GRAPHS = 64
_NOTHING_CAPTURED = "Nothing is captured yet. Call the module once, or compile it with `example_inputs`."


class Builder(Protocol):
    def build(self, call: Call, calibration: Iterable[Call] | None = None) -> list[Program]: ...

    def follow(self, device: torch.device, tensors: Mapping[str, Tensor]) -> None: ...

    def report(self) -> Report: ...


def report_on(device: torch.device, report: Report) -> Report:
    if device == CPU:
        return report.on(CPU, host_target().name)
    return report.on(device, "sm_{}{}".format(*torch.cuda.get_device_capability(device)))


class CompiledModule(nn.Module):
    """Takes the model's arguments and returns its output type. It is for inference, so results carry no gradient."""

    def __init__(
        self, parameters: Parameters, plan: Plan, device: torch.device = CPU, builder: Builder | None = None
    ) -> None:
        super().__init__()
        self.training = False
        self.call_parameters, self.plan, self.device = parameters, plan, device
        self.graphs = nn.ModuleList()
        self._builder = builder
        self._programs: list[Program] = []
        self._report: Report | None = None
        self._dispatch, self._fuses = Dispatch([], device), True
        self._replays: Replays | None = None

    def add_programs(self, programs: Sequence[Program], report: Report) -> None:
        self._report = report
        self._hold([*self._programs, *placed(programs, self.device, beside=self._programs)])

    def _hold(self, programs: list[Program]) -> None:
        self.graphs = nn.ModuleList(program.module for program in programs)
        self._programs, self._dispatch = programs, self._dispatch.with_programs(programs, self.device)
        if self._builder:
            self._builder.follow(self.device, tensors_of(programs))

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
        if (program := self._dispatch.find(call)) is None:
            self.build(call)
            program = next(program for program in self._programs if program.accepts(call))
        return program

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.call_parameters.bind(args, kwargs)
        if torch.compiler.is_dynamo_compiling():
            program, runner = torch.compiler.disable(self.program_for)(call), None
        else:
            program, runner = self.program_for(call), self._replays.run if self._replays else None
            program = self._dispatch.fused(program) if self._fuses and can_run_fused(call, self.device) else program
        with torch.no_grad():
            if not torch.is_autocast_enabled(self.device.type):
                return program(call, runner)
            with torch.autocast(self.device.type, enabled=False):  # the graph's dtypes were fixed at capture
                return program(call, runner)

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        raise GenerationError(
            "This module cannot generate. That needs a transformers model with a `generate` method, such as one from "
            "AutoModelForCausalLM or AutoModelForSeq2SeqLM. After `load`, it must be one of transformers' own classes."
        )

    def bind_batch(self, batch: Batch) -> Call:
        return self.call_parameters.bind_batch(batch)

    @property
    def can_capture(self) -> bool:
        return self._builder is not None

    def use_fusion(self, enabled: bool = True) -> Self:
        """Without it, a call runs the registered ops of its graph one by one, where a profiler can see them."""
        self._fuses = enabled
        return self

    def use_cuda_graphs(self, enabled: bool = True) -> Self:
        """Record each call whose shapes come a second time, and replay it with one launch from then on."""
        if enabled:
            self._require_cuda("CUDA graphs")
        self._replays = Replays(self.device) if enabled else None
        return self

    def tune(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make one call, and on the way find the fastest CUDA kernel for each layer at that number of tokens."""
        self._require_cuda("Tuning")
        self.program_for(self.call_parameters.bind(args, kwargs))
        used_graphs, self._replays = self._replays is not None, None
        used_fusion, self._fuses = self._fuses, False
        try:
            with cuda_module("linear").Tuning():
                return self(*args, **kwargs)
        finally:
            self.use_cuda_graphs(used_graphs).use_fusion(used_fusion)

    def _require_cuda(self, feature: str) -> None:
        if self.device.type != "cuda":
            raise ValueError(f"{feature}: the module must be on a GPU. Call .to('cuda') first.")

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
        return report_on(self.device, self._report)

    def train(self, mode: bool = True) -> Self:
        """The graphs are for inference, whatever mode an enclosing module is put in."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for dtype in {tensor.dtype for tensor in tensors_of(self._programs).values()} or {torch.float32}:
            moved = fn(torch.empty(0, dtype=dtype, device=self.device))
            if moved.dtype != dtype or not (moved.is_cpu or moved.is_cuda):
                raise TypeError(
                    f"A compiled module cannot be changed to {moved.dtype} on {moved.device}. "
                    "It runs on the CPU or CUDA, in the dtype that the model had when it was compiled."
                )
        if moved.device == self.device:
            return super()._apply(fn, recurse)
        # nn.Module would copy a tensor once for each graph, and packed weights change their layout.
        programs = placed(self._programs, moved.device)
        self.device, self._replays = moved.device, None
        self._hold(programs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """With `assign`, the graphs get other tensors than their fused forms hold."""
        super()._load_from_state_dict(*args, **kwargs)
        self._dispatch = Dispatch(self._programs, self.device)

    def __repr__(self) -> str:
        return f"CompiledModule({self.report.summary if self._report else 'captures at the first call'})"
