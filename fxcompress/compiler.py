"""`compile()`: capture a model, run the passes, and wrap the result."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.fx import GraphModule

from fxcompress.errors import PlanError
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.calls import Batch, Call
from fxcompress.graph.capture import Captured, capture
from fxcompress.graph.devices import plain_inference
from fxcompress.graph.observe import Observed, probes
from fxcompress.graph.program import Program
from fxcompress.graph.rewrite import Rule, rewrite
from fxcompress.graph.source import Source
from fxcompress.graph.spool import Spool
from fxcompress.module import CompiledModule
from fxcompress.passes.attention.positions import extend_positions
from fxcompress.passes.attention.sparsify import Sparsifier
from fxcompress.passes.normalize import NORMALIZE
from fxcompress.passes.pruning.pruner import Pruner
from fxcompress.passes.quantize import Quantizer
from fxcompress.plan import Plan, PlanLike
from fxcompress.report import Report
from fxcompress.selection import require_matches
from fxcompress.steps import Quantize

PASSES = ("capture", "normalize", "custom", "prune", "attention", "quantize")

Watcher = Callable[[str, GraphModule], None]
Item = TypeVar("Item")


class Compiler:
    """Builds the graphs of one model. They share its packed weights."""

    def __init__(
        self, model: nn.Module, plan: Plan, rules: Sequence[Rule], console: Console | None, watch: Watcher | None
    ) -> None:
        with plain_inference():
            self.source = Source(model)
        self._device = self.source.device
        self._rules, self._watch = rules, watch
        self._console = console
        self._constants = self.source.constants
        names = [*self.source.keys, *(name for name, _ in self.source.model.named_modules(remove_duplicate=False))]
        require_matches((pattern for step in plan.steps for pattern in step.exclude), names, "exclude")
        self._pruner = Pruner(plan, self.source)
        self._quantizer = Quantizer(
            [step for step in plan.steps if isinstance(step, Quantize)], self._constants, self._pruner.thinnings
        )
        self._sparsifier = Sparsifier(plan.attention_steps, self._constants)
        self._positions = plan.positions
        self._extended: list[str] | None = None if self._positions else []
        self._read: set[str] = set()
        self._calls: list[str] = []
        self._declined: dict[str, None] = {}

    def build(self, call: Call, calibration: Iterable[Call] | None = None) -> list[Program]:
        """Programs for this call and for the calibration calls, the most general first."""
        with plain_inference(), contextlib.ExitStack() as cleanup:
            if self._extended is None:
                self._extended = extend_positions(self.source, call, self._positions)
            self._sparsifier.is_calibrating = calibration is not None
            graphs: dict[Captured, Observed] = {}
            if not self._pruner.is_decided:
                calibration = calibration and cleanup.enter_context(contextlib.closing(Spool(calibration)))
                graphs = {graph: self._prepare(graph) for graph in self._decide_pruning(call, calibration)}
            for each in itertools.chain([call], self._track(calibration, "Calibrating") if calibration else ()):
                graph = next((graph for graph in graphs if graph.accepts(each)), None) or self._capture(each, graphs)
                if calibration is None or each is not call:
                    graphs[graph].observe(each.leaves)
            if calibration is None:
                self._probe(*next(iter(graphs.items())))
            self._sparsifier.decide()
            for view in self._track(self._quantizer.undecided, "Quantizing"):
                self._quantizer.decide(view, self._device)
            programs = [self._finish(graph) for graph in graphs]
            self._quantizer.release(self._read)
            self._pruner.release(self._read)
            self._constants.own()
            return programs

    def _track(self, items: Iterable[Item], description: str) -> Iterable[Item]:
        return track(items, description, console=self._console) if self._console else items

    def _run_pass(self, name: str, graph: Captured, rules: Sequence[Rule]) -> list[str]:
        declined = rewrite(graph.module, rules, self._constants) if rules else []
        if self._watch:
            self._watch(name, graph.module)
        return list(map(str, declined))

    def _traces(self, call: Call) -> Iterator[Captured]:
        """Ever narrower graphs for a call, ready for the plan's steps."""
        graphs = capture(self.source, call)
        while True:
            with self._console.status("Capturing") if self._console else contextlib.nullcontext():
                if (graph := next(graphs, None)) is None:
                    return
                self._run_pass("capture", graph, ())
                self._run_pass("normalize", graph, NORMALIZE)
                self._declined |= dict.fromkeys(self._run_pass("custom", graph, self._rules))
            yield graph

    def _decide_pruning(self, call: Call, calibration: Iterable[Call] | None) -> list[Captured]:
        """What can go depends on every way in which the model is called, so all are captured first."""
        graphs: list[Captured] = []
        for each in itertools.chain([call], calibration or ()):
            traces = self._traces(each)
            while not any(graph.accepts(each) for graph in graphs) and (graph := next(traces, None)):
                graphs.append(graph)
        self._pruner.decide(Calibration(graphs, calibration, self._constants, self._device, self._track))
        return graphs

    def _capture(self, call: Call, graphs: dict[Captured, Observed]) -> Captured:
        """Add graphs, ready for quantization, until one takes the call."""
        for graph in self._traces(self._pruner.widened(call)):
            self._pruner.apply(graph)
            graphs[graph] = self._prepare(graph)
            if graph.accepts(call):
                break
        return graph

    def _prepare(self, graph: Captured) -> Observed:
        self._run_pass("prune", graph, ())
        taps = self._sparsifier.rewrite(graph.module)
        return Observed(graph.module, self._constants, self._quantizer.survey(graph.module), taps, self._device)

    def _probe(self, graph: Captured, observed: Observed) -> None:
        for tensors in probes(graph) if observed.observers else ():
            # Made-up inputs may be too long for the model, or break its own checks. The example has been seen anyway.
            with contextlib.suppress(IndexError, RuntimeError):
                return observed.observe(tensors, may_fail=True)

    def _finish(self, graph: Captured) -> Program:
        self._sparsifier.apply_fitted(graph.module)
        self._run_pass("attention", graph, ())
        self._run_pass("quantize", graph, self._quantizer.rules())
        for node in graph.module.graph.find_nodes(op="get_attr"):
            self._constants.retain(node.target)
            self._read.add(node.target)
        program = Program(graph.module, graph.signature(), graph.outputs)
        self._calls.append(str(program.signature))
        return program

    def follow(self, device: torch.device, tensors: Mapping[str, Tensor]) -> None:
        """The module is now on `device`, with these tensors."""
        self._device = device
        self._quantizer.adopt(tensors)

    def report(self) -> Report:
        return Report(
            layers=tuple(self._pruner.layers(self._quantizer.layers())),
            pruned=self._pruner.entries,
            original_bytes=self.source.original_bytes,
            bytes=self._constants.nbytes,
            calls=tuple(self._calls),
            declined=tuple(self._declined),
            attention=tuple(self._sparsifier.entries()),
            extended=tuple(self._extended or ()),
        )


def compile(
    model: nn.Module,
    plan: PlanLike,
    *,
    example_inputs: Batch | None = None,
    calibration: Iterable[Batch] | None = None,
    rules: Sequence[Rule] = (),
    progress: bool = False,
    watch: Watcher | None = None,
) -> CompiledModule:
    """Compress a model for inference. The model itself is not changed, and the result is on its device.

    Args:
        plan: A preset ("int8", "int4", "fp8"), a `Plan`, a step, a dict, or the path of a JSON or YAML file.
        example_inputs: A tensor, a tuple of positional arguments or a mapping of keyword arguments. Without it, the
            first calibration batch is the example; without either, the first call is.
        calibration: Batches like those that the model will see. They are read once.
        rules: Rules of your own, applied after normalization and before the plan's steps.
        progress: Show progress bars on standard error.
        watch: Called with each pass's name and the graph after it.
    """
    if isinstance(model, CompiledModule):
        raise TypeError("This model is compiled already. Compile the original again, with the whole plan.")
    if isinstance(calibration, Tensor | Mapping):
        raise TypeError("`calibration` is an iterable of batches. For a single batch, pass [batch].")
    if not all(isinstance(each, Rule) for each in rules):
        raise TypeError("`rules` takes functions decorated with @fxcompress.rules.rule(pattern).")
    parsed = Plan.parse(plan)
    for setting in (step.data_needed_by for step in parsed.steps if step.data_needed_by and calibration is None):
        raise PlanError(f"{setting} needs data. Pass `calibration`, with batches like those in use, and as long.")
    compiler = Compiler(model, parsed, rules, Console(file=sys.stderr) if progress else None, watch)
    parameters = compiler.source.parameters
    module = CompiledModule(parameters, parsed, compiler.source.device, compiler)
    batches = None
    if calibration is not None:
        remaining = iter(calibration)
        first = next(remaining, None)
        if first is None:
            raise ValueError("`calibration` holds no batches. If it is a generator, it may have been used up.")
        example_inputs = first if example_inputs is None else example_inputs
        batches = map(parameters.bind_batch, itertools.chain([first], remaining))
    if example_inputs is not None:
        module.build(parameters.bind_batch(example_inputs), batches)
    compiler.source.constants.on_the_gpu.clear()
    return module
